"""How far qonnx's executor lies from the integer model, on MLPerf Tiny's ResNet-8 and CIFAR-10.

Usage: python experiments/qonnx_differences.py DATA, where DATA holds mlperf-tiny/ and cifar10/.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

import qjax
from qjax.targets.qonnx.session import QonnxSession

DATA, IMAGES = Path(sys.argv[1]), 100
SCHEMES = [("int8", "uint8"), ("int4", "uint4"), ("int2/absmean", "uint2"), ("binary", "binary")]


def measure(integer: qjax.IntegerModel, images: np.ndarray, path: Path) -> str:
    """Differences are in steps of each tensor's grid, or in levels for binary."""
    qjax.save(integer, path)
    session, ours, qparams = QonnxSession(path), integer.capture(images), integer.qparams
    steps = {name: float(params.scale) for name, params in qparams.items() if name in ours}
    steps = {name: step * (2 if qparams[name].scheme.bits == 1 else 1) for name, step in steps.items()}
    first, last, changed = [], [], 0
    for index, image in enumerate(images):
        theirs, found = session.capture([image[None]]), {}
        for name in (name for name in steps if name in theirs and name not in integer.inputs):
            our, their = np.asarray(ours[name][index]), theirs[name][0]
            their = np.moveaxis(their, 0, -1) if their.ndim == 3 else their
            found[name] = round(np.abs(our - their).max() / steps[name])
        first += [distance for distance in found.values() if distance][:1]
        (output,) = integer.outputs
        last.append(found[output])
        changed += int(theirs[output].argmax() != ours[output][index].argmax())
    return (
        f"{len(first)} images differ in some tensor, by at most {max(first, default=0)} in the first; "
        f"{np.count_nonzero(last)} in the output, by at most {max(last)}; {changed} classes change"
    )


def main() -> None:
    warnings.simplefilter("ignore", qjax.QjaxWarning)
    model = qjax.load(DATA / "mlperf-tiny/pretrainedResnet.tflite")
    calibration, images = (
        np.load(DATA / f"cifar10/{name}.npz")["x"][:IMAGES].astype(np.float32)
        for name in ("calibration", "test")
    )
    with tempfile.TemporaryDirectory() as folder:
        for weights, activations in SCHEMES:
            for suffix in ("/pow2", ""):
                recipe = qjax.Recipe(
                    weights=weights + suffix, activations=activations + suffix, ranges="percentile"
                )
                integer = qjax.lower(qjax.quantize(model, recipe, calibration))
                result = measure(integer, images, Path(folder) / "model.qonnx")
                print(f"{weights + suffix}, {activations + suffix}: {result}", flush=True)


if __name__ == "__main__":
    main()
