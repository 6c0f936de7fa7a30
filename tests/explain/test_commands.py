"""What `kvslice explain` and `kvslice check` make of vLLM's answers."""

import json
import re
import shlex
from copy import deepcopy

import pytest

from tests.explain.asking import states
from tests.explain.families import save
from tests.explain.questions import DRAFTS, FAST, GEMMA, IS_NEWEST, NGRAM, QUESTIONS, QWEN3
from vllm_kvslice import ops, settings
from vllm_kvslice.backends.cuda.support.features import Engine, LayerKind
from vllm_kvslice.backends.cuda.support.speed import DecodeTimes
from vllm_kvslice.backends.cuda.support.verdicts import Support
from vllm_kvslice.check import plain_layer
from vllm_kvslice.check import report as check
from vllm_kvslice.check.outcome import Finding
from vllm_kvslice.cli import main
from vllm_kvslice.explain import report as reports
from vllm_kvslice.explain.gpus import GPUS

pytestmark = pytest.mark.vllm


@pytest.fixture
def explain(answers, capsys, monkeypatch, tmp_path):
    def run(name, *words, command="explain", status=0):
        for variable, value in QUESTIONS[name][3].items():
            monkeypatch.setenv(variable, value)
        monkeypatch.setattr(reports, "_ask", lambda *_: deepcopy(answers[name].whole))
        assert main([command, str(tmp_path), *words]) == status
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in words else out

    return run


@pytest.fixture
def on_h100(monkeypatch):
    monkeypatch.setattr(reports.devices, "pick", lambda *_, **__: "cuda")
    monkeypatch.setattr(reports.devices, "name", str)
    monkeypatch.setattr(reports, "_this_gpu", lambda: GPUS["H100"])
    monkeypatch.setattr(ops, "extension_status", lambda: (True, ""))


@pytest.mark.parametrize("method", DRAFTS)
def test_a_draft_models_layers_are_listed(answers, explain, method):
    assert [(each["count"], each["draft"]) for each in answers[method]] == [(2, False), (2, True)]
    assert "2 draft layers: 32/8 heads" in explain(method, "--gpu", "H100")


def test_it_ends_with_the_variables_to_export(explain, monkeypatch):
    text = explain("default", "--gpu", "h100")
    assert "2 layers: 32/8 heads of size 128, FLASH_ATTN (FlashAttention 3)" in text
    assert "With the settings below, it would also use: the fused write, decode attention" in text
    assert text.endswith("export VLLM_KVSLICE_FAST=1\n")
    monkeypatch.setenv(settings.FUSE, "0")
    assert explain("default", "--gpu", "H100", "--json")["export"] == FAST | {settings.FUSE: "1"}


@pytest.mark.parametrize(
    ("name", "environ", "gpu", "words"),
    [
        (
            "mla",
            {},
            "H100",
            "does nothing for this model here, because the plugin has no adapter",
        ),
        ("fast", {settings.ENABLED: "0"}, "H100", "because VLLM_KVSLICE_ENABLED is off"),
        ("fast", {"VLLM_PLUGINS": "other"}, "H100", "because VLLM_PLUGINS does not name"),
        ("fast", {}, None, "because there is no accelerator"),
        ("invariant", {}, "H100", "None of its options applies"),
    ],
)
def test_a_model_that_gains_nothing_is_told_so(explain, monkeypatch, name, environ, gpu, words):
    monkeypatch.setattr(reports.devices, "pick", lambda *_, **__: "cpu")
    for variable, value in environ.items():
        monkeypatch.setenv(variable, value)
    report = explain(name, "--json", *["--gpu", gpu] * bool(gpu))
    assert words in report["summary"] and report["export"] == {}


def test_gaudi_is_told_its_own_variables(explain, monkeypatch):
    monkeypatch.setattr(reports.devices, "pick", lambda *_, **__: "hpu")
    monkeypatch.setattr(reports.attachment, "version", lambda package: "0.26.0")
    report = explain("default", "--json")
    assert states(report["layers"][0], "available")["slice"] is None
    assert report["export"] == {settings.STRATEGY: "pad", settings.SLICE_ENABLED: "1"}


