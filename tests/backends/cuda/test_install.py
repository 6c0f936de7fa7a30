"""Which backend a layer gets, on a platform that answers as vLLM's CUDA one does."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import vllm.platforms
from vllm import envs
from vllm.compilation import backends as compilation
from vllm.config import DeviceConfig, VllmConfig
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.platforms.interface import DeviceCapability, Platform
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.attention.backends.registry import AttentionBackendEnum as Backend
from vllm.v1.attention.selector import AttentionSelectorConfig
from vllm.v1.worker import startup_plan
from vllm.v1.worker.worker_base import WorkerWrapperBase

from vllm_kvslice import backends, log, metrics, ops, plugin, settings
from vllm_kvslice.backends.cuda import private
from vllm_kvslice.backends.cuda.adapters import flash, paged, triton

pytestmark = pytest.mark.vllm
CONFIG = VllmConfig(device_config=DeviceConfig("cpu"))


@pytest.fixture
def platform(monkeypatch):
    def choose(selected, attn_selector_config, num_heads=None):
        return (selected or Backend.FLASH_ATTN).get_path()

    cuda = SimpleNamespace(
        is_cuda=lambda: True,
        get_attn_backend_cls=choose,
        get_device_capability=lambda: DeviceCapability(9, 0),
        import_ir_kernels=lambda: None,
        update_block_size_for_backend=lambda config: None,
        get_kv_cache_config_builder_cls=lambda config: None,
        said=[],
    )
    monkeypatch.setattr(vllm.platforms, "_current_platform", cuda)
    monkeypatch.setitem(vars(vllm.platforms), "current_platform", cuda)
    monkeypatch.setattr(private, "current_platform", cuda)
    monkeypatch.setattr(ops, "extension_status", lambda: ops.ExtensionStatus(True, ""))
    monkeypatch.setattr(compilation, "split_graph", compilation.split_graph)
    monkeypatch.setattr(RotaryEmbedding, "forward_native", RotaryEmbedding.forward_native)
    monkeypatch.setattr(startup_plan, "compute_plan_fingerprint", private.compute_plan_fingerprint)
    monkeypatch.setattr(WorkerWrapperBase, "compile_or_warm_up_model", None, raising=False)
    monkeypatch.setattr(WorkerWrapperBase, "load_model", None, raising=False)
    monkeypatch.setattr(metrics, "start", lambda *info: setattr(cuda, "info", info))
    for level in ("info_once", "warning_once"):
        monkeypatch.setattr(log, level, cuda.said.append)
    with mock.patch.dict(envs.environment_variables):
        yield cuda
    Backend.CUSTOM.clear_override()


def chosen_class(platform, selected=None, head_size=128):
    config = AttentionSelectorConfig(head_size, torch.bfloat16, "auto", 16)
    path = platform.get_attn_backend_cls(selected, attn_selector_config=config, num_heads=8)
    return path if selected == Backend.FLEX_ATTENTION else resolve_obj_by_qualname(path)


@pytest.mark.parametrize("selected", [None, Backend.FLASH_ATTN, Backend.CUSTOM])
@pytest.mark.parametrize(
    ("layout", "ours"), [("flash", flash.KVSliceFlashBackend), ("paged", paged.KVSlicePagedBackend)]
)
def test_ours_stands_in_for_flash_attention(platform, selected, layout, ours):
    backends.install(settings.Settings(layout=layout))
    assert chosen_class(platform, selected) is ours
    assert ours.get_name() in Backend.__members__
    assert not any("active" in line for line in platform.said)  # Only the warm-up can tell.


def test_each_adapter_keeps_its_backends_name(platform):
    backends.install(settings.Settings())
    assert chosen_class(platform, Backend.TRITON_ATTN) is triton.KVSliceTritonBackend
    for name in {"TRITON_ATTN", "TRITON_FLASH_ATTN"} & set(Backend.__members__):
        ours, stock = chosen_class(platform, Backend[name]), Backend[name].get_class()
        assert ours is not stock and issubclass(ours, stock) and ours.get_name() == name


def test_a_gpu_that_the_kernels_do_not_run_on_keeps_vllms_backend(platform):
    platform.get_device_capability = lambda: DeviceCapability(7, 5)
    backends.install(settings.Settings())
    assert chosen_class(platform, Backend.TRITON_ATTN) is Backend.TRITON_ATTN.get_class()
    assert "compute capability 8.0" in platform.said[-1]


def test_each_worker_warms_up_within_our_start_up(platform, monkeypatch):
    around = mock.MagicMock()
    monkeypatch.setattr("vllm_kvslice.backends.cuda.startup.warm_up", around)
    backends.install(settings.Settings())
    wrapper = object.__new__(WorkerWrapperBase)
    wrapper.worker = mock.Mock(vllm_config=CONFIG, compile_or_warm_up_model=around.inside)
    assert wrapper.compile_or_warm_up_model() is around.inside.return_value
    assert [call[0] for call in around.mock_calls] == ["", "().__enter__", "inside", "().__exit__"]


def test_another_choice_wins(platform):
    backends.install(settings.Settings())
    assert chosen_class(platform, Backend.FLEX_ATTENTION) == Backend.FLEX_ATTENTION.value
    assert platform.said == ["inactive for layers on FLEX_ATTENTION, which you chose"]


def test_paged_names_what_it_cannot_serve(platform):
    backends.install(settings.Settings(layout="paged"))
    with pytest.raises(settings.SettingsError, match=r"LAYOUT=paged cannot .*head_size"):
        chosen_class(platform, head_size=72)


def test_without_the_kernels_it_stands_aside_and_says_why(platform, monkeypatch):
    monkeypatch.setattr(ops, "extension_status", lambda: ops.ExtensionStatus(False, "no binary"))
    before = platform.get_attn_backend_cls
    backends.install(settings.Settings(fuse=True))
    assert platform.get_attn_backend_cls is before and not Backend.CUSTOM.is_overridden()
    assert platform.said == ["inactive: no binary"] and not hasattr(platform, "info")


def test_an_older_release_is_left_alone(platform, monkeypatch):
    monkeypatch.setattr(backends, "vllm_release", lambda: (0, 25, 0))
    before = platform.get_attn_backend_cls
    backends.install(settings.Settings())
    assert platform.get_attn_backend_cls is before and "this old" in platform.said[-1]


def test_an_unknown_release_without_a_hook_is_left_whole(platform, monkeypatch):
    monkeypatch.setattr(backends, "vllm_release", lambda: (9, 0, 0))
    monkeypatch.delattr(compilation, "split_graph")
    before = platform.get_attn_backend_cls
    backends.install(settings.Settings(fuse=True))
    assert platform.get_attn_backend_cls is before and not Backend.CUSTOM.is_overridden()
    assert "outside the tested" in platform.said[0] and "lacks a hook" in platform.said[1]


def test_fusion_changes_the_compile_cache_key_and_reaches_the_graph(platform, monkeypatch):
    split = mock.Mock()
    monkeypatch.setattr(compilation, "split_graph", split)
    backends.install(settings.Settings())
    plain = envs.compile_factors()
    backends.install(settings.Settings(fuse=True))
    assert envs.compile_factors() != plain
    graph = torch.fx.symbolic_trace(lambda x: x + 1)
    compilation.split_graph(graph, ["vllm::unified_kv_cache_update"])
    split.assert_called_once_with(
        graph,
        [
            "vllm::unified_kv_cache_update",
            "kvslice::rope_and_update_with_keys",
            "kvslice::rope_and_update",
        ],
    )


def test_the_metrics_name_the_options(platform):
    backends.install(settings.load({settings.FAST: "1", settings.FUSE: "0"}))
    assert platform.info == ("cuda", ["decode", "share", "slice"])


def test_a_saved_memory_profile_is_not_reused_under_other_options(platform, monkeypatch):
    gpu = mock.Mock(get_device_name=lambda: "H100", get_device_total_memory=lambda: 2**36)
    monkeypatch.setattr(startup_plan, "current_platform", gpu)
    stock, keys = startup_plan.compute_plan_fingerprint(CONFIG, 0, 1), []
    sliced = {settings.SLICE_ENABLED: "1"}
    for environ in ({}, sliced, sliced | {settings.SLICE_CHUNK_SIZE: "4K"}, sliced):
        with mock.patch.dict(os.environ, environ):
            backends.install(settings.load())
            assert private.compute_plan_fingerprint(CONFIG, 0, 1) == stock  # vLLM's ignores them.
            keys.append(startup_plan.compute_plan_fingerprint(CONFIG, 0, 1))
    assert len({stock, *keys}) == 4 and keys[1] == keys[3]


def test_switched_off_it_lets_the_same_command_line_start(platform, monkeypatch):
    monkeypatch.setenv(settings.ENABLED, "0")
    monkeypatch.setenv(settings.FAST, "not even valid")
    monkeypatch.setattr(plugin, "_installed", False)
    for name in settings.VARIABLES:
        envs.environment_variables.pop(name, None)
    validate = getattr(envs, "validate_environ", None) or Platform.validate_environ
    with pytest.raises(ValueError, match="VLLM_KVSLICE"):
        validate(hard_fail=True)
    before = platform.get_attn_backend_cls
    plugin.register()
    validate(hard_fail=True)
    assert chosen_class(platform, Backend.CUSTOM) is Backend.FLASH_ATTN.get_class()
    assert platform.get_attn_backend_cls is before and not hasattr(platform, "info")


def test_switched_off_it_still_spells_values_for_vllm_gaudi(platform, monkeypatch):
    platform.is_cuda, platform.device_name = lambda: False, "hpu"
    monkeypatch.setattr(plugin, "_installed", False)
    given = {settings.ENABLED: "off", settings.SLICE_THRESHOLD: "8K", settings.STRATEGY: "novel"}
    with mock.patch.dict(os.environ, given):
        plugin.register()
        assert [os.environ[name] for name in given] == ["0", "8192", "novel"]
