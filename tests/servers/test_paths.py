import pytest

from vllm_kvslice.servers.counters import Counters
from vllm_kvslice.servers.paths import Paths

LOG = """\
\x1b[0;36m(EngineCore pid=7)\x1b[0;0m INFO 12-25 05:18:07 [log.py:27] kvslice: active on cpu: why
(Worker_TP1 pid=8) INFO 12-25 05:18:07 [log.py:27] kvslice: active on cpu: why
(Worker_TP0 pid=7) WARNING 12-25 05:18:07 [log.py:30] kvslice: 2 layers keep the plain write
(Worker_TP1 pid=8) WARNING 12-25 05:18:07 [log.py:30] kvslice: 2 layers keep the plain write
(EngineCore pid=7) INFO 12-25 05:18:08 [log.py:35] kvslice: first sliced prefill: 7 tiles
"""
INFO = 'kvslice_info{device="cuda",options="fusion,decode,share,slice",version="1"} 1\n'
ACTIVE = 'kvslice_active{device="cpu",setup="why"} 1\n'


def served(decode=0, sliced=0, stock=0, attended=0, read=0, fused=0, active=ACTIVE):
    return Counters.parse(
        f"""{INFO}{active}\
kvslice_layers{{path="write",reason=""}} {3 * bool(active)}
kvslice_layers{{path="fusion",reason=""}} {fused}
kvslice_layers{{path="fusion",reason="no_match"}} {3 - fused}
kvslice_attention_tokens_total{{path="decode",reason=""}} {decode}
kvslice_attention_tokens_total{{path="slice",reason=""}} {sliced}
kvslice_attention_tokens_total{{path="stock",reason="short"}} {stock}
kvslice_kv_tokens_total{{kind="attended"}} {attended}
kvslice_kv_tokens_total{{kind="read"}} {read}
"""
    )


def test_the_log_is_quoted_but_decides_nothing():
    paths = Paths.from_counters(served(fused=3), LOG)
    assert paths.notes == ("2 layers keep the plain write", "first sliced prefill: 7 tiles")
    assert paths.active == "cpu: why" and not paths.ran
    assert paths.idle == ["fusion", "decode", "share", "slice"]
    assert Paths.from_counters(served(active=""), LOG).active is None
    assert Paths.from_counters(Counters.parse("")).lines() == ["the plugin was not active"]


@pytest.mark.parametrize(
    ("counts", "ran"),
    [
        ({"stock": 5}, "write"),
        ({"stock": 5, "fused": 2}, "write fusion"),
        ({"decode": 5, "attended": 90, "read": 90}, "write decode"),
        ({"decode": 5, "attended": 90, "read": 30}, "write decode share"),
        ({"sliced": 5}, "write slice"),
        ({"stock": 5, "active": ""}, ""),
    ],
)
def test_the_metrics_say_what_ran(counts, ran):
    paths = Paths.from_counters(served(**counts))
    assert " ".join(paths.ran) == ran and bool(paths.active) == bool(ran)


def test_the_lines_give_the_counts():
    assert Paths.from_counters(served(2000, 9000, 7, 90, 30)).lines() == [
        "active on cpu: why",
        "query tokens by path: slice 9,000, decode 2,000, stock 7 (stock: short 7)",
        "keys in decodes: attended 90, read 30",
    ]
