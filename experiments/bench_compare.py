"""Times six calibrated W8A8 recipes on ResNet-8: in one `qjax run`, and in six.

    python experiments/bench_compare.py MODEL.tflite CIFAR10_FOLDER [--limit N]

Every run is a fresh process, with the compilation cache off.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

RANGES = {
    "minmax": "minmax",
    "mse": "mse",
    "kl": "kl",
    **{f"percentile-{share}": {"percentile": {"percentile": share}} for share in (99.9, 99.99, 99.999)},
}


def timed_run(config: dict[str, Any], names: list[str]) -> tuple[float, list[float]]:
    """The seconds that a run of these recipes takes, and their integer accuracies."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "config.yaml")
        file.write_text(json.dumps(config | {"recipes": {name: {"ranges": RANGES[name]} for name in names}}))
        command = [sys.executable, "-m", "qjax.cli", "run", str(file), "--out", folder]
        environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
        start = time.perf_counter()
        subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - start
        rows = json.loads(Path(folder, "results.json").read_text())["rows"]
    return seconds, [row["integer"] for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path, help="the folder of calibration.npz and test.npz")
    parser.add_argument("--limit", type=int, help="evaluate on this many images")
    options = parser.parse_args()
    data = options.data.absolute()
    config = {
        "model": str(options.model.absolute()),
        "data": {
            "calibration": str(data / "calibration.npz"),
            "evaluation": {"path": str(data / "test.npz"), "limit": options.limit},
        },
    }
    together, accuracies = timed_run(config, list(RANGES))
    singles = [timed_run(config, [name]) for name in RANGES]
    if accuracies != [own[0] for _, own in singles]:
        sys.exit("The separate runs gave other accuracies.")
    apart = sum(seconds for seconds, _ in singles)
    print(f"one run {together:.1f} s, six runs {apart:.1f} s, ratio {together / apart:.2f}")


if __name__ == "__main__":
    main()
