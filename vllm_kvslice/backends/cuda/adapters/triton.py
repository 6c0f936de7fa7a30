"""This adapter is for the TRITON_ATTN backend, which takes the whole batch in one call."""

from vllm.v1.attention.backends.triton_attn import (
    TritonAttentionBackend,
    TritonAttentionImpl,
    TritonAttentionMetadataBuilder,
)

from vllm_kvslice.backends.cuda import facts
from vllm_kvslice.backends.cuda.adapters.builder import KVSliceBuilder
from vllm_kvslice.backends.cuda.adapters.impl import KVSliceImpl
from vllm_kvslice.backends.cuda.support import features
from vllm_kvslice.backends.cuda.support.features import Feature


class KVSliceTritonImpl(KVSliceImpl, TritonAttentionImpl):
    stock, can_quantize_output = TritonAttentionImpl, True
    known_fields = facts.names("""
        chunk_lookback use_alibi_sqrt use_td fp8_dtype _kv_quant_mode _is_per_token_head_quant
        _k_scale_cache _v_scale_cache _set_kv_ptr_range
    """)

    def backend_features(self) -> tuple[Feature, ...]:
        return facts.present(
            {features.TRITON: True, features.CHUNK_LOOKBACK: self.chunk_lookback >= 0}
        )

    def write_features(self) -> tuple[Feature, ...]:
        # Triton divides approximately, so with most scales a few of its fp8 bytes differ from ours.
        return facts.present({features.TRITON_FP8_WRITE: self.kv_cache_dtype.startswith("fp8")})

    def captures_prefills(self) -> bool:
        return True


class KVSliceTritonBuilder(KVSliceBuilder, TritonAttentionMetadataBuilder):
    stock, impl_class, title = TritonAttentionMetadataBuilder, KVSliceTritonImpl, "Triton"
    known_fields = facts.names("""
        seq_threshold_3D num_par_softmax_segments softmax_segm_output softmax_segm_max
        softmax_segm_expsum mm_prefix_range
    """)
    compiles_for_shapes = True


class KVSliceTritonBackend(TritonAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type:
        return KVSliceTritonImpl

    @staticmethod
    def get_builder_cls() -> type:
        return KVSliceTritonBuilder
