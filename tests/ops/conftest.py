from contextlib import suppress

import pytest
import torch

from vllm_kvslice import ops


@pytest.fixture
def leaves_no_fault():
    """A kernel that still runs when its fault is raised may report it again, to the next test."""
    yield
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    with suppress(RuntimeError):
        ops.raise_if_faulted()
