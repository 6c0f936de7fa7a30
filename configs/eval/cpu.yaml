# lm-eval with the engine in its own process. Load serve/cpu.env first.
model: vllm
model_args:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32
  max_model_len: 8192
tasks: [gsm8k]
num_fewshot: 5
batch_size: auto
limit: 10
