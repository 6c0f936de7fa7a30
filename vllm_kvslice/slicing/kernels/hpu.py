"""These kernels run tiles on FusedSDPA's raw ops, which return the softmax statistics.

The ops take only positional arguments, and need contiguous tiles. They have no grouped-query mode,
so KV heads are broadcast over an extra axis.
"""

import math
from collections.abc import Callable
from copy import copy
from typing import Any, NamedTuple

import torch

from vllm_kvslice.slicing.kernels import TileKernel, pad_head
from vllm_kvslice.slicing.merge import Partial

SOFTMAX_MODES = ("fast", "fp32")
_PROBE_TOKENS = 128


class FusedSdpaKernel(TileKernel):
    """This kernel calls `sdpa_recomp_fwd`. Its `lse` may have an offset, which merging cancels.

    `causal_tiles` is off by default because statistics from the op's causal mode have been seen
    not to merge with those of other tiles. `graph_break` is `mark_step` in lazy mode.
    """

    def __init__(
        self,
        softmax_mode: str = "fast",
        *,
        causal_tiles: bool = False,
        graph_break: Callable[[], None] | None = None,
    ) -> None:
        if softmax_mode not in SOFTMAX_MODES:  # The op would silently run in a third mode.
            raise ValueError(f"softmax mode must be fast or fp32, not {softmax_mode!r}")
        self.softmax_mode = softmax_mode
        self.causal_tiles = causal_tiles
        self._graph_break = graph_break

    def prepare_query(self, query: torch.Tensor) -> torch.Tensor:
        if query.dtype != torch.bfloat16:
            raise ValueError(f"sliced attention on Gaudi takes bfloat16, not {query.dtype}")
        return query.contiguous()

    def prepare_kv(
        self, key: torch.Tensor, value: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return key.contiguous(), value.contiguous()

    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        *,
        scale: float,
        mask: torch.Tensor | None = None,
        causal: bool = False,
    ) -> Partial:
        rows, groups, value_size = query.shape[:3], key.shape[1], value.shape[-1]
        # vllm-gaudi pads MLA's values to the key's size, so the op probably requires equal sizes.
        size = max(key.shape[-1], value_size)
        # Only the subtiles of a diagonal tile are not already contiguous.
        query, key, value = (pad_head(x, size).contiguous() for x in (query, key, value))
        if query.shape[1] != groups:
            query = query.unflatten(1, (groups, -1))
            key, value = key.unsqueeze(2), value.unsqueeze(2)
            mask = None if mask is None else mask.unsqueeze(2)
        dropout, requires_backward = (
            0.0,
            True,
        )  # Without `requires_backward`, the op returns no statistics.
        options = dropout, scale, causal, requires_backward, self.softmax_mode
        result, maximum, reciprocal = self._call(query, key, value, mask, *options)[:3]
        lse = maximum.float() - reciprocal.float().log()
        return Partial(result.reshape(*rows, size)[..., :value_size], lse.reshape(rows))

    def sink_logits(self, sinks: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
        return sinks.float() + self.statistics_offset(query)

    def statistics_offset(self, like: torch.Tensor) -> torch.Tensor:
        """Measure the constant offset of `lse` on scores of zero, without waiting for the device.

        The offset is log(128) if `fast` mode scales the reciprocal sum. Whether it does depends on
        the release and the dtype, so it is measured.
        """
        zeros = like.new_zeros(1, 1, _PROBE_TOKENS, like.shape[-1])
        part = self.attend(self.prepare_query(zeros), *self.prepare_kv(zeros, zeros), scale=1.0)
        return part.lse[0, 0, 0] - math.log(_PROBE_TOKENS)

    def boundary(self) -> None:
        if self._graph_break is not None:
            self._graph_break()

    def _call(self, *common: Any) -> tuple[torch.Tensor, ...]:
        """Call the op. `common` holds the first nine arguments, which the two ops share."""
        valid_seq_len, padding_side = None, "right"
        return torch.ops.hpu.sdpa_recomp_fwd(*common, valid_seq_len, padding_side)


class Fp8Scale(NamedTuple):
    """The cast to fp8 multiplies by `quantize`, and the op by `dequantize`. Both are float32."""

    quantize: torch.Tensor
    dequantize: torch.Tensor


class Fp8Scales(NamedTuple):
    query: Fp8Scale
    key: Fp8Scale
    value: Fp8Scale
    softmax: Fp8Scale


class Fp8FusedSdpaKernel(FusedSdpaKernel):
    """This kernel casts each input to fp8 once, and keeps the tiles' outputs in bfloat16."""

    def __init__(self, scales: Fp8Scales, softmax_mode: str = "fast", **options: Any) -> None:
        super().__init__(softmax_mode, **options)
        self.scales = scales

    def in_default_mode(self) -> "Fp8FusedSdpaKernel":
        """Return a copy that uses the op's default softmax, whose statistics may not merge."""
        kernel = copy(self)
        kernel.softmax_mode = "None"
        return kernel

    def prepare_query(self, query: torch.Tensor) -> torch.Tensor:
        return to_fp8(query, self.scales.query).contiguous()

    def prepare_kv(
        self, key: torch.Tensor, value: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return super().prepare_kv(to_fp8(key, self.scales.key), to_fp8(value, self.scales.value))

    def _call(self, *common: Any) -> tuple[torch.Tensor, ...]:
        return torch.ops.hpu.fp8_sdpa_recomp_fwd(
            *common,
            self.scales.query.dequantize,
            self.scales.key.dequantize,
            self.scales.value.dequantize,
            self.scales.softmax.quantize,
            None,  # q_scale_o: with a scale here the output would be rounded to fp8
            self.scales.softmax.dequantize,
            False,  # is_amax_s
            False,  # is_amax_o
            None,  # valid_seq_len
            "right",
            (-1, -1),  # window
            None,  # sinks
        )


def to_fp8(tensor: torch.Tensor, scale: Fp8Scale) -> torch.Tensor:
    cast, _ = torch.ops.hpu.cast_to_fp8_v2(
        tensor, scale.quantize, False, False, torch.float8_e4m3fn
    )
    return cast
