"""The start-up lines that say which paths serve a model's layers, and why the others do not."""

from collections import Counter
from collections.abc import Sequence

from vllm_kvslice import log
from vllm_kvslice.backends.cuda import paths
from vllm_kvslice.backends.cuda.route import Route


def verdicts(layers: Sequence[tuple[Route, bool]]) -> None:
    """Takes each layer's route, and whether its write was fused."""
    total = len(layers)
    for path in paths.TABLE:
        found = Counter(route.verdicts[path.name] for route, _ in layers)
        for verdict, count in found.items():
            if verdict.active is False and verdict.label not in ("off", "no_write"):
                log.warning_once(
                    f"{path.title} is inactive in {count} of {total} layers "
                    f"because {verdict.reason}"
                )
        active = sum(count for verdict, count in found.items() if verdict.active)
        if active and path in paths.OPTIONS:
            log.info_once(f"{path.title} is active in {active} of {total} layers")

    allowed = sum(route.allows("fusion") for route, _ in layers)
    fused = sum(is_fused for _, is_fused in layers)
    message = f"the write is fused in {fused} of {total} layers"
    if fused < allowed:
        log.warning_once(
            f"{message}: it needs a model that torch.compile traces, with RoPE right before "
            "attention"
        )
    elif fused:
        log.info_once(message)
