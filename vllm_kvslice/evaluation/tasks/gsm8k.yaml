# lm-eval's five-shot gsm8k, which can also read local files: --metadata '{"data": "FOLDER"}'.
task: kvslice_gsm8k
class: !function vllm_kvslice.evaluation.task_code.Gsm8k
metadata:
  version: 1.0
