import json
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from tests.explain.families import FAMILIES, save
from tests.habana_standin import bridge, ops
from tests.processes import run_python
from vllm_kvslice import ops as our_ops
from vllm_kvslice import settings
from vllm_kvslice.backends.cuda.support.features import Engine, LayerKind
from vllm_kvslice.backends.cuda.support.slicing import DEFAULT_CHUNK_SIZE
from vllm_kvslice.backends.cuda.support.speed import DecodeTimes
from vllm_kvslice.backends.cuda.support.verdicts import Support
from vllm_kvslice.check import attention, cuda, plain_layer, setup, writes
from vllm_kvslice.check import report as reports
from vllm_kvslice.check.flags import Flags
from vllm_kvslice.check.outcome import Finding
from vllm_kvslice.cli import main
from vllm_kvslice.slicing.kernels import TileKernel
from vllm_kvslice.tools import attachment

PAGED_AND_SLICED = {settings.LAYOUT: "paged", settings.SLICE_ENABLED: "1"}
SMALL = "--max-num-batched-tokens 1024 --heads 2 --kv-heads 1 --head-size 16"


@pytest.fixture
def check(capsys, monkeypatch):
    def run(words, status=0, as_json=True, **environ):
        for name in settings.VARIABLES:
            monkeypatch.delenv(name, raising=False)
        for name, value in environ.items():
            monkeypatch.setenv(name, value)
        returned = main(["check", *words.split(), *["--json"] * as_json])
        out = capsys.readouterr().out
        assert returned == status, out
        return json.loads(out) if as_json else out

    return run


@pytest.fixture
def installed(monkeypatch):
    """A supported vLLM, vllm-gaudi and our kernels are there."""
    monkeypatch.setattr(attachment, "version", lambda package: "0.26.0")
    monkeypatch.setattr(our_ops, "extension_status", lambda: (True, ""))
    monkeypatch.setattr(plain_layer, "build", lambda flags: (None, flags))
    monkeypatch.setattr(plain_layer, "support_of", support_of)
    monkeypatch.setattr(plain_layer, "_time", lambda *_: DecodeTimes("Theirs", 100, 104))


def support_of(flags):
    """tests/explain has vLLM build the real layer, on mocked GPUs."""
    engine = Engine(flags.max_num_batched_tokens, flags.max_model_len)
    return Support(settings.load(), engine, LayerKind(flags.heads, flags.kv_heads, flags.head_size))


def failures(report):
    return {check["name"] for check in report["checks"] if not check["passed"]}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_sound_device_passes_and_the_report_holds_no_secret(check, device):
    environ = {settings.SLICE_CHUNK_SIZE: "2k", settings.STRATEGY: "pad"}
    report = check(f"--device {device}", HF_TOKEN="hush", VLLM_API_KEY="hush", **environ)
    assert not failures(report) and len(report["checks"]) >= (12 if device == "cpu" else 7)
    assert report["device"]["type"] == device and report["versions"]["torch"]
    rows = {row["name"]: (row["value"], row["source"]) for row in report["settings"]}
    assert rows[settings.STRATEGY] == ("pad", "environment")
    assert rows[settings.SLICE_CHUNK_SIZE] == (2048, "environment, which gave 2000")
    assert rows[settings.SLICE_THRESHOLD] == (8192, "default")
    assert "hush" not in json.dumps(report)


def test_broken_ops_and_a_broken_merge_each_fail(check, monkeypatch):
    flash, rope = our_ops.reshape_and_cache_flash, our_ops.rope_and_cache

    def missing_library(*_):
        raise OSError(f"cannot load {Path.home()}/lib.so\nand more")

    monkeypatch.setattr(our_ops, "reshape_and_cache", missing_library)
    monkeypatch.setattr(our_ops, "reshape_and_cache_flash", lambda k, v, *rest: flash(v, k, *rest))
    monkeypatch.setattr(
        our_ops, "rope_and_cache", lambda *a, **k: rope(*a, **k | {"is_neox": False})
    )
    monkeypatch.setattr(TileKernel, "merge", lambda self, total, part, out: total)
    report = check("--device cpu", status=1)
    assert failures(report) == {check["name"] for check in report["checks"]}
    assert "raised OSError: cannot load ~/lib.so" in [check["detail"] for check in report["checks"]]