def test_gaudi_slices_no_model_with_a_mask_of_its_own(explain, monkeypatch):
    monkeypatch.setattr(reports.devices, "pick", lambda *_, **__: "hpu")
    monkeypatch.setattr(reports.attachment, "version", lambda package: "0.26.0")
    report = explain((f"{GEMMA}, with images", "H100"), "--json")
    assert "a mask of its own" in report["summary"] and report["export"] == {}


@pytest.mark.parametrize(
    ("name", "ours", "unmet"),
    [
        ("fast", 100, {}),
        ("windows", 100, {}),
        ("fast", 110, dict.fromkeys(("decode", "share"), "only 0.91x|needs decode")),
        ("mla", 100, dict.fromkeys(("decode", "share", "slice"), "no adapter")),
        ("ampere fp8", 100, {"slice": "does not support"}),
    ],
)
def test_the_gate_judges_the_model_and_its_flags(
    explain, answers, on_h100, monkeypatch, name, ours, unmet
):
    timed = []

    def build(flags):
        timed.append(flags)
        return None, Support(settings.load(), Engine(8192, 32768), LayerKind(8, 2, 128))

    monkeypatch.setattr(check, "attempt", lambda proof: Finding(True, ""))
    monkeypatch.setattr(check.cuda, "checks", dict)
    monkeypatch.setattr(plain_layer, "build", build)
    monkeypatch.setattr(plain_layer, "support_of", lambda support: support)
    monkeypatch.setattr(plain_layer, "_time", lambda *_: DecodeTimes("Theirs", ours, 100))
    words = "--json", "--require", "decode", "share", "slice"
    report = explain(name, *words, command="check", status=int(bool(unmet)))
    assert report["unmet"].keys() == unmet.keys()
    assert all(re.search(words, report["unmet"][path]) for path, words in unmet.items())
    decoding = [layer for layer in answers[name] if layer["paths"]["decode"]["active"]]
    assert [(f.heads, f.window, f.backend, f.cache_dtype) for f in timed] == [
        (x["query_heads"], x["window"], x["backend"], answers[name].engine["cache_dtype"])
        for x in decoding
    ]


@pytest.fixture
def trace(tmp_path):
    line = {"input_length": 4096, "output_length": 99, "hash_ids": list(range(8))}
    (file := tmp_path / "trace.jsonl").write_text(f"{json.dumps(line)}\n" * 32)
    return "--gpu", "H100", "--trace", str(file), "--concurrency", "32"


@pytest.mark.parametrize(
    ("name", "caveat"),
    [("default", ""), ("experts", "mixture of experts"), ("hybrid", "hybrid"), ("mla", "backend")],
)
def test_an_estimate_ends_with_the_command_to_run(explain, answers, trace, tmp_path, name, caveat):
    flags = "--vllm", "--served-model-name", "a; b", "--hf-token", "x"
    traffic = explain(name, "--json", *trace, *flags)["traffic"]
    assert (traffic["attended_over_read"] > 4) == (name != "mla")
    assert (traffic["speedup"]["auto"] == 1) >= (name == "mla")
    assert caveat in str(traffic["caveats"]) and "stock_fp8" in traffic["speedup"]
    assert ("kvslice_int8" in traffic["speedup"]) == (IS_NEWEST and name != "mla")
    assert ("kvslice_int4" in traffic["speedup"]) == (IS_NEWEST and name != "mla")
    assert ("no figure for kvslice_int8" in str(traffic["caveats"])) == (
        IS_NEWEST and name == "mla"
    )
    assert (0 < answers[name].engine["experts_used"] < 1) == (name == "experts")
    assert (answers[name].engine["state_bytes"] > 0) == (name == "hybrid")
    command = f"vllm serve {tmp_path} --served-model-name 'a; b' --hf-token '(hidden)'"
    text = explain(name, *trace, *flags)
    assert text.endswith(f"says (hidden).\n{f'{settings.FAST}=1 ' * (name != 'mla')}{command}\n")
    assert "Over stock vLLM with its default cache, as in your flags:" in text
    assert re.search(r"\dx  stock vLLM with --kv-cache-dtype fp8", text)
    assert f"{traffic['requests_held']['fp8']:,}  with --kv-cache-dtype fp8\n" in text


