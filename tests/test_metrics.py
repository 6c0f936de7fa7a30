"""What a step adds to the counters, and how they get from a worker to the front end."""

import json
import multiprocessing
import os
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest
from prometheus_client import REGISTRY, CollectorRegistry, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.parser import text_string_to_metric_families

from tests.processes import CPU, python, run_python
from vllm_kvslice import __version__, metrics, settings
from vllm_kvslice.metrics import DECODE, SLICE, STOCK


def samples(text):
    """Each metric's values, by its labels' values in the order of their names."""
    found = defaultdict(dict)
    for family in text_string_to_metric_families(text):
        for name, labels, value, *_ in family.samples:
            found[name][tuple(labels[key] for key in sorted(labels))] = value
    return found


@pytest.fixture
def counted(monkeypatch):
    totals = Counter()

    def add(name, amount, **labels):
        totals[tuple(labels.values())] += amount

    monkeypatch.setattr(metrics, "_files", lambda pid: SimpleNamespace(add=add))
    return totals


def test_a_token_counts_once_and_as_ours_if_any_group_of_layers_took_it(counted):
    groups = {
        "windowed": [(DECODE, 10, ""), (STOCK, 500, "sliding_window")],
        "global": [(DECODE, 10, ""), (SLICE, 300, ""), (SLICE, 150, ""), (STOCK, 50, "short")],
        "odd": [(STOCK, 510, "sinks")],
    }
    with metrics.step(510, "other"):
        for layers, reports in groups.items():
            for report in reports:
                metrics.count(*report, layers=layers)
    assert counted == {(DECODE, ""): 10, (SLICE, ""): 450, (STOCK, "short"): 50}


def test_the_scheduler_has_the_last_word_on_the_total(counted):
    with metrics.step(100, "other"):
        metrics.count(SLICE, 70)
    with metrics.step(5, "other"):
        metrics.count(DECODE, 8)
    assert counted == {(SLICE, ""): 70, (STOCK, "other"): 30, (DECODE, ""): 5}


def test_nothing_counts_outside_a_step_or_in_one_that_is_empty_or_fails(counted):
    metrics.count(SLICE, 70)
    with metrics.step(0, "other"):
        assert not metrics.counts()
    with pytest.raises(KeyError), metrics.step(9, "other"):
        raise KeyError
    assert not counted and not metrics.counts()


def test_start_ups_findings_are_served_with_their_labels():
    code = """
from vllm_kvslice import metrics
metrics.start("cuda", [])
metrics.announce("CUDA", "the cache write")
metrics.publish_layers("decode", {"": 3, "alibi": 1})
metrics.publish_decode_times("8/2 heads", {"kvslice": 50.0})
import json; print(json.dumps(metrics.read()))
"""
    found = json.loads(run_python(["-c", code], {}).splitlines()[-1])
    assert found[metrics.ACTIVE] == [[{"device": "CUDA", "setup": "the cache write"}, 1]]
    assert {labels["reason"]: n for labels, n in found[metrics.LAYERS]} == {"": 3, "alibi": 1}
    assert found[metrics.DECODE_STEP] == [[{"kernel": "kvslice", "layers": "8/2 heads"}, 50e-6]]


def work(tokens):
    metrics.start("cuda", ['a "quoted"\nword'])
    with metrics.step(tokens, "other"):
        metrics.count(DECODE, 1)
    metrics.count_kv_tokens(8, 2)


def serve(shared):
    """A front end with a forked and a spawned worker. vLLM makes `shared` after we have loaded."""
    work(5)
    registry = REGISTRY
    if shared:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = shared
        MultiProcessCollector(registry := CollectorRegistry())
    for method in ("fork", "spawn"):
        worker = multiprocessing.get_context(method).Process(target=work, args=(10,))
        worker.start()
        worker.join()
    print(json.dumps([generate_latest(registry).decode(), settings.metrics_folder()]))


