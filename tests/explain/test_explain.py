"""vLLM's own selector and layers under a mocked GPU, and what the command makes of the answers."""

import json
import re
from copy import deepcopy

import pytest

from tests.explain import support_table
from tests.explain.asking import TIMES, ask_all
from tests.explain.families import FAMILIES, family, save
from vllm_kvslice import backends, ops, settings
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
IS_NEWEST = backends.vllm_release() == backends.NEWEST_VLLM
QWEN3, FAST = FAMILIES["Qwen3"], {settings.FAST: "1"}
NGRAM = json.dumps({"method": "ngram", "num_speculative_tokens": 3})
CACHING = "--enable-prefix-caching"  # vLLM 0.26 leaves it off for a hybrid model.
INT8 = ["--kv-cache-dtype", "kvslice_int8"]
DRAFTS = ["draft_model", "eagle"]
GEMMA = "Gemma 4" if IS_NEWEST else "Gemma 3"
IMAGES, SPARSE = FAMILIES[f"{GEMMA}, with images"], FAMILIES["DeepSeek-V3.2"]


def drafted(method):
    speculation = {"method": method, "model": "$MODEL", "num_speculative_tokens": 3}
    return FAMILIES["Llama 3"], "H100", ["--speculative-config", json.dumps(speculation)], FAST


def limited(**limits):
    return IMAGES, "H100", ["--limit-mm-per-prompt", json.dumps(limits)], FAST


QUESTIONS = {
    **{(name, "H100"): support_table.QUESTIONS[name, "H100"] for name in FAMILIES},
    **{
        (name, "8 ranks"): (config, "H100", ["-tp", "8"], FAST) for name, config in FAMILIES.items()
    },
    "sparse on ampere": (SPARSE, "A100", ["-tp", "8"], FAST),
    "draft_model": drafted("draft_model"),
    "eagle": drafted("eagle"),
    "language model only": (IMAGES, "H100", ["--language-model-only"], FAST),
    "no media": limited(image=0, video=0, audio=0),
    "video only": limited(image=0),
    "fast": (QWEN3, "H100", [], FAST),
    "compact": (QWEN3, "A100", [*INT8, "-tp", "2"], {}),
    "compact with images": (IMAGES, "H100", INT8, {}),
    "default": (QWEN3, "H100", [], {}),
    "16 ranks": (QWEN3, "H200", ["-tp", "16", "--port", "80"], FAST),
    "experts": (FAMILIES["GLM-4.7"], "H200", ["-tp", "2", "--enable-expert-parallel"], FAST),
    "3 ranks": (QWEN3, "H200", ["-tp", "3"], FAST),
    "bad flag": (QWEN3, "H200", ["--no-such-flag"], FAST),
    "ampere": (QWEN3, "A100", [], FAST),
    "ampere fp8": (QWEN3, "A100", ["--kv-cache-dtype", "fp8"], FAST),
    "blackwell": (QWEN3, "B200", [], FAST),
    "speculation": (QWEN3, "H100", ["--speculative-config", NGRAM], FAST),
    "invariant": (QWEN3, "H100", [], FAST | {"VLLM_BATCH_INVARIANT": "1"}),
    "eager": (QWEN3, "H100", ["--enforce-eager"], FAST),
    "hybrid": (FAMILIES["Qwen3.5"], "H100", ["--enforce-eager", CACHING], FAST),
    "windows": (FAMILIES["Gemma 3, text only"], "H100", [], FAST),
    "mla": (FAMILIES["DeepSeek-V3, Kimi K2"], "H100", [], FAST),
    "alibi": (
        family("BloomForCausalLM", "bloom", 8, 8, 128, n_head=8, n_layer=2),
        "H100",
        [],
        FAST,
    ),
    "check fast": (None, "H100", [], FAST),
    "check timed": (None, "H100", {"window": 512}, FAST),
    "check timed in fp8": (None, "H100", {"cache_dtype": "fp8"}, FAST),
    "check timed on Triton": (None, "H100", {"backend": "TRITON_ATTN", "cache_dtype": "fp8"}, FAST),
    "check default": (None, "H100", [], {}),
    "check ampere": (None, "A100", [], FAST),
    "check blackwell": (None, "B200", [], FAST),
    "check invariant": (None, "H100", [], FAST | {"VLLM_BATCH_INVARIANT": "1"}),
}


@pytest.fixture(scope="module")
def answers():
    return ask_all(QUESTIONS | (support_table.QUESTIONS if IS_NEWEST else {}))


