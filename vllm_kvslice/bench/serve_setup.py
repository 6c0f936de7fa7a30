"""This module chooses and checks the flags that `kvslice bench serve` starts its servers with."""

import re
from collections.abc import Sequence

from vllm_kvslice import settings
from vllm_kvslice.bench.replay import Replay
from vllm_kvslice.bench.workloads import Workload
from vllm_kvslice.errors import UserError
from vllm_kvslice.servers import server_arguments
from vllm_kvslice.servers.server import Server
from vllm_kvslice.servers.server_arguments import values
from vllm_kvslice.servers.variants import Variant

CACHE_BYTES = "--kv-cache-memory-bytes"

_LENGTH = "--max-model-len"  # Our flag overrides a value in a --config file.
_CACHE_BLOCKS = "--num-gpu-blocks-override"
_CACHE_SIZES = (CACHE_BYTES, _CACHE_BLOCKS, "--gpu-memory-utilization")
_TOO_LONG = re.compile(r"[Ee]rror.*(?:max_model_len|max seq len)")
_AVAILABLE = re.compile(r"Available KV cache memory: ([\d.]+) GiB")


def check(variants: Sequence[Variant], shared: Sequence[str], traces: Sequence[Replay]) -> None:
    """Refuse at once what would otherwise fail or mislead after some servers have run."""
    if any(variant.arguments for variant in variants) and values(shared, _CACHE_BLOCKS):
        raise UserError(
            f"variants with flags get the same bytes of cache, so give --vllm {CACHE_BYTES} "
            f"in place of {_CACHE_BLOCKS}"
        )
    for variant in variants:
        server_arguments.check_flags(variant.arguments, f"variant '{variant.name}':")
        for flag in _CACHE_SIZES:
            if values(variant.arguments, flag):
                raise UserError(
                    f"variant '{variant.name}': {flag} is refused, because all variants get the "
                    f"same bytes of cache. Set them with --vllm {CACHE_BYTES}"
                )
        lengths = values([*shared, *variant.arguments], _LENGTH, in_config=False)
        limit = settings.parse_number(lengths[-1]) if lengths else None
        for trace in traces:
            if limit and limit > 0 and not trace.has_text:
                trace.check_length(limit)
    for trace in traces:
        if trace.has_text and values(shared, "--skip-tokenizer-init"):
            raise UserError(
                f"{trace.trace.path} holds text, which needs the model's tokenizer: "
                "leave out --skip-tokenizer-init"
            )


def for_workloads(workloads: Sequence[Workload]) -> list[str]:
    # Only a server can count the tokens of a text prompt. So if there is any, vLLM picks the
    # longest --max-model-len that fits.
    has_text = any(isinstance(each, Replay) and each.has_text for each in workloads)
    length = "auto" if has_text else str(max(each.longest for each in workloads))
    # Only a request's first and last token are timed, so the server need send no others.
    interval = max(each.output_tokens for each in workloads)
    return [_LENGTH, length, "--stream-interval", str(interval)]


def for_one_gpu(servers: int) -> list[str]:
    """Fix the cache's size, because vLLM's own sizing would count the other servers' memory."""
    import torch

    share = torch.cuda.get_device_properties(0).total_memory // servers
    return ["--gpu-memory-utilization", f"{0.8 / servers:.3f}", CACHE_BYTES, str(share // 3)]


def blame_trace(error: UserError, arguments: Sequence[str], traces: Sequence[Replay]) -> UserError:
    """Name the trace's line if vLLM refused a --max-model-len that we took from it."""
    ours, *users = values(arguments, _LENGTH, in_config=False)
    for trace in traces:
        if not users and str(trace.longest) == ours and _TOO_LONG.search(str(error)):
            return UserError(
                f"{trace.longest_request()}, more than the model or its cache takes. "
                f"--max-length N leaves out such requests. {error}"
            )
    return error


def cache_bytes(server: Server) -> int:
    """Return the bytes on each device that a server chose for its cache."""
    size = server.counters().cache_config("kv_cache_memory_bytes")
    if size.isdigit():  # The CPU platform sets it.
        return int(size)
    found = [float(match[1]) for match in map(_AVAILABLE.search, server.log_lines()) if match]
    if not found:
        raise UserError(f"vLLM did not log the size of its cache: give --vllm {CACHE_BYTES}")
    return int(min(found) * 2**30)
