"""This module adds a compact cache's layout to the keys of stores and the handshakes of peers.

vLLM's own keys name the cache type at most. They do not say which layers keep 16 bits, and the
flags do not either, because a worker may decide that at start-up. Only the layers' specs do.
"""

import json
import mmap
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cache
from hashlib import sha256
from importlib import import_module
from typing import Any

from vllm_kvslice import formats, log
from vllm_kvslice.backends import compact_refusal
from vllm_kvslice.backends.compact import compact_format
from vllm_kvslice.backends.cuda.connectors import allowed

_PACKAGE = "vllm.distributed.kv_transfer.kv_connector.v1"


def for_stores(config: Any, caches: Any) -> str:
    """Return a fingerprint of all that decides where a byte lies in a stored block.

    `caches` is vLLM's KVCacheConfig. Stored blocks outlive a release, so this must never change.
    """
    groups = [
        [
            (*_layer_format(name, spec), spec.block_size, spec.page_size_bytes)
            for name, spec in group.kv_cache_specs.items()
        ]
        for group in _groups(caches)
    ]
    return _digest(compact_format(config), caches.kv_cache_layout, groups)


def for_peers(config: Any, caches: Any) -> str:
    """Return a fingerprint of each attention layer's format.

    Peers may differ in tensor parallelism and block size, since vLLM cuts a page between heads or
    between tiles. It can cut a padded page in the wrong place, so such pages must be equal.
    """
    layers = sorted(
        (*_layer_format(name, spec), spec.page_size_padded or 0)
        for name, spec in _attention_specs(caches).items()
    )
    return _digest(compact_format(config), layers)


def _groups(caches: Any) -> Sequence[Any]:
    """Return the groups of all pipeline stages. vLLM 0.35 has only those of one stage."""
    return getattr(caches, "global_kv_cache_groups", ()) or caches.kv_cache_groups


def _attention_specs(caches: Any) -> dict[str, Any]:
    specs = (each for group in _groups(caches) for each in group.kv_cache_specs.items())
    return {name: spec for name, spec in specs if hasattr(spec, "head_size")}


def _layer_format(name: str, spec: Any) -> tuple[str, str, int]:
    dtypes = spec.dtypes if hasattr(spec, "dtypes") else spec.dtype  # A Mamba layer has several.
    return name, str(dtypes), spec.state_content_size_bytes


def _digest(*parts: object) -> str:
    return sha256(json.dumps(parts).encode()).hexdigest()[:12]


def _is_uniform(config: Any, caches: Any) -> bool:
    """Return whether every attention layer is compact, with no draft model that might differ."""
    draft = getattr(config.speculative_config, "draft_model_config", None)
    stored = formats.COMPACT.get(config.cache_config.cache_dtype)
    if stored is None or (draft is not None and draft is not config.model_config):
        return False
    specs = _attention_specs(caches).values()
    return all(spec.state_content_bytes == stored.token_bytes(spec.head_size) for spec in specs)


def _keeps_folder(config: Any, caches: Any, extras: Any) -> bool:
    """Return whether native offloading may go on using the folder that vLLM names.

    Earlier releases of the plugin used that folder both with and without 16-bit layers. A uniform
    cache may stay in it only if a 16-bit layer always makes a longer file, which a load can reject.
    """
    tiers = {tier["type"] for tier in extras.get("secondary_tiers") or ()}
    if "obj" in tiers or allowed.writes_files_directly(extras):
        return False  # These two readers cannot tell layouts apart by a block's length.
    pages = (s.page_size_bytes for group in _groups(caches) for s in group.kv_cache_specs.values())
    longer = max(pages) + mmap.PAGESIZE  # vLLM rounds a file's length up to this unit.
    return (
        _is_uniform(config, caches)
        and caches.kv_cache_layout == "LBHNC"
        and config.parallel_config.pipeline_parallel_size == 1  # The largest stage sets the length.
        and all(
            s.block_size * s.num_kv_heads * formats.BFLOAT16.token_bytes(s.head_size) >= longer
            for s in _attention_specs(caches).values()
        )
    )


