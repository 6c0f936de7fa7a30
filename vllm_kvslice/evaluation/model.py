"""This module presents our server to lm-eval as a model.

lm-eval's own client would drop the logprobs.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

from lm_eval.api.model import LM

from vllm_kvslice.evaluation.logprobs import TOP, Token, tokens_of
from vllm_kvslice.servers.server import Server

_MAX_TOKENS = 256  # lm-eval's default


class ServedModel(LM):
    """This decodes greedily. It sends text, so a prompt that is too long is refused, not cut."""

    def __init__(
        self, server: Server, concurrency: int, salt: str | None, show: Callable[[str], object]
    ) -> None:
        super().__init__()
        self.tokens: dict[int, list[Token]] = {}  # by question
        self._server, self._concurrency, self._salt, self._show = server, concurrency, salt, show

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        pool = ThreadPoolExecutor(self._concurrency)
        try:
            replies = [pool.submit(self._complete, each.doc_id, *each.args) for each in requests]
            for count, reply in enumerate(as_completed(replies), 1):
                reply.result()  # The first failure ends the run.
                self._show(f"{count} of {len(replies)} answers")
            return [reply.result() for reply in replies]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _complete(self, question: int, prompt: str, options: Mapping[str, Any]) -> str:
        body = {
            "prompt": prompt,
            "max_tokens": options.get("max_gen_toks", _MAX_TOKENS),
            "stop": options["until"],
            "temperature": 0,
            "logprobs": TOP,
            "return_tokens_as_token_ids": True,
            "cache_salt": self._salt,
        }
        (choice,) = self._server.post("/v1/completions", body)["choices"]
        self.tokens[question] = tokens_of(choice.get("logprobs"))
        return choice["text"]

    def loglikelihood(self, requests: Sequence[Any]) -> list[Any]:
        raise NotImplementedError("kvslice eval runs only tasks that generate text")

    loglikelihood_rolling = loglikelihood
