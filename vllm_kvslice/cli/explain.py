"""`kvslice explain` says which paths would serve a model's layers, and why others would not."""

import argparse
import shlex
from collections.abc import Iterator
from typing import Any

from rich.table import Table
from rich.text import Text

from vllm_kvslice.cli import _traces
from vllm_kvslice.cli._options import require_torch
from vllm_kvslice.cli._output import Status, plain_console, print_result
from vllm_kvslice.cli._serving import add_vllm_arguments
from vllm_kvslice.explain import memory
from vllm_kvslice.explain.gpus import GPUS
from vllm_kvslice.servers import server_arguments
from vllm_kvslice.tools import secrets

_WORDS = {True: Text("on", "green"), False: Text("off"), None: Text("maybe", "yellow")}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Each path is on, off, or 'maybe' if only a real start can tell. Heads are counted for one "
        "rank. A multimodal model is judged with its media on, unless your flags turn them off. "
        "--gpu assumes that the server has our kernels, FlashInfer's and DeepGEMM's. On Gaudi, the "
        "report gives only the layers' shapes and whether slicing is on."
    )
    parser.add_argument("model", help="a name on the hub, or a folder with a config.json")
    parser.add_argument("--gpu", type=str.upper, choices=GPUS, help="default: this machine")
    _traces.add_arguments_for_one(parser)
    add_vllm_arguments(parser)


def run(args: argparse.Namespace) -> int:
    require_torch()
    server_arguments.check(args.model, ())  # No server starts, so every flag is allowed.
    trace = _traces.one(args)
    from vllm_kvslice.explain import report as reports
    from vllm_kvslice.explain.estimate import report as estimates

    with Status() as status:
        status.show("vLLM is building the model without its weights")
        caches = estimates.caches() if trace else ()
        report = reports.build(args.model, args.gpu, args.vllm, caches=caches)
        if trace:
            status.show("Replaying the trace")
            report["traffic"] = estimates.build(report, trace) | _command(report, args.vllm)
    del report["caches"]
    print_result(args, report, _print)
    return 0


def _command(report: dict[str, Any], flags: list[str]) -> dict[str, Any]:
    """Return the command that starts this server, and say whether it hides a secret."""
    words = ["vllm", "serve", report["model"], *flags]
    if memory.shortage(report, report["device"]["memory"]):
        words += ["--max-model-len", "auto"]
    shown = secrets.public_arguments(words)
    variables = [f"{name}={value}" for name, value in report["export"].items()]
    return {"command": shlex.join([*variables, *shown]), "command_hides_secrets": shown != words}


def _print(report: dict[str, Any]) -> None:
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
    baselines = {key: f"Over {name}" for key, name in traffic["baselines"].items()}
    if baselines["speedup_over_flags"] == baselines["speedup"]:
        baselines = {"speedup": f"{baselines['speedup']}, as in your flags"}
    else:
        baselines["speedup_over_flags"] += ", as in your flags"
    for key, heading in baselines.items():
        yield f"  {heading}:"
        for cache, speedup in traffic[key].items():
            server, dtype = ("stock vLLM", "fp8") if cache == "stock_fp8" else ("the plugin", cache)
            yield f"    {speedup:.2f}x  {server} with --kv-cache-dtype {dtype}"
    yield (
        f"  Requests that fit in the cache, at the mean length of {traffic['mean_length']:,} "
        "tokens and with no sharing:"
    )
    for dtype, count in traffic["requests_held"].items():
        yield f"    {count:5,}  with --kv-cache-dtype {dtype}"
    yield "`kvslice bench serve --trace` measures the speed-ups on your own GPU and CPU."
    yield from traffic["caveats"]
    yield ""
    yield "# This starts the plugin with your own flags. It does not choose a cache for you."
    if traffic["command_hides_secrets"]:
        yield f"# Put your own value back where this command says {secrets.HIDDEN}."
    yield traffic["command"]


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
