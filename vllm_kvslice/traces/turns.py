"""This module completes the turns of a session that refer to an earlier turn."""

import math
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import replace

from vllm_kvslice.traces.fields import MAX_TOKENS, LineError
from vllm_kvslice.traces.lines import Request, chained


class Histories:
    """This keeps each session's last turn, because AIPerf records only what a turn adds."""

    def __init__(self) -> None:
        self._last: dict[str | None, Request] = {}
        # This maps a partial block's id to the session that keeps that id.
        self._filled_by: dict[int, str | None] = {}

    def complete(self, turn: Request) -> Request:
        """Give a turn with a `delay` its time and its whole prompt."""
        previous = self._last.get(turn.session)
        if previous is None or turn.delay is None:
            turn = replace(turn, delay=None)
        else:
            if not (turn.text or turn.tokens or _repeats(turn, previous)):
                turn = self._appended(turn, previous)
            if turn.time is not None:  # A turn's own timestamp overrides its delay.
                turn = replace(turn, delay=None)
            elif previous.time is not None:
                turn = replace(turn, time=previous.time + (turn.delay or 0))
        self._last[turn.session] = turn
        return turn

    def _appended(self, turn: Request, previous: Request) -> Request:
        """Put the previous prompt and its answer first. No other session has that answer."""
        if previous.text or previous.tokens:
            raise LineError("a turn with a 'delay' and 'hash_ids' cannot follow a logged request")
        if (length := previous.length + turn.prompt_tokens) > MAX_TOKENS:
            raise LineError(f"with its earlier turns, the prompt has over {MAX_TOKENS:,} tokens")
        ids = array("q", previous.block_ids)
        # Sessions that share a prompt fill its partial block with different answers, so only the
        # first of them keeps that block's id.
        is_partial = previous.prompt_tokens % previous.block_tokens
        if is_partial and self._filled_by.setdefault(ids[-1], turn.session) != turn.session:
            ids.pop()
        added = math.ceil(length / previous.block_tokens) - len(ids)
        ids.extend(chained(range(added), turn.line))
        return replace(turn, prompt_tokens=length, block_ids=ids)


def _repeats(turn: Request, previous: Request) -> bool:
    """Tell whether the turn already begins with every full block of the previous prompt."""
    full = previous.prompt_tokens // previous.block_tokens
    return full > 0 and turn.block_ids[:full] == previous.block_ids[:full]


def linked(requests: Iterable[Request]) -> Iterator[Request]:
    """Put each request into the session of its `parent`. They must come in the order of time."""
    roots: dict[str | None, str | None] = {}
    for request in requests:
        if request.parent is not None:
            roots[request.session] = roots.get(request.parent, request.parent)
            request = replace(request, session=roots[request.session])
        yield request
