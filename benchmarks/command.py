"""The command line that benchmarks share."""

import argparse
import json
import sys
from collections.abc import Mapping
from pathlib import Path

Figures = dict[str, float]


def parser_for(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}", description=description)
    parser.add_argument(
        "--data",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        metavar="PATH",
        help="text files or folders (default: the Python standard library's source)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def say(figures: Figures) -> Figures:
    """On stderr and at once, so that a long run that fails late loses nothing."""
    for name, value in figures.items():
        print(f"{name}: {value:,.5g}", file=sys.stderr, flush=True)
    return figures


def print_figures(figures: Mapping[str, float], *, as_json: bool) -> None:
    if as_json:
        print(json.dumps({"figures": figures}))
        return
    for name, value in figures.items():
        print(f"{name:<32}{value:>14,.6g}" if isinstance(value, float) else f"{name:<32}{value:>14,}")
