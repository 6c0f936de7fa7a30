"""QK-norm, RoPE and the write in one kernel. `cuda/fusion/` finds them in the traced model."""

from vllm_kvslice import settings
from vllm_kvslice.backends.cuda import route
from vllm_kvslice.backends.cuda.paths.write import WRITE
from vllm_kvslice.backends.cuda.route import Engine, Layer, Path, Reason, Verdict
from vllm_kvslice.limits import rope_fits
from vllm_kvslice.settings import Settings


class Fusion(Path):
    name, title, variable = "fusion", "the fused write", settings.FUSE
    # The rotated keys exist only in the cache, so attention must not read its `key` argument, as
    # it does under context parallelism. The order of the norm's sum depends on the batch's size.
    supports = frozenset(
        {
            route.SPECULATION,
            route.ADAPTIVE_VERIFICATION,
            route.MICRO_BATCHING,
            route.OWN_MASK,
            route.WINDOW,
            route.SINKS,
            route.SOFT_CAP,
            route.ALIBI,
            route.FP8_CACHE,
            route.FLASH_2,
            route.FLASH_4,
            route.DERIVED_BUILDER,
        }
    )
    needs = WRITE

    def is_on(self, chosen: Settings) -> bool:
        return chosen.fuse

    def obstacle(self, engine: Engine, layer: Layer) -> Reason | None:
        if not rope_fits(layer.head_size, layer.head_size):
            return Reason("head_shape", f"it does not support heads of size {layer.head_size}")
        return engine.not_compiled

    def approve(self, chosen: Settings, engine: Engine) -> Verdict:
        return Verdict(None, "it runs if the traced model has RoPE right before attention")


FUSION = Fusion()
