"""Which of the plugin's paths a server ran. Its counters decide, and its log adds the reasons."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from vllm_kvslice import log, metrics
from vllm_kvslice.tools.counters import Counters

# Fusion is settled when the model is compiled and then serves every token, so it has no counter.
_FUSED = re.compile(r"the write is fused in [1-9]")
_OTHER_BACKEND = "other_backend"


@dataclass(frozen=True)
class Paths:
    active: str | None  # the device and the set-up, if the plugin is in use
    first_slice: str | None  # the first sliced prefill, if a request was sliced
    notes: tuple[str, ...]  # the plugin's other log lines
    options: Sequence[str] = ()  # the paths that are switched on, besides the write
    ran: Sequence[str] = ()  # the paths that served requests
    tokens: Mapping[str, int] = field(default_factory=dict)  # query tokens, by attention path
    stock_reasons: Mapping[str, int] = field(default_factory=dict)  # why vLLM's attention had some
    kv_tokens: Mapping[str, int] = field(default_factory=dict)  # keys attended to, and keys read

    @classmethod
    def from_log(cls, text: str) -> "Paths":
        """For an engine that serves no `/metrics`."""
        said = dict.fromkeys(re.findall(re.escape(log.PREFIX) + r"([^\n\x1b]*)", text))

        def first(start: str) -> str | None:
            return next((line.removeprefix(start) for line in said if line.startswith(start)), None)

        notes = (line for line in said if not line.startswith((log.ACTIVE, log.FIRST_SLICE)))
        return cls(first(log.ACTIVE), first(log.FIRST_SLICE), tuple(notes))

    @classmethod
    def from_counters(cls, counters: Counters, log_text: str = "") -> "Paths":
        said, info = cls.from_log(log_text), counters.info(metrics.INFO)
        if info is None:
            return cls(None, None, said.notes)
        tokens = counters.by(metrics.ATTENTION_TOKENS, "path")
        reasons = counters.by(metrics.ATTENTION_TOKENS, "reason", path=metrics.STOCK)
        keys = counters.by(metrics.KV_TOKENS, "kind")
        # The plugin is loaded, but vLLM may have given every layer a backend that is not ours.
        is_bypassed = _OTHER_BACKEND in reasons or any(n.startswith("inactive") for n in said.notes)
        active = said.active or (None if is_bypassed else info["device"])
        ran = {
            "write": tokens and active and info["device"] == "cuda",
            "fusion": tokens and any(map(_FUSED.match, said.notes)),
            metrics.DECODE: metrics.DECODE in tokens,
            "share": 0 < keys.get("read", 0) < keys.get("attended", 0),
            metrics.SLICE: metrics.SLICE in tokens,
        }
        return cls(
            active,
            (said.first_slice or "see the counters") if metrics.SLICE in tokens else None,
            said.notes,
            tuple(filter(None, info["options"].split(","))),
            tuple(name for name, has_run in ran.items() if has_run),
            tokens,
            reasons,
            keys,
        )

    @property
    def idle(self) -> list[str]:
        """The options that are on, and yet served no request."""
        return [name for name in self.options if name not in self.ran]

    def lines(self) -> list[str]:
        lines = [
            f"active on {self.active}" if self.active else "the plugin was not active",
            f"sliced: {self.first_slice}" if self.first_slice else "no prefill was sliced",
        ]
        if self.tokens:
            reasons = f" (stock: {_counts(self.stock_reasons)})" if self.stock_reasons else ""
            lines.append(f"query tokens by path: {_counts(self.tokens)}{reasons}")
        if "share" in self.ran:
            lines.append(f"keys in decodes: {_counts(self.kv_tokens)}")
        return [*lines, *self.notes]


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items())
