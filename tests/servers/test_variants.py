import pytest

from vllm_kvslice import settings
from vllm_kvslice.errors import UserError
from vllm_kvslice.servers import variants
from vllm_kvslice.servers.paths import Paths


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in settings.VARIABLES:
        monkeypatch.delenv(name, raising=False)


def served_with(variant):
    return settings.load(settings.child_environment(variant.environment))


@pytest.mark.parametrize("device", ["cuda", "hpu"])
def test_the_baseline_is_stock_and_the_plugin_is_on_whatever_the_shell_says(device, monkeypatch):
    for value in ("0", "1"):
        monkeypatch.setenv(settings.ENABLED, value)
        assert not served_with(variants.baseline(device)).enabled
        assert served_with(variants.plugin(device)) == settings.Settings()


@pytest.mark.parametrize(
    "shell",
    [{}, {settings.STRATEGY: "pad"}, {settings.SLICE_ENABLED: "1"}, {settings.ENABLED: "0"}],
)
def test_on_a_cpu_the_two_differ_in_slicing(shell, monkeypatch):
    for name, value in shell.items():
        monkeypatch.setenv(name, value)
    unsliced, sliced = served_with(variants.baseline("cpu")), served_with(variants.plugin("cpu"))
    assert unsliced.cpu and sliced.cpu
    assert sliced.slicing(2048).enabled and not unsliced.slicing(2048).enabled


def test_a_variant_from_the_command_line():
    variant = variants.parse("cuda", ["fused", "VLLM_KVSLICE_FUSE=on", "NOTE=a=b; $(c)"])
    assert variant.name == "fused" and served_with(variant).fuse
    assert variant.environment["NOTE"] == "a=b; $(c)"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["VLLM_KVSLICE_FUSE=1"], "starts with its name"),
        (["fused", "VLLM_KVSLICE_FUSE"], "not VARIABLE=VALUE"),
        (["fused", "=1"], "not VARIABLE=VALUE"),
        (["fp8", "vllm=fp8"], "write its flags as"),
        (["fp8", "vllm=--a 'b"], "No closing quotation"),
        (["fused", "VLLM_KVSLICE_FUSE=maybe"], "VLLM_KVSLICE_FUSE='maybe'"),
    ],
)
def test_a_bad_variant_is_named(words, message):
    with pytest.raises((UserError, settings.SettingsError), match=message):
        variants.parse("cuda", words)


def test_a_variants_flags_stay_text_and_their_secrets_are_hidden():
    flags = """vllm=-O0 --a '$(b) c' --hf_token=x --c '{"password": 1}' --d http://me:pw@host"""
    variant = variants.parse("cuda", ["a", flags, "vllm=--kv-cache-dtype int8_per_token_head"])
    assert variant.arguments[:4] == ("-O0", "--a", "$(b) c", "--hf_token=x")
    assert " ".join(variant.describe(Paths(None))["vllm_arguments"]) == (
        "-O0 --a $(b) c --hf_token=(hidden) --c (hidden) --d http://(hidden)@host "
        "--kv-cache-dtype int8_per_token_head"
    )


def test_a_plugin_that_stood_aside_is_never_reported_as_measured():
    aside = Paths(None, ("inactive: vLLM chose FLASHINFER",))
    variants.baseline("cuda").check(aside)
    with pytest.raises(UserError, match="not active in 'plugin': inactive: vLLM chose FLASHINFER"):
        variants.plugin("cuda").check(aside)


def test_no_secret_is_in_a_variants_description_or_its_errors():
    secret = ["HF_TOKEN=x", "VLLM_API_KEY=1", "AWS_SECRET_ACCESS_KEY=s", "DB_PASS=1234", "MINE=abc"]
    plain = ["VLLM_KVSLICE_FAST=1", "VLLM_MAX_TOKENS_PER_EXPERT=8K", "HF_HUB_OFFLINE=1"]
    variant = variants.parse("cuda", ["a", *secret, *plain, "VLLM_URL=http://me:pw@host/a?sig=b"])
    shown = variant.describe(Paths(None))["environment"]
    assert {shown[each.partition("=")[0]] for each in secret} == {"(hidden)"}
    assert {f"{name}={value}" for name, value in shown.items()} > set(plain)
    assert shown["VLLM_URL"] == "http://(hidden)@host/a?(hidden)"
    assert variant.environment["HF_TOKEN"] == "x"  # the server still gets it
    for words in (["HF_TOKEN=hf_abc"], ["a", "HF-TOKEN=hf_abc"], ["a", "HF_TOKEN=", "hf_abc"]):
        with pytest.raises(UserError) as raised:
            variants.parse("cuda", words)
        assert "hf_abc" not in str(raised.value)
