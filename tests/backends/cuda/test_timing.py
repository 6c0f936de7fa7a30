from vllm_kvslice.backends.cuda import timing


def test_graphs_take_turns_and_give_the_median_of_one_call(monkeypatch):
    monkeypatch.setattr(timing, "capture", "".join)
    order, readings = [], iter([8, 30, 100, 9, 4, 12])

    def clock(graph):
        order.append(graph)
        return next(readings)

    assert timing.replay_in_turns({"a": "aa", "b": "bbb"}, 3, clock) == {"a": 4, "b": 4}
    assert order == ["aa", "bbb"] * 3
