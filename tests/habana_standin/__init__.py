"""A strict CPU stand-in for Intel's `habana_frameworks`, written from FusedSDPA's contract.

`ops` has the four raw ops, which reject what the contract forbids. `bridge` has the Python modules
around them, enough for the real vllm-gaudi engine. Nothing here says how a card behaves: where
that is unknown, `ops.card` gives each possible answer in turn. `vllm_gaudi` stands in for
vllm-gaudi itself where that is not installed, as in CI.
"""

from importlib.util import find_spec

import pytest

if find_spec("habana_frameworks"):
    pytest.skip("the real bridge is installed: run `kvslice check`", allow_module_level=True)
