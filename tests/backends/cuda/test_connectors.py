"""KV connectors on a compact cache, with vLLM's own classes wherever they run without a GPU."""

import mmap
import re
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from vllm_kvslice import backends

if backends.vllm_release() < backends.COMPACT_VLLM:
    pytest.skip("this vLLM has no compact caches", allow_module_level=True)

import torch
from vllm.distributed.kv_transfer.kv_connector import utils
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole, offloading_connector
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake import mooncake_connector as mooncake
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake_store import layout as store_layout
from vllm.distributed.kv_transfer.kv_connector.v1.mooncake_store import worker as store
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import base_worker as nixl
from vllm.distributed.kv_transfer.kv_connector.v1.umbp import data as umbp
from vllm.v1.kv_offload.base import make_offload_key
from vllm.v1.kv_offload.file_mapper import FileMapper
from vllm.v1.kv_offload.fs.worker import FSOffloadingWorker
from vllm.v1.kv_offload.tiering.fs import manager as disk_tier

from tests.backends.cuda.transfers import (
    BLOCKS,
    INT8,
    K8V4,
    LAYERS,
    allocate,
    configure,
    connector,
    fill,
    move,
    read,
    server,
)
from vllm_kvslice.backends.cuda.connectors import allowed, fingerprints

REFUSED = f"kvslice: --kv-cache-dtype {INT8} cannot be served because "
NATIVE, STORE = "OffloadingConnector", "MooncakeStoreConnector"
GDS = connector(NATIVE, spec_name="FSOffloadingSpec", root_dir="kv")
# No two of these servers may exchange a block.
FORMATS = [{"name": "auto"}, {}, {"name": K8V4}, {"wide": [0]}, {"wide": [3]}, {"wide": range(4)}]
LAYOUTS = [*FORMATS, {"block": 32}, {"wide": [3], "layout": "BLHNC"}]


def tiered(kind):
    return connector(NATIVE, spec_name="TieringOffloadingSpec", secondary_tiers=[{"type": kind}])


def nested(*children):
    return connector("MultiConnector", connectors=list(children))


def test_only_these_of_vllms_connectors_start():
    refused = set()
    for name in KVConnectorFactory._registry:
        try:
            configure(connector(name))
        except ValueError as error:
            assert f"{REFUSED}the KV connector '{name}' may misread" in str(error)
            refused.add(name)
    assert refused >= {"LMCacheConnectorV1", "LMCacheMPConnector", "HF3FSKVConnector"}
    assert refused >= {"ExampleConnector", "FlexKVConnectorV1", "MoRIIOConnector"}
    listed = re.findall(r"`(\w+Connector)`", manual().partition("## Refused")[0])
    assert set(KVConnectorFactory._registry) - refused == set(listed)


@pytest.mark.parametrize(
    "transfer", [*map(connector, allowed.CONNECTORS), tiered("fs"), GDS, nested(connector(NATIVE))]
)
def test_int4_takes_only_offloading_to_host_memory(transfer):
    if transfer == connector(NATIVE):
        assert configure(transfer, "kvslice_int4").kv_transfer_config.kv_connector == NATIVE
    else:
        with pytest.raises(ValueError, match="may lose its recent tokens"):
            configure(transfer, "kvslice_int4")


def manual():
    return (Path(__file__).parents[3] / "docs/connectors.md").read_text()


