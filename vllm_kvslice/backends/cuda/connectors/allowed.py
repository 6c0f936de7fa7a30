"""This module lists the KV connectors and settings that work correctly on a compact cache.

vLLM assumes that a cache holds one row of bytes for each token, but a compact cache holds tiles of
16 tokens. So a connector must move whole tiles, and must know the layout of whatever it loads. This
module does not import vLLM.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from vllm_kvslice import backends
from vllm_kvslice.backends import recent

# This maps each setting to its allowed values, or to None if any value is allowed.
Allowed = Mapping[str, tuple[object, ...] | None]
# Before this release, a pipeline stage knows only its own layers' specs.
_WHOLE_MODEL_SPECS_VLLM = (0, 36, 0)


def _any_value(names: str) -> dict[str, tuple[object, ...] | None]:
    return dict.fromkeys(names.split())


_COMMON = _any_value(
    "kv_connector kv_connector_extra_config kv_role engine_id kv_port kv_buffer_device "
    "kv_load_failure_policy"
)
_OFFLOADING = _any_value(
    "access_mode async_init async_init_pin_pace backpressure block_size blocks_per_chunk "
    "cache_policy_module_path cpu_bytes_to_use eviction_policy fs_index_size gds_max_io_threads "
    "max_tracker_size offload_prompt_only root_dir secondary_tiers self_describing_kv_events "
    "store_threshold store_trigger sync_load_budget_bytes tier_poll_interval_s"
) | {
    "spec_name": ("CPUOffloadingSpec", "TieringOffloadingSpec", "FSOffloadingSpec"),
    "fs_backend": ("gds",),
    "canonical_layout": (False,),
}
# A tier moves whole blocks. Only these three put the cache type into their keys or handshake.
_TIERS = ("fs", "obj", "p2p")
_SIMPLE_OFFLOADING = _any_value(
    "cpu_bytes_to_use cpu_bytes_to_use_per_rank cpu_hugepage_block_size disk_buffer_slots "
    "disk_capacity_bytes disk_path kv_offload_backend lazy_offload num_cpu_blocks use_page_cache"
)
_NIXL = _any_value(
    "backends bidirectional_kv_xfer decoder_kv_blocks_ttl engine_ttl kv_lease_duration "
    "kv_recompute_threshold mamba_checkpoint_backoff num_threads push_registration_timeout "
    "transfer_mode ucx_backend_params"
) | {"enforce_handshake_compat": (True,)}
_MOONCAKE = _any_value(
    "bootstrap_server_address kv_lease_duration mamba_checkpoint_backoff mooncake_protocol "
    "num_workers tent_config transfer_engine transfer_timeout_s"
) | {"transfer_mode": ("request",)}
_MOONCAKE_STORE = _any_value(
    "cache_prefix custom_mem_pool enable_group_semantics enable_lookup load_async lookup_async "
    "lookup_prefetch_limit lookup_prefetch_ttl_s lookup_rpc_port lookup_timeout_s "
    "preferred_segment reuse_pd_transfer_engine save_decode_cache"
)
_UMBP = _any_value(
    "backend capacity_bytes dedup_tp_replicated_kv dram_high_watermark dram_hugepage_size "
    "dram_low_watermark dram_numa_node dram_prefault dram_shm_name dram_use_hugepages "
    "dram_use_shared_memory enable_lookup enable_partial_hash_hits endpoint "
    "kv_event_max_objects lazy_offload lazy_offload_max_blocks load_async lookup_async lookup_dir "
    "lookup_instance lookup_timeout_ms lookup_workers mode num_workers save_decode_cache "
    "startup_timeout_ms timeout_ms total_capacity_bytes"
) | {"key_namespace": ("auto",)}  # vLLM derives that namespace from every layer's spec.

CONNECTORS: Mapping[str, Allowed] = {
    "OffloadingConnector": _OFFLOADING,
    "SimpleCPUOffloadConnector": _SIMPLE_OFFLOADING,
    **dict.fromkeys(("NixlConnector", "NixlPullConnector", "NixlPushConnector"), _NIXL),
    **dict.fromkeys(("MooncakeConnector", "MooncakePullConnector"), _MOONCAKE),
    "MooncakeStoreConnector": _MOONCAKE_STORE,
    "UMBPStoreConnector": _UMBP,
    "MultiConnector": _any_value("connectors load_policy"),
}
# FSOffloadingSpec stores layer i at i times that layer's own size, so unequal layers overlap.
UNEQUAL_LAYERS = (
    "FSOffloadingSpec corrupts blocks whose layers differ in size, as 16-bit and compact layers "
    'do. Use TieringOffloadingSpec with a tier of type "fs"'
)


def obstacle(config: Any) -> str | None:
    """Return why a VllmConfig's connectors cannot take a compact cache, and how to fix that.

    The answer does not depend on the cache type that the config has now.
    """
    causes = (cause for each in configured(config) for cause in _obstacles(each, config))
    cause = next(causes, None)
    return cause and f"{cause}, or choose another --kv-cache-dtype"


def obstacle_to_recent_tokens(config: Any) -> str | None:
    """Return why the connectors cannot take the model's cache type, if that has recent tokens.

    A peer would need the unfinished tile, which only the cache for recent tokens holds. Offloading
    loads whole blocks of tiles, like a prefix hit.
    """
    if not recent.keeps_recent_tokens(config.cache_config.cache_dtype):
        return None
    for connector in configured(config):
        name, spec = connector["kv_connector"], _extras(connector).get("spec_name")
        if name != "OffloadingConnector" or spec not in (None, "CPUOffloadingSpec"):
            return (
                f"{spec or name} may lose its recent tokens. Offload to host memory with "
                "--kv-offloading-size, or use kvslice_int8"
            )
    return None


def configured(config: Any) -> Iterator[Mapping[str, Any]]:
    """Yield the KVTransferConfig fields of each connector, and of each MultiConnector's child."""
    transfer = config.kv_transfer_config
    waiting = [vars(transfer)] if transfer and transfer.kv_connector else []
    while waiting:
        yield (connector := waiting.pop(0))
        if connector.get("kv_connector") == "MultiConnector":
            waiting += _extras(connector).get("connectors") or ()


