"""Draws the kernels' ratios with matplotlib: `python -m benchmarks.chart IN.json OUT.svg`."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.harness import Row


def main(figures: str, chart: str) -> None:
    rows = [Row.from_json(row) for row in json.loads(Path(figures).read_text())["kernels"].values()]
    ratios = {row.case: row.ratio or 0 for row in rows}
    calls = list(dict.fromkeys(case.rpartition(" ")[0] for case in ratios))
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure, axes = plt.subplots(figsize=(7, 0.3 * len(calls) + 1), layout="constrained")
    for shift, dtype in ((-0.2, "float32"), (0.2, "bfloat16")):
        widths = [ratios.get(f"{call} {dtype}", 0) for call in calls]
        bars = axes.barh([i + shift for i in range(len(calls))], widths, 0.4, label=dtype)
        axes.bar_label(bars, [f"{w:.1f}" if w else "" for w in widths], padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(calls)), calls)
    axes.set_ylim(len(calls) - 0.4, -0.6)
    axes.set_xlabel("Times as fast as the faster of eager and Inductor, forward plus backward")
    axes.legend(loc="upper right")
    figure.savefig(chart, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
