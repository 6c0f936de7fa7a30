import threading
import time

import pytest

from tests.mock_server import Refusal, scripted, stream
from vllm_kvslice.bench.client import RequestError, time_requests
from vllm_kvslice.bench.workloads import Call


def test_each_sample_is_timed_and_each_request_has_its_own_length(tmp_path):
    bodies = []
    with scripted(lambda body: bodies.append(body) or stream(body), tmp_path) as server:
        timing = time_requests(server, [Call([1], 5, 3), Call([2, 3], 7, 3)], 1)
    assert [(body["prompt"], body["max_tokens"]) for body in bodies] == [([1], 5), ([2, 3], 7)]
    assert all(body["temperature"] > 0 for body in bodies)
    assert len(timing.to_first_token) == 6
    for first, last in zip(timing.to_first_token, timing.to_last_token, strict=True):
        assert 0 < first < last < timing.total


def test_as_many_are_in_flight_as_was_asked_and_no_more(tmp_path):
    everyone, running, counts = threading.Barrier(8, timeout=30), set(), []

    def reply(body):
        running.add(body["prompt"][0])
        counts.append(len(running))
        everyone.wait()
        running.remove(body["prompt"][0])
        yield from stream(body)

    with scripted(reply, tmp_path) as server:
        time_requests(server, [Call([n], 4) for n in range(24)], 8)
    assert max(counts) == 8


def test_arrivals_keep_their_times_and_a_wait_for_a_slot_counts(tmp_path):
    def reply(body):
        time.sleep(0.1 * (body["prompt"] == [1]))
        return stream(body)

    with scripted(reply, tmp_path) as server:
        calls = [Call([n], 4, arrival=at) for n, at in enumerate([0, 0.01, 0.2], 1)]
        timing = time_requests(server, calls, 1)
    assert timing.to_first_token[1] >= 0.09 and timing.total >= 0.2


def test_a_turn_waits_for_the_one_before_and_is_timed_from_then(tmp_path):
    events, other_came = [], threading.Event()

    def reply(body):
        (name,) = body["prompt"]
        events.append(f"+{name}")
        if name == 1:
            other_came.wait(30)
            time.sleep(0.1)
        if name == 3:
            other_came.set()
        events.append(f"-{name}")
        return stream(body)

    with scripted(reply, tmp_path) as server:
        turns = [
            Call([n], 4, arrival=0, delay=delay, session="a") for n, delay in ((1, 0), (2, 0.1))
        ]
        timing = time_requests(server, [*turns, Call([3], 4, arrival=0.01)], 3)
    assert events.index("+3") < events.index("-1") < events.index("+2")
    first, second, _ = timing.to_last_token
    assert first >= 0.1 and first + 0.1 + second <= timing.total


def refuse(body):
    raise Refusal("too long")


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (refuse, "too long"),
        (lambda body: [{"error": {"message": "the engine died"}}], "the engine died"),
        (lambda body: stream(body | {"max_tokens": 3}), "3 tokens came back, not 4"),
        (lambda body: list(stream(body))[:1], "0 tokens came back, not 4"),
    ],
)
def test_a_request_that_fails_is_never_timed(reply, message, tmp_path):
    with scripted(reply, tmp_path) as server, pytest.raises(RequestError) as raised:
        time_requests(server, [Call([1, 2], 4)] * 6, 3)
    assert str(raised.value) == f"{message}, for 2 + 4 tokens"


def test_loopback_is_reached_directly_whatever_the_proxy(tmp_path, monkeypatch):
    with scripted(refuse, tmp_path) as proxy, scripted(stream, tmp_path) as server:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        assert len(time_requests(server, [Call([1], 4)], 1).to_first_token) == 1
