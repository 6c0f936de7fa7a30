"""The table and the plot of `kvslice bench write`, both made from its JSON report."""

from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

Report = dict[str, Any]


def _label(case: dict[str, Any]) -> str:
    stored = "" if case["kv_cache_dtype"] == "auto" else f" to {case['kv_cache_dtype']}"
    return (
        f"{case['layout']} {case['heads']}x{case['head_size']} block {case['block_size']} "
        f"{case['dtype']}{stored}, {case['tokens']} {case['slots']}"
    )


def _writers(report: Report) -> list[str]:
    """Ours comes first."""
    return list(dict.fromkeys(name for row in report["results"] for name in row["writers"]))


def _cell(timing: dict[str, Any] | None, ours: dict[str, Any]) -> str:
    if timing is None:
        return ""
    if timing["microseconds"] is None:
        return timing["status"].partition(":")[0]
    if timing is ours or ours["microseconds"] is None:
        return f"{timing['microseconds']:.2f}"
    return f"{timing['microseconds']:.2f} ({timing['microseconds'] / ours['microseconds']:.2f}x)"


def print_table(report: Report) -> None:
    names = _writers(report)
    table = Table("Case", caption="Microseconds a call, and that over ours", box=None)
    for name in names:
        table.add_column(name, justify="right", no_wrap=True)
    notes: dict[str, None] = {}
    for row in report["results"]:
        timings = row["writers"]
        cells = [_cell(timings.get(name), timings[names[0]]) for name in names]
        table.add_row(_label(row["case"]), *cells)
        notes |= {f"{n}, {t['status']}": None for n, t in timings.items() if ":" in t["status"]}
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 160
    console.print(", ".join(f"{name} {value}" for name, value in report["system"].items()))
    console.print(table, *notes, sep="\n")
    for case in report["out_of_memory"]:
        console.print(f"Skipped for lack of GPU memory: {_label(case)}")


def save_plot(report: Report, path: Path) -> None:
    """A bar for each writer and case: its speed as a share of the copy's."""
    from matplotlib.figure import Figure

    rows, names = report["results"], [name for name in _writers(report) if name != "copy"]
    figure = Figure(figsize=(9, 1.4 + 0.11 * (len(names) + 1) * len(rows)), layout="constrained")
    axes, thickness = figure.subplots(), 0.8 / len(names)
    for order, name in enumerate(names):
        bars = {}
        for index, row in enumerate(rows):
            place, timing = index + (order + 0.5) * thickness - 0.4, row["writers"].get(name)
            if timing and timing["microseconds"]:
                bars[place] = row["writers"]["copy"]["microseconds"] / timing["microseconds"]
            elif timing and timing["status"] == "wrong":
                axes.text(0.005, place, f"{name}: wrong bytes", va="center", size=7, color="red")
        axes.barh(list(bars), list(bars.values()), thickness, label=name, color=f"C{order}")
    axes.axvline(1, color="grey", linestyle="--", linewidth=1)
    axes.set_yticks(range(len(rows)), [_label(row["case"]) for row in rows], size=8)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set(xlabel="Speed as a share of a plain copy's", title=report["system"]["GPU"])
    figure.legend(loc="outside lower center", ncols=len(names), frameon=False)
    figure.savefig(path, dpi=120)
