import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from vllm_kvslice import settings
from vllm_kvslice.backends.hpu import shapes
from vllm_kvslice.backends.hpu.memory import Heads
from vllm_kvslice.cli import main
from vllm_kvslice.slicing import picture
from vllm_kvslice.slicing.plan import Kind, plan_tiles
from vllm_kvslice.slicing.policy import SlicedPrefill

ROOT = Path(__file__).parents[2]
WORKED = "--query 9037 --context 8832 --block-size 64 --max-num-batched-tokens 16K"


@pytest.fixture
def plan(capsys, monkeypatch):
    def run(words, as_json=True, **environ):
        for name in settings.VARIABLES:
            monkeypatch.delenv(name, raising=False)
        for name, value in {settings.STRATEGY: "pad", **environ}.items():
            monkeypatch.setenv(name, value)
        assert main(["plan", *words.split(), *["--json"] * as_json]) == 0
        out = capsys.readouterr().out
        return json.loads(out) if as_json else out

    return run


def test_the_worked_example(plan):
    report = plan(WORKED)
    expected = {"enabled": True, "threshold": 8192, "chunk_size": 4096, "graph_breaks": False}
    assert report["settings"] == expected
    assert report["padded"] == [1, 10880, 11008]
    areas = {True: 0, False: 0}
    for tile in report["tiles"]:
        (top, bottom), (left, right) = tile["query"], tile["kv"]
        areas[tile["masked"]] += (bottom - top) * (right - left)
        assert not tile["causal"]
    assert (report["masked_scores"], report["scores"]) == (areas[True], sum(areas.values()))
    assert report["masked_scores"] <= 0.45 * report["scores"]
    assert report["mask_bytes"] <= 17e6 and report["shapes"] <= 6  # vllm-gaudi has 6
    assert report["unsliced"]["mask_bytes"] == 10880 * 21888 * 2


@pytest.mark.parametrize("tokens", [8192, 16384])
def test_most_tiles_of_a_long_context_are_unmasked(plan, tokens):
    tiles = plan(f"--query 8192 --context 122880 --max-num-batched-tokens {tokens}")["tiles"]
    assert sum(not tile["masked"] for tile in tiles) >= 0.85 * len(tiles)


def test_the_fine_diagonal_can_be_switched_off(plan):
    fine, whole = plan(WORKED), plan(WORKED, VLLM_KVSLICE_FINE_DIAGONAL="0")
    assert (fine["calls"], whole["calls"]) == (33, 15)
    assert whole["masked_scores"] - fine["masked_scores"] == 2 * (4096**2 - 4 * 1024**2)


def test_it_reads_the_servers_environment(plan):
    environ = {settings.CAUSAL_TILES: "1", settings.SLICE_CHUNK_SIZE: "2k", "PT_HPU_LAZY_MODE": "1"}
    report = plan(WORKED, VLLM_PROMPT_QUERY_BUCKET_PAD_PERCENT="0", **environ)
    assert report["padded"] == [1, 9088, 11008]
    assert report["settings"]["chunk_size"] == 2048 and report["settings"]["graph_breaks"]
    assert sum(tile["causal"] for tile in report["tiles"]) == 5


@pytest.mark.parametrize(
    ("words", "environ", "reason", "masked"),
    [
        ("--query 8000", {}, "no context", False),
        ("--query 100 --context 100", {}, "below the threshold", True),
        (WORKED, {settings.STRATEGY: ""}, "neither", True),
        (WORKED, {"VLLM_MERGED_PREFILL": "1"}, "merged prefill", True),
    ],
)
def test_an_unsliced_step_is_one_call_with_its_reason(plan, words, environ, reason, masked):
    report = plan(words, **environ)
    (tile,) = report["tiles"]
    assert reason in report["reason"] and reason in plan(words, as_json=False, **environ)
    assert (tile["masked"], tile["causal"], report["mask_bytes"] > 0) == (
        masked,
        not masked,
        masked,
    )


def test_it_says_when_the_servers_buckets_would_differ(plan):
    assert (
        "needs VLLM_BUCKETING_STRATEGY=pad" in plan("", VLLM_BUCKETING_STRATEGY="exp")["notes"][0]
    )
    assert "FROM_FILE" in plan("", VLLM_BUCKETING_FROM_FILE="buckets.txt")["notes"][0]


def test_it_shows_the_buckets_that_the_server_would_make(plan):
    report = plan("", VLLM_EXPONENTIAL_BUCKETING="true")
    assert (len(report["buckets"]), report["strategy"]) == (144, "exp")
    assert "VLLM_EXPONENTIAL_BUCKETING is set" in report["notes"][0]


