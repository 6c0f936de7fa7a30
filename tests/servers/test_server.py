import socket
import sys

import pytest

from tests.mock_server import Refusal, scripted
from vllm_kvslice.errors import UserError
from vllm_kvslice.servers import server
from vllm_kvslice.servers.server import Server

FRAME = '  File "core.py", line 1, in run\n    start()\n    ^^^^^^^\n'
CRASH = f"Traceback (most recent call last):\n{FRAME * 30}"


def test_a_failed_start_shows_the_end_of_the_log_without_its_frames():
    engine = f"{CRASH}ValueError: No memory.\n  Value error, indented\n".splitlines(keepends=True)
    output = "".join(f"line {number}\n" for number in range(50))
    output += "".join(f"(EngineCore pid=7) ERROR 12-25 05:18:07 [core.py:1] {x}" for x in engine)
    output += f"{CRASH}RuntimeError: See root cause above."
    command = [sys.executable, "-c", "import sys; sys.exit(sys.argv[1])", output]
    with pytest.raises(UserError) as raised, server.child(command, {}) as (process, log_file):
        process.wait()
        Server(process, 0, log_file).wait_until_ready()
    assert str(raised.value).split("\n  ") == [
        f"vllm serve did not start: it ended with status 1 (log: {log_file})",
        *(f"line {number}" for number in range(33, 50)),
        *("ValueError: No memory.", "  Value error, indented"),
        "RuntimeError: See root cause above.",
    ]
    log_file.unlink()  # it was kept


def test_a_server_that_is_up_but_out_of_reach_is_not_awaited_for_ever(monkeypatch):
    monkeypatch.setattr(server, "_POLL_SECONDS", 0.001)
    command = ["sh", "-c", "echo 'INFO:     Application startup complete.'; exec sleep 600"]
    with socket.socket() as deaf, server.child(command, {}) as (process, log_file):
        deaf.bind((server.HOST, 0))
        with pytest.raises(UserError, match="does not answer at"):
            Server(process, deaf.getsockname()[1], log_file).wait_until_ready()


def test_a_server_that_was_killed_is_reported_by_its_signal():
    with socket.socket() as deaf, server.child(["sleep", "600"], {}) as (process, log_file):
        deaf.bind((server.HOST, 0))
        process.kill()
        with pytest.raises(UserError, match="failed: Killed"):
            Server(process, deaf.getsockname()[1], log_file).post("/v1/completions", {})
    log_file.unlink()  # it was kept


def test_a_refusal_is_not_blamed_on_an_older_error_in_the_log(tmp_path):
    def refuse(body):
        raise Refusal("too long")

    with scripted(refuse, tmp_path) as running:
        running.log_file.write_text("ValueError: an earlier request was bad\n")
        with pytest.raises(UserError, match="failed: too long "):
            running.post("/v1/completions", {})


@pytest.fixture
def echo(monkeypatch):
    """In place of vLLM, a program that fails with its arguments and its token as the message."""
    start, script = server.child, 'echo "ValueError: $* $HF_TOKEN"; exit 1'
    monkeypatch.setattr(
        server, "child", lambda command, more: start(["sh", "-c", script, *command[3:]], more)
    )


def test_a_port_is_honoured_for_one_server_at_a_time(echo):
    with socket.create_server((server.HOST, 0)) as taken:
        arguments = ["--host", "localhost", "--port", str(port := taken.getsockname()[1])]
        with pytest.raises(UserError, match=f"already in use.*{port}"):
            server.serve("model", arguments, {}).__enter__()
    for _ in range(2):
        with server.serve("model", arguments, {}) as running:
            assert running.url == f"http://127.0.0.1:{port}"
            with pytest.raises(UserError, match="fits only one server"):
                server.serve("model", arguments, {}).__enter__()


def test_no_secret_passes_from_the_log_into_an_error(echo):
    arguments = ["--hf-token=hf_in_a_flag", "--max-num-batched-tokens", "131072"]
    with server.serve(
        "s3://me:hunter2@bucket/m", arguments, {"HF_TOKEN": "hf_variable"}
    ) as running:
        running.process.wait()
        with pytest.raises(UserError) as raised:
            running.check_start()
    kept = running.log_file.read_text()
    running.log_file.unlink()
    assert "--max-num-batched-tokens 131072" in kept
    assert not any(secret in kept for secret in ("hunter2", "hf_in_a_flag", "hf_variable"))
    shown = str(raised.value)
    assert "s3://(hidden)@bucket/m --hf-token=(hidden) --max-num-batched-tokens 131072" in shown
    assert "hf_variable" not in shown
