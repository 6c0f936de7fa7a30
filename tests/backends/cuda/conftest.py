import pytest

from vllm_kvslice import metrics


@pytest.fixture
def any_keys_are_enough(monkeypatch):
    monkeypatch.setattr("vllm_kvslice.backends.cuda.router._MIN_MIXED_BYTES", 1)


@pytest.fixture
def no_prefill_joins(monkeypatch):
    monkeypatch.setattr("vllm_kvslice.backends.cuda.router._MAX_JOINING_FLOPS", 0)


@pytest.fixture
def published(monkeypatch):
    """Each pair of keys attended to and read that reaches the metrics, from fresh totals."""
    from vllm_kvslice.backends.cuda import totals

    pairs = []
    monkeypatch.setattr(metrics, "count_kv_tokens", lambda *keys: pairs.append(keys))
    monkeypatch.setattr(metrics, "_after_step", [])
    monkeypatch.setattr(metrics, "_on_flush", [])
    totals._totals.cache_clear()
    yield pairs
    totals._totals.cache_clear()
