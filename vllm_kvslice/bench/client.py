"""Timed completions. vLLM's own client would encode each prompt while the clock runs."""

import asyncio
import json
import resource
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass

import aiohttp

from vllm_kvslice.servers.server import refusal, session

# An API server that is handed hundreds of long prompts parses them all before it passes the first
# to the engine. So only this many are on their way at a time, which also keeps them in order.
_UNACCEPTED = 4


class RequestError(Exception):
    """The server refused a request, or did not give the tokens asked for."""


@dataclass(frozen=True)
class Timing:
    """Seconds: one value for each completion, and the whole from first send to last token."""

    to_first_token: list[float]
    to_last_token: list[float]
    total: float


def time_requests(
    url: str,
    model: str,
    prompts: Sequence[list[int]],
    output_tokens: int | Sequence[int],
    concurrency: int,
    samples: int | Sequence[int] = 1,
    arrivals: Sequence[float] | None = None,
    *,
    sessions: Sequence[Sequence[int]] | None = None,
    salts: Sequence[str] | None = None,
    sources: Sequence[str] | None = None,
) -> Timing:
    """With `arrivals`, a request is timed from when it was due, even if it had to wait for a slot.

    A session keeps one slot for all its turns, and no turn is due before the last has ended.
    """
    count = len(prompts)
    outputs = [output_tokens] * count if isinstance(output_tokens, int) else output_tokens
    draws = [samples] * count if isinstance(samples, int) else samples
    requests = zip(prompts, outputs, draws, salts or [""] * count, strict=True)
    bodies = [_body(model, *each) for each in requests]
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):  # each request holds a socket, and names any shortage
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    async def send_all() -> Timing:
        slots, unaccepted = asyncio.Semaphore(concurrency), asyncio.Semaphore(_UNACCEPTED)
        timed: dict[int, list[tuple[float, float]]] = {}

        async def send(index: int, sent: float) -> None:
            try:
                async with AsyncExitStack() as stack:
                    async with unaccepted:
                        request = client.post(f"{url}/v1/completions", data=bodies[index])
                        response = await stack.enter_async_context(request)
                    times = await _read(response, outputs[index] * draws[index])
            except (RequestError, aiohttp.ClientError) as error:
                size = f"{len(prompts[index])} + {outputs[index]} tokens"
                source = f" ({sources[index]})" if sources else ""
                raise RequestError(f"{error}, for {size}{source}") from None
            timed[index] = [(first - sent, last - sent) for first, last in times]

        async def until_due(index: int, earliest: float) -> float | None:
            if not arrivals:
                return None
            due = max(start + arrivals[index], earliest)
            await asyncio.sleep(due - time.perf_counter())
            return due

        async def send_turns(turns: Sequence[int]) -> None:
            due = await until_due(turns[0], start)
            async with slots:
                await send(turns[0], due or time.perf_counter())
                for index in turns[1:]:
                    due = await until_due(index, time.perf_counter())
                    await send(index, due or time.perf_counter())

        async with session() as client:
            start = time.perf_counter()
            every = sessions or [[index] for index in range(count)]
            tasks = [asyncio.create_task(send_turns(turns)) for turns in every]
            try:
                await asyncio.gather(*tasks)
                total = time.perf_counter() - start
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
        times = [pair for index in range(count) for pair in timed[index]]
        return Timing([first for first, _ in times], [last for _, last in times], total)

    return asyncio.run(send_all())


def _body(model: str, prompt: list[int], output_tokens: int, samples: int, salt: str) -> bytes:
    body = {
        "model": model,
        "prompt": prompt,
        "max_tokens": output_tokens,
        "ignore_eos": True,
        "n": samples,
        "temperature": 0 if samples == 1 else 1,  # vLLM draws one greedy sample only
        # These three override the model's generation_config.json.
        "top_p": 1,
        "top_k": 0,
        "repetition_penalty": 1,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if salt:
        body["cache_salt"] = salt
    return json.dumps(body, separators=(",", ":")).encode()


async def _read(response: aiohttp.ClientResponse, tokens: int) -> list[tuple[float, float]]:
    """When the first and the last token of each sample came."""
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
