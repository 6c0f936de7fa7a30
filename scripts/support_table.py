"""`python -m scripts.support_table` rewrites the README's table of what each model can use."""

import re
from collections import defaultdict

from tests.explain.asking import ask_all
from tests.explain.families import FAMILIES
from tests.processes import ROOT
from vllm_kvslice import settings
from vllm_kvslice.explain.gpus import GPUS

README = ROOT / "README.md"
TABLE = re.compile(r"^\| Models \|.*\n(?:\|.*\n)+", re.MULTILINE)
HEADER = f"| Models | `{settings.FAST}=1` | Compact caches |\n|---|---|---|\n"
QUESTIONS = {
    (family, gpu): (config, gpu, [], {settings.FAST: "1"})
    for family, config in FAMILIES.items()
    for gpu in GPUS
}


def cells(layers):
    """Say whether the options and a compact cache work on every layer of a model."""
    # The table has no words for a model whose layers disagree on the options.
    (is_served,) = {
        layer["paths"][path]["active"] is not False
        for layer in layers
        for path in ("write", "decode", "share")
    }
    takes_compact = all(layer.get("takes_compact") for layer in layers)
    return "Supported" if is_served else "No effect", "Supported" if takes_compact else "Refused"


def render(answers):
    rows = defaultdict(list)
    for family in FAMILIES:
        each = [answers[family, gpu] for gpu in GPUS]
        assert all(x.startswith("vLLM cannot") for x in each if isinstance(x, str)), each
        # The table has no column for GPUs, so all those on which vLLM runs the model must agree.
        (only,) = {cells(layers) for layers in each if not isinstance(layers, str)}
        rows[only].append(re.sub(r", (text only|with images)", r" (\1)", family))
    return HEADER + "".join(f"| {', '.join(x)} | {' | '.join(row)} |\n" for row, x in rows.items())


if __name__ == "__main__":
    table = render(ask_all(QUESTIONS))
    README.write_text(TABLE.sub(lambda _: table, README.read_text()))
    print(table)