@pytest.mark.parametrize(
    ("device", "environ", "active", "words"),
    [
        ("cpu", {}, [], "VLLM_KVSLICE_CPU=1 is not set"),
        ("cpu", {settings.CPU: "1"}, ["plugin", "CPU platform"], "neither"),
        ("cuda", {settings.ENABLED: "0"}, [], "ENABLED is off"),
        ("cuda", {"VLLM_PLUGINS": "other"}, [], "does not name kvslice"),
        (
            "cuda",
            {settings.FUSE: "1"},
            ["plugin", "cache write", "fused write", "decode attention"],
            "flash layout",
        ),
        (
            "cuda",
            {settings.FUSE: "1", settings.DECODE: "0"},
            ["plugin", "cache write", "fused write"],
            "DECODE is off",
        ),
        ("cuda", {settings.DECODE: "1"}, ["plugin", "cache write", "decode attention"], "is on"),
        (
            "cuda",
            {settings.STRATEGY: "pad"},
            ["plugin", "cache write", "sliced prefill"],
            f"chunks of {DEFAULT_CHUNK_SIZE}",
        ),
        ("cuda", PAGED_AND_SLICED, ["plugin", "cache write"], "needs the flash layout"),
        ("hpu", {settings.STRATEGY: "pad"}, ["plugin", "sliced prefill"], "chunks of 4096"),
        ("hpu", {settings.STRATEGY: "pad", "VLLM_MERGED_PREFILL": "1"}, ["plugin"], "merged"),
    ],
)
def test_which_paths_would_be_active_and_why(
    installed, monkeypatch, device, environ, active, words
):
    for name, value in environ.items():
        monkeypatch.setenv(name, value)
    paths = setup.paths(settings.load(environ), device, Flags(128, 8192, 32768))
    assert [path.name for path in paths if path.active and path.key != "share"] == active
    assert any(words in path.why for path in paths)


@pytest.mark.parametrize(
    ("release", "kernels", "words"), [((0, 25, 0), True, "this old"), ((0, 26, 0), False, "broken")]
)
def test_nothing_is_active_where_a_server_stands_aside(
    installed, monkeypatch, release, kernels, words
):
    monkeypatch.setattr(setup.backends, "vllm_release", lambda: release)
    monkeypatch.setattr(our_ops, "extension_status", lambda: (kernels, "broken"))
    (plugin,) = setup.paths(settings.load({settings.FAST: "1"}), "cuda", Flags(16, 512, 512))
    assert not plugin.active and words in plugin.why


@pytest.mark.parametrize(("release", "warns"), [("0.26.0", False), ("0.33.0", True)])
def test_an_untested_vllm_gaudi_is_named(installed, monkeypatch, release, warns):
    monkeypatch.setattr(setup.known.metadata, "version", lambda package: release)
    monkeypatch.setattr(setup.backends, "vllm_release", lambda: (0, 26, 0))
    plugin, *_ = setup.paths(settings.load({}), "hpu", Flags(128, 8192, 32768))
    assert plugin.active and (f"vllm-gaudi {release} is outside" in plugin.why) == warns


def test_the_decode_reference_takes_one_thread_and_gives_the_rest_back(monkeypatch):
    before, during = torch.get_num_threads(), []
    monkeypatch.setattr(
        cuda.selfcheck, "decode_error", lambda *_: during.append(torch.get_num_threads()) or 0
    )
    assert cuda._decode(cuda.LayerKind(8, 2, 128), share=True).passed
    assert during == [1] and torch.get_num_threads() == before


