"""`kvslice demo` serves a small model and asks it about a long document."""

import argparse
import json
import time
from dataclasses import asdict

from vllm_kvslice import settings
from vllm_kvslice.cli._output import Status, plain_console
from vllm_kvslice.cli._serving import add_vllm_arguments
from vllm_kvslice.evaluation import logbook
from vllm_kvslice.servers import variants
from vllm_kvslice.servers.server import serve

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DOCUMENT_TOKENS = 2600
# The document takes three steps of this budget, and the later two have a context to slice.
_ARGUMENTS = "--max-model-len 4096 --max-num-batched-tokens 1024 --max-num-seqs 4 --enforce-eager"
_DEVICE_ARGUMENTS = {
    "cpu": "--dtype float32",  # This is faster than bfloat16 on most CPUs.
    "cuda": "--gpu-memory-utilization 0.2 --kv-cache-memory-bytes 512M",
    "hpu": "",
}
_DEVICE_VARIABLES = {
    "cpu": {settings.STRATEGY: "pad"},
    "cuda": {settings.SLICE_ENABLED: "1"},
    "hpu": {settings.STRATEGY: "pad", "VLLM_SKIP_WARMUP": "true"},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=_MODEL, help="a chat model (default: %(default)s)")
    add_vllm_arguments(parser)


def run(args: argparse.Namespace) -> int:
    device = variants.best_device()
    variant = variants.plugin(device, variables=_DEVICE_VARIABLES[device])
    arguments = [*_ARGUMENTS.split(), *_DEVICE_ARGUMENTS[device].split(), *args.vllm]
    book = logbook.write(_DOCUMENT_TOKENS, depth=0.1, seed=0)
    messages = [
        {"role": "user", "content": f"{book.text}\n\n{book.question}"},
        {"role": "assistant", "content": book.answer_start},
    ]
    request = {
        "messages": messages,
        "continue_final_message": True,
        "add_generation_prompt": False,
        "max_tokens": 16,
        "stop": ["."],
        "temperature": 0,
    }

    with Status() as status, serve(args.model, arguments, variant.environment) as server:
        status.say(f"[1/3] Starting vllm serve with {args.model} on {device}")
        server.wait_until_ready(status.show)
        status.say("[2/3] Asking about a harbour's logbook")
        status.show("reading the document")
        start = time.perf_counter()
        reply = server.post("/v1/chat/completions", request)
        seconds = time.perf_counter() - start
        paths = server.paths()
        variant.check(paths)
        status.say("[3/3] Stopping the server")
        status.show("")

    answer = book.answer_start + reply["choices"][0]["message"]["content"]
    tokens = reply["usage"]["prompt_tokens"]
    if args.json:
        result = {"model": args.model, "device": device, "prompt_tokens": tokens}
        result |= {"question": book.question, "answer": answer, "expected": book.answer}
        print(json.dumps({**result, "seconds": seconds, "paths": asdict(paths)}, indent=2))
        return 0
    verdict = "right" if book.answer in answer else f"the document says {book.answer}"
    lines = [
        f"\nQuestion  {book.question} ({tokens:,} tokens with the document)",
        f"Answer    {answer} ({verdict}; {seconds:.1f} s)",
        *(f"Plugin    {line}" for line in paths.lines()),
    ]
    plain_console().print("\n".join(lines), soft_wrap=True)
    return 0
