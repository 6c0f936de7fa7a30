# lm-eval against a running `vllm serve`; `model` is the name that it serves.
model: local-completions
model_args:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  base_url: http://127.0.0.1:8000/v1/completions
  # With a tokenizer, lm-eval cuts prompts to 2,048 tokens unless max_length says otherwise.
  tokenizer_backend: null
  num_concurrent: 16
  timeout: 86400
tasks: [gsm8k]
num_fewshot: 5
