"""Writes a stored case as a checkpoint. Its weights are drawn again from their names."""

import json
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.numpy

FOLDER = Path(__file__).parent
CASES, OUTPUTS = FOLDER / "cases.json", FOLDER / "outputs.npz"
VOCABULARY, LENGTH, PROMPT, PAD = 20, 12, 5, 1


def drawn(name, shape):
    # NumPy promises never to change the stream of `RandomState`.
    values = np.random.RandomState(zlib.crc32(name.encode())).normal(size=shape)
    if len(shape) > 1:
        return values * (0.5 if "embed" in name else 1.5 * shape[-1] ** -0.5)
    return values / 4 + name.endswith("weight")


def write(folder, case, **changes):
    """`case` has a config, a dtype, and for each file the shape of each weight."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(case["config"] | changes))
    dtype = ml_dtypes.bfloat16 if case["dtype"] == "bfloat16" else case["dtype"]
    for file, shapes in case["files"].items():
        weights = {name: drawn(name, shape).astype(dtype) for name, shape in shapes.items()}
        safetensors.numpy.save_file(weights, folder / file, {"format": "pt"})
    if len(case["files"]) > 1:
        places = {name: file for file, shapes in case["files"].items() for name in shapes}
        index = {"metadata": {}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def texts():
    """A full row, one padded on the right, and one on the left. The first holds the padding token too."""
    ids = np.random.RandomState(0).randint(2, VOCABULARY, (3, LENGTH))
    mask = np.ones_like(ids)
    mask[1, -4:] = mask[2, :3] = ids[0, 6] = 0
    ids[(mask == 0) | (ids == 0)] = PAD
    segments = mask * (np.arange(LENGTH) >= 5)
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": segments}
    return {name: x.astype(np.int32) for name, x in inputs.items()}


def at_real_tokens(output):
    """What a model says of padding means nothing. Of a vector for each token, a few entries are enough."""
    output = np.asarray(output)
    if output.shape[1] != LENGTH:
        return output
    return output[texts()["attention_mask"] == 1][..., slice(None, None, 4 if output.ndim > 2 else 1)]