@pytest.mark.parametrize(
    ("transfer", "way_out"),
    [
        (connector(STORE, store_tp_size=2, store_chunk_size=8), "'store_tp_size'. Remove that"),
        (connector(STORE, enable_store_tp_lcm=True), "'enable_store_tp_lcm'. Remove"),
        (connector("NixlConnector", {"enable_kv_checksum": True}), "'enable_kv_checksum'. Remove"),
        (connector("NixlConnector", {"enable_permute_local_kv": True}), "local_kv'. Remove"),
        (connector("NixlConnector", enforce_handshake_compat=False), "Set it to true"),
        (connector("NixlConnector", **{"next\nyear's": "secret"}), r"next\nyear's"),
        (connector("MooncakeConnector", transfer_mode="layerwise"), 'Set it to "request"'),
        (connector("UMBPStoreConnector", key_namespace="secret"), 'Set it to "auto"'),
        (connector(NATIVE, {"kv_connector_module_path": "secret"}), "module_path'. Remove"),
        (connector(NATIVE, spec_name="secret"), 'Set it to "CPUOffloadingSpec" or'),
        (connector(NATIVE, canonical_layout=True), "Set it to false"),
        (connector(NATIVE, fs_backend="secret"), 'Set it to "gds"'),
        (tiered("kvcr"), 'Use the type "fs" or "obj" or "p2p"'),
        (nested(tiered("fs"), nested(connector("LMCacheConnectorV1"))), "'LMCacheConnectorV1' may"),
        (nested(connector(STORE, store_tp_size=2)), "'store_tp_size'. Remove"),
        (nested({"kv_role": "kv_both"}), "connector 'None' may"),
    ],
)
def test_a_setting_that_is_not_known_to_be_right_stops_the_start(transfer, way_out):
    with pytest.raises(ValueError, match=REFUSED) as raised:
        configure(transfer)
    line = raised.value.errors()[0]["msg"]
    assert way_out in line and line.endswith(", or choose another --kv-cache-dtype")
    assert "\n" not in line and "secret" not in line


def test_the_offloading_flags_are_judged_as_the_connector_that_they_stand_for():
    assert configure(None, kv_offloading_size=1).kv_transfer_config.kv_connector == NATIVE
    with pytest.raises(ValueError, match=f"{REFUSED}the KV connector 'LMCacheMPConnector'"):
        configure(None, kv_offloading_size=1, kv_offloading_backend="lmcache")


def test_another_cache_takes_any_connector_unless_its_draft_model_is_compact():
    config = configure(connector("ExampleConnector"), "auto")
    assert "'ExampleConnector' may misread" in allowed.obstacle(config)
    config.speculative_config = SimpleNamespace(kv_cache_dtype=INT8)
    with pytest.raises(ValueError, match=REFUSED):
        KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, None)


@pytest.mark.parametrize("transfer", [tiered("fs"), connector("NixlConnector"), connector(STORE)])
def test_a_pipeline_needs_a_vllm_that_shows_every_stages_layers(transfer, monkeypatch):
    shared, private = configure(transfer), configure(connector(NATIVE))
    for config in (shared, private):
        config.parallel_config.pipeline_parallel_size = 2
    monkeypatch.setattr(backends, "vllm_release", lambda: (0, 36, 0))
    assert allowed.obstacle(shared) is None
    monkeypatch.setattr(backends, "vllm_release", lambda: (0, 35, 0))
    assert "Upgrade vLLM" in allowed.obstacle(shared) and allowed.obstacle(private) is None


def test_a_fingerprint_covers_the_layers_of_other_stages_and_never_changes():
    config, caches = server(tiered("fs"), wide=[3])
    stage = replace(caches, kv_cache_groups=caches.stage_groups(LAYERS[:2]))
    assert fingerprints.for_stores(config, stage) == "d992f8e23bf4"
    assert fingerprints.for_peers(config, stage) == fingerprints.for_peers(config, caches)


# Native offloading


def offloading(config, caches):
    built = offloading_connector.build_offloading_config(config, caches)
    return SimpleNamespace(config=built, blocks_per_chunk=1)


def folder(config, caches):
    return FileMapper.from_offloading_spec("", offloading(config, caches)).base_path


# The previous release gave these names to a Llama of these sizes, with or without skipped layers.
RELEASED = {"auto": "86a11ae744f9", INT8: "97394b051c42", K8V4: "bed0893d8490"}


