"""This program repeats a request, and sends itself a signal at a later function call each time.

Its arguments are the client's name, the signal's number and the server's port. It prints how many
signals it sent, and fails unless each of them ended the request with `KeyboardInterrupt`.
"""

import faulthandler
import gc
import itertools
import signal
import sys
from contextlib import suppress
from pathlib import Path

import aiohttp

from vllm_kvslice.bench.client import time_requests
from vllm_kvslice.bench.workloads import Call
from vllm_kvslice.servers import server
from vllm_kvslice.tools import interrupts


def poll(target):
    with suppress(aiohttp.ClientConnectorError):
        server._fetch(target.url)


def benchmark(target):
    time_requests(target, [Call([1], 4)], 1)


def signal_during(request, number, call):
    """Return whether the request lasted long enough to get the signal."""
    left = call

    def count(*_):
        nonlocal left
        left -= 1
        if not left:
            signal.raise_signal(number)

    try:
        sys.setprofile(count)
        request()
        sys.setprofile(None)
    except KeyboardInterrupt:
        sys.setprofile(None)
        return True
    assert left > 0, f"the signal at call {call} was lost"
    return False


if __name__ == "__main__":
    client, number = {"poll": poll, "benchmark": benchmark}[sys.argv[1]], int(sys.argv[2])
    target = server.Server(None, int(sys.argv[3]), Path())
    signal.signal(number, signal.SIG_DFL)  # `nohup` and `&` ignore some signals.
    client(target)  # The first request also imports modules.
    gc.disable()  # Each request's garbage is collected after it, and not during the next.
    with interrupts.as_keyboard_interrupt():
        for sent in itertools.count():
            faulthandler.dump_traceback_later(60, exit=True)
            if not signal_during(lambda: client(target), number, sent + 1):
                break
            gc.collect(0)
    print(sent)
