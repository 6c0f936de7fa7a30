"""`python -m scripts.support_table` rewrites the README's table of models by GPU."""

import re

from tests.explain.asking import ask_all
from tests.explain.families import FAMILIES
from tests.processes import ROOT
from vllm_kvslice import settings

README = ROOT / "README.md"
TABLE = re.compile(r"^\| Model family \|.*\n(?:\|.*\n)+", re.MULTILINE)
COLUMNS = {"A100, L40S": ("A100", "L40S"), "H100, H200": ("H100", "H200"), "B200": ("B200",)}
QUESTIONS = {
    (family, gpu): (config, gpu, [], {settings.FAST: "1"})
    for family, config in FAMILIES.items()
    for gpus in COLUMNS.values()
    for gpu in gpus
}


def cell(layers):
    """Name the paths that serve the model. A star marks one that serves only some layers."""
    if isinstance(layers, str):
        assert layers.startswith("vLLM cannot"), layers
        return "not served by vLLM"
    names = []
    for name in layers[0]["paths"]:
        serves = [layer["paths"][name]["active"] is not False for layer in layers]
        names += [name if all(serves) else rf"{name}\*"] * any(serves)
    return ", ".join(names) or "none"


def render(answers):
    rows = [["Model family", *COLUMNS]]
    for family in FAMILIES:
        # GPUs share a column only as long as they get the same answer.
        cells = ({cell(answers[family, gpu]) for gpu in gpus} for gpus in COLUMNS.values())
        rows.append([family, *(only for (only,) in cells)])
    header, *body = (f"| {' | '.join(row)} |\n" for row in rows)
    return "".join([header, "|---" * len(rows[0]) + "|\n", *body])


if __name__ == "__main__":
    table = render(ask_all(QUESTIONS))
    README.write_text(TABLE.sub(lambda _: table, README.read_text()))
    print(table)
