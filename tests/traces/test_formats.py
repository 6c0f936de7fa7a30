"""Traces in the shapes that AIPerf, Bailian, Anthropic and LiteLLM write. All are made up."""

from pathlib import Path

import pytest

from tests.traces.files import CHAT, PRIVATE, mooncake, save
from vllm_kvslice.bench.replay import Replay
from vllm_kvslice.errors import UserError
from vllm_kvslice.traces import trace
from vllm_kvslice.traces.trace import Options, load

CASES = Path(__file__).parent / "cases"


def case(name, **options):
    return load(CASES / name, Options(**options))


@pytest.fixture
def read(tmp_path):
    return lambda *lines: load(save(tmp_path / "t.jsonl", lines), Options(concurrency=1))


def turn(session, ids, **fields):
    return mooncake(ids, session_id=session, timestamp=None, **fields)


def test_a_turn_with_a_delay_follows_the_previous_prompt_and_its_answer():
    loaded = case("aiperf-delay.jsonl")
    first, second = Replay.of("t", loaded).prompts(0)
    assert (len(first), len(second)) == (600, 709) and second[:600] == first
    assert loaded.arrivals() == [0, 5] and [each.delay for each in loaded.requests] == [None, 5]
    assert loaded.hit_rate() == pytest.approx(600 / 1309)


def test_sessions_with_one_opening_share_nothing_after_it(read):
    lines = [turn(s, ids, delay=0) for s in "ab" for ids in ([1, 2], [3], [4, 5])]
    prompts = Replay.of("t", read(*lines)).prompts(0)
    assert list(map(len, prompts)) == [612, 716, 1332] * 2
    assert prompts[0] == prompts[3] and prompts[1][612:] != prompts[4][612:]
    assert prompts[2][:716] == prompts[1] and prompts[5][:716] == prompts[4]


def test_a_turn_that_holds_its_history_does_not_get_it_twice(read):
    loaded = read(turn("a", [1, 2]), turn("a", [1, 3, 4], delay=9))
    assert [each.prompt_tokens for each in loaded.requests] == [612, 1124]
    chats = read(*[CHAT | {"session_id": "a", "delay": 9, "output_length": 7}] * 2).requests
    assert [(each.text, each.output_tokens) for each in chats] == [(CHAT, 7)] * 2


def test_turns_cannot_expand_without_limit(read, monkeypatch):
    with pytest.raises(UserError, match="line 2: with its earlier turns, the prompt has over"):
        read(turn("a", [1], output_length=2**24), turn("a", [2], delay=0))
    monkeypatch.setattr(trace, "_MAX_BLOCKS", 4)
    with pytest.raises(UserError, match="over 4 blocks by line 2"):
        read(turn("a", [1, 2]), turn("a", [3, 4], delay=0))


@pytest.mark.parametrize("options", [{}, {"block_tokens": 16}])
def test_bailian_counts_seconds_links_turns_and_hashes_each_block_alone(options):
    loaded = case("bailian.jsonl", **options)
    first, second, third = (set(each.block_ids) for each in loaded.requests)
    assert loaded.arrivals() == [0, 588, 7187] and loaded.sessions() == [[0, 1], [2]]
    assert len(first & second) == 2 and not third & (first | second)


def test_a_chain_of_parents_is_one_session_in_any_order_of_lines(read):
    line = mooncake([1], input_length=9)
    links = [(4, 3), (2, 1), (3.0, 2.0), (5, -1.0), (6, -1.0)]
    loaded = read(*(line | {"chat_id": n, "parent_chat_id": p, "timestamp": n} for n, p in links))
    assert loaded.sessions() == [[0, 1, 2], [3], [4]]


def test_anthropics_system_prompt_and_usage():
    first, second = case("anthropic-system.jsonl").requests
    system = first.text["messages"][0]
    assert system == second.text["messages"][0] and system["role"] == "system"
    assert "harbour's rules" in system["content"]
    assert (first.output_tokens, first.logged_prompt_tokens) == (12, 290)


def test_anthropics_tools_become_openais(read):
    (request,) = case("anthropic-tools.jsonl").requests
    call = {"id": "t", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    assert request.text["messages"][1:] == [
        {"role": "assistant", "content": [], "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "t", "content": "ok"},
    ]
    (request,) = read(CHAT | {"tools": [{"name": "f", "input_schema": {"a": 1}}]}).requests
    assert request.text["tools"][0]["function"] == {"name": "f", "parameters": {"a": 1}}
    result = {"type": "tool_result", "content": [{"type": "image", "source": PRIVATE}]}
    with pytest.raises(UserError, match=r"content\[0\].content\[0\]' is not text"):
        read({"messages": [{"role": "user", "content": [result]}]})


def test_litellms_own_fields(read):
    parameters = {"n": 2, "tools": [{"type": "function", "function": {"name": "f"}}]}
    line = {"startTime": 1767348000.5, "completion_tokens": 8, "model_parameters": parameters}
    (request,) = read(CHAT | line).requests
    assert (request.time, request.samples, request.output_tokens) == (1767348000.5, 2, 4)
    assert request.text["tools"] == parameters["tools"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (CHAT | {"usage": {"input_tokens": 3, "cache_read_input_tokens": 900}}, "had 903 tokens"),
        ({"prompt": [1, 2], "prompt_tokens": "900"}, "had 900 tokens"),
        ({"messages": [{"role": "user", "content": "redacted-by-litellm"}]}, "has redacted"),
        ({"prompt": "a-template", "request": '{"messages": [{"ro'}, "'request' holds a string"),
        (turn("a", [1], delay=-1), "'delay' must be"),
    ],
)
def test_a_line_that_would_be_misread_is_refused(line, message, read):
    with pytest.raises(UserError, match=message):
        read(line)


@pytest.mark.parametrize(("tokens", "doubts"), [(10, 1), (200, 0), (300, 0), (500, 1)])
def test_a_prompt_far_from_its_logged_length_is_doubted(tokens, doubts, read):
    loaded = read(CHAT | {"usage": {"prompt_tokens": 250, "completion_tokens": 1}})
    assert not loaded.doubts()
    assert (
        len(loaded.with_requests([loaded.requests[0].with_tokens([1] * tokens)]).doubts()) == doubts
    )


def test_the_request_wins_over_a_templates_name(read):
    (request,) = case("outer-prompt.jsonl").requests
    assert "The tide turns" in request.text["messages"][0]["content"] and request.output_tokens == 9
    assert read({"prompt": "a-template", "body": {"prompt": [5]}}).requests[0].tokens == [5]


@pytest.mark.parametrize(
    ("name", "output"), [("resp-cut", 256), ("resp-text-brace", 256), ("maxtok-1", 5)]
)
def test_a_fault_in_a_field_that_is_not_needed_is_ignored(name, output):
    loaded = case(f"{name}.jsonl")
    assert loaded.requests[0].output_tokens == output
    assert loaded.unrecorded_outputs == (output == 256)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("litellm-redacted.jsonl", "line 1: the log says that the prompt had 5,000 tokens"),
        ("azure.csv", "looks like CSV.* prefixes"),
        ("burst.csv", "looks like CSV.* prefixes"),
    ],
)
def test_a_file_without_its_prompts_is_refused_with_the_cause(name, message):
    with pytest.raises(UserError, match=message):
        case(name)