def test_it_counts_batch_buckets(plan):
    report = plan("", VLLM_PROMPT_BS_BUCKET_MAX="4")
    assert len(report["buckets"]) == 1549 and [4, 2048, 129024] in report["buckets"]
    assert "4 (queries up to 2048)" in plan("", as_json=False, VLLM_PROMPT_BS_BUCKET_MAX="4")


def test_it_says_that_pad_multiplies_the_buckets(plan):
    assert "495 buckets, not exp's 144" in plan("", VLLM_BUCKETING_STRATEGY="")["notes"][0]


def test_its_advice_brings_too_many_buckets_down(plan):
    report = plan("--max-model-len 256K")
    assert len(report["buckets"]) == 751 and "run out of memory" in report["notes"][-1]
    advised = {name: str(value) for name, value in report["fewer_buckets"].items()}
    fewer = plan("--max-model-len 256K", **advised)
    assert len(fewer["buckets"]) <= 200 and fewer["fewer_buckets"] is None and not fewer["notes"]
    assert f"reduce that to {len(fewer['buckets'])}," in report["notes"][-1]


def test_many_buckets_need_only_a_few_plans(plan, monkeypatch):
    tiles, whole = [], SlicedPrefill.plan
    monkeypatch.setattr(
        SlicedPrefill, "plan", lambda *a: tiles.extend(whole(*a).tiles) or whole(*a)
    )
    report = plan("--max-model-len 10M")
    assert (len(report["buckets"]), report["tile_shapes"]) == (20719, 86) and len(tiles) < 5000
    no_padding = {f"VLLM_PROMPT_{name}_BUCKET_PAD_PERCENT": "0" for name in ("QUERY", "CTX")}
    assert len(plan("", **no_padding)["buckets"]) == 32864


def test_an_unsliced_step_at_128k_is_cut_by_rows(plan):
    report = plan("--query 8192 --context 122880", VLLM_HPU_FSDPA_SLICE_ENABLED="0")
    assert [tile["query"] for tile in report["tiles"]] == [[0, 4096], [4096, 8192]]
    assert report["mask_bytes"] == 2**31 and "by query rows" in report["notes"][0]


