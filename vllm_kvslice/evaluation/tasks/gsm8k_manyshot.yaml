# Enough worked examples to pass the largest default slicing threshold, 8,192 tokens.
include: gsm8k.yaml
task: kvslice_gsm8k_manyshot
num_fewshot: 64
