"""The plot of `kvslice bench serve`, made from its JSON report."""

from pathlib import Path
from typing import Any


def save_plot(report: dict[str, Any], path: Path) -> None:
    """A bar for each workload and variant: its median speed-up over the baseline."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    rows = report["workloads"]
    baseline, *others = dict.fromkeys(name for row in rows for name in row["results"])
    with rc_context({"text.parse_math": False}):  # A name may hold dollar signs.
        height = 1.2 + 0.2 * (len(others) + 1) * len(rows)
        figure = Figure(figsize=(9, height), layout="constrained")
        axes, thickness = figure.subplots(), 0.7 / max(len(others), 1)
        marks: list[Any] = [axes.axvline(1, color="black", linestyle="--", linewidth=1)]
        for order, name in enumerate(others):
            speeds = {
                index + (order + 0.5) * thickness - 0.35: row["results"][name]["speedup"]["median"]
                for index, row in enumerate(rows)
                if name in row["results"]
            }
            marks.append(axes.barh(list(speeds), list(speeds.values()), thickness))
            axes.bar_label(marks[-1], fmt="%.2fx", padding=3)
        axes.set_yticks(range(len(rows)), [row["description"] for row in rows])
        axes.set_ylim(len(rows) - 0.5, -0.5)
        axes.margins(x=0.12)
        axes.set_xlabel("Speed-up")
        figure.suptitle(
            f"{report['model']} on {report['device']}, vLLM {report['versions']['vllm']}"
        )
        labels = [baseline, *others]
        figure.legend(marks, labels, loc="outside lower center", ncols=len(labels), frameon=False)
        figure.savefig(path, dpi=120)
