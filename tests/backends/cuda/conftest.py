import pytest


@pytest.fixture
def any_keys_are_enough(monkeypatch):
    monkeypatch.setattr("vllm_kvslice.backends.cuda.paths.decode._MIN_MIXED_BYTES", 1)
