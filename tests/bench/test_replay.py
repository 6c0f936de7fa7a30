"""`kvslice bench serve --trace`, from the command line to the report, on scripted servers."""

import json
import shlex
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from tests.mock_server import Refusal, scripted, stream
from tests.traces.files import CHAT, PRIVATE, mooncake, save
from vllm_kvslice import metrics
from vllm_kvslice.bench import serve
from vllm_kvslice.bench.replay import Replay
from vllm_kvslice.cli import main
from vllm_kvslice.errors import UserError
from vllm_kvslice.servers import variants
from vllm_kvslice.servers.server_arguments import values
from vllm_kvslice.traces.trace import Options, load

AGENTS = [
    mooncake([0, f"{session}{turn}"], session_id=session, timestamp=10 * turn, output_length=9)
    for session in "abc"
    for turn in range(3)
]
LOG = [CHAT | {"n": 2, "max_tokens": 3}, {"prompt": [5, 6], "usage": {"completion_tokens": 2}}]


@pytest.fixture
def bench(monkeypatch, tmp_path, capsys):
    """Runs the command on a GPU that is not there. `bench.servers` has what each server saw."""

    @contextmanager
    def start(model, arguments, environment):
        seen = SimpleNamespace(arguments=arguments, bodies=[], texts=[])
        is_ours = environment["VLLM_KVSLICE_ENABLED"] == "1"
        run.servers.append(seen)

        def reply(body):
            if "max_tokens" in body:
                seen.bodies.append(body)
                return stream(body)
            seen.texts.append(body)
            if run.refusal:
                raise Refusal(run.refusal)
            return {"tokens": [1, 2, 3]}

        def counters():
            each = {"vllm:prefix_cache_hits_total": 1, "vllm:prefix_cache_queries_total": 4}
            if is_ours:
                each[metrics.INFO + '{device="cuda",options=""}'] = 1
                each[metrics.ACTIVE + '{device="CUDA",setup="the cache write"}'] = 1
                each[metrics.KV_TOKENS + '{kind="attended"}'] = 3
                each[metrics.KV_TOKENS + '{kind="read"}'] = 2
            return "".join(f"{name} {n * len(seen.bodies)}\n" for name, n in each.items())

        with scripted(reply, tmp_path, counters, run.max_model_len) as server:
            server.log_file.write_text("Available KV cache memory: 2.5 GiB\n")
            if run.start_failure:
                server.log_file.write_text(run.start_failure)
                server.process.poll = lambda: 1
            yield server

    def run(words):
        status = main(["bench", "serve", "model", "--rounds", "1", *shlex.split(words)])
        return status, *capsys.readouterr()

    run.servers, run.refusal, run.start_failure, run.max_model_len = [], None, None, 1000
    card = SimpleNamespace(total_memory=90_000)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda index: card)
    monkeypatch.setattr("torch.cuda.get_device_name", lambda index: "card")
    monkeypatch.setattr(variants, "best_device", lambda: "cuda")
    monkeypatch.setattr(serve, "serve", start)
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "agents.jsonl", AGENTS)
    save(tmp_path / "log.jsonl", LOG)
    return run


def replay(tmp_path, lines, **options):
    return Replay.of("t", load(save(tmp_path / "t.jsonl", lines), Options(**options)))


def test_equal_ids_give_equal_tokens_and_other_ids_differ_at_once(tmp_path):
    lines = [mooncake([0, 1]), mooncake([0, 1, 2]), *(mooncake([n]) for n in range(3, 3000))]
    workload = replay(tmp_path, lines)
    short, long, *others = prompts = workload.prompts(0)
    assert (len(short), len(long)) == (612, 1124) and long[:612] == short
    assert {token for prompt in prompts for token in prompt} == set(range(10, 250))
    starts = {tuple(each[:2]) for each in (long, long[512:], long[1024:], *others)}
    assert len(starts) == 3000
    assert prompts == workload.prompts(0) and workload.prompts(1)[0][:16] != short[:16]


