# The same worked examples before every question, so that all prompts share a long prefix.
include: gsm8k_manyshot.yaml
task: kvslice_gsm8k_shared
fewshot_config:
  sampler: first_n
