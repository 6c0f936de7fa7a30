"""This module warns when warm-up has too many buckets, and suggests variables that make fewer.

It does not import torch.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from vllm_kvslice import log
from vllm_kvslice.settings import GaudiMode, Settings, SettingsError, bucket_variable
from vllm_kvslice.slicing.buckets import Ladder, ceil_div
from vllm_kvslice.slicing.strategies import server_ladder, server_strategy

RISKY_BUCKETS = 300  # Warm-up has been reported to run out of memory at about this many.
_TARGET = 200  # This leaves room for the decode buckets, which warm-up compiles too.
_FIRST_CONTEXT_STEP = 4096  # tokens
_QUERY_STEPS = 8


@dataclass(frozen=True)
class Advice:
    buckets: int
    variables: dict[str, int]  # This is empty if no coarser bucket step gives fewer buckets.
    fewer: int

    def __str__(self) -> str:
        risk = (
            f"Warm-up compiles {self.buckets} prefill buckets, and it has been reported to run out "
            f"of memory at about {RISKY_BUCKETS}."
        )
        if not self.variables:
            return f"{risk} Lower {bucket_variable('bs', 'max')} or --max-model-len."
        given = " ".join(f"{name}={value}" for name, value in self.variables.items())
        return f"{risk} These variables reduce that to {self.fewer}, with more padding: {given}"


def warn(settings: Settings, mode: GaudiMode, block_size: int, tokens: int, length: int) -> None:
    """Log a warning if warm-up will compile too many buckets.

    We compute the buckets ourselves, because vllm-gaudi makes and compiles them in a single call.
    """
    with suppress(SettingsError):  # vllm-gaudi reports invalid settings itself.
        ladder = server_ladder(
            settings, server_strategy(settings, mode), block_size, tokens, length
        )
        if advice := advise(settings, mode, ladder):
            log.warning_once(str(advice))


def advise(settings: Settings, mode: GaudiMode, ladder: Ladder) -> Advice | None:
    """Return the finest bucket steps that reach the target count, or those that come closest."""
    count, strategy = len(ladder.buckets), ladder.query_range.strategy
    if count < RISKY_BUCKETS or not mode.bucketing or mode.bucket_file or mode.merged_prefill:
        return None
    best = Advice(count, {}, count)
    limits = ladder.block_size, ladder.max_num_batched_tokens, ladder.max_model_len
    for query, context in _coarser(ladder):
        changed = replace(
            settings,
            query_buckets=replace(settings.query_buckets, **query),
            context_buckets=replace(settings.context_buckets, **context),
        )
        fewer = len(server_ladder(changed, strategy, *limits).buckets)
        if fewer < best.fewer:
            variables = {bucket_variable("query", name): value for name, value in query.items()}
            variables |= {bucket_variable("ctx", name): value for name, value in context.items()}
            best = Advice(count, variables, fewer)
        if fewer <= _TARGET:
            break
    return best


def _coarser(ladder: Ladder) -> Iterator[tuple[dict[str, int], dict[str, int]]]:
    """Yield ever larger bucket steps, first for the context and then for the query.

    No step is finer than the current one.
    """
    queries, contexts, block = ladder.query_range, ladder.context_range, ladder.block_size
    longest = min(queries.max, ladder.max_model_len)
    query_step = min(ceil_div(longest, _QUERY_STEPS * block) * block, longest)
    context_step = max(_FIRST_CONTEXT_STEP // block, 1)
    while True:
        query = {
            name: query_step for name in ("min", "step") if getattr(queries, name) < query_step
        }
        yield query, {"step": context_step} if contexts.step < context_step else {}
        if context_step < contexts.max:
            context_step *= 2
        elif 2 * query_step <= longest:
            query_step *= 2
        else:
            return
