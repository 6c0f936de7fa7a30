model: Qwen/Qwen3-4B-Instruct-2507
host: 127.0.0.1
max-model-len: 32768
max-num-batched-tokens: 8192
