"""What the attention benchmarks' reports share."""

import math
from dataclasses import asdict
from typing import Any


def as_json(figure: Any) -> dict[str, Any]:
    """JSON has no infinity, so an error that is not finite becomes null."""
    return asdict(figure) | {"error": figure.error if math.isfinite(figure.error) else None}
