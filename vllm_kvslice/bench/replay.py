"""This module turns a trace into a workload of `kvslice bench serve`."""

import hashlib
import math
import random
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from typing import Any

from vllm_kvslice.bench.workloads import (
    TOKEN_IDS,
    WARM_UP_OUTPUT_TOKENS,
    WARM_UP_PROMPT_TOKENS,
    Call,
    Workload,
)
from vllm_kvslice.errors import UserError
from vllm_kvslice.servers.server import Refused, Server
from vllm_kvslice.traces.lines import Request
from vllm_kvslice.traces.trace import Trace

_BYTE_TO_TOKEN = bytes(TOKEN_IDS[byte % len(TOKEN_IDS)] for byte in range(256))
# A block's serial number takes this many tokens, which is enough for the largest trace.
_ID_DIGITS = 4
_TIMED_WARM_UP_REQUESTS = 32


@dataclass(frozen=True)
class Replay(Workload):
    trace: Trace = field(kw_only=True, repr=False)

    @classmethod
    def of(cls, name: str, trace: Trace) -> "Replay":
        requests, concurrency = trace.requests, trace.options.concurrency
        outputs = tuple(each.output_tokens for each in requests)
        return cls(
            name,
            _description(trace),
            "total" if concurrency else "latency",  # Timestamps fix the total time.
            tuple(each.prompt_tokens for each in requests),
            max(outputs),
            concurrency or len(requests),
            outputs,
            trace=trace,
        )

    @property
    def has_text(self) -> bool:
        """Tell whether some prompts are still text, whose lengths only `tokenized` finds."""
        return any(each.text for each in self.trace.requests)

    @property
    def sample_counts(self) -> tuple[int, ...]:
        return tuple(each.samples for each in self.trace.requests)

    @property
    def hit_rate(self) -> float:
        return self.trace.hit_rate()

    @property
    def cache_tokens(self) -> int:
        return self.trace.cache_tokens(self.concurrency)

    def arrivals(self) -> list[float] | None:
        return self.trace.arrivals()

    def calls(self, round_number: int) -> list[Call]:
        calls = []
        for call, request in zip(super().calls(round_number), self.trace.requests, strict=True):
            # A logged prompt is the same in every round, so only a new salt makes the cache cold.
            seed = ascii((self.name, round_number, request.salt))
            salt, source = hashlib.sha256(seed.encode()).hexdigest(), self.trace.where(request)
            calls.append(Call(*call[:4], request.delay or 0, request.session, salt, source))
        return calls

    def prompts(self, round_number: int) -> list[list[int]]:
        generator = random.Random(f"{self.name} {round_number}")
        first_number = generator.randrange(len(TOKEN_IDS) ** _ID_DIGITS)
        blocks: dict[int, bytes] = {}

        def block(key: int, size: int) -> bytes:
            if key not in blocks:
                # A block starts with its serial number, so that no two ids share a cache block.
                number, base = first_number + len(blocks), len(TOKEN_IDS)
                digits = bytes(number // base**place % base for place in range(_ID_DIGITS))
                blocks[key] = (digits + generator.randbytes(size))[:size].translate(_BYTE_TO_TOKEN)
            return blocks[key]

        def prompt(request: Request) -> list[int]:
            parts = (block(key, request.block_tokens)[:size] for key, size in request.blocks())
            return list(request.tokens or b"".join(parts))

        return [prompt(each) for each in self.trace.requests]

    def warm_up(self) -> Workload:
        """Return one batch of random prompts on a shared prefix, and a long one that joins it."""
        count = self.trace.options.concurrency or _TIMED_WARM_UP_REQUESTS
        batch = self.trace.requests[:count]
        scale = min(1, WARM_UP_PROMPT_TOKENS / sum(each.prompt_tokens for each in batch))
        longest = max(self.trace.requests, key=lambda each: each.prompt_tokens)
        prompts = [math.ceil(each.prompt_tokens * scale) for each in batch]
        prompts.append(min(longest.prompt_tokens, WARM_UP_PROMPT_TOKENS))
        # The batch ends a few requests at a time, so that the server sees several batch sizes.
        limits = [2 + index % WARM_UP_OUTPUT_TOKENS for index in range(len(batch))]
        outputs = [min(r.output_tokens, limit) for r, limit in zip(batch, limits, strict=True)]
        outputs.append(min(longest.output_tokens, WARM_UP_OUTPUT_TOKENS))
        return Workload(
            self.name,
            self.description,
            "total",
            tuple(prompts),
            max(outputs),
            len(batch),
            tuple(outputs),
            (min(prompts) * 3 // 4,),
            samples=min(max(self.sample_counts), 2),  # Several samples use another sampler.
        )

    def describe(self) -> dict[str, Any]:
        """Return only counts and lengths, because a report must never hold a prompt."""
        trace = {
            "file": self.trace.path.name,
            "options": asdict(self.trace.options),
            "requests": len(self.trace.requests),
            "sessions": len(self.trace.sessions()),
            "too_long": self.trace.too_long,
            "ideal_hit_rate": self.hit_rate,
        }
        return super().describe() | {"trace": trace}

    def longest_request(self) -> str:
        request = max(self.trace.requests, key=lambda each: each.length)
        size = f"{request.prompt_tokens:,} + {request.output_tokens:,} tokens"
        return f"{self.trace.where(request)} has {size}"

    def check_length(self, limit: int) -> None:
        if count := sum(each.length > limit for each in self.trace.requests):
            raise UserError(
                f"{self.longest_request()}, but the server takes {limit:,}. Raise --vllm "
                f"--max-model-len, or give --max-length {limit} to leave out the {count:,} "
                f"of {len(self.trace.requests):,} requests that are too long"
            )

    def tokenized(self, server: Server, show: Callable[[str], object]) -> "Replay":
        """Tokenize the text once and before any timing, so that all servers get the same tokens."""
        requests = list(self.trace.requests)
        for index, request in enumerate(requests):
            if request.text:
                show(f"{self.name}: tokenizing request {index + 1:,} of {len(requests):,}")
                try:
                    tokens = server.post("/tokenize", request.text, is_private=True)["tokens"]
                except Refused as refusal:
                    raise self._untokenized(request, str(refusal)) from None
                if not tokens:
                    raise self._untokenized(request, "")
                requests[index] = request.with_tokens(tokens)
        return self.of(self.name, self.trace.with_requests(requests))

    def _untokenized(self, request: Request, reason: str) -> UserError:
        """Build an error without the server's reason or log, since both may quote the prompt."""
        if "prompt" in (request.text or ()):
            what = "'prompt'. Text needs a model with a tokenizer"
        elif "provide a chat template" in reason:
            what = "'messages', as the model has no chat template. Give --vllm --chat-template FILE"
        else:
            what = (
                "'messages' and 'tools'. They must fit OpenAI's API and the model's chat template"
            )
        return UserError(f"{self.trace.where(request)}: the server could not tokenize {what}")


def _description(trace: Trace) -> str:
    count, sessions = len(trace.requests), len(trace.sessions())
    about = f"{count:,} requests of {trace.path.name}"
    about += f" in {sessions:,} sessions" if sessions < count else ""
    if arrivals := trace.arrivals():
        return f"{about}, by their timestamps over {timedelta(seconds=math.ceil(arrivals[-1]))}"
    return f"{about}, {min(trace.options.concurrency or 0, sessions):,} in flight"
