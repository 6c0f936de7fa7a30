import random
from itertools import accumulate

from vllm_kvslice import settings
from vllm_kvslice.backends.cuda.batch import DEFAULT_CHUNK_SIZE, Part, Slicing


def slicing(longest=40000, **variables):
    chosen = settings.load({f"VLLM_HPU_FSDPA_SLICE_{n}": v for n, v in variables.items()})
    return Slicing.of(chosen, max_batched_tokens=8192, max_model_len=longest)


def test_off_unless_asked_for():
    assert slicing() is None
    assert slicing(ENABLED="1", SEQ_LEN_THLD="0") is None


def test_the_workspace_is_bounded_by_the_chunk_the_budget_and_the_model():
    default, small = slicing(ENABLED="1"), slicing(ENABLED="1", CHUNK_SIZE="1024")
    assert (default.longest_slice, default.may_merge) == (40000, False)
    assert (small.longest_slice, small.may_merge) == (8192, True)


def test_only_a_chunk_size_that_was_asked_for_leads_to_a_merge():
    longest = 3 * DEFAULT_CHUNK_SIZE
    default, small = slicing(longest, ENABLED="1"), slicing(longest, ENABLED="1", CHUNK_SIZE="32K")
    starts, lengths = [0, 4096, 8192], [DEFAULT_CHUNK_SIZE, DEFAULT_CHUNK_SIZE + 1]
    assert [len(parts) for parts in default.divide(starts, lengths)] == [1, 1]
    assert [len(parts) for parts in small.divide(starts, lengths)] == [2, 0]
    assert "not sliced beyond" in default.caveat(longest) and "once more" in small.caveat(longest)
    assert slicing(ENABLED="1").caveat(40000) is None


def test_decodes_and_short_prefills_stay_together():
    starts, lengths = [0, 1, 2, 5002, 5102, 5102], [30000, 9, 20000, 30000, 0]
    long, rest = slicing(ENABLED="1").divide(starts, lengths)
    assert long == [Part(slice(2, 3), slice(2, 5002), 5000, 20000)]
    assert rest == [
        Part(slice(0, 2), slice(0, 2), 1, 30000),
        Part(slice(3, 5), slice(5002, 5102), 100, 30000),
    ]


def test_every_token_is_in_exactly_one_part():
    rng, rules = random.Random(0), slicing(ENABLED="1", SEQ_LEN_THLD="100")
    for _ in range(300):
        queries = [rng.choice((0, 1, 24, 25, 200)) for _ in range(rng.randint(1, 8))]
        starts = [0, *accumulate(queries)]
        long, rest = rules.divide(starts, [query + rng.randrange(150) for query in queries])
        tokens = [t for part in long + rest for t in range(part.tokens.start, part.tokens.stop)]
        assert sorted(tokens) == list(range(starts[-1]))
        assert all(part.max_query_len >= 25 and part.max_seq_len >= 100 for part in long)
