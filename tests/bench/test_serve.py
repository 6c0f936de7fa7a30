"""The order of runs and the arithmetic, on servers whose timings are scripted."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from vllm_kvslice.bench import serve
from vllm_kvslice.bench.workloads import workloads
from vllm_kvslice.tools.server import Paths
from vllm_kvslice.tools.variants import Variant

VARIANTS = [Variant(name, {"NAME": name}) for name in "abc"]


@pytest.fixture
def events(monkeypatch):
    happened = []

    @contextmanager
    def start(model, arguments, environment):
        name = environment["NAME"]
        happened.append(f"+{name}")
        paths = Paths("it", None, ())
        yield SimpleNamespace(name=name, wait_until_ready=lambda show: None, paths=lambda: paths)
        happened.append(f"-{name}")

    def measure(server, workload, prompts):
        happened.append(server.name)
        return {"a": 0.6, "b": 0.3, "c": 1.2}[server.name]

    monkeypatch.setattr(serve, "serve", start)
    monkeypatch.setattr(serve, "_measure", measure)
    monkeypatch.setattr(serve, "import_module", lambda name: None)
    return happened


def comparison(device="cpu", variants=VARIANTS, restart=False, arguments=()):
    ttft = [workloads()["ttft"]]
    return serve.Comparison("model", device, variants, ttft, 2, restart, arguments, print, print)


def test_servers_stay_up_and_take_turns_to_go_first(events):
    (workload,) = comparison().run()["workloads"]
    assert " ".join(events) == "+a +b +c a b c a b c b c a -c -b -a"
    assert workload["results"]["b"]["ms"]["rounds"] == [300, 300]  # the warm-up is not counted
    assert [each["speedup"]["median"] for each in workload["results"].values()] == [1, 2, 0.5]


def test_with_restart_one_server_runs_at_a_time(events):
    comparison(variants=VARIANTS[:2], restart=True).run()
    assert " ".join(events) == "+a a a -a +b b b -b +b b b -b +a a a -a"


def test_servers_share_a_gpu_and_the_users_arguments_win(monkeypatch):
    card = SimpleNamespace(total_memory=90_000)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda index: card)
    assert " ".join(comparison("cuda", arguments=["--max-model-len", "64K"])._arguments()) == (
        "--max-model-len 32769 --gpu-memory-utilization 0.267 --kv-cache-memory-bytes 10000 "
        "--max-model-len 64K"
    )


def test_speed_ups_pair_the_runs_of_a_round():
    speedup = serve.summarise([1, 10, 2], baseline=[2, 11, 8])["speedup"]
    assert (speedup["min"], speedup["median"], speedup["max"]) == (1.1, 2, 4)


def test_no_prompt_can_hit_the_prefix_cache():
    every = workloads(long=64, short=16).values()
    prompts = [prompt for each in every for n in range(-1, 5) for prompt in each.prompts(n)]
    assert len({tuple(prompt[:8]) for prompt in prompts}) == len(prompts)
    assert all(each.prompts(0) == each.prompts(0) for each in every)
    assert [len(prompt) for prompt in workloads()["ttft"].prompts(0)] == [32768]
