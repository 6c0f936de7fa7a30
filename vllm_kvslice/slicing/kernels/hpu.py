"""Tiles on Gaudi's FusedSDPA, through the raw ops that return softmax statistics.

The ops take positional arguments only, want contiguous tiles, and only broadcast over heads.
"""

import math
from collections.abc import Callable
from copy import copy
from typing import Any, NamedTuple

import torch

from vllm_kvslice.slicing.kernels import TileKernel, widen
from vllm_kvslice.slicing.merge import Partial
from vllm_kvslice.slicing.plan import Causal

SOFTMAX_MODES = ("fast", "fp32")
_PROBE_TOKENS = 128


class FusedSdpaKernel(TileKernel):
    """`sdpa_recomp_fwd`. Its `lse` may be off by a constant, which cancels between tiles.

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
        self.causal = Causal.TOP_LEFT if causal_tiles else Causal.NONE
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
        out: torch.Tensor | None = None,
    ) -> Partial:
        rows, groups, value_size = query.shape[:3], key.shape[1], value.shape[-1]
        # vllm-gaudi pads MLA's values too, so the op may well need one head size for all three.
        size = max(key.shape[-1], value_size)
        # Only the pieces of a diagonal tile are not contiguous yet.
        query, key, value = (widen(x, size).contiguous() for x in (query, key, value))
        if query.shape[1] != groups:
            query = query.unflatten(1, (groups, -1))
            key, value = key.unsqueeze(2), value.unsqueeze(2)
            mask = None if mask is None else mask.unsqueeze(2)
        dropout, requires_backward = (
            0.0,
            True,
        )  # The op returns statistics only for a backward pass.
        options = dropout, scale, causal, requires_backward, self.softmax_mode
        result, maximum, reciprocal = self._call(query, key, value, mask, *options)[:3]
        lse = maximum.float() - reciprocal.float().log()
        return Partial(result.reshape(*rows, size)[..., :value_size], lse.reshape(rows))

    def sink_logits(self, sinks: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
        return sinks.float() + self.statistics_offset(query)

    def statistics_offset(self, like: torch.Tensor) -> torch.Tensor:
        """How far `lse` lies above the truth, measured on scores of zero with no sync.

        It is log(128) where `fast` mode scales its reciprocal. Measuring it is right whether or
        not this release does so for this dtype.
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
    """Two float32 scalars. A cast multiplies by `quantize`, and the op by `dequantize`."""

    quantize: torch.Tensor
    dequantize: torch.Tensor


class Fp8Scales(NamedTuple):
    query: Fp8Scale
    key: Fp8Scale
    value: Fp8Scale
    softmax: Fp8Scale


class Fp8FusedSdpaKernel(FusedSdpaKernel):
    """`fp8_sdpa_recomp_fwd` on bfloat16 inputs, each cast once. Tile outputs stay bfloat16."""

    def __init__(self, scales: Fp8Scales, softmax_mode: str = "fast", **options: Any) -> None:
        super().__init__(softmax_mode, **options)
        self.scales = scales

    def in_default_mode(self) -> "Fp8FusedSdpaKernel":
        """The same with the op's default softmax. Its statistics are not known to merge."""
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
