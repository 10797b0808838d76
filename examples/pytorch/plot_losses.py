"""Plots the held-out losses that finetune.py has saved, and their distance from the first file's.

pip install matplotlib
python plot_losses.py f32.csv bf16.csv mxfp8.csv --output losses.svg
"""

import argparse
import csv
from itertools import cycle
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure


def read(path: Path) -> dict[int, float]:
    with path.open() as lines:
        return {int(step): float(loss) for step, loss in csv.reader(lines)}


def plot(runs: dict[str, dict[int, float]]) -> Figure:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    whole, distance = figure.subplots(1, 2)
    first_name, first = next(iter(runs.items()))
    # The curves lie on each other, so solid lines would hide all but the last.
    for (name, losses), style in zip(runs.items(), cycle(["-", "--", "-.", ":"])):
        whole.plot(losses.keys(), losses.values(), style, label=name)
        steps = [step for step in losses if step in first]
        distance.plot(steps, [losses[step] - first[step] for step in steps], style)
    whole.set(xlabel="step", ylabel="held-out loss, nats a token")
    distance.set(xlabel="step", ylabel=f"loss above that of {first_name}")
    whole.legend()
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("losses", type=Path, nargs="+", help="CSV files, which name the curves")
    parser.add_argument("--output", type=Path, default=Path("losses.svg"))
    args = parser.parse_args()

    runs = {path.stem: read(path) for path in args.losses}
    # An SVG file is much smaller if its letters stay text.
    with rc_context({"svg.fonttype": "none"}):
        plot(runs).savefig(args.output)
    for name, losses in runs.items():
        print(f"{name}: {losses[max(losses)]:.4f} after {max(losses)} steps")


if __name__ == "__main__":
    main()
