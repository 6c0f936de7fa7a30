"""The cache write. It copies or quantises each token, whatever attention does afterwards."""

from vllm_kvslice import settings
from vllm_kvslice.backends.cuda import route
from vllm_kvslice.backends.cuda.route import Engine, Layer, Path, Reason, Verdict
from vllm_kvslice.settings import Settings


class Write(Path):
    name, title, variable = "write", "the cache write", settings.ENABLED
    layouts = ("flash", "paged")
    supports = frozenset(
        {
            route.SPECULATION,
            route.ADAPTIVE_VERIFICATION,
            route.CONTEXT_PARALLELISM,
            route.MICRO_BATCHING,
            route.BATCH_INVARIANCE,
            route.OWN_MASK,
            route.WINDOW,
            route.SINKS,
            route.SOFT_CAP,
            route.ALIBI,
            route.FP8_CACHE,
            route.CROSS_ATTENTION,
            route.FLASH_2,
            route.FLASH_4,
            route.DERIVED_BUILDER,
            route.DERIVED_IMPL,
        }
    )

    def is_on(self, chosen: Settings) -> bool:
        return True

    def refusal(self, chosen: Settings, engine: Engine, layer: Layer) -> Reason | None:
        if {route.ENCODER, route.SHARED_CACHE} & set(layer.features):
            return Reason("no_write", "the layer writes no cache")
        return super().refusal(chosen, engine, layer)

    def approve(self, chosen: Settings, engine: Engine) -> Verdict:
        return Verdict(True, f"our kernel writes the cache in the {chosen.layout} layout")


WRITE = Write()
