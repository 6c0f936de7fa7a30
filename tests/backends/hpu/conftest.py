import logging
import runpy
import sys
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from vllm_kvslice import log, settings
from vllm_kvslice.backends import hpu


@pytest.fixture
def gaudi(monkeypatch, caplog):
    """Yield a fresh stand-in for vllm-gaudi. Its `install(environ)` attaches the plugin to it."""
    standin = SimpleNamespace(**runpy.run_module("tests.habana_standin.vllm_gaudi"))
    for name, contents in standin.MODULES.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(__spec__=None, **contents))
    monkeypatch.setattr(log, "_logger", logging.getLogger("gaudi"))
    monkeypatch.setattr(log, "_has_sliced", False)
    caplog.set_level(logging.INFO, "gaudi")
    log.info_once.cache_clear()
    log.warning_once.cache_clear()

    hooks = import_module(f"{hpu.__name__}.hooks")
    standin.install = lambda environ: hooks.wrap_platform(settings.load(environ))
    with torch._dynamo.config.patch(recompile_limit=8, accumulated_recompile_limit=256):
        yield standin
    for name in ("hooks", "attention", "probes"):  # These hold the stand-in's classes.
        sys.modules.pop(f"{hpu.__name__}.{name}", None)
        vars(hpu).pop(name, None)
