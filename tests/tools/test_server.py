import socket
import sys

import pytest

from tests.mock_server import Refusal, scripted
from vllm_kvslice.errors import UserError
from vllm_kvslice.tools import server
from vllm_kvslice.tools.server import Server

ENGINE_FAILED = (
    "RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s):"
)
LEAK = (
    "resource_tracker.py:254: UserWarning: resource_tracker: There appear to be 1 leaked objects\n"
    "  warnings.warn('resource_tracker: There appear to be %d '"
)


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        (
            "(EngineCore pid=7) ERROR 12-25 05:18:07 [core.py:1] ValueError: No memory.\n"
            "(APIServer pid=6) RuntimeError: Engine core initialization failed. See root cause",
            "No memory.",
        ),
        (
            "pydantic_core._pydantic_core.ValidationError: 1 validation error for VllmConfig\n"
            "  Value error, It cannot run: LoRA. [type=value_error, input_value=...]",
            "It cannot run: LoRA.",
        ),
        (
            "WARNING 12-25 05:18:07 [utils.py:1] ImportError: no optional kernel\n"
            "OSError: No such model.",
            "No such model.",
        ),
        ("usage: ...\nmain.py serve: error: unrecognized arguments: -x", "arguments: -x"),
        (f"Loading\nKilled\n{LEAK}", "Killed"),
        (f"{ENGINE_FAILED} {{'EngineCore': -11}}\n{LEAK}", "its engine was killed by SIGSEGV"),
        (f"{ENGINE_FAILED} {{}}\n{LEAK}", "points to SIGKILL, perhaps for lack of memory"),
        (f"Fatal Python error: Bus error\n{ENGINE_FAILED} {{}}", "Bus error"),
        (
            "ERROR 12-25 05:18:07 [executor.py:1] Worker proc VllmWorker-1 died unexpectedly "
            "(exit code: -9), shutting down executor.\nRuntimeError: cancelled",
            "its engine was killed by SIGKILL, perhaps for lack of memory",
        ),
        (
            "ValidationError: 1 validation error for CacheConfig\nblock_size\n"
            "  Input should be greater than 0 [type=greater_than]\n    For further information",
            "Input should be greater than 0",
        ),
        (
            "OSError: Repo id must be in the form 'name' or 'namespace/name': '/a/b'. Use `type`.",
            "there is no folder /a/b",
        ),
    ],
)
def test_a_failed_start_is_one_line_with_its_cause(output, cause):
    command = [sys.executable, "-c", "import sys; sys.exit(sys.argv[1])", output]
    with pytest.raises(UserError) as raised, server.child(command, {}) as (process, log_file):
        process.wait()
        Server(process, 0, log_file).wait_until_ready()
    assert str(raised.value).endswith(f" {cause} (log: {log_file})")
    assert "\n" not in str(raised.value)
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
        with pytest.raises(UserError, match="failed: it was killed by SIGKILL"):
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
