"""Whom `explain` blames when no model comes of the build."""

import pydantic
import pytest

from vllm_kvslice.errors import UserError
from vllm_kvslice.explain import probe, survey


def run(module, code, folder):
    """Run a line as if it stood in that module."""
    file = folder / "layer.py"
    file.write_text(code)
    exec(compile(code, file, "exec"), {"__name__": module})


@pytest.fixture
def ask(monkeypatch):
    monkeypatch.setattr(probe.layers, "describe", lambda *_: ["the target's layers"])
    monkeypatch.setattr(probe.engine, "describe", lambda *_: {})
    monkeypatch.setattr(probe, "configure", lambda *_: None)
    monkeypatch.setattr(survey, "settle_cache", lambda *_: [])
    for name in ("build", "build_draft"):
        monkeypatch.setattr(survey, name, lambda *_: None)

    def ask(stage, fail, notes=None):
        monkeypatch.setattr(probe if stage == "configure" else survey, stage, lambda *_: fail())
        try:
            answer = probe.ask("M", [], None)
        except UserError as error:
            return str(error)
        notes += answer["notes"]
        return answer["layers"]

    return ask


@pytest.mark.parametrize(
    ("module", "code", "reason"),
    [
        ("vllm.platforms.cuda", "raise ValueError('No valid\\n backend')", "No valid backend"),
        ("vllm.models.m", "assert 12 % 8 == 0", "assert 12 % 8 == 0"),
        ("transformers.utils.hub", "raise OSError('No such model')", "No such model"),
    ],
)
@pytest.mark.parametrize("stage", ["build", "build_draft"])
def test_a_check_that_fails_is_vllms_refusal(ask, tmp_path, stage, module, code, reason):
    assert ask(stage, lambda: run(module, code, tmp_path)) == f"vLLM cannot set up M: {reason}"


@pytest.mark.parametrize(
    ("module", "code"),
    [
        ("vllm.models.m", "{[]}"),
        ("vllm.models.m", "raise ImportError('libcuda.so.1')"),
        ("vllm.models.m", "blocks, threads = ()"),
        ("vllm.v1.worker.workspace", "assert None, 'WorkspaceManager not initialized'"),
        ("torch._ops", "raise NotImplementedError('no meta kernel')"),
    ],
)
def test_any_other_failure_blames_nobody_else(ask, tmp_path, module, code):
    class Config(pydantic.BaseModel):
        def model_post_init(self, _):
            run(module, code, tmp_path)

    for answer in (ask("build", lambda: run(module, code, tmp_path)), ask("configure", Config)):
        assert answer.startswith("explain has no answer for M") and "vLLM" not in answer
        assert "at layer.py:1: " in answer


def test_a_draft_model_that_the_mock_cannot_build_costs_only_its_own_layers(ask):
    notes = []
    assert ask("build_draft", lambda: {[]}, notes) == ["the target's layers"]
    assert len(notes) == 1 and "no answer for the draft model" in notes[0]
