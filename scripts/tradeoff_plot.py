"""Draws the README's plot from the manual's figures: `python -m scripts.tradeoff_plot`."""

import re

from tests.processes import ROOT

DOCS = ROOT / "docs"
MARKERS = {"rag": "o", "chat": "s", "agents": "^"}
EXACT, PER_TOKEN = "16 bits", "vLLM's int8_per_token_head"
ROUNDING = "No compression, but the model in bfloat16"


def table(page, corner):
    """The rows of the table whose first cell is `corner`, by row and then by column."""
    text = (DOCS / page).read_text().replace("`", "").replace("*", "")
    lines = text[text.index(f"| {corner} |") :].split("\n\n")[0].splitlines()
    head, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {name: dict(zip(head[1:], cells, strict=True)) for name, *cells in rows}


def points():
    """For each cache, its KL divergence and its speed-up on each trace."""
    speeds, errors = table("speed.md", "Workload"), table("compact.md", "SmolLM2")["1.7B"]
    errors = {name: cell for name, cell in errors.items() if name != ROUNDING} | {EXACT: "0"}
    found = {
        cache: {name: float(speeds[name][cache].removesuffix("x")) for name in MARKERS}
        for cache in errors
        if cache != PER_TOKEN
    }
    sentence = (DOCS / "speed.md").read_text().partition("`int8_per_token_head`")[2]
    pairs = re.findall(r"([\d.]+)x\son\s`(\w+)`", sentence.partition("\n\n")[0])
    found[PER_TOKEN] = {name: float(speed) for speed, name in pairs}
    return {cache: (float(errors[cache].split()[0]), each) for cache, each in found.items()}


def main():
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    names = {
        EXACT: "kvslice, exact",
        PER_TOKEN: f"{PER_TOKEN}\n(on an H100)",
    }
    for cache, (error, speeds) in points().items():
        colour, top = "tab:gray" if "vLLM" in cache else "tab:blue", max(speeds.values())
        axes.vlines(error, min(speeds.values()), top, colour, alpha=0.3)
        for name, speed in speeds.items():
            axes.scatter(error, speed, c=colour, marker=MARKERS[name])
        # If this label were centred, it would cover a point of kvslice_int4.
        alignment = "left" if cache == "kvslice_k8v4" else "center"
        label = {"color": colour, "ha": alignment, "bbox": {"color": "white", "pad": 0}}
        axes.text(error, top + 0.08, names.get(cache, cache), **label)
    for name, marker in MARKERS.items():
        axes.scatter([], [], c="black", marker=marker, label=name)
    axes.axhline(1, color="black", linestyle="--", linewidth=1, label="stock vLLM")
    rounding = float(table("compact.md", "SmolLM2")["1.7B"][ROUNDING])
    axes.axvline(rounding, color="black", linestyle=":", label="running the model in bfloat16")
    axes.set_xscale("symlog", linthresh=1e-4, linscale=0.4)
    axes.set(xlim=(-1e-4, 0.1), ylim=(0, 2.05), xticks=[0, 1e-4, 1e-3, 1e-2, 0.1])
    axes.set_xlabel(
        "KL divergence that the cache adds to SmolLM2-1.7B in float32 (lower is better)"
    )
    axes.set_ylabel("Speed-up, Qwen3-4B on an H200")
    axes.legend(loc="lower left", frameon=False)
    figure.savefig(DOCS / "tradeoff.png", dpi=120)


if __name__ == "__main__":
    main()