@pytest.mark.parametrize("concurrency", [None, 1, 64])
def test_the_warm_up_is_short_and_has_none_of_the_prompts(concurrency, tmp_path):
    lines = [mooncake([0, *range(n, n + 80)], output_length=900) for n in range(100, 7000, 100)]
    workload = replay(tmp_path, lines, concurrency=concurrency)
    brief = workload.warm_up()
    assert sum(brief.prompt_lengths) < 66_000 and max(brief.outputs) <= 17
    assert brief.arrivals() is None and brief.concurrency == (concurrency or 32)
    assert workload.prompts(0)[0][:16] not in [prompt[:16] for prompt in brief.prompts(-1)]


def test_several_traces_and_a_workload_on_servers_that_start_once(bench):
    status, out, _ = bench(
        "--trace agents.jsonl sessions=2 turns=2 concurrency=2 --trace agents.jsonl name=timed "
        "--trace log.jsonl concurrency=1 rounds=2 --max-output 5 --workloads decode1 --json"
    )
    agents, timed, log, decode = json.loads(out)["workloads"]
    stock, plugin = bench.servers
    assert status == 0 and PRIVATE not in out
    assert agents["description"] == "4 requests of agents.jsonl in 2 sessions, 2 in flight"
    assert (agents["metric"], agents["output_lengths"]) == ("total", [5] * 4)
    assert (timed["name"], timed["metric"], timed["trace"]["requests"]) == ("timed", "latency", 9)
    assert log["prompt_lengths"] == [3, 2] and decode["output_tokens"] == 128
    assert [len(w["results"]["plugin"]["ms"]["rounds"]) for w in (agents, log)] == [1, 2]
    counters = [result["counters"] for result in agents["results"].values()]
    assert [each["attended_over_read"] for each in counters] == [None, 1.5]
    assert [each["prefix_hit_rate"] for each in counters] == [0.25, 0.25]
    assert sorted(map(json.dumps, stock.bodies)) == sorted(map(json.dumps, plugin.bodies))
    assert stock.texts + plugin.texts == [{"model": "scripted", **CHAT}]
    assert values(stock.arguments, "--max-model-len") == ["auto"]

    logged = [body for body in stock.bodies if body["prompt"] in ([1, 2, 3], [5, 6])]
    assert [(body["n"], body["max_tokens"]) for body in logged] == [(2, 3), (1, 2)] * 2
    first, same_round, next_round, _ = (body["cache_salt"] for body in logged)
    assert first == same_round != next_round


def test_the_simple_form_and_its_text_report(bench):
    status, out, _ = bench("--trace log.jsonl --concurrency 2 --requests 1")
    rows = [line.split() for line in out.splitlines()]
    assert status == 0 and "custom" not in out and "ttft" not in out
    assert ["log", "stock", "-", "25.0%", "-"] in rows and ["plugin", "-", "25.0%", "1.50"] in rows
    assert "Warning: log: 1 of 1 requests have no recorded usage" in out


def test_the_turns_of_a_session_never_overtake_each_other(bench, tmp_path):
    save(
        tmp_path / "t.jsonl",
        [mooncake([n], session_id=n % 2, output_length=n) for n in range(1, 5)],
    )
    assert bench("--trace t.jsonl --concurrency 1")[0] == 0
    assert [body["max_tokens"] for body in bench.servers[0].bodies[-4:]] == [1, 3, 2, 4]


def test_a_turns_delay_reaches_the_client(tmp_path):
    lines = [mooncake([1], session_id=1), mooncake([2], session_id=1, timestamp=None, delay=250)]
    calls = replay(tmp_path, lines).calls(0)
    assert [(call.arrival, call.delay) for call in calls] == [(0, 0), (0.25, 0.25)]


