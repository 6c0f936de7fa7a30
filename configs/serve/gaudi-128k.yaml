model: meta-llama/Llama-3.3-70B-Instruct
host: 127.0.0.1
dtype: bfloat16
tensor-parallel-size: 4
block-size: 128
max-model-len: 131072
max-num-batched-tokens: 8192
max-num-seqs: 16
