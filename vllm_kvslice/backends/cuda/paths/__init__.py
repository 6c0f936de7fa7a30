"""The routing table: one file a path."""

from functools import cache

from vllm_kvslice.backends.cuda.paths.decode import DECODE
from vllm_kvslice.backends.cuda.paths.fusion import FUSION
from vllm_kvslice.backends.cuda.paths.share import SHARE
from vllm_kvslice.backends.cuda.paths.slice import SLICE
from vllm_kvslice.backends.cuda.paths.write import WRITE
from vllm_kvslice.backends.cuda.route import Engine, Layer, Path, Route
from vllm_kvslice.settings import Settings

TABLE: tuple[Path, ...] = (WRITE, FUSION, DECODE, SHARE, SLICE)
OPTIONS = TABLE[1:]  # These change rounding, so each needs a variable.
ATTENTION: tuple[Path, ...] = (DECODE, SLICE)  # These claim requests, in this order.


@cache
def route(chosen: Settings, engine: Engine, layer: Layer) -> Route:
    verdicts = {path.name: path.verdict(chosen, engine, layer) for path in TABLE}
    return Route(chosen, engine, layer, verdicts)
