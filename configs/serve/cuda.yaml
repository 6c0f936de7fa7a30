model: Qwen/Qwen3-4B-Instruct-2507
host: 127.0.0.1
max-model-len: 32768
max-num-batched-tokens: 8192
# Steps that mix decodes with short prefills then run in CUDA graphs too.
max-cudagraph-capture-size: 2048
