import gzip
import json
import os
import sys
import tracemalloc

import pytest

from tests.processes import run_python
from tests.traces.files import CHAT, PRIVATE, mooncake, save
from vllm_kvslice.errors import UserError
from vllm_kvslice.traces import trace
from vllm_kvslice.traces.trace import Options, load

CLEAN = [mooncake([1, 2], timestamp=0), mooncake([1, 3], timestamp=1500)]
IMAGE = {"type": "image_url", "image_url": {"url": PRIVATE}}


@pytest.fixture
def read(tmp_path):
    return lambda lines, **options: load(save(tmp_path / "t.jsonl", lines), Options(**options))


def essence(loaded):
    return loaded.arrivals(), [(list(r.blocks()), r.output_tokens) for r in loaded.requests]


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


def test_the_reader_needs_neither_torch_nor_vllm():
    code = "import sys, vllm_kvslice.traces.trace; print({'torch', 'vllm'} & set(sys.modules))"
    assert run_python(["-c", code], {}) == "set()\n"


def test_the_last_id_is_a_partial_block(read):
    (one, two), (_, three) = (each.block_ids for each in read(CLEAN).requests)
    assert len({one, two, three}) == 3
    first, second = [(one, 512), (two, 100)], [(one, 512), (three, 100)]
    assert essence(read(CLEAN)) == ([0, 1.5], [(first, 4), (second, 4)])
    assert read(CLEAN, speed=3).arrivals() == [0, 0.5]
    assert read(CLEAN).hit_rate() == pytest.approx(512 / 1224)


@pytest.mark.parametrize(
    "saved",
    [
        lambda a, b: f"\ufeff{a}\r\n{b}\r\n",
        lambda a, b: f"{a}\r{b}",
        lambda a, b: f"\n \t\n  {a} \n\n\ufeff{b}\n\n",
        lambda a, b: f"{b}\n{a}",
        lambda a, b: f"{a}\n{b}".replace("612", '"612"').replace("1500", '"1500.0"'),
        lambda a, b: f"{a}\n{b}".replace("612", "612.0").replace("1500", "1.5e3"),
        lambda a, b: f"{a}\n{b}".replace("[1,", '["1",').replace("{", '{"note": "\u2028", '),
    ],
)
def test_a_file_as_people_save_it_reads_the_same(saved, read):
    assert essence(read(saved(*map(json.dumps, CLEAN)).encode())) == essence(read(CLEAN))


@pytest.mark.parametrize(
    ("line", "times", "unit"),
    [
        (CLEAN[0], (1767225600000, 1767225601500), None),
        (CLEAN[0], (1767225600, 1767225601.5), "s"),
        (CLEAN[0], (7, 8.5), "s"),
        (CHAT, (1767225600, 1767225601.5), None),
        (CHAT, (1767225600 * 10**9, 17672256015 * 10**8), None),
        (CHAT, ("2026-01-01T00:00:00Z", "2026-01-01T01:00:01.500+01:00"), None),
        (CHAT, ("2026-01-01 00:00:00", 1767225601500), None),
        (CHAT, (0, 1500), "ms"),
    ],
)
def test_timestamps(line, times, unit, read):
    lines = [line | {"timestamp": time} for time in times]
    assert read(lines, time_unit=unit).arrivals() == pytest.approx([0, 1.5], abs=1e-5)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (CHAT, "line 1: 'timestamp' is missing.* Give --concurrency"),
        (CHAT | {"timestamp": 12}, "line 1: 'timestamp' could be in seconds or milliseconds"),
        (mooncake([1], timestamp=1767225600), "could be in seconds or milliseconds"),
    ],
)
def test_an_unknown_pace_is_refused_only_where_it_is_needed(line, message, read):
    assert read([line], concurrency=1).arrivals() is None
    with pytest.raises(UserError, match=message):
        read([line])


@pytest.mark.parametrize(
    ("options", "lines"),
    [
        ({"requests": 4}, [1, 4, 3, 2]),
        ({"turns": 2}, [1, 4, 7, 3, 5, 8]),
        ({"sessions": 2, "turns": 2}, [1, 4, 3, 5]),
        ({"turns": 2, "requests": 3}, [1, 4, 3]),
    ],
)
def test_the_first_lines_sessions_and_turns_in_the_order_of_time(options, lines, read):
    file = [mooncake([1], session_id=s, timestamp=t) for s in "abc" for t in (0, 1, 2)]
    file[1]["timestamp"] = 9
    file[2]["timestamp"] = 1
    assert [each.line for each in read(file, **options).requests] == lines


