"""All of the plugin's log lines start with `kvslice:`, so that users can grep for them."""

import logging
from functools import cache

PREFIX = "kvslice: "

# A child of vLLM's logger shares its handlers, format and VLLM_LOGGING_LEVEL.
_logger = logging.getLogger("vllm.kvslice")
_has_sliced = False


@cache
def info_once(message: str) -> None:
    _logger.info("%s%s", PREFIX, message, stacklevel=2)


@cache
def warning_once(message: str) -> None:
    _logger.warning("%s%s", PREFIX, message, stacklevel=2)


def first_slice(description: str) -> None:
    """Log the first sliced prefill of this process. Later calls log nothing."""
    global _has_sliced
    if not _has_sliced:
        _has_sliced = True
        info_once(f"first sliced prefill: {description}")
