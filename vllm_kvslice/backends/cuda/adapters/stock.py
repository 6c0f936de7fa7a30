"""`--attention-backend CUSTOM` resolves to this backend while the plugin is switched off."""

from vllm.v1.attention.backends.flash_attn import FlashAttentionBackend

from vllm_kvslice import log, settings

__all__ = ["FlashAttentionBackend"]

log.info_once(f"{settings.ENABLED} is off, so the CUSTOM backend is vLLM's own FlashAttention")
