"""Divides each step among the paths, for one kind of layer in one of vLLM's metadata builders."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from vllm_kvslice import log, metrics
from vllm_kvslice.backends.cuda import paths
from vllm_kvslice.backends.cuda.paths.decode import DECODE, MAX_QUERY_LEN
from vllm_kvslice.backends.cuda.paths.slice import SLICE
from vllm_kvslice.backends.cuda.route import Feature, Path, Reason, Route
from vllm_kvslice.backends.cuda.step import Planner, Step


class Claim(NamedTuple):
    path: Path | None  # None for requests that are left to vLLM
    rows: range


class Router:
    def __init__(
        self,
        route: Route,
        features: Sequence[Feature],  # those that only the builder can see
        block_size: int,
        device: torch.device,
        key: Hashable,  # the same in the builders of all micro-batches
    ) -> None:
        self.route, self.key = route, key
        self.planners: dict[Path, Planner] = {}
        self.refusals: dict[Path, Reason] = {}
        for path in paths.ATTENTION:
            verdict = route.verdicts[path.name]
            if not verdict.active:
                self.refusals[path] = Reason(verdict.label, verdict.reason)
                continue
            reason = path.unsupported(features)
            if reason is None:
                planner = path.planner(route, block_size, device)
                reason = planner.self_check()
            if reason is None:
                self.planners[path] = planner
            else:
                self.refusals[path] = reason
                log.warning_once(f"{path.title} is inactive in some layers because {reason.text}")

    def divide(self, step: Step, features: Sequence[Feature] = ()) -> list[Claim]:
        """Every row in one claim, in the batch's order. Earlier paths choose first."""
        claims = [Claim(None, step.rows)]
        for path, planner in self.planners.items():
            if features and path.unsupported(features):
                continue
            offered, claims = claims, []
            for claim in offered:
                start, stop = claim.rows.start, claim.rows.stop
                for rows in () if claim.path else planner.claim(step, claim.rows):
                    if start < rows.start:
                        claims.append(Claim(None, range(start, rows.start)))
                    claims.append(Claim(path, rows))
                    start = rows.stop
                if start < stop:
                    claims.append(Claim(claim.path, range(start, stop)))
        return claims

    def count(self, step: Step, claims: Sequence[Claim], features: Sequence[Feature]) -> None:
        for path, rows in claims:
            if path:
                metrics.count(path.name, step.real_tokens(rows), layers=self.key)
                continue
            for concerned, row, tokens in self._left_over(step, rows):
                reason = self._why_not(concerned, step, row, features)
                metrics.count(metrics.STOCK, tokens, reason.label, layers=self.key)

    def _left_over(self, step: Step, rows: range) -> list[tuple[Path, int, int]]:
        """For requests that are left to vLLM: the path to ask why, a row, and its tokens.

        Decodes are many and alike, so one row stands for them all.
        """
        if step.whole.max_query_len <= MAX_QUERY_LEN:
            return [(DECODE, rows.start, step.real_tokens(rows))]
        lens = step.query_lens
        found: list[tuple[Path, int, int]]
        found = [(SLICE, row, lens[row]) for row in rows if lens[row] > MAX_QUERY_LEN]
        if tokens := step.real_tokens(rows) - sum(tokens for *_, tokens in found):
            found.append((DECODE, next(row for row in rows if lens[row] <= MAX_QUERY_LEN), tokens))
        return found

    def _why_not(self, path: Path, step: Step, row: int, features: Sequence[Feature]) -> Reason:
        if path in self.refusals:
            return self.refusals[path]
        reason = path.unsupported(features) or self.planners[path].why_not(step, row)
        log.info_once(f"{path.title} leaves some requests to vLLM because {reason.text}")
        return reason
