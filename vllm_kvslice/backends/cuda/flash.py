"""The `flash` layout: vLLM's FlashAttention backend, with each step divided among our paths."""

from copy import copy
from typing import Any

import torch
from vllm.config import CUDAGraphMode, get_current_vllm_config_or_none, get_layers_from_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backends.flash_attn import (
    FlashAttentionBackend,
    FlashAttentionImpl,
    FlashAttentionMetadataBuilder,
)

from vllm_kvslice import metrics, ops, settings
from vllm_kvslice.backends.cuda import announce, facts, paths, private, remainder, views
from vllm_kvslice.backends.cuda.batch import Part
from vllm_kvslice.backends.cuda.route import DERIVED_BUILDER, MIXED_GRAPH, Feature, Route
from vllm_kvslice.backends.cuda.router import Claim, Router
from vllm_kvslice.backends.cuda.step import Segment, Step

_ALL = slice(None)


class KVSliceFlashBackend(FlashAttentionBackend):
    """It keeps the name FLASH_ATTN, which vLLM tests for in many places."""

    @staticmethod
    def get_impl_cls() -> type:
        return KVSliceFlashImpl

    @staticmethod
    def get_builder_cls() -> type:
        return KVSliceFlashBuilder


def route_of(layer: Any) -> Route | None:
    """The verdicts on one of vLLM's layers, or None if another backend serves it."""
    impl = getattr(layer, "impl", None)
    return impl.route(layer) if isinstance(impl, KVSliceFlashImpl) else None


