# The two tasks whose prompts are long enough to be sliced. Run it from the repository's root.
model: vllm
model_args:
  pretrained: Qwen/Qwen3-4B-Instruct-2507
  max_model_len: 32768
  max_num_batched_tokens: 8192
include_path: vllm_kvslice/evaluation/tasks
tasks: [kvslice_gsm8k_manyshot, kvslice_retrieval]
batch_size: auto
