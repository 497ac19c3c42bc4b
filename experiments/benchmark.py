"""Times qjax and its peers in turn, prints the ratios with their quartiles, and writes them as JSON.

    QJAX_DATA=FOLDER python experiments/benchmark.py [GROUP ...] [--json FILE]

FOLDER holds mlperf-tiny/, which the groups tiny and scaling need. By default all groups but gpu run.
"""

import argparse
import importlib
import json
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from contests import Contest
from rich.console import Console
from rich.table import Table
from timing import median_with_spread

# Each group is a function of that name in this module of contests/.
GROUPS = {
    **dict.fromkeys(("kernels", "quantize"), "kernels"),
    **dict.fromkeys(("resnet18", "tiny", "distilbert", "training"), "networks"),
    **dict.fromkeys(("calibration", "scaling", "commands"), "loop"),
    "scratch": "scratch",
    "decoding": "decoding",
    "compiling": "compiling",
    "gpu": "gpu",
}


def rows(contest: Contest) -> Iterator[dict[str, Any]]:
    for over, under, at_most, at_least in contest.ratios:
        ratios = contest.samples[over] / contest.samples[under]
        yield {
            "work": contest.work,
            "ratio": f"{over} / {under}",
            "median": np.median(ratios),
            "ratios": ratios.tolist(),
            "unit": contest.unit,
            "medians": [np.median(contest.samples[name]) for name in (over, under)],
            "target": f"≤ {at_most}" if at_most else f"≥ {at_least}" if at_least else None,
            "met": bool((at_least or 0) <= np.median(ratios) <= (at_most or np.inf)),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
    parser.add_argument("--json", type=Path, default=Path("runs/benchmark.json"))
    options = parser.parse_args()
    if strangers := set(options.groups) - GROUPS.keys():
        parser.error(f"there is no group {strangers.pop()!r}")
    import jax  # The children of contests/loop.py import this file, and some must not load JAX.

    setting = {"jax": jax.__version__, "device": jax.devices()[0].device_kind, "system": platform.platform()}
    found: list[dict[str, Any]] = []
    options.json.parent.mkdir(parents=True, exist_ok=True)
    for group in options.groups or [name for name in GROUPS if name != "gpu"]:
        for contest in getattr(importlib.import_module(f"contests.{GROUPS[group]}"), group)():
            found += rows(contest)
            options.json.write_text(json.dumps(setting | {"rows": found}, indent=1))

    table = Table("work", "ratio", "median (quartiles)", "of", "target", title=f"JAX {jax.__version__}")
    for row in found:
        table.add_row(
            row["work"],
            row["ratio"],
            median_with_spread(np.array(row["ratios"]), ""),
            "{:.3g} / {:.3g} {}".format(*row["medians"], row["unit"]),
            row["target"] and f"{row['target']} {'met' if row['met'] else 'MISSED'}",
        )
    Console().print(table)


if __name__ == "__main__":
    main()
