# One five-digit code at varying depths of a generated logbook. It needs no download.
task: kvslice_retrieval
custom_dataset: !function vllm_kvslice.evaluation.task_code.logbooks
test_split: test
output_type: generate_until
doc_to_text: "{{text}}\n\nQuestion: {{question}}\nAnswer: {{answer_start}}"
doc_to_target: "{{answer}}"
num_fewshot: 0
generation_kwargs:
  until: ["Question:"]
  max_gen_toks: 12
  do_sample: false
  temperature: 0.0
metric_list:
  - metric: exact_match
    aggregation: mean
    higher_is_better: true
filter_list:
  - name: strict-match  # the reply starts with the code
    filter:
      - function: regex
        regex_pattern: '^\s*(\d+)'
      - function: take_first
  - name: flexible-extract  # the code is the reply's first number
    filter:
      - function: regex
        regex_pattern: '(\d+)'
      - function: take_first
metadata:
  version: 1.0
  context_tokens: 12000
  documents: 50