@pytest.mark.parametrize(
    ("words", "sizes"),
    [
        ("", [["10000"]] * 3),
        ("--restart", [[], *[[str(5 * 2**29)]] * 3]),
        ("--restart --vllm --kv-cache-memory-bytes 1G", [["1G"]] * 3),
    ],
)
def test_variants_with_flags_get_the_same_bytes_of_cache(words, sizes, bench):
    status, out, _ = bench(
        "--trace agents.jsonl --json --variant fp8 VLLM_KVSLICE_ENABLED=0 "
        f"vllm='--kv-cache-dtype fp8 --hf-token abc' --variant ours {words}"
    )
    report = json.loads(out)
    assert status == 0
    assert [values(each.arguments, "--kv-cache-memory-bytes") for each in bench.servers] == sizes
    types = [values(each.arguments, "--kv-cache-dtype") for each in bench.servers[-3:]]
    assert types == [[], ["fp8"], []]
    assert report["variants"][1]["vllm_arguments"][1:] == ["fp8", "--hf-token", "(hidden)"]
    assert list(report["workloads"][0]["results"]["ours"]["speedup_over"]) == ["fp8"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--trace log.jsonl", "line 1: 'timestamp' is missing"),
        ("--trace agents.jsonl log.jsonl", "Each file needs a --trace of its own"),
        ("--trace agents.jsonl turns=0", "turns: '0' is not a whole number"),
        ("--trace agents.jsonl --trace agents.jsonl", "two workloads are called agents"),
        ("--trace agents.jsonl speed=2 concurrency=1", "which --concurrency does not use"),
        ("--trace agents.jsonl --arrival-rate 2", "do not apply to a trace"),
        ("--turns 2", "--turns needs --trace"),
        ("--trace agents.jsonl --vllm --max-model-len 620", "line 1 has 612 + 9 tokens, but"),
        ("--trace log.jsonl concurrency=1 --vllm --skip-tokenizer-init", "holds text"),
        ("--restart --variant a vllm=--api-key=1", "variant 'a': --api-key is refused"),
        ("--variant a vllm=--kv_cache_memory_bytes=1G", "the same bytes of cache"),
        ("--variant a vllm=-O0 --vllm --num-gpu-blocks-override 9", "the same bytes of cache"),
    ],
)
def test_bad_input_fails_before_a_server_starts(words, message, bench):
    status, _, err = bench(words)
    assert status == 2 and message in err and not bench.servers


def test_a_request_that_is_too_long_stops_the_run_before_any_is_sent(bench):
    bench.max_model_len = 5
    status, _, err = bench("--trace log.jsonl --concurrency 1")
    assert status == 2 and "log.jsonl, line 1 has 3 + 3 tokens, but the server takes 5" in err
    assert not any(server.bodies for server in bench.servers)
    status, out, _ = bench("--trace log.jsonl --concurrency 1 --max-length 5")
    assert status == 0 and "1 of 2 requests are left out" in out
    bench.start_failure = "ValueError: User-specified max_model_len (621) is greater than 600"
    assert "line 1 has 612 + 9 tokens, more than the model" in bench("--trace agents.jsonl")[2]


def test_a_refusal_that_quotes_the_prompt_is_not_passed_on(bench):
    bench.refusal = f"bad input: {PRIVATE}"
    status, out, err = bench("--trace log.jsonl --concurrency 1")
    assert status == 2 and "log.jsonl, line 1: the server could not tokenize 'messages'" in err
    assert PRIVATE not in out + err


def test_a_request_that_the_server_refuses_is_named_by_its_line(tmp_path):
    def refuse(body):
        raise Refusal("out of vocabulary")

    workload = replay(tmp_path, b'\n{"prompt": [999999]}', concurrency=1)
    with scripted(refuse, tmp_path) as server, pytest.raises(UserError, match=r"jsonl, line 2\)"):
        serve._measure(server, workload, workload.calls(0), 0)


def test_the_default_workloads_include_a_shared_prefix(bench):
    _, out, _ = bench("--json --long-tokens 64 --short-tokens 16 --output-tokens 2")
    assert any(workload["prefix_lengths"] for workload in json.loads(out)["workloads"])
