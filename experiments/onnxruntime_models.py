"""Quantizes float ONNX files at W8A8 on random inputs, exports them and verifies them in ONNX Runtime.

python experiments/onnxruntime_models.py FILE.onnx ...
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnx

import qjax


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    for source in parser.parse_args().files:
        model, generator = qjax.load(source), np.random.default_rng(0)
        calibration, unseen = (
            {spec.name: generator.random((8, *spec.example[1:]), np.float32) for spec in model.graph.inputs}
            for _ in range(2)
        )
        recipe = qjax.Recipe(target="onnxruntime", ranges="minmax")
        integer = qjax.lower(qjax.quantize(model, recipe, calibration))
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder) / source.name
            qjax.save(integer, file)
            onnx.checker.check_model(file, full_check=True)
            print(f"{source.name}\n{qjax.verify(file, unseen, integer)}", flush=True)
            print(f"Imported again: {qjax.verify(file, unseen).mismatches} mismatches.\n", flush=True)


if __name__ == "__main__":
    main()
