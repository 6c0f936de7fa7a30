from vllm_kvslice.bench import graphs


def test_graphs_take_turns_and_give_the_median_of_one_call(monkeypatch):
    monkeypatch.setattr(graphs, "capture", "".join)
    order, readings = [], iter([8, 30, 100, 9, 4, 12])

    def clock(graph):
        order.append(graph)
        return next(readings)

    assert graphs.replay_in_turns({"a": "aa", "b": "bbb"}, 3, clock) == {"a": 4, "b": 4}
    assert order == ["aa", "bbb"] * 3
