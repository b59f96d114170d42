"""Draw the records of `lightx2v-xpu bench --json` as speed against the baseline, a panel for each.

python benchmarks/chart.py benchmarks/results/*.json --output docs/images/speed.svg
"""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

FORMAT = 1
FASTER, SLOWER, FAINT = "#0068b5", "#c8553d", "#666666"
INCHES_PER_ROW = 0.27


def label(row: dict[str, Any]) -> str:
    case = row["case"]
    name = case["name"].replace("tolerance-1", "wan-1").removeprefix("tolerance-")
    if case["kind"] == "step":
        name = f"{'block' if case['layers'] == 1 else 'forward'}: {row['subject']['name']}"
    details = (
        case["mask"] and f"{case['mask']} mask",
        case["dtype"],
        case["inputs"] == "video" and "synthetic video",
        case["tolerance"] and f"tolerance {case['tolerance']:g}",
    )
    return ", ".join([name, *filter(None, details)])


def draw(axes: Axes, record: dict[str, Any]) -> None:
    rows, hardware = record["rows"], record["hardware"]
    ratios = [row["ratio"] for row in rows]
    bars = axes.barh(range(len(rows)), ratios, color=[FASTER if ratio >= 1 else SLOWER for ratio in ratios])
    notes = [f"{row['ratio']:.2f}x {row['baseline']['name']}" for row in rows]
    axes.bar_label(bars, notes, padding=4, color=FAINT, bbox={"color": "white", "pad": 1})
    axes.set_yticks(range(len(rows)), map(label, rows))
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--", zorder=0.5)
    axes.set(xlim=(0, 1.25 * max(*ratios, 1)), ylim=(len(rows) - 0.4, -0.6))
    axes.spines[["top", "right"]].set_visible(False)
    threads = f", {hardware['threads']} threads" if hardware["device"] == "cpu" else ""
    axes.set_title(f"{hardware['name']}{threads}, torch {record['versions']['torch']}", loc="right", weight="bold")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("records", nargs="+", type=Path)
    parser.add_argument("--output", required=True, type=Path, help="an .svg or .png file")
    args = parser.parse_args()
    records = [json.loads(path.read_bytes()) for path in args.records]
    for path, record in zip(args.records, records, strict=True):
        if record.get("format") != FORMAT or not record["rows"]:
            parser.error(f"{path} is not a record of format {FORMAT} with at least one row")

    heights = [len(record["rows"]) for record in records]
    with rc_context({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure = Figure(figsize=(8.5, INCHES_PER_ROW * sum(heights) + 0.7 * len(records) + 0.3), layout="constrained")
        panels = figure.subplots(len(records), squeeze=False, height_ratios=heights)[:, 0]
        for axes, record in zip(panels, records, strict=True):
            draw(axes, record)
        panels[-1].set_xlabel("Speed relative to the baseline named, whole call, same run")
        figure.savefig(args.output, dpi=150, metadata={"Date": None})


if __name__ == "__main__":
    main()