@pytest.fixture
def explain(answers, capsys, monkeypatch, tmp_path):
    def run(name, *words, command="explain", status=0):
        for variable, value in QUESTIONS[name][3].items():
            monkeypatch.setenv(variable, value)
        monkeypatch.setattr(
            reports, "_ask", lambda *_: deepcopy((answers[name], answers[name].engine))
        )
        assert main([command, str(tmp_path), *words]) == status
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in words else out

    return run


def states(layer, key="active"):
    return {name: path[key] for name, path in layer["paths"].items() if name != "share"}


def test_a_dense_model_on_hopper(answers):
    (layer,) = answers["fast"]
    shape = {"count": 2, "query_heads": 32, "kv_heads": 8, "head_size": 128, "window": None}
    assert shape.items() <= layer.items() and layer["backend"] == "FLASH_ATTN"
    assert states(layer) == {"write": True, "fusion": None, "decode": True, "slice": True}
    (default,) = answers["default"]
    assert states(default) == {"write": True, "fusion": False, "decode": False, "slice": False}
    assert states(default, "available") == states(layer)


def test_vllms_flags_decide(answers):
    (layer,) = answers["16 ranks"]
    assert (layer["query_heads"], layer["kv_heads"]) == (2, 1)
    assert answers["experts"][0]["kv_heads"] == 4
    assert answers["ampere"][0]["flash_attention"] == 2
    assert answers["ampere fp8"][0]["backend"] == answers["blackwell"][0]["backend"] == "FLASHINFER"
    assert "must be divisible by tensor parallel size (3)" in answers["3 ranks"]
    assert answers["bad flag"].endswith("unrecognized arguments: --no-such-flag")


@pytest.mark.parametrize(
    ("name", "path", "words"),
    [
        ("invariant", "fusion", "batch invariance"),
        ("eager", "fusion", "--enforce-eager"),
        ("hybrid", "fusion", "breakable CUDA graphs" if IS_NEWEST else "--enforce-eager"),
        ("windows", "slice", "a sliding window"),
        ("alibi", "decode", "ALiBi"),
        ("blackwell", "slice", "FlashInfer"),
    ],
)
def test_a_path_that_would_not_run_says_why(answers, name, path, words):
    verdict = answers[name][0]["paths"][path]
    assert verdict["active"] is verdict["available"] is False and words in verdict["reason"]


def test_speculation_keeps_every_attention_path(answers):
    paths = answers["speculation"][0]["paths"]
    assert all(paths[path]["active"] for path in ("decode", "share", "slice"))


def test_each_kind_of_attention_layer_has_an_entry(answers):
    assert [(layer["count"], layer["window"]) for layer in answers["windows"]] == [
        (1, 1024),
        (1, None),
    ]
    assert [(layer["count"], layer["head_size"]) for layer in answers["hybrid"]] == [(1, 256)]


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_has_an_answer_with_one_ranks_heads(answers, name):
    whole, share = answers[name, "H100"], answers[name, "8 ranks"]
    assert isinstance(whole, list) and isinstance(share, list), (whole, share)
    assert whole[0]["query_heads"] == (share[0]["query_heads"] and share[0]["query_heads"] * 8)


def test_a_gpu_that_vllm_has_no_kernel_for_gets_vllms_reason(answers):
    assert answers["sparse on ampere"].startswith("vLLM cannot set up")
    assert "compute capability not supported" in answers["sparse on ampere"]
    if IS_NEWEST:
        assert "does not support compute capability 8.0" in answers["DeepSeek-V4", "A100"]


@pytest.mark.parametrize(
    "name", [(name, "H100") for name in ("Llama 3", "Qwen3", "gpt-oss")] + ["hybrid", *DRAFTS]
)
def test_no_ordinary_layer_is_refused_for_an_option_that_the_plugin_does_not_know(answers, name):
    for layer in answers[name]:
        for path in ("write", "decode", "share"):
            assert layer["paths"][path]["active"], layer["paths"][path]["reason"]


@pytest.mark.parametrize("method", DRAFTS)
def test_a_draft_models_layers_are_listed(answers, explain, method):
    assert [(each["count"], each["draft"]) for each in answers[method]] == [(2, False), (2, True)]
    assert "2 draft layers: 32/8 heads" in explain(method, "--gpu", "H100")


