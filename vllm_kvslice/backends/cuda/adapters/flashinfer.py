"""This adapter is for the FLASHINFER backend.

Its builder plans into wrappers that it reuses, so only the metadata from the latest `build` is
valid.
"""

from vllm.v1.attention.backends.flashinfer import (
    FlashInferBackend,
    FlashInferImpl,
    FlashInferMetadataBuilder,
)

from vllm_kvslice.backends.cuda import facts
from vllm_kvslice.backends.cuda.adapters.builder import KVSliceBuilder
from vllm_kvslice.backends.cuda.adapters.impl import KVSliceImpl
from vllm_kvslice.backends.cuda.support import features
from vllm_kvslice.backends.cuda.support.features import Feature


class KVSliceFlashInferImpl(KVSliceImpl, FlashInferImpl):
    stock, can_quantize_output = FlashInferImpl, True
    known_fields = facts.names("""
        window_left cache_dtype cache_config bmm1_scale bmm2_scale o_sf_scale _sinks_source
        supports_xqa_or_trtllm_gen_decode requires_unquantized_query _paged_backend
        _multi_ctas_kv_counter_buffer is_kvcache_nvfp4 nvfp4_fa2 nvfp4_trtllm fp4_data_dim
        _nvfp4_fp8_out
    """)

    def backend_features(self) -> tuple[Feature, ...]:
        return (features.FLASHINFER,)


class KVSliceFlashInferBuilder(KVSliceBuilder, FlashInferMetadataBuilder):
    stock, impl_class, title = FlashInferMetadataBuilder, KVSliceFlashInferImpl, "FlashInfer"
    known_fields = facts.names("""
        kv_cache_layout q_data_type_prefill q_data_type_decode num_decodes num_decode_tokens
        num_prefills num_prefill_tokens prefill decode cascade_wrapper mm_wrapper mm_prefill_ranges
    """)
    holds_one_plan = True
    # FlashInfer also uses `reorder_batch_threshold` to choose the requests for its decode kernels,
    # so we must not raise it.
    may_sort_batches = False


class KVSliceFlashInferBackend(FlashInferBackend):
    @staticmethod
    def get_impl_cls() -> type:
        return KVSliceFlashInferImpl

    @staticmethod
    def get_builder_cls() -> type:
        return KVSliceFlashInferBuilder
