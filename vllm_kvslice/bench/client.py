"""This module sends completion requests to a server, and times them.

It serialises every request in advance. vLLM's own benchmark client would encode each prompt while
the clock runs.
"""

import asyncio
import json
import resource
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass

import aiohttp

from vllm_kvslice.bench.workloads import Call
from vllm_kvslice.servers.server import Server, refusal, session
from vllm_kvslice.tools import interrupts
from vllm_kvslice.traces.trace import sessions_of

# An API server that receives hundreds of long prompts parses them all before it passes the first to
# the engine. So at most this many requests wait for their response headers at a time, which also
# keeps them in order.
_UNACCEPTED = 4


class RequestError(Exception):
    """The server refused a request, or did not give the tokens asked for."""


@dataclass(frozen=True)
class Timing:
    """These times are in seconds. The lists have one value for each completion."""

    to_first_token: list[float]
    to_last_token: list[float]
    total: float


def time_requests(server: Server, calls: Sequence[Call], concurrency: int) -> Timing:
    """Send the calls, with at most `concurrency` sessions in flight, and return their times.

    A call with an `arrival` is timed from when it is due, even if it must then wait for another
    session to end. No turn of a session is due before the previous turn has ended.
    """
    url, sessions = f"{server.url}/v1/completions", sessions_of(calls)
    bodies = [_body(server.model_name, call) for call in calls]
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    # Each request needs a socket, so raise the limit on open files if the system allows it.
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    async def send_all() -> Timing:
        slots, unaccepted = asyncio.Semaphore(concurrency), asyncio.Semaphore(_UNACCEPTED)
        timed: dict[int, list[tuple[float, float]]] = {}

        async def send(index: int, sent: float) -> None:
            call = calls[index]
            try:
                async with AsyncExitStack() as stack:
                    async with unaccepted:
                        request = client.post(url, data=bodies[index])
                        response = await stack.enter_async_context(request)
                    times = await _read(response, call.output_tokens * call.samples)
            except (RequestError, aiohttp.ClientError) as error:
                size = f"{len(call.prompt)} + {call.output_tokens} tokens"
                cause = f"{error}, for {size}" + (call.source and f" ({call.source})")
                raise RequestError(cause) from None
            timed[index] = [(first - sent, last - sent) for first, last in times]

        async def until_due(call: Call, earliest: float) -> float | None:
            if call.arrival is None:
                return None
            due = max(start + call.arrival, earliest + call.delay)
            await asyncio.sleep(due - time.perf_counter())
            return due

        async def send_turns(turns: Sequence[int]) -> None:
            due = await until_due(calls[turns[0]], start)
            async with slots:
                await send(turns[0], due or time.perf_counter())
                for index in turns[1:]:
                    due = await until_due(calls[index], time.perf_counter())
                    await send(index, due or time.perf_counter())

        async with session() as client:
            start = time.perf_counter()
            tasks = [asyncio.create_task(send_turns(turns)) for turns in sessions]
            try:
                await asyncio.gather(*tasks)
                total = time.perf_counter() - start
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
        times = [pair for index in sorted(timed) for pair in timed[index]]
        return Timing([first for first, _ in times], [last for _, last in times], total)

    return interrupts.run_async(send_all)


def _body(model: str, call: Call) -> bytes:
    body = {
        "model": model,
        "prompt": call.prompt,
        "max_tokens": call.output_tokens,
        "ignore_eos": True,
        "n": call.samples,
        # vLLM refuses several samples at a temperature of 0.
        "temperature": 0 if call.samples == 1 else 1,
        # These three override the model's generation_config.json.
        "top_p": 1,
        "top_k": 0,
        "repetition_penalty": 1,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if call.salt:
        body["cache_salt"] = call.salt
    return json.dumps(body, separators=(",", ":")).encode()


async def _read(response: aiohttp.ClientResponse, tokens: int) -> list[tuple[float, float]]:
    """Return the times at which each sample's first and last token arrived."""
    if not response.ok:
        raise RequestError(refusal(await response.text()))
    first: dict[int, float] = {}
    last: dict[int, float] = {}
    received = 0
    async for line in response.content:
        if not line.startswith(b"data: {"):
            continue
        now, event = time.perf_counter(), json.loads(line.removeprefix(b"data: "))
        if "error" in event:
            raise RequestError(event["error"]["message"])
        for choice in event["choices"]:
            first.setdefault(choice["index"], now)
            last[choice["index"]] = now
        if event.get("usage"):
            received = event["usage"]["completion_tokens"]
    if received != tokens:
        raise RequestError(f"{received} tokens came back, not {tokens}")
    return [(first[index], last[index]) for index in sorted(first)]