@pytest.mark.vllm
def test_the_70b_config_has_few_buckets_and_a_known_peak(plan, tmp_path):
    sizes = {"num_attention_heads": 64, "num_key_value_heads": 8, "hidden_size": 8192}
    (tmp_path / "config.json").write_text(json.dumps(sizes | {"model_type": "llama"}))
    lines = (ROOT / "configs/serve/gaudi-128k.env").read_text().splitlines()
    environ = dict(line.split("=") for line in lines if not line.startswith("#"))
    words = f"--model {tmp_path} --tensor-parallel-size 4"
    report = plan(words, **environ)
    assert (len(report["buckets"]), report["tile_shapes"]) == (174, 14)
    memory = report["memory"]
    assert memory["padded"] == [1, 8192, 122880]
    assert memory["input_bytes"] == (8192 * 16 + 2 * 131072 * 2) * 128 * 2
    assert memory["input_bytes"] < memory["peak_bytes"] < memory["unsliced_peak_bytes"] - 2**30
    assert f"{memory['peak_bytes'] / 1e6:.0f} MB" in " ".join(plan(words, as_json=False).split())


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"QUERY_BUCKET_MIN": 24576, "QUERY_BUCKET_MAX": 32768}, "because no bucket fits"),
        ({"QUERY_BUCKET_MIN": 0}, "QUERY_BUCKET_MIN=0 is not valid"),
        ({"QUERY_BUCKET_MAX": 0}, "QUERY_BUCKET_MAX=0 is not valid"),
        ({"BS_BUCKET_MAX": 0}, "BS_BUCKET_MAX=0 is not valid"),
        ({"QUERY_BUCKET_MAX": 64}, "would refuse to start: VLLM_PROMPT_QUERY_BUCKET_MIN is 128"),
        ({"QUERY_BUCKET_STEP": 1, "QUERY_BUCKET_PAD_MAX": 1, "CTX_BUCKET_PAD_MAX": 1}, "500,000"),
    ],
)
def test_buckets_that_no_server_could_use_are_one_line(capsys, monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(f"VLLM_PROMPT_{name}", str(value))
    assert main(["plan"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_unchecked_guards_leave_a_bucket_one_plan(plan):
    assert plan(WORKED)["proven_context"] == 8192
    assert plan(WORKED, VLLM_FULL_WARMUP="true")["proven_context"] == 0


def test_a_window_skips_tiles(plan):
    request = "--query 8192 --context 122880"
    assert plan(f"{request} --window 1K")["calls"] < plan(request)["calls"] / 5


def test_with_no_request_it_lists_the_buckets(plan):
    report = plan("")
    assert len(report["buckets"]) == 495 and [1, 8192, 122880] in report["buckets"]
    text = plan("", as_json=False)
    assert "5376" in text and f"compiles {report['tile_shapes']} distinct tile shapes" in text


def test_the_text_has_the_picture_and_both_columns(plan):
    text = plan(WORKED, as_json=False)
    assert "... rrr" in text and "rrr ttt" in text and "476,282,880" in text


def test_the_picture_in_the_docs_is_the_one_that_it_draws(plan, tmp_path):
    report = plan(f"{WORKED} --svg {tmp_path / 'tiles.svg'}")
    drawn = (tmp_path / "tiles.svg").read_text()
    fills = [element.get("fill") for element in ElementTree.fromstring(drawn)]
    for kind in (Kind.FULL, Kind.ROW, Kind.TRIANGLE):
        tiles = sum(tile["kind"] == kind.value for tile in report["tiles"])
        assert fills.count(picture.LEGEND[kind][1]) == tiles + 1  # and one in the legend
    assert drawn == (ROOT / "docs" / "tiles.svg").read_text()


@pytest.mark.parametrize("width", [8, 40, 96])
@pytest.mark.parametrize("sizes", [(1, 1), (128, 10**6), (30000, 128)])
def test_any_plan_fits_the_terminal(sizes, width):
    grid = picture.text_grid(plan_tiles(*sizes, 1024, causal_tiles=False, min_context=0), width)
    assert 1 <= len(grid) <= 12 and all(len(row) <= width and any(row) for row in grid)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--query 9000", "exceeds --max-num-batched-tokens 8192"),
        ("--query 100 --context 131072", "exceeds --max-model-len"),
        ("--context 5", "need --query"),
        ("--query 5 --svg missing/folder/tiles.svg", "No such file"),
        ("--query 5 --svg /dev/full", "cannot write /dev/full: No space left"),
        ("--max-model-len 1000000M", "above the limit of 134217728"),
        (
            "--query 1M --context 9M --max-num-batched-tokens 1M --max-model-len 10M",
            "100,000 tiles",
        ),
        ("--tensor-parallel-size 2", "needs --model"),
    ],
)
def test_a_bad_request_is_one_line(capsys, words, message):
    assert main(["plan", *words.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("has_global", [False, True])
def test_a_models_window_is_planned_or_named(plan, monkeypatch, has_global):
    monkeypatch.setattr(
        shapes, "read", lambda *_: shapes.Layers(Heads(8, 2, 128), 1024, has_global)
    )
    report = plan(f"{WORKED} --model m")
    assert report["tiles"] == plan(WORKED + " --window 1024" * (not has_global))["tiles"]
    assert report["memory"]["window"] == (None if has_global else 1024)
    assert any("--window 1024" in note for note in report["notes"]) == has_global


def test_a_picture_replaces_only_a_picture(plan, tmp_path, capsys):
    config, link, picture_file = (tmp_path / name for name in ("c.json", "link.svg", "tiles"))
    config.write_text('{"note": "<svg"}')
    link.symlink_to(config)
    for path in (config, link):
        assert main(["plan", "--query", "5", "--model", str(config), "--svg", str(path)]) == 2
        assert "would overwrite" in capsys.readouterr().err
    assert main(["bench", "serve", "m", "--plot", str(link)]) == 2
    assert "would overwrite" in capsys.readouterr().err
    assert config.read_text() == '{"note": "<svg"}'
    for query in (5, 6):
        plan(f"--query {query} --svg {picture_file}")
        assert f"[1, {query}, 0]" in picture_file.read_text()


@pytest.mark.parametrize("words", ["--query 0", "--query ten", "--block-size 0", "--context -1"])
def test_a_bad_number_is_named(capsys, words):
    with pytest.raises(SystemExit):
        main(["plan", *words.split()])
    assert "is not a whole number" in capsys.readouterr().err


def test_it_needs_neither_torch_nor_vllm():
    code = (
        "import sys; sys.modules.update(torch=None, vllm=None); from vllm_kvslice.cli import main; "
        f"sys.exit(main(['plan', *{WORKED.split()}]))"
    )
    assert "10880" in subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
