"""This module finds from a server's metrics which of the plugin's paths ran.

The server's log is quoted in reports, but no result is derived from it.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from vllm_kvslice import log, metrics
from vllm_kvslice.servers.counters import Counters


@dataclass(frozen=True)
class Paths:
    active: str | None  # the device and the set-up, if the plugin is in use
    notes: Sequence[str] = ()  # the plugin's log lines
    options: Sequence[str] = ()  # the paths that are switched on, besides the write
    ran: Sequence[str] = ()  # the paths that served requests
    # This counts the query tokens that each attention path served.
    tokens: Mapping[str, int] = field(default_factory=dict)
    # This counts the query tokens that were left to vLLM, by reason.
    stock_reasons: Mapping[str, int] = field(default_factory=dict)
    kv_tokens: Mapping[str, int] = field(default_factory=dict)  # keys attended to, and keys read

    @classmethod
    def from_counters(cls, counters: Counters, log_text: str = "") -> "Paths":
        info, announced = counters.info(metrics.INFO), counters.info(metrics.ACTIVE)
        active = None if announced is None else "{device}: {setup}".format(**announced)
        logged = dict.fromkeys(re.findall(re.escape(log.PREFIX) + r"([^\n\x1b]*)", log_text))
        notes = tuple(line for line in logged if line != f"active on {active}")
        if info is None:
            return cls(None, notes)
        tokens = counters.by(metrics.ATTENTION_TOKENS, "path")
        keys = counters.by(metrics.KV_TOKENS, "kind")
        # The write and its fusion serve every token of the layers that have them.
        in_layers = counters.by(metrics.LAYERS, "path", reason="") if tokens else {}
        ran = {
            "write": "write" in in_layers,
            "fusion": "fusion" in in_layers,
            metrics.DECODE: metrics.DECODE in tokens,
            "share": 0 < keys.get("read", 0) < keys.get("attended", 0),
            metrics.SLICE: metrics.SLICE in tokens,
        }
        return cls(
            active,
            notes,
            tuple(filter(None, info["options"].split(","))),
            tuple(name for name, has_run in ran.items() if has_run),
            tokens,
            counters.by(metrics.ATTENTION_TOKENS, "reason", path=metrics.STOCK),
            keys,
        )

    @property
    def idle(self) -> list[str]:
        """Return the options that are on but served no request."""
        return [name for name in self.options if name not in self.ran]

    def lines(self) -> list[str]:
        lines = [f"active on {self.active}" if self.active else "the plugin was not active"]
        if self.tokens:
            reasons = f" (stock: {_counts(self.stock_reasons)})" if self.stock_reasons else ""
            lines.append(f"query tokens by path: {_counts(self.tokens)}{reasons}")
        if "share" in self.ran:
            lines.append(f"keys in decodes: {_counts(self.kv_tokens)}")
        return [*lines, *self.notes]


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items())
