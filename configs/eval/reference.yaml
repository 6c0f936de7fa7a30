# NOT RUN BY US. For this set-up vLLM's PR 25955 reports 0.8378 flexible and 0.8415 strict.
model: vllm
model_args:
  pretrained: Qwen/Qwen3-4B-Instruct-2507-FP8
  max_model_len: 32768
  enforce_eager: true
tasks: [gsm8k]
num_fewshot: 5
batch_size: auto
