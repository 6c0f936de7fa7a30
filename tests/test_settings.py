import dataclasses
import logging
import re
import subprocess
import sys
from pathlib import Path

import pytest

from vllm_kvslice import log, settings
from vllm_kvslice.backends import cuda
from vllm_kvslice.settings import (
    SLICE_CHUNK_SIZE,
    SLICE_ENABLED,
    SLICE_GRAPH_BREAKS,
    SLICE_THRESHOLD,
    STRATEGY,
    GaudiMode,
    Settings,
    SettingsError,
    SliceSettings,
)

ROOT = Path(__file__).parents[1]


@pytest.fixture
def warnings(caplog, monkeypatch):
    monkeypatch.setattr(log, "_logger", logging.getLogger("test_settings"))
    log.warning_once.cache_clear()
    return caplog


def test_defaults():
    chosen = settings.load({})
    assert chosen == Settings(
        enabled=True, layout="flash", fuse=False, causal_tiles=False, cpu=False
    )
    assert chosen.slicing(16384) == SliceSettings(False, 8192, 4096, False)
    with pytest.raises(dataclasses.FrozenInstanceError):
        chosen.fuse = True


@pytest.mark.parametrize(
    ("name", "value", "spellings"),
    [
        (settings.FUSE, True, ["1", "YES", "On", "t", " true ", "'y'", '"1"\r', "1.0"]),
        (settings.FUSE, False, ["0", "No", "OFF", "f", "False\r\n", "0.0"]),
        (SLICE_THRESHOLD, 8192, ["8192", "8_192", "8192.0", "8K", "+8192", "\t'8K' ", '" 8192 "']),
        (SLICE_THRESHOLD, 8000, ["8k", "0.008m"]),
        (SLICE_THRESHOLD, 1536, ["1.5K"]),
        (SLICE_THRESHOLD, -1, ["-1"]),
        (settings.LAYOUT, "paged", ["paged", "PAGED", "'Paged'\r", "\u00a0paged"]),
        (STRATEGY, None, ["", " ", "\r", '""', "' '"]),
    ],
)
def test_values_are_read_as_people_type_them(name, value, spellings):
    for text in spellings:
        assert settings.read(name, {name: text}) == value, text


@pytest.mark.parametrize(
    ("name", "text", "allowed"),
    [
        (settings.ENABLED, "2", "1, true, yes or on"),
        (settings.FUSE, "maybe", "0, false, no or off"),
        (settings.LAYOUT, "flat", "flash or paged"),
        (STRATEGY, "padded", "exp or lin or pad"),
        (SLICE_THRESHOLD, "4096.5", "a whole number"),
        (SLICE_THRESHOLD, "8,192", "a whole number"),
        (SLICE_THRESHOLD, "nan", "a whole number"),
        (SLICE_THRESHOLD, "'4096", "a whole number"),
        (SLICE_THRESHOLD, "1\n2", "a whole number"),
        pytest.param(SLICE_THRESHOLD, "9" * 5000, "a whole number", id="5000 digits"),
        (SLICE_CHUNK_SIZE, "0", "1 or more"),
        ("VLLM_PROMPT_CTX_BUCKET_STEP", "0", "1 or more"),
        ("VLLM_PROMPT_QUERY_BUCKET_PAD_PERCENT", "51", "from 0 to 50"),
    ],
)
def test_a_bad_value_gives_one_line_with_the_name_the_value_and_what_is_allowed(
    name, text, allowed
):
    with pytest.raises(SettingsError) as caught:
        settings.load({name: text})
    message = str(caught.value)
    assert f"{name}={text!r}" in message and allowed in message and "\n" not in message


def test_a_plugin_that_is_off_judges_nothing_else():
    assert not settings.load({settings.ENABLED: "0", settings.LAYOUT: "flat"}).enabled


@pytest.mark.parametrize(
    ("environ", "enabled"),
    [
        ({STRATEGY: "pad"}, True),
        ({STRATEGY: "exp"}, False),
        ({STRATEGY: "exp", SLICE_ENABLED: "1"}, True),
        ({STRATEGY: "pad", SLICE_ENABLED: "0"}, False),
        ({SLICE_ENABLED: "1", SLICE_THRESHOLD: "0"}, False),
        ({SLICE_ENABLED: "1", SLICE_THRESHOLD: "-5"}, False),
    ],
)
def test_when_slicing_is_on(environ, enabled):
    assert settings.load(environ).slicing(8192).enabled == enabled