@cache
def _hook_offloading() -> None:
    """Extend the cache type, which names the folder, the objects and the p2p tier's handshake."""
    modules = [import_module(f"{_PACKAGE}.offloading{end}") for end in (".config", "_connector")]
    disk = import_module("vllm.v1.kv_offload.tiering.fs.manager")
    build, load = modules[0].build_offloading_config, disk.batch_load_block

    def build_with_layout(vllm_config: Any, kv_cache_config: Any) -> Any:
        built, name = build(vllm_config, kv_cache_config), compact_format(vllm_config)
        if not name or _keeps_folder(vllm_config, kv_cache_config, built.extra_config):
            return built
        if allowed.writes_files_directly(built.extra_config) and any(
            len({spec.unpadded_page_size_bytes for spec in group.kv_cache_specs.values()}) > 1
            for group in _groups(kv_cache_config)
        ):
            raise compact_refusal(name, allowed.UNEQUAL_LAYERS)
        dtype = f"{built.model.dtype}-{for_stores(vllm_config, kv_cache_config)}"
        return replace(built, model=replace(built.model, dtype=dtype))

    def load_unless_longer(
        paths: list[str], view: Any, offsets: Any, size: int, *rest: Any
    ) -> None:
        """Delete longer files first. vLLM would misread them, but it recomputes missing ones."""
        for path in paths:
            with suppress(FileNotFoundError):
                if os.path.getsize(path) > size:
                    log.warning_once("deleting offloaded blocks that were stored in another layout")
                    os.remove(path)  # If this raises, the load fails, which is safe too.
        load(paths, view, offsets, size, *rest)

    vars(disk)["batch_load_block"] = load_unless_longer
    for module in modules:
        vars(module)["build_offloading_config"] = build_with_layout


@cache
def _hook_mooncake_store() -> None:
    """Extend `cache_prefix`, with which every key starts."""
    module = import_module(f"{_PACKAGE}.mooncake_store.worker")
    initialize = module.MooncakeStoreWorker.__init__

    def initialize_with_layout(worker: Any, vllm_config: Any, kv_cache_config: Any) -> None:
        extras = vllm_config.kv_transfer_config.kv_connector_extra_config
        # vLLM's automatic prefix covers the cache's flags, which suffices for a uniform cache.
        is_safe = extras.get("cache_prefix") == "auto" and _is_uniform(vllm_config, kv_cache_config)
        if compact_format(vllm_config) and not is_safe:
            prefix = module._resolve_cache_prefix(vllm_config)
            prefix += f"@kvslice-{for_stores(vllm_config, kv_cache_config)}"
            vllm_config = copy(vllm_config)
            vllm_config.kv_transfer_config = transfer = copy(vllm_config.kv_transfer_config)
            transfer.kv_connector_extra_config = extras | {"cache_prefix": prefix}
        initialize(worker, vllm_config, kv_cache_config)

    module.MooncakeStoreWorker.__init__ = initialize_with_layout


@cache
def _hook_nixl() -> None:
    """Extend the backend's name, which is used only in the compatibility hash."""
    workers = import_module(f"{_PACKAGE}.nixl.base_worker").NixlBaseConnectorWorker
    backend_name = workers._compat_backend_name

    def name_with_layout(worker: Any) -> str:
        if not compact_format(worker.vllm_config):
            return backend_name(worker)
        return f"{backend_name(worker)}-{for_peers(worker.vllm_config, worker.kv_cache_config)}"

    workers._compat_backend_name = name_with_layout


@cache
def _hook_mooncake() -> None:
    """Put the fingerprint into the high digits of each layer's index.

    Mooncake's handshake has no hash, but it refuses a peer whose layers have other indices, and
    uses them for nothing else. So a peer without the plugin refuses us too.
    """
    workers = import_module(f"{_PACKAGE}.mooncake.mooncake_connector").MooncakeConnectorWorker
    register = workers.register_kv_caches

    def register_with_layout(worker: Any, kv_caches: Any) -> None:
        register(worker, kv_caches)
        if compact_format(worker.vllm_config):
            offset = 1000 * int(for_peers(worker.vllm_config, worker.kv_cache_config), 16)
            worker.registered_layer_indices = [offset + i for i in worker.registered_layer_indices]

    workers.register_kv_caches = register_with_layout


# The other allowed connectors keep their blocks within one server, or fingerprint the specs.
HOOKS: dict[str, Callable[[], None]] = {
    "OffloadingConnector": _hook_offloading,
    "MooncakeStoreConnector": _hook_mooncake_store,
    **dict.fromkeys(("NixlConnector", "NixlPullConnector", "NixlPushConnector"), _hook_nixl),
    **dict.fromkeys(("MooncakeConnector", "MooncakePullConnector"), _hook_mooncake),
}