def writes_files_directly(extras: Mapping[str, Any]) -> bool:
    """Return whether OffloadingConnector's settings select GPUDirect Storage."""
    return extras.get("spec_name") == "FSOffloadingSpec"


def _extras(connector: Mapping[str, Any]) -> Mapping[str, Any]:
    return connector.get("kv_connector_extra_config") or {}


def _obstacles(connector: Mapping[str, Any], config: Any) -> Iterator[str]:
    """Yield each cause for refusal. None quotes a setting's value, which may be a secret."""
    name, extras = str(connector.get("kv_connector")), _extras(connector)
    if name not in CONNECTORS:
        yield (
            f"the KV connector {name!r} may misread its bytes. Use OffloadingConnector, "
            "NixlConnector or another that docs/connectors.md lists"
        )
        return
    # vLLM's other fields, such as enable_kv_checksum, are all off by default.
    fields = {key: value for key, value in connector.items() if value}
    for given, permitted in ((fields, _COMMON), (extras, CONNECTORS[name])):
        for key, value in given.items():
            cause = f"{name} may misread its bytes with the setting {key!r}"
            if key not in permitted:
                yield f"{cause}. Remove that setting"
            elif (values := permitted[key]) and value not in values:
                yield f"{cause} as it is. Set it to {_either(values)}"
    for tier in extras.get("secondary_tiers") or ():
        if not isinstance(tier, Mapping) or tier.get("type") not in _TIERS:
            yield f"a secondary tier may misread its bytes. Use the type {_either(_TIERS)}"
    if writes_files_directly(extras) and config.cache_config.kv_cache_dtype_skip_layers:
        yield UNEQUAL_LAYERS
    if (
        config.parallel_config.pipeline_parallel_size > 1
        and backends.vllm_release() < _WHOLE_MODEL_SPECS_VLLM
        and (name.startswith(("Nixl", "Mooncake")) or {"secondary_tiers", "root_dir"} & set(extras))
    ):
        yield f"{name} cannot see the layout of every pipeline stage. Upgrade vLLM to 0.36"


def _either(values: tuple[object, ...]) -> str:
    return " or ".join(map(json.dumps, values))
