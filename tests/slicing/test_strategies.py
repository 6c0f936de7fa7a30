import random
from importlib import import_module
from importlib.util import find_spec
from unittest import mock

import pytest

from tests.habana_standin import bridge
from vllm_kvslice import settings
from vllm_kvslice.slicing.strategies import server_ladder, server_strategy


def buckets(environ, block=128, tokens=8192, length=131072):
    chosen = settings.load(environ)
    strategy = server_strategy(chosen, settings.gaudi_mode(environ))
    return list(server_ladder(chosen, strategy, block, tokens, length).buckets)


@pytest.mark.parametrize(
    ("environ", "count"),
    [
        ({}, 495),
        ({settings.STRATEGY: "exp"}, 144),
        ({"VLLM_EXPONENTIAL_BUCKETING": "true"}, 144),
        ({"VLLM_EXPONENTIAL_BUCKETING": "false"}, 65473),
        ({"VLLM_PROMPT_BS_BUCKET_MAX": "4"}, 1549),
    ],
)
def test_the_counts_are_those_that_vllm_gaudi_gave(environ, count):
    assert len(buckets({settings.STRATEGY: "pad", **environ})) == count


def vllm_gaudis_buckets(environ, block, tokens, length):
    with mock.patch.dict("os.environ", environ):
        runtime = import_module("vllm_gaudi.extension.runtime")
        runtime.clear_config()
        runtime.get_config(prefix_caching=True, model_type="llama")
        manager = import_module("vllm_gaudi.extension.bucketing.common").HPUBucketingManager()
        batch = int(environ.get("VLLM_PROMPT_BS_BUCKET_MAX", 1))
        manager.initialize(256, batch, block, tokens, length)
        manager.generate_prompt_buckets()
    return manager.prompt_buckets


@pytest.mark.gaudi
@pytest.mark.skipif(not find_spec("vllm_gaudi"), reason="needs vllm-gaudi")
def test_random_settings_give_vllm_gaudis_buckets_or_its_refusal():
    rng, refused = random.Random(0), 0
    sizes = {"bs": [1, 2, 3, 4, 8], "query": [1, 100, 256, 1024, 9000], "ctx": [1, 3, 8, 32, 100]}
    for _ in range(600):
        environ = {settings.STRATEGY: rng.choice(["pad", "pad", "exp", "lin"])}
        for dimension, choices in sizes.items():
            for field in ("min", "step", "max", "pad_max", "pad_percent"):
                if rng.random() < 0.15:
                    value = rng.choice([0, 10, 50] if field == "pad_percent" else choices)
                    environ[settings.bucket_variable(dimension, field)] = str(value)
        limits = rng.choice([64, 128, 528]), rng.choice([512, 1000, 2048]), rng.randint(600, 12000)
        try:
            with bridge.installed():
                expected = vllm_gaudis_buckets(environ, *limits)
        except (AssertionError, RuntimeError, ValueError):
            refused += 1
            with pytest.raises(settings.SettingsError, match="would refuse to start"):
                buckets(environ, *limits)
        else:
            assert buckets(environ, *limits) == expected, (environ, limits)
    with bridge.installed():
        assert len(vllm_gaudis_buckets({settings.STRATEGY: "lin"}, 128, 8192, 131072)) == 65473
    assert 30 < refused < 300