@pytest.mark.parametrize("has_several_api_servers", [False, True])
def test_workers_reach_the_front_end_and_no_other_server(tmp_path, has_several_api_servers):
    shared, elsewhere = tmp_path / "shared", tmp_path / "another server's"
    shared.mkdir(), elsewhere.mkdir()
    arguments = ["-m", "tests.test_metrics", shared if has_several_api_servers else ""]
    text, folder = json.loads(run_python(arguments, {"KVSLICE_METRICS_FOLDER": str(elsewhere)}))
    served, steps = samples(text), 2 if has_several_api_servers else 3
    assert served[metrics.INFO] == {("cuda", 'a "quoted"\nword', __version__): 1}
    assert served[metrics.KV_TOKENS] == {("attended",): 8 * steps, ("read",): 2 * steps}
    stock = 18 if has_several_api_servers else 22
    expected = {(DECODE, ""): steps, (SLICE, ""): 0, (STOCK, "other"): stock}
    assert served[metrics.ATTENTION_TOKENS] == expected
    assert not any(elsewhere.iterdir()) and Path(folder).exists() == has_several_api_servers


def test_a_server_that_multiprocessing_starts_serves_its_own(tmp_path):
    code = (
        "import multiprocessing as m; from tests.test_metrics import serve; "
        "p = m.get_context('spawn').Process(target=serve, args=('',)); p.start(); p.join()"
    )
    environment = {"KVSLICE_METRICS_FOLDER": "", "TMPDIR": str(tmp_path)}
    text, _ = json.loads(run_python(["-c", code], environment))
    assert samples(text)[metrics.ATTENTION_TOKENS][DECODE, ""] == 3


@pytest.mark.parametrize("survivor", ["none", "the front end", "a worker"])
def test_a_start_sweeps_the_folder_of_a_killed_server_but_none_in_use(tmp_path, survivor):
    start = "from vllm_kvslice import metrics, settings; metrics.start('cpu', []); "
    environment = {"TMPDIR": str(tmp_path), "PROMETHEUS_MULTIPROC_DIR": ""}
    foreign = tmp_path / "kvslice-metrics-without-a-lock"
    foreign.mkdir()

    def waiting(code, **more):
        return subprocess.Popen(
            [sys.executable, "-c", code + "print(settings.metrics_folder(), flush=True); input()"],
            env=os.environ | environment | more,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    as_worker = "import multiprocessing as m; m.parent_process = lambda: True; "
    with waiting(start) as front_end:
        folder = front_end.stdout.readline().strip()
        with waiting(as_worker + start, KVSLICE_METRICS_FOLDER=folder) as worker:
            assert worker.stdout.readline().strip() == folder
            for name, process in {"the front end": front_end, "a worker": worker}.items():
                if name != survivor:
                    process.kill(), process.wait()
            run_python(["-c", start], environment)
            assert set(tmp_path.iterdir()) == {foreign, *[Path(folder)] * (survivor != "none")}
            front_end.kill(), worker.kill()


def test_a_folder_that_cannot_be_written_costs_only_the_metrics(tmp_path):
    code = "from tests.test_metrics import work; work(3)"
    done = python(["-c", code], {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path / "missing")})
    assert done.returncode == 0 and done.stderr.count("kvslice: the metrics are off") == 1


@pytest.mark.vllm
def test_start_up_says_that_the_rust_front_end_lacks_the_metrics_and_a_folder_has_them(tmp_path):
    code = (
        "import os, sys; sys.stderr = sys.stdout; from vllm_kvslice import backends, settings; "
        "backends.install(settings.load()); print('then with Rust', flush=True); "
        "os.environ['VLLM_USE_RUST_FRONTEND'] = '1'; backends.install(settings.load())"
    )
    environment = {"VLLM_USE_RUST_FRONTEND": "0", "PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}
    environment |= {"VLLM_LOGGING_STREAM": "ext://sys.stdout"}
    before, after = run_python(["-c", code], CPU | environment).split("then with Rust")
    assert "Rust" not in before and "kvslice: our metrics are not on /metrics" in after
    MultiProcessCollector(registry := CollectorRegistry(), str(tmp_path))
    assert samples(generate_latest(registry).decode())[metrics.INFO]


if __name__ == "__main__":
    serve(sys.argv[1])
