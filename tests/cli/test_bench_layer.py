import json

import pytest
import torch

from vllm_kvslice import ops
from vllm_kvslice.bench.layer_steps import Batch
from vllm_kvslice.cli import bench_layer, main


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("8K+100", (1, 8192, 8292, 8292, 1, 0, False)),
        ("32x320", (32, 1, 320, 320)),
        ("8x1-2k", (8, 1, 1, 2000)),
        ("8x90:16", (8, 16, 90, 90)),
        ("8x1-9@1K", (8, 1, 1, 9, 1, 1024)),
        ("8x9@2x64:3", (8, 3, 9, 9, 2, 64)),
    ],
)
def test_steps_are_read(text, fields):
    assert bench_layer._step(text) == (text, Batch(*fields))


@pytest.mark.parametrize("text", ["32", "0x5", "1+100", "4x", "4x0-9", "2x3+4", "2x3@", "2x3:0"])
def test_a_bad_step_is_refused(text, capsys):
    with pytest.raises(SystemExit):
        main(["bench", "layer", text])
    assert "is not a" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--heads", "30"], "not a multiple of --kv-heads"),
        (["--block-size", "24"], "not a multiple of 16"),
        (["--head-size", "96"], "name prefill steps only"),
        (["--kv-cache-dtype=kvslice_int4", "--block-size=32"], "--block-size that 64 divides"),
        (["--kv-cache-dtype=fp8,kvslice_int8", "--head-size=512", "1x9"], "takes a --head-size"),
        (["--layers", "gpt-oss"], "need --models"),
        (["--steps", "8x64K"], "need --models"),
        (["--models", "1x9"], "pick among them with --steps"),
        (["3000x5"], "limit of 2048 requests"),
        (["4x50:40000"], "131072 new tokens"),
        (["--head-size", "512", "8K+0"], "at most 256"),
    ],
)
def test_bad_options_are_named_before_any_work(arguments, message, capsys):
    assert main(["bench", "layer", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--layers", "--steps", "--kv-cache-dtype"])
def test_an_unknown_name_is_refused(flag, capsys):
    with pytest.raises(SystemExit):
        main(["bench", "layer", "--models", flag, "other"])
    assert "'other' is not one of" in capsys.readouterr().err


def test_without_a_gpu_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert main(["bench", "layer"]) == 2
    assert "no cuda device" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize("cache", [[], ["--fp8"]])
def test_ours_is_no_further_from_float64_than_flash_attention(capsys, cache):
    assert main(["bench", "layer", "--json", "2K+7K", "1x320", "40x1-3K", *cache]) == 0
    for result in json.loads(capsys.readouterr().out)["results"]:
        stock, ours = result["figures"]
        assert stock["microseconds"] and ours["error"] <= 1.02 * stock["error"]


@pytest.mark.gpu
def test_a_wrong_result_is_not_timed(monkeypatch, capsys):
    right = ops.plan_attention
    monkeypatch.setattr(
        ops, "plan_attention", lambda *args, **sizes: right(*args, **sizes | {"window": 319})
    )
    assert main(["bench", "layer", "1x320"]) == 1
    assert "wrong" in capsys.readouterr().out


# With `kvslice_int4`, the last 64 of these 1,024 tokens are recent.
TOKEN_BYTES = {"kvslice_int8": 264, "kvslice_k8v4": 200, "kvslice_int4": (15 * 136 + 512) / 16}


@pytest.mark.gpu
@pytest.mark.parametrize("name", TOKEN_BYTES)
def test_a_compact_cache_is_checked_and_timed_beside_16_bits(capsys, name):
    assert main(["bench", "layer", "--json", "2K+3K", "32x1K", "--kv-cache-dtype", name]) == 0
    prefill, decode = json.loads(capsys.readouterr().out)["results"]
    assert all(each["microseconds"] for r in (prefill, decode) for each in r["figures"])
    assert decode["figures"][1]["bytes"] == 32 * 1024 * 8 * TOKEN_BYTES[name]


@pytest.mark.gpu
def test_models_are_timed_beside_fp8(capsys):
    cases = "--layers=qwen3-4b", "--steps=256x1.5K,128+40K"
    caches = "--kv-cache-dtype=kvslice_int8,kvslice_int4"
    assert main(["bench", "layer", "--json", "--models", *cases, caches]) == 0
    assert len(json.loads(capsys.readouterr().out)["summary"]["means"]) == 4
