"""Timed requests, through the client that `vllm bench serve` uses."""

import asyncio
import sys
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass

import aiohttp

with redirect_stdout(sys.stderr):  # vLLM's logger binds to stdout, which is for results
    from vllm.benchmarks.lib.endpoint_request_func import (
        AIOHTTP_TIMEOUT,
        RequestFuncInput,
        async_request_openai_completions,
    )


class RequestError(Exception):
    """The server refused a request, or did not give the tokens asked for."""


@dataclass(frozen=True)
class Timing:
    """Seconds: one value for each request, and the whole from first send to last token."""

    to_first_token: list[float]
    to_last_token: list[float]
    total: float


def time_requests(
    url: str, model: str, prompts: Sequence[list[int]], output_tokens: int, concurrency: int
) -> Timing:
    async def send_all() -> Timing:
        slots = asyncio.Semaphore(concurrency)
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(connector=connector, timeout=AIOHTTP_TIMEOUT) as session:
            start = time.perf_counter()
            results = await asyncio.gather(*(send(each, session, slots) for each in prompts))
            total = time.perf_counter() - start
        return Timing([first for first, _ in results], [last for _, last in results], total)

    async def send(
        prompt: list[int], session: aiohttp.ClientSession, slots: asyncio.Semaphore
    ) -> tuple[float, float]:
        request = RequestFuncInput(
            prompt=prompt,
            api_url=f"{url}/v1/completions",
            prompt_len=len(prompt),
            output_len=output_tokens,
            model=model,
            ignore_eos=True,
            extra_body={"temperature": 0},
        )
        async with slots:
            result = await async_request_openai_completions(request, session)
        if not result.success:
            reason = result.error.strip().rpartition("\n")[2]
            raise RequestError(f"{reason}, for {len(prompt)} + {output_tokens} tokens")
        if result.output_tokens != output_tokens:
            raise RequestError(f"{result.output_tokens} tokens came back, not {output_tokens}")
        return result.ttft, result.latency

    return asyncio.run(send_all())
