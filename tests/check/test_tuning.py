from tests.habana_standin import bridge
from vllm_kvslice import settings
from vllm_kvslice.check import tuning
from vllm_kvslice.tools.padded import Case


def test_the_diagonal_is_timed_both_ways_where_it_is_cut():
    case = Case(2048, 128, 1, 1, 8, "bfloat16", 128, 2048, 4096)
    with bridge.installed():
        timings = tuning.time_candidates(case, settings.load({}), try_causal=False)
    tried = [(timing.chunk_size, timing.fine_diagonal) for timing in timings if timing.ms]
    assert tried == [(1024, True), (2048, True), (2048, False)]


def test_the_faster_diagonal_is_exported():
    for fine, whole, value in [(1.0, 2.0, "1"), (2.0, 1.0, "0"), (None, 2.0, "0")]:
        timings = [tuning.Timing(4096, False, fine), tuning.Timing(4096, False, whole, False)]
        assert tuning.exports(timings, passed=True)[settings.FINE_DIAGONAL] == value