def test_a_command_without_secrets_is_printed_whole(explain, trace, tmp_path):
    flags = ["--long-prefill-token-threshold", "2048", "--max-num-batched-tokens=8K"]
    flags += ["--speculative-config", NGRAM, "--tokenizer-mode", "auto"]
    text = explain("default", *trace, "--vllm", *flags)
    words = shlex.split(text.splitlines()[-1])
    assert words == [f"{settings.FAST}=1", "vllm", "serve", str(tmp_path), *flags]
    assert "hidden" not in text and settings.PREFILL_CHUNK_SIZE not in text


def test_a_cache_too_small_for_one_request_would_stop_the_server(
    explain, trace, on_h100, capsys, tmp_path
):
    text = explain("small cache", *trace)
    assert "needs room for one request of 32,768" in text
    assert text.endswith(" --max-model-len auto\n")
    assert main(["check", str(tmp_path)]) == 2
    assert "the server would not start: the cache holds about" in capsys.readouterr().err


@pytest.mark.skipif(not IS_NEWEST, reason="the oldest vLLM has no compact caches")
@pytest.mark.parametrize("command", ["check", "explain"])
def test_both_commands_end_with_the_servers_refusal(
    answers, on_h100, monkeypatch, capsys, tmp_path, command
):
    monkeypatch.setattr(reports, "_ask", lambda *_: {"error": answers["compact with a connector"]})
    assert main([command, str(tmp_path)]) == 2
    assert "because the KV connector 'ExampleConnector'" in capsys.readouterr().err


def test_offloading_is_noticed(answers):
    plain, found = answers["default"].engine, answers["offloading"].engine
    assert found["has_connector"] and "offloaded" in found["uncounted_memory"][0]
    assert not plain["has_connector"] and not plain["uncounted_memory"]


def test_a_compact_cache_needs_no_variable_or_is_refused(explain, answers):
    if not IS_NEWEST:
        assert "invalid choice: 'kvslice_int8'" in answers["compact"]
        return
    text = explain("compact", "--gpu", "A100")
    assert "16/4 heads of size 128, kvslice_int8" in text
    assert " off " not in text and "export" not in text
    assert "--language-model-only" in answers["compact with images"]


def test_another_machines_kernels_are_taken_on_trust(explain, monkeypatch):
    monkeypatch.setattr(ops, "extension_status", lambda: (False, "there is no binary"))
    report = explain("fast", "--gpu", "H100", "--json")
    assert report["export"] == FAST and "there is no binary" in report["notes"][0]


def test_a_missing_folder_is_one_line(capsys):
    assert main(["explain", "./no/such/folder", "--gpu", "H100"]) == 2
    assert "no model folder './no/such/folder'" in capsys.readouterr().err


@pytest.mark.skipif(IS_NEWEST, reason="it imports vLLM once more, and one release shows enough")
def test_the_command_from_end_to_end(tmp_path, capsys, trace):
    (tmp_path / "serve.yaml").write_text("tensor-parallel-size: 4\n")
    flags = ["--config", str(tmp_path / "serve.yaml"), "--long-prefill-token-threshold", "2048"]
    model = save(QWEN3, tmp_path / "it's; $HOME")
    assert main(["explain", model, *trace, "--vllm", *flags]) == 0
    text = capsys.readouterr().out
    assert (
        "2 layers: 8/2 heads of size 128" in text and "stock vLLM with --kv-cache-dtype fp8" in text
    )
    # vLLM has just accepted these same words.
    assert shlex.split(text.splitlines()[-1])[1:] == ["vllm", "serve", model, *flags]
