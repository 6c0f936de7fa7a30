"""`kvslice explain`: which paths would serve a model's layers, and why the others would not."""

import argparse
import json
from typing import Any

from rich.table import Table
from rich.text import Text

from vllm_kvslice.cli._options import require_torch
from vllm_kvslice.cli._serving import Status, add_vllm_arguments, plain_console
from vllm_kvslice.explain.gpus import GPUS
from vllm_kvslice.tools import server_arguments

_WORDS = {True: Text("on", "green"), False: Text("off"), None: Text("maybe", "yellow")}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a name on the hub, or a folder with a config.json")
    parser.add_argument("--gpu", type=str.upper, choices=GPUS, help="default: this machine")
    add_vllm_arguments(parser)


def run(args: argparse.Namespace) -> int:
    require_torch()
    server_arguments.check(args.model, ())  # No server starts, so it may have any flag.
    from vllm_kvslice.explain import report as reports

    with Status() as status:
        status.show("vLLM is building the model without its weights")
        report = reports.build(args.model, args.gpu, args.vllm)
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        print_report(report)
    return 0


def print_report(report: dict[str, Any]) -> None:
    console = plain_console()
    title = f"{report['model']} on {report['device']['name']}, with vLLM {report['vllm']}"
    console.print(Text(title, "bold"), "", sep="\n", soft_wrap=True)
    for layer in report["layers"]:
        table = Table(show_header=False, box=None)
        for name, path in layer["paths"].items():
            table.add_row(name, _WORDS[path["active"]], Text(path["reason"]))
        console.print(Text(_heading(layer), "bold"), table, "")
    for line in (*report["notes"], report["summary"]):
        console.print(line, soft_wrap=True)
    for name, value in report["export"].items():
        console.print(f"export {name}={value}", soft_wrap=True)


def _heading(layer: dict[str, Any]) -> str:
    facts = []
    if layer["query_heads"]:
        kv_heads = layer["kv_heads"] or layer["query_heads"]
        facts.append(f"{layer['query_heads']}/{kv_heads} heads of size {layer['head_size']}")
    if layer["window"]:
        facts.append(f"window {layer['window']}")
    if version := layer.get("flash_attention"):
        facts.append(f"{layer['backend']} (FlashAttention {version})")
    elif layer["backend"]:
        facts.append(layer["backend"])
    kind = "draft layer" if layer["draft"] else "layer"
    return f"{layer['count']} {kind}{'s' * (layer['count'] != 1)}: {', '.join(facts)}"
