# This file has not been run. It is the set-up of vLLM's PR 25955, whose scores you can compare with.
model: vllm
model_args:
  pretrained: Qwen/Qwen3-4B-Instruct-2507-FP8
  max_model_len: 32768
  enforce_eager: true
tasks: [gsm8k]
num_fewshot: 5
batch_size: auto
