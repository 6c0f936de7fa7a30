"""The order of runs, and what survives a failure, on servers whose timings are scripted."""

import json
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from tests.mock_server import scripted, stream
from vllm_kvslice.bench import serve
from vllm_kvslice.bench.serve_results import Run
from vllm_kvslice.bench.traffic import Traffic
from vllm_kvslice.bench.workloads import workloads
from vllm_kvslice.cli import main
from vllm_kvslice.errors import UserError
from vllm_kvslice.servers.counters import Counters
from vllm_kvslice.servers.paths import Paths
from vllm_kvslice.servers.variants import Variant

VARIANTS = [Variant(name, {"NAME": name}) for name in "abc"]


class Events(list):
    failure = staticmethod(lambda server, workload, number: None)


@pytest.fixture
def events(monkeypatch):
    happened = Events()

    happened.ready = []

    def check_start(name):
        if error := happened.failure(name, "start", None):
            raise error

    @contextmanager
    def start(model, arguments, environment):
        name = environment.get("NAME", "a")
        happened.append(f"+{name}")
        yield SimpleNamespace(
            name=name,
            process=SimpleNamespace(terminate=lambda: None),
            wait_until_ready=lambda show: show("loading") or happened.ready.append(name),
            check_start=lambda: check_start(name),
            paths=lambda: Paths("it"),
            counters=lambda: Counters.parse("vllm:num_preemptions_total 0\n"),
        )
        happened.append(f"-{name}")

    def measure(server, workload, prompts, number):
        happened.append(server.name)
        if error := happened.failure(server.name, workload.name, number):
            raise error
        seconds = {"a": 0.6, "b": 0.3, "c": 1.2}[server.name]
        preempted = Counters.parse(f"vllm:num_preemptions_total {int(server.name == 'c')}\n")
        return Run(seconds, seconds, {"latency": [seconds]}, preempted)

    monkeypatch.setattr(serve, "serve", start)
    monkeypatch.setattr(serve, "_measure", measure)
    return happened


def comparison(device="cpu", variants=VARIANTS, restart=False, arguments=(), work="ttft", **more):
    chosen = [workloads()[name] for name in work.split()]
    return serve.Comparison(
        "model", device, variants, chosen, 2, restart, arguments, print, print, **more
    )


def rounds(report):
    return {
        workload["name"]: {name: len(r["ms"]["rounds"]) for name, r in workload["results"].items()}
        for workload in report["workloads"]
    }


def test_servers_stay_up_and_take_turns_to_go_first(events):
    report = comparison().run()
    (workload,) = report["workloads"]
    assert " ".join(events) == "+a +b +c a b c a b c b c a -c -b -a"
    assert workload["results"]["b"]["ms"]["rounds"] == [300, 300]  # the warm-up is not counted
    assert [each["speedup"]["median"] for each in workload["results"].values()] == [1, 2, 0.5]
    (warning,) = report["warnings"]
    assert warning.startswith("ttft, c: vLLM preempted")


def test_with_restart_one_server_runs_at_a_time(events):
    comparison(variants=VARIANTS[:2], restart=True).run()
    assert " ".join(events) == "+a a a -a +b b b -b +b b b -b +a a a -a"


def test_a_failed_start_does_not_wait_for_the_other_servers(events):
    events.failure = lambda server, stage, _: server == "c" and UserError("no memory")
    with pytest.raises(UserError, match="no memory"):
        comparison().run()
    assert not events.ready


def test_a_workload_has_its_own_rounds_and_a_variant_its_own_workloads(events):
    report = comparison(work="ttft short", rounds_of={"short": 3}, only={"c": ["short"]}).run()
    assert rounds(report) == {"ttft": {"a": 2, "b": 2}, "short": {"a": 3, "b": 3, "c": 3}}


@pytest.mark.parametrize(
    ("failing", "ttft"), [("b", {"a": 2, "b": 1, "c": 2}), ("a", {"a": 1, "b": 2, "c": 2})]
)
def test_a_failure_ends_only_that_workload_on_that_server(failing, ttft, events):
    events.failure = lambda *at: at == (failing, "ttft", 1) and UserError("too long")
    failed = comparison(work="ttft short")
    with pytest.raises(UserError, match=f"ttft, {failing}: too long"):
        failed.run()
    assert rounds(failed.report()) == {"ttft": ttft, "short": {"a": 2, "b": 2, "c": 2}}


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt(), 130), (UserError("no"), 2)])
def test_the_command_prints_what_it_measured_before_it_was_stopped(
    error, status, events, capsys, monkeypatch
):
    monkeypatch.setenv("VLLM_KVSLICE_CPU", "1")
    events.failure = lambda server, workload, number: number == 2 and error
    words = "bench serve model --json --workloads ttft --variant mine NAME=b"
    assert main(words.split()) == status
    out, err = capsys.readouterr()
    assert rounds(json.loads(out)) == {"ttft": {"unsliced": 2, "mine": 2}}
    assert "round 2/5: ttft, mine: 300.000 ms" in err


def test_the_plot_shows_each_speed_up_and_names_as_text(events, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("VLLM_KVSLICE_CPU", "1")
    words = r"bench serve model --workloads ttft short --variant $\b$ NAME=b --variant _c NAME=c"
    words += " --only _c short --plot"
    assert main([*words.split(), str(tmp_path / "plot.svg")]) == 0
    picture = (tmp_path / "plot.svg").read_text()
    assert [picture.count(text) for text in ("2.00x", "0.50x")] == [2, 1]
    assert r"<!-- $\b$ -->" in picture and "<!-- _c -->" in picture
    (tmp_path / "full.svg").symlink_to("/dev/full")
    assert main([*words.split(), str(tmp_path / "full.svg")]) == 2
    assert "full.svg: No space left" in capsys.readouterr().err


def test_servers_share_a_gpu_and_the_users_arguments_win(monkeypatch):
    card = SimpleNamespace(total_memory=90_000)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda index: card)
    shared = comparison("cuda", arguments=["--max-model-len", "64K"], work="ttft decode1")
    assert " ".join(shared._arguments()) == (
        "--max-model-len 32769 --stream-interval 128 --gpu-memory-utilization 0.267 "
        "--kv-cache-memory-bytes 10000 --max-model-len 64K"
    )


def test_warm_prefixes_are_sent_first_and_left_out_of_the_counts(tmp_path):
    workload = Traffic().arrivals("own", concurrency=1, prefix_tokens=9, prefixes=2, requests=3)
    sent = []
    with scripted(
        lambda body: sent.append(body["prompt"]) or stream(body),
        tmp_path,
        lambda: f"requests {len(sent)}\n",
    ) as server:
        run = serve._measure(server, workload, workload.calls(3), 3)
    assert sent == workload.prefixes(3) + workload.prompts(3)
    assert run.counters.total("requests") == len(sent) - 2