@pytest.mark.parametrize("name", RELEASED)
def test_a_uniform_cache_keeps_the_folder_of_the_previous_release(name):
    assert folder(*server(tiered("fs"), name)) == f"/org_model_{RELEASED[name]}"


@pytest.mark.parametrize("kind", ["fs", "obj", "p2p"])
def test_each_layout_has_a_folder_of_its_own(kind):
    assert len({folder(*server(tiered(kind), **each)) for each in LAYOUTS}) == len(LAYOUTS)


def test_the_old_folder_is_left_where_a_files_length_cannot_show_its_layout():
    plain, piped, drafted = (server(tiered("fs")) for _ in range(3))
    piped[0].parallel_config.pipeline_parallel_size = 2
    drafted[0].speculative_config = mock.Mock(kv_cache_dtype=None)
    others = server(GDS), server(tiered("obj")), server(tiered("fs"), layout="BLHNC")
    tiny = server(tiered("fs"), block=32, heads=1, size=64)
    assert offloading(*plain).config.model.dtype == INT8
    for each in (piped, drafted, tiny, *others):
        assert offloading(*each).config.model.dtype.startswith(f"{INT8}-")


def on_disk(root, config, caches, stored=None):
    """Store `stored` through vLLM's disk tier, or else load. Return the row and the success."""
    spec = offloading(config, caches)
    length = -(-spec.config.worker_kv_bytes_per_block // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, length)
    parent = SimpleNamespace(
        lock=threading.Lock(), kv_view=memoryview(memory).cast("B", (1, length))
    )
    tier = disk_tier.FileSystemTierManager(spec, parent, "fs", str(root), 1, 1)
    job = mock.Mock(job_id=0, keys=[make_offload_key(b"a prompt", 0)], chunk_ids=[0])
    memory.write((stored or b"\0") * length)
    (tier.submit_store if stored else tier.submit_load)(job)
    tier._pool.wait_idle()
    (result,) = tier.get_finished_jobs()
    tier.shutdown()
    return result.success and set(memory[:])


def test_a_block_that_the_previous_release_wrote_with_skipped_layers_is_recomputed(tmp_path):
    uniform = server(tiered("fs"))
    with mock.patch.object(fingerprints, "compact_format", return_value=None):  # as that release
        on_disk(tmp_path, *server(tiered("fs"), wide=[0]), stored=b"\1")
    assert on_disk(tmp_path, *uniform) is False
    on_disk(tmp_path, *uniform, stored=b"\2")
    assert on_disk(tmp_path, *uniform) == {2}
    assert on_disk(tmp_path, *server(tiered("fs"), wide=[0])) is False


def test_gpudirect_storage_is_refused_for_unequal_layers_whoever_chose_them():
    with pytest.raises(ValueError, match=f"{REFUSED}FSOffloadingSpec corrupts"):
        configure(GDS, kv_cache_dtype_skip_layers=["0"])
    with pytest.raises(ValueError, match=f"{REFUSED}FSOffloadingSpec corrupts"):
        folder(*server(GDS, wide=[0]))


# Stores


def store_prefix(config, caches):
    """Run vLLM's constructor up to where it has the prefix, and would connect."""
    found, resolve = [], store._resolve_cache_prefix

    def record(config):
        found.append(resolve(config))
        return found[-1]

    with (
        mock.patch.object(store, "_resolve_cache_prefix", record),
        mock.patch.dict("sys.modules", mooncake=None),
        pytest.raises(ImportError, match="install mooncake"),
    ):
        store.MooncakeStoreWorker(config, caches)
    return found[-1]


@pytest.mark.parametrize("prefix", ["", "ours", "auto"])
def test_each_layout_has_keys_of_its_own_in_the_mooncake_store(prefix, monkeypatch):
    monkeypatch.setenv("VLLM_BUILD_COMMIT", "abc")
    hash_config = store.hash_config
    monkeypatch.setattr(store, "hash_config", lambda x: hasattr(x, "model") or hash_config(x))
    servers = [server(connector(STORE, cache_prefix=prefix), **each) for each in LAYOUTS]
    for config, _ in servers:
        config.model_config.hf_config = None
    found = [store_prefix(*each) for each in servers]
    assert len(set(found)) == len(LAYOUTS)
    released = [store._resolve_cache_prefix(config) for config, _ in servers[:2]]
    assert found[0] == released[0] and (found[1] == released[1]) == (prefix == "auto")


def test_each_layout_has_a_namespace_of_its_own_in_umbp():
    layouts = [each for each in LAYOUTS if each != {"wide": range(4)}]  # That is vLLM's own.
    servers = (server(connector("UMBPStoreConnector"), **each) for each in layouts)
    assert len({umbp.UMBPNamespace.from_vllm_config(*each) for each in servers}) == len(layouts)


def umbp_ranges(caches, tensors, tokens):
    planner = umbp.KVLayoutPlanner.from_kv_cache_config(caches)
    planner.register_kv_caches(tensors)
    ranges = planner.plan_registered_block("key", 0).ranges
    return [each.base_address for each in ranges], [each.length for each in ranges]


def store_ranges(caches, tensors, tokens):
    keys = store_layout.KeyMetadata("model", 0, 0, 0, (0, len(LAYERS)))
    objects = store_layout.LayerRangeObjects((keys,), {x: (0, i) for i, x in enumerate(LAYERS)})
    layout = store_layout.RankLocalStoreLayout(64, tokens, objects)
    layout.register_kv_caches([tensors[name] for name in LAYERS], BLOCKS, LAYERS)
    (addresses,), (sizes,), _ = layout.prepare_values([(0, tokens)], [0], [0])
    return addresses, sizes


@pytest.mark.parametrize("layout", ["LBHNC", "BLHNC"])
@pytest.mark.parametrize("ranges", [umbp_ranges, store_ranges])
def test_a_store_moves_a_block_that_ends_within_a_tile(ranges, layout):
    config, caches = server(None, K8V4, wide=[0], layout=layout)
    sent, received = allocate(config, caches), allocate(config, caches)
    expected = [fill(sent[name], 24) for name in LAYERS[1:]]
    move(ranges(caches, sent, 24)[0], *ranges(caches, received, 24))
    assert all(map(torch.equal, expected, (read(received[name], 24) for name in LAYERS[1:])))


# Peers


def nixl_hash(config, caches):
    worker = mock.Mock(vllm_config=config, kv_cache_config=caches, _supports_pp_hma=False)
    worker.attn_backends = [mock.Mock(get_name=lambda: "CUSTOM")]
    name = nixl.NixlBaseConnectorWorker._compat_backend_name(worker)
    return nixl.compute_nixl_compatibility_hash(config, name)


def test_nixl_peers_must_agree_on_each_layers_format_but_not_on_heads_or_blocks():
    transfer = nested(connector("NixlConnector"))
    hashes = [nixl_hash(*server(transfer, **each)) for each in FORMATS]
    assert len(set(hashes)) == len(FORMATS)
    assert hashes[3] == nixl_hash(*server(transfer, wide=[0], heads=1, block=32))
    config, _ = server(transfer, "auto")
    assert hashes[0] == nixl.compute_nixl_compatibility_hash(config, "CUSTOM")


def test_peers_must_agree_on_a_padded_page():
    found = set()
    for padded in (2**16, 2**17):
        config, caches = server(None)
        specs = caches.kv_cache_groups[0].kv_cache_specs
        specs[LAYERS[0]] = replace(specs[LAYERS[0]], page_size_padded=padded)
        found.add(fingerprints.for_peers(config, caches))
    assert len(found) == 2


def test_nixl_cuts_a_block_between_heads_for_a_peer_with_more_ranks():
    def first_block(heads):
        config, caches = server(None, heads=heads)
        cache = allocate(config, caches)[LAYERS[0]][:1]
        spec = caches.kv_cache_groups[0].kv_cache_specs[LAYERS[0]]
        return cache, spec.slice_for_tp_transfer(cache)

    sent, whole = first_block(heads=2)
    expected = fill(sent, 24)
    for rank in range(2):
        received, half = first_block(heads=1)
        pairs = utils.pair_shards(half, 2, rank, whole, 1, receiving=True)
        for ours, theirs, size in utils.contiguous_byte_ranges(pairs[0]):
            move([sent.data_ptr() + theirs], [received.data_ptr() + ours], [size])
        assert torch.equal(read(received, 24), expected[:, :, rank : rank + 1])


def test_nixl_joins_a_peers_smaller_blocks():
    sent, received = (allocate(*server(None, block=block))[LAYERS[0]] for block in (16, 64))
    expected = fill(sent, 56)
    move([sent.data_ptr()], [received.data_ptr()], [sent.nbytes])
    utils.kv_postprocess_blksize_on_receive(received, torch.tensor([0]), 4)
    assert torch.equal(read(received, 56), expected)


def mooncake_regions(**layout):
    """Register a cache with a worker that has no transfer engine."""
    config, caches = server(connector("MooncakeConnector"), **layout)
    worker = mock.MagicMock(vllm_config=config, kv_cache_config=caches, _layerwise=False)
    worker._layer_specs = caches.kv_cache_groups[0].kv_cache_specs
    worker._physical_blocks_per_logical_kv_block = 1
    mooncake.MooncakeConnectorWorker.register_kv_caches(worker, allocate(config, caches))
    return mooncake._expand_transfer_regions(
        worker.kv_caches_base_addr,
        worker.block_len_per_layer,
        worker.kv_block_len_per_layer,
        worker.registered_layer_names,
        worker.registered_layer_indices,
    )


def test_mooncake_peers_must_agree_on_each_layers_format_but_not_on_heads():
    peers = [mooncake_regions(**each) for each in FORMATS]
    for ours in peers:
        errors = [mooncake._align_transfer_regions(ours, theirs)[2] for theirs in peers]
        assert [error is None for error in errors] == [theirs is ours for theirs in peers]
    assert (
        mooncake._align_transfer_regions(peers[3], mooncake_regions(wide=[0], heads=1))[2] is None
    )
    assert [region.layer_index for region in peers[0]] == [0, 1, 2, 3]


# These show that two of the refusals are needed. If one fails, vLLM may have mended its connector.


def test_the_mooncake_stores_shared_layout_cuts_tiles():
    config, caches = server(None)
    sent, received = (allocate(config, caches)[LAYERS[0]] for _ in range(2))
    expected, found = fill(sent, 16), []
    keys = store_layout.KeyMetadata("model", 0, 0, 0, (0, 1))
    for cache in (sent, received):
        specs = [caches.kv_cache_groups[0].kv_cache_specs[LAYERS[0]]]
        layout = store_layout.HeadMajorStoreLayout(keys, 64, 8, 1, 1, 0, specs, store_chunk_size=8)
        layout.register_kv_caches([cache], BLOCKS)
        found.append(layout.prepare_values([(0, 8)], [0], [0]))
    move(found[0][0][0], found[1][0][0], found[1][1][0])
    assert (read(received, 8) - expected[:, :8]).norm() > 0.5 * expected[:, :8].norm()


def test_gpudirect_storage_lets_unequal_layers_overlap():
    pointers = SimpleNamespace(ptrs=[0, 0], sizes=[512, 264], block_indices=[0])
    pointers.group_block_counts, pointers.group_data_ref_counts = [1], [2]
    worker = mock.Mock(_blocks_per_file=1)
    with mock.patch.object(torch, "Event"):
        FSOffloadingWorker._submit_io(worker, pointers, ["key"], is_store=True)
    ((_, (first, second)),) = worker.submit_io.call_args.args[0]
    assert second.file_offset < first.file_offset + first.size_bytes
