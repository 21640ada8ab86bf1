"""What the examples share: their command line, and saving a figure."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure


def parse(
    description: str, name: str, size: int, size_is: str, suffix: str = ".png"
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--output", type=Path, default=Path(f"out/{name}{suffix}"))
    parser.add_argument("--size", type=int, default=size, help=f"{size_is} (default: %(default)s)")
    return parser.parse_args()


def panels(count: int):
    return Figure(figsize=(5 * count, 4.4), layout="constrained").subplots(1, count)


def save(axes, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    axes.figure.savefig(path, dpi=90, bbox_inches="tight")
    print(f"saved {path}")
