import json

import pytest

from vllm_kvslice.bench.write_cases import PRESETS, Case
from vllm_kvslice.cli import bench_write, main


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--heads", "4"], "--heads needs --tokens"),
        (["--tokens", "8", "--layout", "paged", "--head-size", "72"], "multiple"),
        (["--plot", "plot.txt"], "must end in .png"),
        (["--plot", "no/such/plot.png"], "there is no folder"),
    ],
)
def test_bad_options_are_named_before_any_work(arguments, message, capsys):
    assert main(["bench", "write", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_the_pull_requests_table():
    cases = PRESETS["pr25955"]()
    assert [case.tokens for case in cases] == [2**n for n in range(1, 17)]
    assert {(case.heads, case.blocks, case.host_timed) for case in cases} == {(128, 16384, True)}


def report(ours):
    writers = {
        "kvslice": ours,
        "vLLM": {"status": "wrong", "microseconds": None},
        "Triton": {"status": "ok", "microseconds": 6.0},
        "FlashInfer": {"status": "unsupported: [no] fp8", "microseconds": None},
        "copy": {"status": "ok", "microseconds": 1.8},
    }
    case = vars(Case("flash", 7, "run"))
    return {
        "system": {"GPU": "A GPU"},
        "results": [{"case": case, "writers": writers}],
        "out_of_memory": [case],
    }


def test_table_and_plot(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(
        bench_write, "_measure", lambda _: report({"status": "ok", "microseconds": 2.0})
    )
    assert main(["bench", "write", "--plot", str(tmp_path / "plot.svg")]) == 0
    text = capsys.readouterr().out
    assert all(part in text for part in ("6.00 (3.00x)", "wrong", "[no] fp8", "Skipped for lack"))
    assert "vLLM: wrong bytes" in (tmp_path / "plot.svg").read_text()
    (tmp_path / "full.svg").symlink_to("/dev/full")
    assert main(["bench", "write", "--plot", str(tmp_path / "full.svg")]) == 2
    assert "full.svg: No space left" in capsys.readouterr().err


def test_wrong_bytes_of_our_own_fail_the_command(monkeypatch):
    monkeypatch.setattr(
        bench_write, "_measure", lambda _: report({"status": "wrong", "microseconds": None})
    )
    assert main(["bench", "write"]) == 1


@pytest.mark.gpu
def test_a_peer_that_drops_a_token_is_not_timed(monkeypatch, capsys):
    from vllm_kvslice import ops
    from vllm_kvslice.bench import peers

    def lossy(*args):
        return lambda: ops.reshape_and_cache(*args[:4], args[4][:-1], *args[5:])

    monkeypatch.setattr(peers, "installed", lambda paged: {"lossy": lossy})
    assert main(["bench", "write", "--json", "--layout", "paged", "--tokens", "40"]) == 0
    writers = json.loads(capsys.readouterr().out)["results"][0]["writers"]
    assert writers["lossy"] == {"status": "wrong", "microseconds": None}
    assert writers["kvslice"]["status"] == "ok" and writers["kvslice"]["microseconds"] > 0


@pytest.mark.gpu
@pytest.mark.parametrize(("dropped", "status"), [(0, 0), (1, 1)])
def test_a_compact_write_is_checked_too(monkeypatch, dropped, status):
    from vllm_kvslice import ops

    write = ops.reshape_and_cache_flash
    monkeypatch.setattr(
        ops, "reshape_and_cache_flash", lambda *a: write(*a[:4], a[4][: 40 - dropped], *a[5:])
    )
    assert main(["bench", "write", "--kv-cache-dtype", "kvslice_k8v4", "--tokens", "40"]) == status


@pytest.mark.parametrize(
    "flag", ["--layout=paged", "--dtype=float32", "--head-size=96", "--block-size=8"]
)
def test_a_shape_that_a_compact_cache_lacks_is_refused(capsys, flag):
    assert main(["bench", "write", "--kv-cache-dtype=kvslice_int8", "--tokens=1", flag]) == 2
    assert "kvslice_int8 takes the flash layout" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize("slots", ["run", "offset", "scatter"])
def test_the_encoder_of_int4_is_checked_too(monkeypatch, slots):
    from vllm_kvslice import ops

    command = ["bench", "write", "--kv-cache-dtype=kvslice_int4", "--tokens=190", "--slots", slots]
    assert main(command) == 0
    monkeypatch.setattr(ops, "encode_tiles", lambda *_, **__: None)
    assert main(command) == 1


def test_int4_takes_no_more_decodes_than_a_step_can_have(capsys):
    flags = ["--kv-cache-dtype=kvslice_int4", "--tokens=2049", "--slots=scatter"]
    assert main(["bench", "write", *flags]) == 2
    assert "at most 2048 scattered" in capsys.readouterr().err