def test_outputs_are_cut_before_long_requests_are_left_out(read):
    file = [mooncake([1], output_length=n) for n in (0, 5, 900)] + [mooncake([1, 2])]
    loaded = read(file, max_output=20, max_length=120)
    assert [each.output_tokens for each in loaded.requests] == [1, 5, 20] and loaded.too_long == 1
    with pytest.raises(UserError, match="every request is longer than --max-length 9"):
        read(file, max_length=9)


@pytest.mark.parametrize(("concurrency", "tokens"), [(1, 612 + 4), (2, 812 + 8), (9, 812 + 8)])
def test_the_cache_holds_a_shared_block_once_and_one_turn_of_a_session(concurrency, tokens, read):
    file = [mooncake([1, n], session_id="a") for n in (2, 3)]
    file.append(mooncake([1, 4], input_length=712))
    assert read(file).cache_tokens(concurrency) == tokens + 100 * (concurrency == 1)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda body, usage: body | usage,
        lambda body, usage: {"custom_id": "1", "body": body, "response": {"body": usage}},
        lambda body, usage: {"request": body, "response": usage},
        lambda body, usage: {"request": {"body": json.dumps(body)}, **usage},
        lambda body, usage: {"request_body": json.dumps(body), "response_body": json.dumps(usage)},
    ],
)
def test_a_logged_request_in_its_wrappers(wrap, read):
    tools = [{"type": "function", "function": {"name": "f"}}]
    body = CHAT | {"tools": tools, "n": 2, "max_tokens": 99, "model": "other"}
    (request,) = read([wrap(body, {"usage": {"completion_tokens": 14}})], concurrency=1).requests
    assert request.text == CHAT | {"tools": tools}
    assert (request.samples, request.output_tokens) == (2, 7)
    assert PRIVATE not in repr(request)


@pytest.mark.parametrize(
    ("fields", "output"),
    [
        ({"max_tokens": 9, "usage": None}, (9, "max_tokens")),
        ({"max_tokens": 9, "max_completion_tokens": 5}, (5, "max_tokens")),
        ({"max_tokens": None}, (256, "assumed")),
    ],
)
def test_an_output_that_was_not_recorded(fields, output, read):
    loaded = read([CHAT | fields, CLEAN[0]], concurrency=1)
    assert (loaded.requests[0].output_tokens, loaded.requests[0].output_source) == output
    assert loaded.unrecorded_outputs == 1 and loaded.doubts()[0].startswith("1 of 2 requests")


def test_prompts_of_text_and_tokens_alone_and_in_batches(read):
    file = [{"prompt": prompt} for prompt in ("a", [1, 2], ["b", "c"], [[3], [4]])]
    found = [r.tokens or r.text["prompt"] for r in read(file, concurrency=1).requests]
    assert found == ["a", [1, 2], "b", "c", [3], [4]]


def test_logged_prompts_share_whole_blocks_and_only_under_one_salt(read):
    file = [{"prompt": [7] * 20 + [last] * 12} for last in (1, 2)]
    assert read(file, concurrency=1).hit_rate() == 0.25
    assert read([file[0], file[1] | {"cache_salt": "b"}], concurrency=1).hit_rate() == 0


