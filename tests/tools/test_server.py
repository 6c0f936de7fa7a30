import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from vllm_kvslice import settings
from vllm_kvslice.errors import UserError
from vllm_kvslice.tools import server
from vllm_kvslice.tools.server import Paths, Server

LOG = """\
\x1b[0;36m(EngineCore pid=7)\x1b[0;0m INFO 12-25 05:18:07 [log.py:27] kvslice: active on cpu: why
(Worker_TP1 pid=8) INFO 12-25 05:18:07 [log.py:27] kvslice: active on cpu: why
(Worker_TP0 pid=7) WARNING 12-25 05:18:07 [log.py:30] kvslice: 2 layers keep the plain write
(Worker_TP1 pid=8) WARNING 12-25 05:18:07 [log.py:30] kvslice: 2 layers keep the plain write
(EngineCore pid=7) INFO 12-25 05:18:08 [log.py:35] kvslice: first sliced prefill: 7 tiles
"""
# Its helper ignores SIGTERM, as a stuck worker would.
PARENT = """
import subprocess, time
helper = subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 600"])
print(helper.pid, flush=True)
time.sleep(600)
"""


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_paths_come_from_the_log():
    assert Paths.from_log(LOG) == Paths("cpu: why", "7 tiles", ("2 layers keep the plain write",))
    assert Paths.from_log("INFO ready").lines() == [
        "the plugin was not active",
        "no prefill was sliced",
    ]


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
        ("Loading\nKilled", "Killed"),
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


def test_the_whole_process_group_ends_with_the_block():
    with server.child([sys.executable, "-c", PARENT], {}) as (process, log_file):
        helper = psutil.Process(int(wait_for(log_file.read_text)))
    assert process.returncode == -signal.SIGTERM
    wait_for(lambda: has_ended(helper))
    assert not log_file.exists()
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_the_demo_stops_its_server_on_a_signal(number, tmp_path):
    with subprocess.Popen(
        [sys.executable, "-m", "vllm_kvslice", "demo"],
        env=settings.child_environment({"VLLM_KVSLICE_CPU": "1", "TMPDIR": str(tmp_path)}),
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # `nohup` and `&` ignore some
    ) as demo:
        assert demo.stderr.readline().startswith("[1/3]")
        (started,) = psutil.Process(demo.pid).children()
        demo.send_signal(number)
        assert "Traceback" not in demo.stderr.read()
    assert demo.returncode == 130
    assert has_ended(started)
    assert not list(tmp_path.glob("kvslice-*.log"))
