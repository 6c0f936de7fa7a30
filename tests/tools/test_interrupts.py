import asyncio
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.mock_server import scripted, stream
from tests.processes import python
from vllm_kvslice.tools import interrupts


def assert_stops_cleanly_at_any_moment(client, number, port):
    done = python(["-m", "tests.tools.signal_sweep", client, int(number), port], {})
    assert (done.returncode, done.stderr) == (0, "")
    assert int(done.stdout) > 1000


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_stops_the_poll_of_a_server_that_is_starting(number):
    with socket.socket() as unready:  # It does not listen, so it refuses every connection.
        unready.bind(("127.0.0.1", 0))
        assert_stops_cleanly_at_any_moment("poll", number, unready.getsockname()[1])


def test_a_signal_stops_a_benchmark(tmp_path):
    with scripted(stream, tmp_path) as server:
        port = server.url.rpartition(":")[2]
        assert_stops_cleanly_at_any_moment("benchmark", signal.SIGTERM, port)


@pytest.mark.parametrize("has_started", [False, True])
def test_a_signal_does_not_wait_for_the_work_to_end(has_started):
    ended = []

    async def slow():
        if has_started:
            signal.raise_signal(signal.SIGTERM)
        await asyncio.sleep(10)
        ended.append(True)

    def work():
        if not has_started:
            signal.raise_signal(signal.SIGTERM)
        return slow()

    with interrupts.as_keyboard_interrupt():
        with pytest.raises(KeyboardInterrupt):
            interrupts.run_async(work)
        assert signal.getsignal(signal.SIGTERM) == signal.default_int_handler
    assert not ended


def test_an_ignored_signal_stays_ignored():
    async def work():
        signal.raise_signal(signal.SIGHUP)
        return "done"

    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)  # `nohup` does this.
    try:
        with interrupts.as_keyboard_interrupt():
            assert interrupts.run_async(work) == "done"
    finally:
        signal.signal(signal.SIGHUP, before)


def test_work_can_run_in_another_thread():
    with interrupts.as_keyboard_interrupt(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(interrupts.run_async, lambda: asyncio.sleep(0, 7)).result() == 7
