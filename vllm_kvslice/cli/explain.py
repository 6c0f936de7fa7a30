"""`kvslice explain`: which paths would serve a model's layers, and why the others would not."""

import argparse
import json
import shlex
from collections.abc import Iterator
from typing import Any

from rich.table import Table
from rich.text import Text

from vllm_kvslice.cli import _traces
from vllm_kvslice.cli._options import require_torch
from vllm_kvslice.cli._output import Status, plain_console
from vllm_kvslice.cli._serving import add_vllm_arguments
from vllm_kvslice.explain.gpus import GPUS
from vllm_kvslice.servers import server_arguments
from vllm_kvslice.tools import secrets

_WORDS = {True: Text("on", "green"), False: Text("off"), None: Text("maybe", "yellow")}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a name on the hub, or a folder with a config.json")
    parser.add_argument("--gpu", type=str.upper, choices=GPUS, help="default: this machine")
    _traces.add_arguments_for_one(parser)
    add_vllm_arguments(parser)


def run(args: argparse.Namespace) -> int:
    require_torch()
    server_arguments.check(args.model, ())  # No server starts, so it may have any flag.
    trace = _traces.one(args)
    from vllm_kvslice.explain import report as reports
    from vllm_kvslice.explain.estimate import report as estimates

    with Status() as status:
        status.show("vLLM is building the model without its weights")
        report = reports.build(args.model, args.gpu, args.vllm)
        if trace:
            status.show("Replaying the trace")
            command = {"command": _command(args.model, args.vllm, report["export"])}
            report["traffic"] = estimates.build(report, trace) | command
    del report["caches"]
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        print_report(report)
    return 0


def _command(model: str, flags: list[str], variables: dict[str, str]) -> str:
    words = ["vllm", "serve", model, *secrets.public_arguments(flags)]
    return shlex.join([*(f"{name}={value}" for name, value in variables.items()), *words])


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
    if "traffic" in report:
        console.print("", *_estimate(report["traffic"]), sep="\n", soft_wrap=True)


def _estimate(traffic: dict[str, Any]) -> Iterator[str]:
    yield (
        f"An estimate for {traffic['requests']:,} requests of {traffic['file']}, "
        f"{traffic['concurrency']:,} in flight, in a cache of {traffic['cache_tokens']:,} tokens:"
    )
    yield f"  Keys attended over keys read: {traffic['attended_over_read']:.2f}"
    yield f"  Attention's share of stock's time: {traffic['attention_share']:.0%}"
    for cache, speedup in traffic["speedup"].items():
        yield f"  Speed-up with --kv-cache-dtype {cache}: {speedup:.2f}x"
    yield "`kvslice bench serve --trace` measures it on your own GPU and CPU."
    yield from traffic["caveats"]
    yield f"\n{traffic['command']}"


def _heading(layer: dict[str, Any]) -> str:
    facts = []
    if layer["query_heads"]:
        kv_heads = layer["kv_heads"] or layer["query_heads"]
        facts.append(f"{layer['query_heads']}/{kv_heads} heads of size {layer['head_size']}")
    if layer["window"]:
        facts.append(f"window {layer['window']}")
    if "compact" in layer:
        facts.append(layer["compact"])
    elif version := layer.get("flash_attention"):
        facts.append(f"{layer['backend']} (FlashAttention {version})")
    elif layer["backend"]:
        facts.append(layer["backend"])
    kind = "draft layer" if layer["draft"] else "layer"
    return f"{layer['count']} {kind}{'s' * (layer['count'] != 1)}: {', '.join(facts)}"
