from vllm_kvslice import settings
from vllm_kvslice.backends.hpu.preview import Preview
from vllm_kvslice.bench.attention_peers import gaudi_tiles
from vllm_kvslice.slicing.buckets import pad_ladder


def calls(*sizes):
    tiles = gaudi_tiles(*sizes)
    return [(query.size, kv.size, masked) for query in tiles for kv, masked in tiles[query]]


def test_the_schedule_has_vllm_gaudis_counts_for_the_worked_example():
    made = calls(10880, 11008, 4096, 16384)
    assert (len(made), len({call[:2] for call in made})) == (15, 6)
    assert sum(masked for *_, masked in made) == 12
    assert round(sum(rows * keys * 2 for rows, keys, masked in made if masked) / 1e6) == 321


def test_default_buckets_need_no_more_tile_shapes_than_vllm_gaudis():
    chosen = settings.load({settings.STRATEGY: "pad"})
    for block, tokens, length in [
        (128, 1024, 4096), (128, 2048, 8192), (128, 2048, 32768), (128, 8192, 32768),
        (128, 8192, 131072), (128, 16384, 131072), (64, 16384, 131072), (528, 8192, 131072),
    ]:  # fmt: skip
        ladder, slicing = pad_ladder(chosen, block, tokens, length), chosen.slicing(tokens)
        theirs = {
            call
            for _, query, blocks in ladder.buckets
            if blocks and query + blocks * block >= slicing.threshold
            for call in calls(query, blocks * block, slicing.chunk_size, tokens)
        }
        ours = Preview(chosen, settings.GaudiMode(), ladder, None).warm_up_report()
        assert 0 < ours["tile_shapes"] <= len({call[:2] for call in theirs})
        assert ours["tile_shapes_by_mask"] <= len(theirs)
