"""How close quantized MiniLM's sentence embeddings stay to the float ones, from its ONNX file.

python experiments/minilm_embeddings.py FOLDER, where FOLDER holds sst2/train.tsv and sst2/dev.tsv.
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import qjax

NAME = "Xenova/all-MiniLM-L6-v2"


def embeddings(hidden: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """The mean over the real tokens, with length 1, as in sentence-transformers."""
    total = (np.asarray(hidden) * mask[..., None]).sum(axis=1)
    return total / np.linalg.norm(total, axis=-1, keepdims=True)


def main(folder: Path) -> None:
    file = hf_hub_download(NAME, "onnx/model.onnx")
    model, session = qjax.load(file), onnxruntime.InferenceSession(file)
    options = {"tokenizer": f"hf:{NAME}", "inputs": dict.fromkeys(model.inputs, (None, None))}
    calibration = qjax.data.load(folder / "sst2/train.tsv", limit=256, **options)
    test = qjax.data.load(folder / "sst2/dev.tsv", **options)
    batches = [{name: batch[name].astype(np.int64) for name in model.inputs} for batch in test.batches(8)]
    expected = [embeddings(session.run(None, batch)[0], batch["attention_mask"]) for batch in batches]
    readings = {"float": model} | {
        preset: qjax.lower(qjax.quantize(model, qjax.Recipe.preset(preset), calibration))
        for preset in ("transformer-w8a8", "transformer-integer", "w8a8")
    }
    for name, reading in readings.items():
        found = [embeddings(reading(batch), batch["attention_mask"]) for batch in batches]
        cosines = (np.concatenate(found) * np.concatenate(expected)).sum(axis=-1)
        print(f"{name}: mean cosine {cosines.mean():.4f}, least {cosines.min():.4f}. {reading!r}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
