"""`kvslice tasks` prints the folder of our lm-eval tasks, for `lm_eval --include_path`."""

import argparse

from vllm_kvslice.cli._output import print_result
from vllm_kvslice.evaluation.compare import TASKS, TASKS_FOLDER


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "To score gsm8k from a FOLDER that holds test.jsonl and train.jsonl, give lm_eval these: "
        '--include_path "$(kvslice tasks)" --tasks kvslice_gsm8k '
        """--metadata '{"data": "FOLDER"}'"""
    )


def run(args: argparse.Namespace) -> int:
    report = {"folder": str(TASKS_FOLDER), "tasks": list(TASKS.values())}
    print_result(args, report, lambda report: print(report["folder"]))
    return 0
