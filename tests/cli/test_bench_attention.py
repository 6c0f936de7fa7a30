import json

import pytest

from tests.habana_standin import bridge
from vllm_kvslice.cli import main
from vllm_kvslice.slicing.kernels import TileKernel
from vllm_kvslice.tools import padded

SMALL = (
    "--query 100 --context 200 --heads 2 --kv-heads 1 --head-size 32 --chunk-size 64 --repeats 1"
)


def bench(capsys, words, status=0):
    assert main(["bench", "attention", *SMALL.split(), *words.split()]) == status
    return capsys.readouterr().out


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_schedule_is_checked_and_timed(capsys, device):
    (result,) = json.loads(bench(capsys, f"--device {device} --json"))["results"]
    figures = [*result["schedules"], result["longer_context"]]
    assert len(figures) == 7 and result["longer_context"]["context"] == 2000
    assert all(0 < figure["error"] <= 0.005 and figure["ms"] > 0 for figure in figures)
    assert set(result["tiles"]["ms"]) == {"full", "causal", "triangle", "row", "merge"}


def test_a_wrong_result_is_not_timed(capsys, monkeypatch):
    monkeypatch.setattr(TileKernel, "merge", lambda self, total, part, out: total)
    lines = bench(capsys, "--device cpu", status=1).splitlines()
    assert all("wrong" in line for line in lines if "sliced," in line)
    assert "1.00x" in next(line for line in lines if "one call" in line)


def test_on_gaudi_causal_tiles_that_do_not_merge_are_marked_and_do_not_fail_the_run(capsys):
    with bridge.installed():
        (result,) = json.loads(bench(capsys, "--json"))["results"]
    wrong = [figure["schedule"] for figure in result["schedules"] if figure["ms"] is None]
    assert wrong == ["sliced, padded, causal tiles"]


def test_heads_that_do_not_divide_are_one_line(capsys):
    assert main(["bench", "attention", "--heads", "3", "--kv-heads", "2"]) == 2
    assert capsys.readouterr().err == "kvslice: --heads 3 is not a multiple of --kv-heads 2\n"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--heads 1M", "input elements, and the limit"),
        ("--block-size 100M", "input elements, and the limit"),
        ("--chunk-size 1", "the limit is 20,000"),
        ("--repeats 1M", "above the limit of 1000"),
    ],
)
def test_a_size_past_a_limit_is_refused_before_any_work(capsys, words, message):
    assert main(["bench", "attention", "--device", "cpu", *words.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_diagonal_that_is_cut_is_timed_both_ways(capsys, monkeypatch, device):
    monkeypatch.setattr(padded, "MIN_SUBTILE", 16)
    (result,) = json.loads(bench(capsys, f"--device {device} --json"))["results"]
    times = {figure["schedule"]: figure["ms"] for figure in result["schedules"]}
    assert times["sliced, padded"] and times["sliced, padded, whole diagonal"]