def test_nothing_is_active_in_a_vllm_that_lacks_a_hook(installed, monkeypatch):
    monkeypatch.setattr(plain_layer, "build", Mock(side_effect=ImportError))
    (plugin,) = setup.paths(settings.load({}), "cuda", Flags(16, 512, 512))
    assert not plugin.active and "lacks a hook" in plugin.why


@pytest.fixture
def no_proofs(monkeypatch):
    for module in (writes, attention, cuda):
        monkeypatch.setattr(
            module, "checks", lambda *device: {"a proof": lambda: Finding(True, "")}
        )


@pytest.mark.parametrize(
    ("device", "environ", "required", "unmet"),
    [
        ("cpu", {}, "kernels", []),
        ("cpu", {}, "kernels plugin decode", ["plugin", "decode"]),
        ("cpu", {settings.CPU: "1", settings.STRATEGY: "pad"}, "plugin slice decode", ["decode"]),
        ("cuda", {}, "plugin write --require fusion slice", ["fusion", "slice"]),
        ("cuda", {settings.FAST: "1"}, "plugin kernels write fusion decode slice", []),
        ("cuda", {settings.FAST: "1", settings.DECODE: "0"}, "share slice", ["share"]),
        ("cuda", {settings.ENABLED: "0"}, "plugin write", ["plugin", "write"]),
    ],
)
def test_a_path_that_is_required_must_be_active(
    check, installed, no_proofs, monkeypatch, device, environ, required, unmet
):
    monkeypatch.setattr(reports.devices, "pick", lambda wanted: device)
    monkeypatch.setattr(reports.devices, "name", str)
    report = check(f"--require {required}", status=int(bool(unmet)), **environ)
    assert list(report["unmet"]) == unmet and report["passed"] == (not unmet)


@pytest.mark.parametrize(
    ("ours", "environ", "flags", "is_active"),
    [
        (104, {settings.FAST: "1"}, "", True),
        (106, {settings.FAST: "1"}, "", False),
        (106, {settings.FAST: "1", settings.DECODE: "1"}, "", True),
        (106, {settings.FAST: "1"}, "--no-timing", True),
        (50, {}, "", False),
    ],
)
def test_decodes_are_timed_as_a_server_would(
    check, installed, no_proofs, monkeypatch, ours, environ, flags, is_active
):
    monkeypatch.setattr(reports.devices, "pick", lambda wanted: "cuda")
    monkeypatch.setattr(reports.devices, "name", str)
    monkeypatch.setattr(plain_layer, "_time", lambda *_: DecodeTimes("Theirs", ours, 100))
    text = check(f"--require decode {flags}", status=int(not is_active), as_json=False, **environ)
    assert (f"{100 / ours:.2f}x as fast as Theirs" in " ".join(text.split())) == (not flags)


def test_a_layer_that_vllm_refuses_has_no_path(installed, monkeypatch):
    monkeypatch.setattr(plain_layer, "build", Mock(side_effect=ValueError("no such\nheads")))
    _, *paths = setup.paths(settings.load({}), "cuda", Flags(16, 512, 512))
    assert {(p.active, p.why) for p in paths} == {
        (False, "vLLM refuses such a layer: no such heads")
    }


def test_without_a_gpu_the_report_tells_whether_the_kernels_load(check, no_proofs, monkeypatch):
    monkeypatch.setattr(our_ops, "extension_status", lambda: (False, "no binary"))
    text = check("--device cpu --require kernels", status=1, as_json=False)
    assert "FAILED: kernels is required, but is not active: no binary." in text
    assert "not loaded: no binary" in text and "would not use the plugin" in text