class KVSliceFlashBuilder(FlashAttentionMetadataBuilder):
    """Where a path claims requests, the metadata gains `segments`: each Route's list of them."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        layers = get_layers_from_vllm_config(self.vllm_config, Attention)
        routes = {name: route for name, layer in layers.items() if (route := route_of(layer))}
        # Builders come after the profiling run, so `is_fused` tells what really ran.
        announce.verdicts([(routes[name], layers[name].impl.is_fused) for name in routes])

        # A draft model's layers were built under another config than their builder.
        features = facts.of_engine(self.vllm_config).features
        if type(self) is not KVSliceFlashBuilder:
            features += (DERIVED_BUILDER,)
        kinds = {routes[name]: name for name in self.layer_names if name in routes}
        self.routers = [
            Router(route, features, self.block_size, self.device, key=name)
            for route, name in kinds.items()
        ]
        self._has_built = False
        if any(router.planners for router in self.routers):
            self.supports_update_block_table = False  # It would leave the plans' tables stale.
        for planner in (each for router in self.routers for each in router.planners.values()):
            if planner.leading_query_len:  # vLLM 0.26 sorts a batch only if a builder asks.
                self.reorder_batch_threshold = planner.leading_query_len

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: Any,
        fast_build: bool = False,
        **others: Any,
    ) -> Any:
        ops.raise_if_faulted()  # A step that replays a CUDA graph calls no op.
        step = Step(common_attn_metadata, is_draft=fast_build)
        features: tuple[Feature, ...] = ()
        divided = [router.divide(step) for router in self.routers]
        if _any_is_ours(divided):
            # A fast build skips FlashAttention's schedule. The first must not be one: vLLM settles
            # in it which window all later schedules are for.
            skips = fast_build or self._has_built
            metadata = super().build(common_prefix_len, step.common, skips, **others)
            if features := self._features(metadata):
                divided = [router.divide(step, features) for router in self.routers]
        if _any_is_ours(divided):
            metadata.segments = self._plan(step, divided, fast_build, others)
        else:
            metadata = super().build(common_prefix_len, step.common, fast_build, **others)
        self._has_built = True
        if metrics.counts():
            for router, claims in zip(self.routers, divided, strict=True):
                router.count(step, claims, features)
        return metadata

    def _features(self, metadata: Any) -> tuple[Feature, ...]:
        features, config = facts.of_metadata(metadata), self.compilation_config
        if (
            config.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL
            and metadata.num_actual_tokens <= config.max_cudagraph_capture_size
        ):
            features += (MIXED_GRAPH,)  # Steps of any other kind may replay this one's graph.
        return features

    def _plan(
        self, step: Step, divided: list[list[Claim]], fast_build: bool, others: dict[str, Any]
    ) -> dict[Route, list[Segment]]:
        left = dict.fromkeys(rows for claims in divided for path, rows in claims if not path)
        stock = {}
        for rows in left:
            if step.real_tokens(rows) or rows == step.rows:
                part = step.part(rows)
                metadata = super().build(0, _narrowed(step, part), fast_build, **others)
                metadata.num_actual_tokens = part.tokens.stop - part.tokens.start
                if len(left) > 1 and metadata.scheduler_metadata is not None:
                    # vLLM keeps every schedule in the same buffer.
                    metadata.scheduler_metadata = metadata.scheduler_metadata.clone()
                stock[rows] = Segment(None, part.tokens, metadata)

        segments: dict[Route, list[Segment]] = {}
        for router, claims in zip(self.routers, divided, strict=True):
            mine = segments[router.route] = []
            for path, rows in claims:
                if path:
                    planner, part = router.planners[path], step.part(rows)
                    mine.append(Segment(planner, part.tokens, planner.plan(step, part)))
                elif rows in stock:
                    mine.append(stock[rows])
        return segments

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        if not hasattr(metadata, "segments"):
            return super().update_draft_decode_metadata(metadata)
        for segments in metadata.segments.values():
            for planner, _, plan in segments:
                if planner:
                    planner.refresh(plan)
                else:
                    super().update_draft_decode_metadata(plan)


def _any_is_ours(divided: list[list[Claim]]) -> bool:
    return any(claim.path for claims in divided for claim in claims)


def _narrowed(step: Step, part: Part) -> Any:
    """vLLM's description of a batch that holds only `part`.

    It keeps the whole step's token count, by which vLLM decides how far FlashAttention may split.
    """
    if part is step.whole:
        return step.common
    common, rows = copy(step.common), part.requests
    common.block_table_tensor, common.seq_lens, common.query_start_loc = step.tensors(part)
    common.num_reqs = rows.stop - rows.start
    common.max_query_len, common.max_seq_len = part.max_query_len, part.max_seq_len
    return common


class KVSliceFlashImpl(FlashAttentionImpl):
    is_fused = False
    _route: Route | None = None
    halves = staticmethod(views.halves)
    scales = staticmethod(private.scales)
    forward_pass = staticmethod(private.forward_pass)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.config = get_current_vllm_config_or_none()

    def route(self, layer: Any) -> Route:
        """Decided on first use, since models still change their layers while they load."""
        if self._route is None:
            engine = facts.of_engine(self.config)
            kind = facts.of_layer(layer, self, KVSliceFlashBackend)
            self._route = paths.route(settings.load(), engine, kind)
        return self._route

    def do_kv_cache_update(
        self,
        layer: torch.nn.Module,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if not self.route(layer).allows("write"):
            return super().do_kv_cache_update(layer, key, value, kv_cache, slot_mapping)
        key_cache, value_cache = self.halves(kv_cache)
        _, k_scale, v_scale = private.scales(layer)
        ops.reshape_and_cache_flash(
            key, value, key_cache, value_cache, slot_mapping, self.kv_cache_dtype, k_scale, v_scale
        )

    def forward(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Any,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
        **others: Any,
    ) -> torch.Tensor:
        route = self.route(layer)
        if attn_metadata is None:  # a profiling run
            for path in paths.ATTENTION:
                if route.allows(path.name):
                    path.planner.claim_memory(route, query, output)
        routed = getattr(attn_metadata, "segments", None)
        segments = routed and routed.get(route)
        # Our paths quantise no output, and know no further argument.
        if not segments or others or output_scale is not None or output_block_scale is not None:
            segments = ((None, _ALL, attn_metadata),)

        for planner, tokens, plan in segments:
            if planner:
                planner.attend(plan, layer, query, kv_cache, output)
                continue
            if route.layer.window is None:
                plan = private.without_group_window(plan)
            if len(segments) > 1 and self.vllm_flash_attn_version == 3:
                remainder.attend(plan, layer, query[tokens], kv_cache, output[tokens])
                continue
            # vLLM cuts both to the metadata's length, so only a later start needs a view.
            queries, out = (query[tokens], output[tokens]) if tokens.start else (query, output)
            super().forward(
                layer, queries, key, value, kv_cache, plan, out, output_scale, output_block_scale,
                **others,
            )  # fmt: skip
        return output
