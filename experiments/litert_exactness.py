"""Counts the output values on which qjax and LiteRT's reference kernels differ, at full size.

Usage: python experiments/litert_exactness.py DATA, where DATA holds mlperf-tiny/ and cifar10/.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import qjax
from qjax.targets.litert.file.interpreter import invoke

BATCH = 250


def batches(x: np.ndarray) -> list[np.ndarray]:
    return np.split(x.astype(np.float32), len(x) // BATCH)


def labelled(path: Path) -> dict[str, np.ndarray]:
    with np.load(path) as arrays:
        return {"input_1": arrays["x"].astype(np.float32), "label": arrays["y"]}


def official_files(models: Path, images: np.ndarray) -> None:
    generator = np.random.default_rng(0)
    for name in ("kws_ref_model", "vww_96_int8", "ad01_int8", "pretrainedResnet_quant"):
        model = qjax.load(path := models / f"{name}.tflite")
        spec = model.graph.inputs[0]
        codes = generator.integers(-128, 128, (1000, *spec.shape[1:]), np.int8)
        x = images if "Resnet" in name else np.asarray(model.qparams[spec.name].dequantize(codes))
        result = qjax.verify(path, batches(x), model)
        print(f"{name}: {result.mismatches} mismatches in {result.compared} codes", flush=True)


def default_kernels(path: Path, images: np.ndarray) -> None:
    """How far LiteRT's default kernels, which hand most operators to XNNPACK, are from the reference."""
    codes, interpreter = (images - 128).astype(np.int8), Interpreter(str(path))
    model = qjax.load(path)
    parts = np.split(codes, len(codes) // BATCH)
    ours = np.concatenate([model.run_codes(part) for part in parts]).astype(int)
    theirs = np.concatenate([invoke(interpreter, [part])[0] for part in parts])
    changed = np.sum(ours.argmax(-1) != theirs.argmax(-1))
    print(
        f"{path.stem} in the default kernels: {np.sum(ours != theirs)} of {ours.size} codes differ, "
        f"by at most {np.abs(ours - theirs).max()}, and {changed} predictions"
    )


def our_files(data: Path, test: dict[str, np.ndarray]) -> None:
    model = qjax.load(data / "mlperf-tiny" / "pretrainedResnet.tflite")
    calibration, train = (labelled(data / "cifar10" / f"{name}.npz") for name in ("calibration", "train"))
    images = batches(test["input_1"])
    for name, training, examples in (("calibrated", None, None), ("trained", {"steps": 200}, train)):
        sim = qjax.quantize(model, qjax.Recipe(target="litert", train=training), calibration, examples)
        integer = qjax.lower(sim)
        simulated, outputs = (np.concatenate([reading(x) for x in images]) for reading in (sim, integer))
        with tempfile.TemporaryDirectory() as folder:
            qjax.save(integer, path := Path(folder) / "resnet8.tflite")
            result = qjax.verify(path, images, integer)
        print(
            f"ResNet-8 W8A8 {name}: accuracy {np.mean(outputs.argmax(-1) == test['label']):.2%}; of "
            f"{result.compared} values, {np.sum(simulated != outputs)} differ from the simulation and "
            f"{result.mismatches} from {result.runtime}",
            flush=True,
        )


if __name__ == "__main__":
    data = Path(sys.argv[1])
    test = labelled(data / "cifar10" / "test.npz")
    our_files(data, test)
    official_files(data / "mlperf-tiny", test["input_1"])
    default_kernels(data / "mlperf-tiny" / "pretrainedResnet_quant.tflite", test["input_1"])
