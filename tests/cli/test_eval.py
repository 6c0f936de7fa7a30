"""`kvslice eval` from its arguments to its exit status, on scripted servers."""

import json
import math
from contextlib import contextmanager

import pytest

from tests.mock_server import scripted
from tests.processes import run_python
from vllm_kvslice import formats, settings
from vllm_kvslice.cli import eval as command
from vllm_kvslice.cli import main

WORDS = ["eval", "model", "--tasks", "retrieval", "--limit", "3", "--context-tokens", "50"]


@pytest.fixture
def servers(monkeypatch, tmp_path):
    """Sets how far the plugin moves the logprobs, and how many tokens it slices."""
    monkeypatch.setenv(settings.CPU, "1")

    def script(shift, sliced):
        bodies = []
        script.arguments = []

        @contextmanager
        def serve(model, arguments, environment):
            script.arguments.append(arguments)
            is_plugin = environment.get(settings.SLICE_ENABLED) != "0"
            top = {"a": -0.5 - shift * is_plugin, "b": -4 - shift * is_plugin}
            choice = {"text": "a", "logprobs": {"tokens": ["a"], "top_logprobs": [top]}}
            metrics = (
                f'kvslice_info{{device="cpu",options="{"slice" * is_plugin}"}} 1\n'
                f'kvslice_attention_tokens_total{{path="slice",reason=""}} {sliced * is_plugin}\n'
            ) + 'kvslice_active{device="cpu",setup="as scripted"} 1\n'

            def reply(body):
                bodies.append(body)
                return {"choices": [choice]}

            with scripted(reply, tmp_path, lambda: metrics) as server:
                server.wait_until_ready = lambda show: None
                yield server

        monkeypatch.setattr(command, "serve", serve)
        return bodies

    return script


@pytest.mark.parametrize(
    ("shift", "sliced", "status", "ending"),
    [
        (
            0,
            9,
            0,
            "PASS. The answers and their logprobs are identical.\nPaths that it covers: slice",
        ),
        (0.01, 9, 0, "no more than rounding.\nPaths that it covers: slice"),
        (0.01, 0, 1, "covers: none\nSwitched on but never ran, so not covered: slice"),
        (1, 9, 1, "differ by 1, where the limit is 0.15\nPaths that it covers: slice"),
    ],
)
def test_the_verdict_ends_the_report_and_strict_follows_it(
    shift, sliced, status, ending, servers, capsys
):
    servers(shift, sliced)
    assert main([*WORDS, "--strict"]) == status
    out = capsys.readouterr().out
    assert out.endswith(f"{ending}\n") and "another batch size does not change unsliced's" in out


def test_without_strict_an_option_that_never_ran_is_only_reported(servers):
    servers(0.01, 0)
    assert main(WORDS) == 0


def test_a_failing_verdict_fails_the_command(servers, capsys):
    bodies = servers(1, 9)
    assert main([*WORDS, "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["verdict"]["passed"] is False
    first, again, plugin = (
        {(b["prompt"], b["cache_salt"]) for b in bodies[i : i + 3]} for i in (0, 3, 6)
    )
    assert first == plugin and not first & again and dict(first).keys() == dict(again).keys()


def test_only_the_plugin_gets_the_cache_type_and_the_divergence_is_reported(servers, capsys):
    servers(0.1, 9)
    assert main([*WORDS, "--kv-cache-dtype", "kvslice_k8v4", "--vllm", "--seed", "1"]) == 0
    assert servers.arguments == [["--seed", "1"], ["--seed", "1", "--kv-cache-dtype=kvslice_k8v4"]]
    listed = math.exp(-0.5) + math.exp(-4)
    others = math.log((1 - listed) / (1 - listed * math.exp(-0.1)))
    expected = 0.1 * listed + (1 - listed) * others
    assert f"on the likeliest tokens: {expected:.2g}\n" in capsys.readouterr().out


@pytest.mark.parametrize("name", formats.COMPACT)
def test_only_the_formats_below_8_bits_get_the_tolerance_of_fp8(name, servers, capsys):
    servers(0.3, 9)
    is_lenient = name != "kvslice_int8"
    assert main([*WORDS, "--kv-cache-dtype", name]) == (0 if is_lenient else 1)
    assert ("judged by the tolerance of an fp8 cache" in capsys.readouterr().out) == is_lenient


def test_a_cache_type_is_held_to_bfloat16_but_the_report_names_the_real_precision(
    servers, monkeypatch, capsys
):
    servers(0.1, 9)
    monkeypatch.setattr(command.verdict, "precision_of", lambda server: "float32")
    assert main([*WORDS, "--kv-cache-dtype", "kvslice_int8"]) == 0
    out = capsys.readouterr().out
    assert "on cpu, float32\n" in out and "the usual one for bfloat16" in out
    assert main(WORDS) == 1


@pytest.mark.parametrize(
    ("words", "device", "release", "message"),
    [
        (["kvslice_int3"], "cpu", (0, 36, 0), "is none of kvslice_int8, kvslice_k8v4"),
        (["kvslice_int8"], "hpu", (0, 36, 0), "needs CUDA or"),
        (["kvslice_int8"], "cpu", (0, 34, 0), "needs vLLM 0.35"),
        (["kvslice_int4"], "cpu", (0, 35, 0), "needs vLLM 0.36"),
        (["fp8"], "cpu", (0, 36, 0), "the CPU platform has no fp8"),
        (["fp8", "--vllm", "--kv_cache_dtype=fp8"], "cuda", (0, 36, 0), "or after it for both"),
    ],
)
def test_a_cache_type_that_cannot_run_is_refused_before_any_server_starts(
    words, device, release, message, servers, monkeypatch, capsys
):
    servers(0, 9)
    monkeypatch.setattr(command.variants, "best_device", lambda: device)
    monkeypatch.setattr(command.backends, "vllm_release", lambda: release)
    assert main([*WORDS, "--kv-cache-dtype", *words]) == 2
    assert message in capsys.readouterr().err and not servers.arguments


def test_loopback_is_reached_directly_whatever_the_proxy(tmp_path):
    code = """
import sys
from vllm_kvslice.servers.server import Server
print(Server(None, int(sys.argv[1]), None).post("/v1/completions", {})["from"])
"""
    with (
        scripted(lambda body: {"from": "proxy"}, tmp_path) as proxy,
        scripted(lambda body: {"from": "server"}, tmp_path) as server,
    ):
        variables = {"http_proxy": proxy.url, "no_proxy": "", "NO_PROXY": ""}
        assert run_python(["-c", code, server.url.rpartition(":")[2]], variables) == "server\n"
