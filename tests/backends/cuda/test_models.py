"""Models that look past the attention layer keep vLLM's own backend."""

import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import vllm
from vllm.config import vllm as configs
from vllm.model_executor.model_loader import utils
from vllm.v1.attention.backends.registry import AttentionBackendEnum as Backend
from vllm.v1.attention.selector import AttentionSelectorConfig

from tests.backends.cuda.steps import DECODES, batch, build, engine
from tests.backends.cuda.test_install import platform  # noqa: F401
from vllm_kvslice import backends, settings
from vllm_kvslice.backends.cuda import models

pytestmark = pytest.mark.vllm
LLAMA = "vllm.model_executor.models.llama"


@pytest.fixture
def choose(platform, monkeypatch):  # noqa: F811
    """Returns the backend's path for a model and a draft model from these modules."""
    backends.install(settings.Settings())
    monkeypatch.setattr(utils, "get_model_cls", lambda at: type("Model", (), {"__module__": at}))

    def choose(model, draft=None, selected=None, cache="auto"):
        speculation = draft and SimpleNamespace(draft_model_config=draft)
        config = SimpleNamespace(model_config=model, speculative_config=speculation)
        layer = AttentionSelectorConfig(128, torch.bfloat16, cache, 16)
        with mock.patch.object(configs, "_current_vllm_config", config):
            return platform.get_attn_backend_cls(selected, attn_selector_config=layer)

    return choose


@pytest.mark.parametrize("package", ["ergo", "muse_spark", "zaya", "a_later_model"])
def test_such_a_model_or_draft_gets_vllms_very_classes(choose, platform, package):  # noqa: F811
    module = f"vllm.models.{package}.nvidia.model"
    assert choose(module, selected=Backend.FLASHINFER) == Backend.FLASHINFER.value
    assert choose(module, selected=Backend.CUSTOM) == Backend.FLASH_ATTN.value
    assert choose(LLAMA, draft=module) == Backend.FLASH_ATTN.value
    assert "because Model works with the insides" in platform.said[-1]


@pytest.mark.parametrize("module", [LLAMA, "vllm.models.qwen3_5.model", "somebody.elses.model"])
def test_other_models_get_an_adapter(choose, module):
    assert choose(module, draft=module).endswith("KVSliceFlashBackend")


@pytest.mark.skipif(backends.vllm_release() < backends.COMPACT_VLLM, reason="vLLM lacks the hook")
def test_such_a_model_is_refused_a_compact_cache(choose):
    with pytest.raises(ValueError, match="cannot be served because Model works with the insides"):
        choose("vllm.models.muse_spark.model", cache="kvslice_int8")


def test_no_listed_package_reads_metadata_or_tests_an_impls_class():
    root = Path(vllm.__file__).parent / "models"
    looks_inside = re.compile(
        r"\.attn_metadata|get_attention_context|type\(impl\)|(Attention|FlashInfer)Impl"
    )
    found = {
        path.relative_to(root).parts[0]
        for path in root.rglob("*.py")
        if not {"amd", "xpu"} & set(path.parts) and looks_inside.search(path.read_text())
    }
    assert found and not found & set(models.PLAIN_PACKAGES)


def test_a_third_partys_model_that_reads_the_metadata_is_told_the_way_out():
    with engine() as running:
        metadata, _ = build(running, common := batch(*DECODES))
    assert metadata.block_table is common.block_table_tensor
    with pytest.raises(AttributeError, match=f"`scheduler_metadata`.*{settings.DECODE}=0"):
        _ = metadata.scheduler_metadata
