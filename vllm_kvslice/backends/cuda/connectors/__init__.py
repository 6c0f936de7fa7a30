"""This package stops KV connectors, stores and peers from misreading a compact cache's bytes."""

from functools import cache
from typing import Any

from vllm_kvslice import backends
from vllm_kvslice.backends.compact import compact_format
from vllm_kvslice.backends.cuda.connectors import allowed, fingerprints


@cache
def install() -> None:
    """Check a config when vLLM makes it, and again in each process that creates a connector."""
    if backends.vllm_release() < backends.COMPACT_VLLM:
        return
    from vllm.config import VllmConfig
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    finish, resolve = VllmConfig.__post_init__, VllmConfig._post_init_kv_transfer_config
    create = KVConnectorFactory.create_connector

    def guard_and_finish(config: Any) -> None:
        _guard(config)  # This precedes vLLM's import of the connector, whose library may be absent.
        finish(config)

    def resolve_and_guard(config: Any) -> None:
        resolve(config)  # This turns --kv-offloading-size into a connector.
        _guard(config)

    def guard_and_create(config: Any, *args: Any, **kwargs: Any) -> Any:
        _guard(config)
        return create(config, *args, **kwargs)

    VllmConfig.__post_init__ = guard_and_finish
    VllmConfig._post_init_kv_transfer_config = resolve_and_guard
    KVConnectorFactory.create_connector = staticmethod(guard_and_create)


def _guard(config: Any) -> None:
    if name := compact_format(config):
        if cause := allowed.obstacle(config) or allowed.obstacle_to_recent_tokens(config):
            raise backends.compact_refusal(name, cause)
        for connector in allowed.configured(config):
            if add_fingerprint := fingerprints.HOOKS.get(connector["kv_connector"]):
                add_fingerprint()