@pytest.mark.parametrize(
    ("environ", "tokens", "threshold", "chunk"),
    [
        ({}, 1, 1, 1024),
        ({}, 512, 512, 1024),
        ({}, 1023, 1023, 1024),
        ({}, 5000, 5000, 3072),
        ({}, 10**6, 8192, 4096),
        ({SLICE_THRESHOLD: "32K"}, 2048, 32768, 16384),
        ({SLICE_CHUNK_SIZE: "1025"}, 8192, 8192, 2048),
        ({SLICE_CHUNK_SIZE: "16k"}, 8192, 8192, 16384),
    ],
)
def test_threshold_and_chunk_size(environ, tokens, threshold, chunk):
    slicing = settings.load(environ).slicing(tokens)
    assert (slicing.threshold, slicing.chunk_size) == (threshold, chunk)


def test_cuda_has_a_chunk_size_only_if_a_variable_gives_one():
    assert settings.load({}).cuda_prefill(8192).chunk_size is None
    assert settings.load({SLICE_CHUNK_SIZE: "2000"}).cuda_prefill(8192).chunk_size == 2048


def test_graph_breaks_need_lazy_mode(warnings):
    assert settings.load({}).slicing(8192, lazy_mode=True).graph_breaks
    assert not settings.load({SLICE_GRAPH_BREAKS: "0"}).slicing(8192, lazy_mode=True).graph_breaks
    assert not warnings.text
    assert not settings.load({SLICE_GRAPH_BREAKS: "1"}).slicing(8192).graph_breaks
    assert f"{SLICE_GRAPH_BREAKS} is ignored" in warnings.text


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("VLLM_KVSLICE_FUSED", settings.FUSE),
        ("VLLM_KVSLICE_ENABLE", settings.ENABLED),
        ("vllm_kvslice_layout", settings.LAYOUT),
        ("VLLM_HPU_FSDPA_SLICE_SEQ_LEN_THRESHOLD", SLICE_THRESHOLD),
    ],
)
def test_a_misspelt_name_gets_the_nearest_real_one(warnings, typed, meant):
    assert settings.load({typed: "1", "VLLM_OTHER": "1"}) == Settings()
    (message,) = warnings.messages
    assert typed in message and f"Did you mean {meant}?" in message


def test_the_old_name_of_the_query_buckets_counts_where_the_new_one_is_unset():
    old = {"VLLM_PROMPT_SEQ_BUCKET_MIN": "256", "VLLM_PROMPT_SEQ_BUCKET_STEP": "256"}
    buckets = settings.load(old | {"VLLM_PROMPT_QUERY_BUCKET_STEP": "512"}).query_buckets
    assert (buckets.min, buckets.step) == (256, 512)


def test_values_are_rewritten_for_vllm_gaudi():
    environ = {STRATEGY: "'PAD'", SLICE_THRESHOLD: "8K\r", SLICE_ENABLED: " on", "OTHER": " 8K"}
    environ[SLICE_CHUNK_SIZE] = ""
    before = settings.load(environ)
    settings.normalize_environment(environ)
    assert environ == {STRATEGY: "pad", SLICE_THRESHOLD: "8192", SLICE_ENABLED: "1", "OTHER": " 8K"}
    assert settings.load(environ) == before


def test_gaudis_own_switches_are_read_by_its_rules():
    assert settings.gaudi_mode({}) == GaudiMode()
    environ = {"PT_HPU_LAZY_MODE": "1", "VLLM_ENABLE_BUCKETING": "x", "VLLM_MERGED_PREFILL": "True"}
    assert settings.gaudi_mode(environ) == GaudiMode(
        lazy=True, bucketing=False, merged_prefill=True
    )


def test_the_settings_page_names_every_variable():
    page = (ROOT / "docs" / "settings.md").read_text()
    for name in settings.VARIABLES:
        assert re.sub(r"VLLM_PROMPT_(QUERY|SEQ|CTX)_BUCKET", "", name) in page


def test_loading_needs_neither_torch_nor_vllm():
    code = "import sys, vllm_kvslice.settings; print({'torch', 'vllm'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "set()\n"


@pytest.mark.parametrize(
    ("fuse", "decode", "expected"),
    [("", "", False), ("1", "", True), ("1", "0", False), ("0", "1", True)],
)
def test_decode_attention_follows_fusion_unless_it_is_set(fuse, decode, expected):
    assert settings.load({settings.FUSE: fuse, settings.DECODE: decode}).decode is expected


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({}, ["fusion", "decode", "share", "slice"]),
        ({settings.FUSE: "0"}, ["decode", "share", "slice"]),
        ({settings.DECODE: "0"}, ["fusion", "slice"]),
        ({settings.SHARE: "0"}, ["fusion", "decode", "slice"]),
        ({SLICE_ENABLED: "0"}, ["fusion", "decode", "share"]),
        ({settings.FAST: "0"}, []),
    ],
)
def test_fast_turns_on_every_cuda_option_whose_own_variable_is_unset(environ, expected):
    chosen = settings.load({settings.FAST: "1"} | environ)
    assert cuda.options(chosen) == expected
    assert not chosen.slicing(8192).enabled  # as Gaudi and the CPU ask
