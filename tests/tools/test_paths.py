import pytest

from vllm_kvslice.tools.counters import Counters
from vllm_kvslice.tools.paths import Paths

LOG = """\
\x1b[0;36m(EngineCore pid=7)\x1b[0;0m INFO 12-25 05:18:07 [log.py:27] kvslice: active on cpu: why
(Worker_TP1 pid=8) INFO 12-25 05:18:07 [log.py:27] kvslice: active on cpu: why
(Worker_TP0 pid=7) WARNING 12-25 05:18:07 [log.py:30] kvslice: 2 layers keep the plain write
(Worker_TP1 pid=8) WARNING 12-25 05:18:07 [log.py:30] kvslice: 2 layers keep the plain write
(EngineCore pid=7) INFO 12-25 05:18:08 [log.py:35] kvslice: first sliced prefill: 7 tiles
"""
INFO = 'kvslice_info{device="cuda",options="fusion,decode,share,slice",version="1"} 1\n'
FUSED = "kvslice: the write is fused in {} of 3 layers\n"


def served(decode=0, sliced=0, stock=0, attended=0, read=0, reason="short"):
    return Counters.parse(
        f"""{INFO}\
kvslice_attention_tokens_total{{path="decode",reason=""}} {decode}
kvslice_attention_tokens_total{{path="slice",reason=""}} {sliced}
kvslice_attention_tokens_total{{path="stock",reason="{reason}"}} {stock}
kvslice_kv_tokens_total{{kind="attended"}} {attended}
kvslice_kv_tokens_total{{kind="read"}} {read}
"""
    )


def test_an_engine_without_a_server_is_read_from_its_log():
    assert Paths.from_log(LOG) == Paths("cpu: why", "7 tiles", ("2 layers keep the plain write",))
    assert Paths.from_log("INFO ready").lines() == [
        "the plugin was not active",
        "no prefill was sliced",
    ]


def test_what_only_the_log_claims_has_not_run():
    paths = Paths.from_counters(served(), LOG + FUSED.format(3))
    assert paths.active == "cpu: why" and paths.first_slice is None and not paths.ran
    assert paths.idle == ["fusion", "decode", "share", "slice"]
    assert Paths.from_counters(Counters.parse(""), LOG).active is None


@pytest.mark.parametrize(
    ("counts", "log", "ran"),
    [
        ({"stock": 5}, FUSED.format(0), "write"),
        ({"stock": 5}, FUSED.format(2), "write fusion"),
        ({"decode": 5, "attended": 90, "read": 90}, "", "write decode"),
        ({"decode": 5, "attended": 90, "read": 30}, "", "write decode share"),
        ({"sliced": 5}, "", "write slice"),
        ({"stock": 5, "reason": "other_backend"}, "", ""),
    ],
)
def test_the_counters_say_what_ran(counts, log, ran):
    paths = Paths.from_counters(served(**counts), log)
    assert " ".join(paths.ran) == ran
    assert bool(paths.first_slice) == ("slice" in ran) and bool(paths.active) == bool(ran)


def test_a_backend_that_is_not_ours_is_known_before_any_request():
    assert not Paths.from_counters(served(), "kvslice: inactive for layers on Triton").active


def test_the_lines_give_the_counts():
    assert Paths.from_counters(served(2000, 9000, 7, 90, 30), LOG).lines()[1:4] == [
        "sliced: 7 tiles",
        "query tokens by path: slice 9,000, decode 2,000, stock 7 (stock: short 7)",
        "keys in decodes: attended 90, read 30",
    ]
