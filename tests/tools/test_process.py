import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.processes import ROOT
from vllm_kvslice import settings
from vllm_kvslice.tools.process import child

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


def test_the_whole_process_group_ends_with_the_block():
    with child([sys.executable, "-c", PARENT], {}) as (process, log_file):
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


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGQUIT])
def test_the_group_ends_with_a_parent_that_could_not_tidy_up(number, tmp_path):
    code = f"""
import resource, sys, time
from vllm_kvslice.tools.process import child
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
with child([sys.executable, "-c", {PARENT!r}], {{}}) as (process, log_file):
    print(process.pid, log_file.name, flush=True)
    time.sleep(600)
"""
    with subprocess.Popen(
        [sys.executable, "-c", code],
        env=settings.child_environment({"TMPDIR": str(tmp_path)}),
        cwd=ROOT,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGQUIT, signal.SIG_DFL),
    ) as parent:
        pid, log_name = parent.stdout.readline().split()
        group = [psutil.Process(int(n)) for n in (pid, wait_for((tmp_path / log_name).read_text))]
        parent.send_signal(number)
    assert parent.returncode == -number
    wait_for(lambda: all(map(has_ended, group)))


def test_arguments_stay_text_and_counters_stay_apart(monkeypatch):
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", "shared")
    command = ["sh", "-c", 'echo "$0" ${PROMETHEUS_MULTIPROC_DIR-unset}', "$(false); `a` *"]
    with child(command, {}) as (process, log_file):
        process.wait()
        assert log_file.read_text() == "$(false); `a` * unset\n"
