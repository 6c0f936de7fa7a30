model: HuggingFaceTB/SmolLM2-135M-Instruct
host: 127.0.0.1
dtype: float32
max-model-len: 8192
max-num-batched-tokens: 2048