def test_a_config_without_a_tokenizer_keeps_its_images_unless_a_flag_turns_them_off(answers):
    with_images, text_only = (
        answers[f"{GEMMA}, {x}", "H100"] for x in ("with images", "text only")
    )
    assert with_images != text_only and answers["video only"] == with_images
    # vLLM 0.26 keeps the images' mask whatever the flags.
    expected = text_only if IS_NEWEST else with_images
    assert answers["language model only"] == answers["no media"] == expected
    if IS_NEWEST:
        assert (with_images[0]["backend"], text_only[0]["backend"]) == (
            "TRITON_FLASH_ATTN",
            "FLASH_ATTN",
        )


@pytest.mark.parametrize("name", ["fast", "default", "ampere", "blackwell", "invariant"])
def test_check_agrees(answers, name):
    (layer,) = answers[name]
    for path, verdict in layer["paths"].items():
        assert answers[f"check {name}"][path][0] == (verdict["active"] is not False)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("timed", "FlashAttention 3"),
        ("timed in fp8", f"FlashAttention {4 if IS_NEWEST else 3}"),
        ("timed on Triton", "Triton"),
    ],
)
def test_check_builds_this_releases_builder_for_the_speed_check(answers, name, backend):
    paths = answers[f"check {name}"]
    assert paths["plugin"][0], paths
    assert paths["decode"][2] == {"backend": backend} | TIMES, paths


@pytest.mark.skipif(not IS_NEWEST, reason="the table is for the newest vLLM")
def test_the_readme_has_the_same_answers(answers):
    (found,) = support_table.TABLE.findall(support_table.README.read_text())
    assert found == support_table.render(answers), "run python -m tests.explain.support_table"


def test_it_ends_with_the_variables_to_export(explain, monkeypatch):
    text = explain("default", "--gpu", "h100")
    assert "2 layers: 32/8 heads of size 128, FLASH_ATTN (FlashAttention 3)" in text
    assert "The variables below add: the fused write, decode attention" in text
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
def test_the_gate_judges_the_model_and_its_flags(explain, answers, monkeypatch, name, ours, unmet):
    timed = []

    def build(flags):
        timed.append(flags)
        return None, Support(settings.load(), Engine(8192, 32768), LayerKind(8, 2, 128))

    monkeypatch.setattr(reports.devices, "pick", lambda *_, **__: "cuda")
    monkeypatch.setattr(reports.devices, "name", str)
    monkeypatch.setattr(reports, "_this_gpu", lambda: GPUS["H100"])
    monkeypatch.setattr(ops, "extension_status", lambda: (True, ""))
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


@pytest.mark.parametrize(
    ("name", "caveat"),
    [("default", ""), ("experts", "mixture of experts"), ("hybrid", "hybrid"), ("mla", "backend")],
)
def test_an_estimate_ends_with_the_command_to_run(explain, answers, tmp_path, name, caveat):
    line = {"input_length": 4096, "output_length": 99, "hash_ids": list(range(8))}
    (file := tmp_path / "trace.jsonl").write_text(f"{json.dumps(line)}\n" * 32)
    words = "--gpu", "H100", "--trace", str(file), "--concurrency", "32"
    flags = "--vllm", "--served-model-name", "a; b", "--hf-token", "x"
    traffic = explain(name, "--json", *words, *flags)["traffic"]
    assert (traffic["attended_over_read"] > 20) == (name != "mla")
    assert (traffic["speedup"]["auto"] == 1) >= (name == "mla") and caveat in str(
        traffic["caveats"]
    )
    assert ("kvslice_int8" in traffic["speedup"]) == (IS_NEWEST and name != "mla")
    assert (0 < answers[name].engine["experts_used"] < 1) == (name == "experts")
    command = f"vllm serve {tmp_path} --served-model-name 'a; b' --hf-token '(hidden)'"
    text = explain(name, *words, *flags)
    assert text.endswith(f"\n{f'{settings.FAST}=1 ' * (name != 'mla')}{command}\n")
    assert "An estimate for 32 requests" in text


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
def test_the_command_from_end_to_end(tmp_path, capsys):
    (tmp_path / "serve.yaml").write_text("tensor-parallel-size: 4\n")
    flags = ["--vllm", "--config", str(tmp_path / "serve.yaml")]
    assert main(["explain", save(QWEN3, tmp_path / "it's; $HOME"), "--gpu", "H100", *flags]) == 0
    assert "2 layers: 8/2 heads of size 128" in capsys.readouterr().out
