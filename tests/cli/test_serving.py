"""The commands that start a server, from end to end on the CPU platform."""

import json
import shutil

import pytest

from tests import tiny_model
from tests.evaluation.data import save_problems
from tests.processes import CPU, python, run_python
from tests.traces.files import mooncake, save
from vllm_kvslice.cli import bench_serve, main
from vllm_kvslice.cli import eval as eval_command
from vllm_kvslice.evaluation.compare import TASKS_FOLDER

KVSLICE = ["-m", "vllm_kvslice"]
SERVED = {"VLLM_KVSLICE_CPU": "1"}
SMALL_STEPS = ["--dtype", "float32", "--max-num-batched-tokens", "512"]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    tiny_model.save(folder)
    return folder


def test_demo():
    # The counts below come from /metrics, where vLLM's Rust front end would not have them.
    done = python([*KVSLICE, "demo"], SERVED | {"VLLM_USE_RUST_FRONTEND": "1"})
    assert done.returncode == 0, done.stderr
    assert "[3/3] Stopping the server" in done.stderr
    assert "(right; " in done.stdout
    assert (
        "active on cpu" in done.stdout and "sliced prefill: query 1024, context 1024" in done.stdout
    )
    assert "query tokens by path: slice " in done.stdout


@pytest.mark.parametrize(("command", "has_hint"), [(["explain", "m"], True), (["tasks"], False)])
def test_a_stray_flag_is_pointed_to_vllm_where_that_exists(capsys, command, has_hint):
    with pytest.raises(SystemExit):
        main([*command, "--kv-cache-dtype", "fp8"])
    assert ("go after --vllm" in capsys.readouterr().err) == has_hint


def test_help_after_vllm_is_vllms(capsys):
    with pytest.raises(SystemExit) as ended:
        main(["explain", "model", "--vllm", "--help=max-num-seqs"])
    assert ended.value.code == 0 and "--max-num-seqs MAX_NUM_SEQS" in capsys.readouterr().out


def test_a_refusal_reaches_the_user(tiny, tmp_path):
    command = [*KVSLICE, "demo", "--model", tiny, "--vllm", "--kv-cache-dtype", "fp8"]
    done = python(command, SERVED | {"TMPDIR": str(tmp_path)})
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert "cannot run: --kv-cache-dtype fp8." in done.stderr.partition("did not start")[2]


def test_bench_serve_on_a_model_that_is_only_a_config(tiny, tmp_path, capsys):
    shutil.copy(tiny / "config.json", tmp_path)
    command = [*KVSLICE, "bench", "serve", tmp_path, "--json", "--rounds", 2]
    command += ["--long-tokens", "1K", "--short-tokens", 16, "--output-tokens", 4]
    command += [
        "--workloads",
        "ttft",
        "decode32",
        "rollouts:1",
        "custom",
        "--concurrency",
        4,
        "--prefixes",
        2,
    ]
    turns = [mooncake([0, n], session_id=n % 2) for n in range(1, 5)]
    command += ["--trace", save(tmp_path / "turns.jsonl", turns), "concurrency=1"]
    command += ["--variant", "[true]", "VLLM_HPU_FSDPA_SLICE_ENABLED=1"]
    command += ["--vllm", "--load-format", "dummy", "--skip-tokenizer-init", *SMALL_STEPS]
    command += ["--block-size", 16]
    report = json.loads(run_python(command, SERVED | {"HF_HUB_OFFLINE": "1"}))

    unsliced, sliced = (variant["paths"] for variant in report["variants"])
    assert not unsliced["ran"]
    assert sliced["ran"] == ["slice"] and any(n.endswith("0 masked") for n in sliced["notes"])
    assert list(unsliced["tokens"]) == ["stock"] and sliced["ran"] == ["slice"]
    rounds = {"turns": 2, "ttft": 2, "decode32": 2, "rollouts": 1, "custom": 2}
    hit_rates = {"turns": 0.63, "ttft": 0, "decode32": 0, "rollouts": 0.87, "custom": 0.95}
    assert [workload["name"] for workload in report["workloads"]] == list(rounds)
    for workload in report["workloads"]:
        assert list(workload["results"]) == ["unsliced", "[true]"]
        for result in workload["results"].values():
            assert len(result["ms"]["rounds"]) == rounds[workload["name"]]
            assert result["counters"]["preemptions"] == 0
            hit_rate = result["counters"]["prefix_hit_rate"]
            assert hit_rate == pytest.approx(hit_rates[workload["name"]], abs=0.03)
    bench_serve.print_report(report)
    assert capsys.readouterr().out.count("[true]") >= 9  # as text, not as markup


