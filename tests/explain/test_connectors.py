"""`explain` judges a KV connector as start-up does. `check` takes its verdicts from `explain`."""

import pytest

from tests.explain.questions import IS_NEWEST

pytestmark = pytest.mark.skipif(not IS_NEWEST, reason="the oldest vLLM has no compact caches")


def test_a_refused_connector_rules_out_a_compact_cache(answers):
    assert "because the KV connector 'ExampleConnector' may" in answers["compact with a connector"]
    assert [layer["takes_compact"] for layer in answers["connector"]] == [False]
    assert [layer["takes_compact"] for layer in answers["default"]] == [True]
