"""`kvslice tasks`, and plain lm_eval on the folder that it prints."""

import json
from pathlib import Path

from tests.evaluation.data import save_problems
from tests.processes import run_python
from vllm_kvslice.cli import main

PRINT_HEAVY_IMPORTS = """
import sys
from vllm_kvslice.cli import main
main(["tasks"])
print(sorted({"torch", "vllm", "lm_eval"} & set(sys.modules)))
"""


def test_it_prints_only_the_folder_and_imports_nothing_heavy():
    folder, imported = run_python(["-c", PRINT_HEAVY_IMPORTS], {}).splitlines()
    assert Path(folder).is_absolute() and Path(folder, "gsm8k.yaml").is_file()
    assert imported == "[]"


def test_the_json_names_every_task_in_the_folder(capsys):
    assert main(["tasks", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    files = Path(report["folder"]).glob("*.yaml")
    assert set(report["tasks"]) == {f"kvslice_{path.stem}" for path in files}


def test_plain_lm_eval_puts_the_same_five_local_examples_before_each_question(tmp_path, capsys):
    main(["tasks"])
    command = ["-m", "lm_eval", "--model", "dummy", "--log_samples", "--output_path", tmp_path]
    command += ["--include_path", capsys.readouterr().out.strip()]
    command += ["--tasks", "kvslice_gsm8k_shared", "--num_fewshot", 5]
    command += ["--metadata", json.dumps({"data": str(save_problems(tmp_path))})]
    run_python(command, {"HF_HUB_OFFLINE": "1"})
    samples = map(json.loads, next(tmp_path.rglob("samples_*")).read_text().splitlines())
    prompts = {sample["arguments"]["gen_args_0"]["arg_0"] for sample in samples}
    (examples,) = {prompt.rpartition("Question:")[0] for prompt in prompts}
    assert len(prompts) == 3
    assert examples.count("#### ") == 5 and examples.startswith("Question: What is 10 + 1?")
