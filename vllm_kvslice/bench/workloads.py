"""What `kvslice bench serve` sends to a server."""

import random
from dataclasses import dataclass
from typing import Literal

# Ids that every vocabulary has. What the tokens say does not change a dense model's time.
_TOKEN_IDS = range(10, 250)


@dataclass(frozen=True)
class Workload:
    name: str
    description: str
    metric: Literal["first token", "per token", "total"]
    prompt_lengths: tuple[int, ...]
    output_tokens: int
    concurrency: int

    @property
    def longest(self) -> int:
        return max(self.prompt_lengths) + self.output_tokens

    def prompts(self, round_number: int) -> list[list[int]]:
        """The same for every variant, and new in each round, so the prefix cache never hits."""
        generator = random.Random(f"{self.name} {round_number}")
        return [generator.choices(_TOKEN_IDS, k=length) for length in self.prompt_lengths]


def workloads(long: int = 32768, short: int = 256, output: int = 128) -> dict[str, Workload]:
    """Every workload by name, for the given prompt and output lengths in tokens."""
    brief = max(output // 8, 1)
    # Two long prompts and two of a middle length arrive while short ones are decoding.
    half, eighth = max(long // 2, 1), max(long // 8, 1)
    mixed = (*[short] * 7, half, *[short] * 7, eighth) * 2
    every = (
        Workload("ttft", f"one prompt of {long:,} tokens", "first token", (long,), 1, 1),
        Workload("decode1", "decode, batch 1", "per token", (short,), output, 1),
        Workload("decode32", "decode, batch 32", "per token", (short,) * 32, output, 32),
        Workload("short", f"64 prompts of {short:,} tokens", "total", (short,) * 64, brief, 16),
        Workload("mixed", f"32 prompts of up to {max(mixed):,}", "total", mixed, 2 * brief, 8),
    )
    return {workload.name: workload for workload in every}