def test_cuda_has_no_check_of_tiles_that_no_server_runs(no_proofs, monkeypatch):
    monkeypatch.setattr(attention, "checks", lambda device: {"tiles": None})
    monkeypatch.setattr(reports.devices, "name", str)
    monkeypatch.setattr(reports.setup, "paths", lambda *_: [setup.Path("", True, "", "plugin")])
    report = reports.build("cuda", Flags(16, 512, 512), None)
    assert [each["name"] for each in report["checks"]] == ["a proof"]


def test_a_sound_gaudi_gets_timings_and_variables(check):
    with bridge.installed():
        report = check(SMALL)
    assert report["device"]["type"] == "hpu"
    tried = {timing["chunk_size"]: timing["ms"] for timing in report["timings"]}
    assert list(tried) == [1024, 2048] and not any(t["causal_tiles"] for t in report["timings"])
    assert report["export"] == {
        settings.STRATEGY: "pad",
        settings.SLICE_CHUNK_SIZE: str(min(tried, key=tried.get)),
        settings.CAUSAL_TILES: "0",
    }


def test_causal_tiles_are_candidates_where_their_statistics_merge(check):
    with bridge.installed(), ops.using(causal_statistics_merge=True):
        text = check(SMALL, as_json=False)
    assert "causal tiles" in text and "export VLLM_BUCKETING_STRATEGY=pad" in text


def test_a_faulty_gaudi_is_told_to_stay_unsliced(check):
    with bridge.installed(), ops.using(row_mask="refused"):
        report = check("--no-timing", status=1)
    assert "row masks with statistics" in failures(report)
    assert report["export"] == {settings.SLICE_ENABLED: "0"}


def test_heads_that_a_model_would_override_are_refused(capsys):
    assert main(["check", "model", "--heads", "8"]) == 2
    assert "heads of its own" in capsys.readouterr().err


@pytest.mark.vllm
def test_a_roll_back_that_leaves_the_compact_cache_in_the_flags_fails(capsys, monkeypatch):
    monkeypatch.setenv(settings.ENABLED, "0")
    assert main(["check", "--device", "cpu", "--vllm", "--kv-cache-dtype", "kvslice_int8"]) == 2
    out, err = capsys.readouterr()
    assert not out and "kvslice_int8" in err and "because VLLM_KVSLICE_ENABLED is off" in err


@pytest.mark.vllm
@pytest.mark.parametrize(("name", "value"), [(settings.ENABLED, "0"), ("VLLM_PLUGINS", "other")])
@pytest.mark.parametrize("command", ["check", "explain model"])
def test_a_roll_back_that_removes_the_cpu_platform_fails(capsys, monkeypatch, command, name, value):
    monkeypatch.setattr(reports.devices, "pick", lambda wanted, for_server=False: "cpu")
    monkeypatch.setenv(settings.CPU, "1")
    monkeypatch.setenv(name, value)
    assert main([*command.split(), "--vllm", "--host", "127.0.0.1"]) == 2
    out, err = capsys.readouterr()
    assert not out and f"needs our CPU platform, but {name}" in err


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("flags", "backend"),
    [
        ("", "FlashAttention 3"),
        ("--kv-cache-dtype fp8", "FlashAttention"),
        ("--kv-cache-dtype fp8 --attention-backend TRITON_ATTN", "Triton"),
    ],
)
def test_a_models_layers_are_timed_beside_their_own_backend(tmp_path, flags, backend):
    model = save(FAMILIES["Gemma 3, text only"], tmp_path / "model")
    words = ["check", model, "--json", "--require", "decode", "share", "--vllm", *flags.split()]
    report = json.loads(run_python(["-m", "vllm_kvslice", *words], {settings.DECODE: "1"}))
    (times,) = filter(None, (path["microseconds"] for path in report["paths"]))
    assert times["backend"].startswith(backend) and times["ours"] > 0


def test_an_absent_device_is_one_line(capsys):
    assert main(["check", "--device", "hpu"]) == 2
    assert capsys.readouterr().err == "kvslice: there is no hpu device on this machine\n"