def test_eval(tiny, tmp_path, capsys):
    command = [*KVSLICE, "eval", tiny, "--json", "--strict", "--data", save_problems(tmp_path, 16)]
    command += ["--tasks", "manyshot", "retrieval", "--limit", 2, "--context-tokens", 300]
    report = json.loads(run_python([*command, "--vllm", *SMALL_STEPS], SERVED))

    assert report["slicing_ran"] and not report["variants"][0]["paths"]["ran"]
    assert report["precision"] == "float32"
    assert report["verdict"]["result"] == "rounding" and report["verdict"]["covers"] == ["slice"]
    assert [task["different_texts"] for task in report["tasks"].values()] == [[], []]
    eval_command.print_report(report)
    assert "manyshot: 0 of 2 answers differ" in capsys.readouterr().out
    eval_command.print_report(report | {"slicing_ran": False})
    assert "Slicing did not run" in capsys.readouterr().out


def test_plain_lm_eval_with_the_engine_in_its_process(tiny, tmp_path):
    command = ["-m", "lm_eval", "run", "--model", "vllm", "--batch_size", "auto", "--model_args"]
    command += [f"pretrained={tiny},dtype=float32,max_num_batched_tokens=256"]
    command += ["--tasks", TASKS_FOLDER / "gsm8k.yaml", "--gen_kwargs", "max_gen_toks=8"]
    command += ["--metadata", json.dumps({"data": str(save_problems(tmp_path))})]
    output = run_python(command, CPU | {"VLLM_BUCKETING_STRATEGY": "pad"})
    assert "kvslice: first sliced prefill" in output
    assert "strict-match" in output and "flexible-extract" in output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["eval", "model", "--data", "nowhere"], "nowhere/test.jsonl is missing"),
        (["bench", "serve", "model", "--variant", "a", "--variant", "a"], "a name of its own"),
        (["eval", "model", "--limit", "99k"], "lower --limit or --context-tokens"),
        (["eval", "/no/model"], "there is no model folder '/no/model'"),
        (["demo", "--model", "./no-model"], "there is no model folder"),
        (["demo", "--vllm", "--host", "0.0.0.0"], "--host 0.0.0.0 is refused"),
        (["bench", "serve", "model", "--plot", "plot.txt"], "must end in .png"),
        (["bench", "serve", "model", "--only", "other", "ttft"], "takes a variant (plugin)"),
        (["bench", "serve", "model", "--only", "plugin", "busy"], "its workloads (ttft, "),
        (["bench", "serve", "model", "--only", "plugin", "ttft"], "no variant to run decode1"),
        (["bench", "serve", "model", "--prefix-tokens", "1M"], "the limit is 134,217,728"),
    ],
)
def test_bad_input_fails_before_a_server_starts(words, message, capsys):
    assert main(words) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("bench serve model --workloads busier", "'busier' is none of ttft, "),
        ("bench serve model --workloads busy:0", "not a whole number of 1 or more"),
        ("bench serve model --concurrency 1M", "above the limit of 2,048"),
        ("bench layer --block-size 1M", "above the limit of 65,536"),
        ("check --heads 1M", "above the limit of 1,024"),
        ("check --head-size 1M", "above the limit of 1,024"),
        ("bench serve model --rounds 1M", "above the limit of 1,000"),
        ("eval model --limit 1M", "above the limit of 100,000"),
        ("eval model --shots 1M", "above the limit of 1,024"),
        ("eval model --concurrency 1M", "above the limit of 1,024"),
        ("eval model --context-tokens 9M", "above the limit of 1,048,576"),
        ("bench serve model --arrival-rate nan", "not a number from 0.01 to"),
        ("bench serve model --arrival-rate 0", "not a number from 0.01 to"),
    ],
)
def test_a_bad_option_is_refused_with_its_limit(words, message, capsys):
    with pytest.raises(SystemExit):
        main(words.split())
    assert message in capsys.readouterr().err