def test_nothing_that_could_make_the_server_fetch_is_kept(read):
    line = user([{**IMAGE, "type": "text", "text": "a", "uuid": "1"}, "b"])
    line["messages"][0]["audio"] = IMAGE
    line |= {"chat_template": PRIVATE, "kv_transfer_params": IMAGE, "mm_processor_kwargs": IMAGE}
    (request,) = read([line], concurrency=1).requests
    assert request.text == user([{"type": "text", "text": text} for text in "ab"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (mooncake([1], input_length=None), "'input_length' is missing"),
        (mooncake([1], input_length=0), "'input_length' must be a whole number from 1"),
        (mooncake([1], input_length=PRIVATE), "'input_length' must be"),
        (mooncake([1], output_length=-1), "'output_length' must be"),
        (mooncake([1], output_length=1.5), "'output_length' must be"),
        (mooncake([1], output_length=True), "'output_length' must be"),
        (mooncake([1], output_length=10**400), "'output_length' must be"),
        (mooncake([1], input_length=513), "'hash_ids' has 1 ids, but"),
        (mooncake([1, 2], input_length=512), "'hash_ids' has 2 ids, but"),
        (mooncake([[1]]), "'hash_ids' must be"),
        ({"input_length": 1, "output_length": 1}, "'hash_ids' is missing"),
        (mooncake([1], timestamp=float("nan")), "'timestamp' must be"),
        (mooncake([1], timestamp=f"a-{PRIVATE}"), "'timestamp' must be"),
        (mooncake([1], session_id=[PRIVATE]), "'session_id' must be"),
        ({"body": {"input": PRIVATE}}, "it has no 'hash_ids'"),
        ({"body": "{" + PRIVATE}, "'body' holds a string that is not valid JSON"),
        ({"body": CHAT | {"n": 0}}, "'body.n' must be"),
        (CHAT | {"max_tokens": PRIVATE}, "'max_tokens' must be"),
        (CHAT | {"tools": PRIVATE}, "'tools' must be a list"),
        (CHAT | {"usage": {"completion_tokens": -1}}, "'usage.completion_tokens' must be"),
        ({"prompt": ""}, "'prompt' must be"),
        ({"prompt": [1, PRIVATE]}, "'prompt' must be"),
        ({"prompt": [-1]}, "'prompt' must be"),
        ({"messages": PRIVATE}, "'messages' must be a list"),
        ({"messages": [PRIVATE]}, "'messages[0]' must be an object"),
        ({"messages": [{"content": PRIVATE}]}, "'messages[0].role' is missing"),
        (user(IMAGE), "'messages[0].content' must be"),
        (user([PRIVATE, IMAGE]), "'messages[0].content[1]' is not text"),
        (user([{"image_url": PRIVATE}]), "'messages[0].content[0].type' is missing"),
        (user([{"type": "text"}]), "'messages[0].content[0].text' is missing"),
        ([CHAT], "it is not a JSON object"),
        (json.dumps(CHAT)[:-5].encode(), "it is not valid JSON at column"),
        pytest.param(b"[" * 10**5, "its JSON is nested too deeply", id="deep"),
        pytest.param(gzip.compress(b"{}", mtime=0), "it is not UTF-8", id="gzip"),
        ("{}".encode("utf-16"), "it is not UTF-8"),
    ],
)
def test_a_bad_line_is_refused_with_its_number_and_field_and_never_quoted(line, message, read):
    line = line if isinstance(line, bytes) else json.dumps(line).encode()
    with pytest.raises(UserError) as raised:
        read(json.dumps(CLEAN[0]).encode() + b"\r\n\r\n" + line, requests=1)
    assert f"t.jsonl, line 3: {message}" in str(raised.value)
    assert PRIVATE not in str(raised.value)


def cost(work):
    """The lines of Python that it runs, and the most memory that it holds."""
    lines = 0

    def count(*_):
        nonlocal lines
        lines += 1
        return count

    previous = sys.gettrace()
    tracemalloc.start()
    sys.settrace(count)
    try:
        work()
        return lines, tracemalloc.get_traced_memory()[1]
    finally:
        sys.settrace(previous)
        tracemalloc.stop()


@pytest.mark.parametrize(
    "lines",
    [
        lambda n: [mooncake([0, 10**4 + i], timestamp=i, session_id=i // 5) for i in range(n)],
        lambda n: [mooncake([0, 10**4 + i], timestamp=i, session_id=1) for i in range(n)],
        lambda n: [mooncake(list(range(10**4, 10**4 + 10 * n)))],
        lambda n: [{"prompt": [7] * 100 * n}],
    ],
)
def test_ten_times_the_trace_costs_at_most_ten_times_as_much(lines, tmp_path):
    def costs(count):
        path = save(tmp_path / "t.jsonl", lines(count))
        options = Options(concurrency=4, turns=10**5, max_output=2)
        return cost(lambda: load(path, options).cache_tokens(4))

    (work, memory), (more_work, more_memory) = costs(50), costs(500)
    # Python's lists and dicts grow in steps of up to twice their size.
    assert more_work <= 10 * work and more_memory <= 2 * 10 * memory


def test_a_file_over_the_limit_is_refused_before_a_line_is_parsed(tmp_path, read):
    def refuse():
        with pytest.raises(UserError, match="over the limit of 256 MiB or 250,000 lines"):
            load(path, Options())

    path = save(tmp_path / "large.jsonl", b"bad\n" * (trace.MAX_LINES + 1))
    refuse()
    os.truncate(path, trace.MAX_BYTES + 1)
    assert cost(refuse)[1] < 2**19
    with pytest.raises(UserError, match="holds no requests"):
        read(b"\n")
    with pytest.raises(UserError, match=r"cannot read the trace .*: No such file"):
        load(tmp_path / "missing", Options())
