import random

import torch

from vllm_kvslice.backends.cpu.gatherer import Gatherer

BLOCKS, HEADS, SIZE, WIDTH = 9, 2, 4, 6
CACHE = torch.randn(BLOCKS, HEADS, SIZE, WIDTH, generator=torch.Generator().manual_seed(0))


def test_no_request_gets_the_tokens_of_an_earlier_one():
    rng, gatherer = random.Random(0), Gatherer(CACHE, torch.clone, longest=19)
    for number in range(300):
        blocks = torch.tensor([rng.choice((place, place, 8)) for place in range(4)])
        start, stop = sorted(rng.randint(0, 13) for _ in range(2))
        later = [torch.full((HEADS, rng.randint(0, 3), WIDTH), number) for _ in range(number % 3)]
        cached = torch.cat(list(CACHE[blocks]), 1)[:, start:stop]
        expected = torch.cat([cached, *later], 1)[None]
        assert torch.equal(gatherer.gather(blocks, start, stop, *later), expected)


def test_a_shared_prefix_is_read_once():
    reads = []
    gatherer = Gatherer(CACHE, lambda block: reads.append(block) or block, longest=16)
    reads.clear()
    for own in (4, 5, 6):
        gatherer.gather(torch.tensor([1, 2, 3, own]), 0, 15)
    assert len(reads) == 3 + 3
