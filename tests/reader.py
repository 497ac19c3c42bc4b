"""What the manual's examples expect their reader to bring, all of it tiny."""

import shutil
from pathlib import Path

import jax
import numpy as np
from PIL import Image

import qjax
from qjax import nn
from tests.formats.gguf.checkpoints import TEXT, write_checkpoint

STORED_RUN = Path(__file__).parent / "fixtures" / "format-1" / "run"
MODEL_FILES = {
    "onnxruntime": ("model.onnx", "detector.onnx"),
    "litert": ("model.tflite", "resnet8.tflite"),
}
DATA_FILES = ("calibration", "test", "other", "cifar10/calibration", "cifar10/train", "cifar10/test")


def _network(params, x):
    hidden = nn.flatten(nn.relu(nn.conv(params["conv"], x, stride=2)))
    return nn.dense(params["head"], nn.relu(nn.dense(params["hidden"], hidden)))


def bring(folder):
    """Writes the reader's files into the folder, and returns the reader's variables."""
    rng = np.random.default_rng(0)
    shapes = {"conv": (3, 3, 3, 4), "hidden": (64, 16), "head": (16, 10)}
    params = {name: {"weight": rng.normal(0, 0.2, shape)} for name, shape in shapes.items()}
    images = rng.random((32, 8, 8, 3), np.float32)
    model = qjax.trace(_network, jax.tree.map(np.float32, params), images)

    for target, names in MODEL_FILES.items():
        in_float = qjax.lower(
            qjax.quantize(model, qjax.Recipe(weights=None, activations=None, target=target))
        )
        for name in names:
            qjax.save(in_float, folder / name)
    write_checkpoint(folder / "my-llama", max_position_embeddings=32)
    (folder / "text.txt").write_text(TEXT)
    (folder / "cifar10").mkdir()
    for name in DATA_FILES:
        np.savez(folder / name, x=images, label=rng.integers(0, 10, len(images)))
    (folder / "imagenet/val/0000").mkdir(parents=True)
    Image.new("RGB", (40, 30)).save(folder / "imagenet/val/0000/image.jpg")
    for name in ("a", "b"):
        shutil.copytree(STORED_RUN, folder / "runs" / name)
    return {"qjax": qjax, "model": model} | dict.fromkeys(("calibration", "test_inputs", "images"), images)
