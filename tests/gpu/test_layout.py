"""Large matrices lie by columns on a GPU, which the CPU plays here. Nothing else may change."""

import pickle

import jax
import numpy as np
import pytest

import qjax
from qjax.readings import integer as reading
from tests.gpu.checks import identical


@pytest.mark.parametrize(
    ("suffix", "fields"),
    [
        (".safetensors", {}),
        (".safetensors", {"weights": "int4"}),
        (".safetensors", {"activations": "int8/token"}),
        (".onnx", {"target": "onnxruntime"}),
        (".tflite", {"target": "litert"}),
    ],
    ids=str,
)
def test_outputs_and_files_do_not_depend_on_the_layout(monkeypatch, tmp_path, suffix, fields):
    rng = np.random.default_rng(0)
    w, x = (rng.normal(size=shape).astype("f") for shape in ((1024, 768), (8, 1024)))
    sim = qjax.quantize(
        qjax.trace(lambda p, x: x @ p["w"], {"w": w}, x), qjax.Recipe(ranges="minmax", **fields), x
    )
    file = tmp_path / f"model{suffix}"
    monkeypatch.setattr(reading, "accelerators", tuple)
    qjax.save(by_rows := qjax.lower(sim), file)
    content = file.read_bytes()

    monkeypatch.setattr(reading, "accelerators", lambda: tuple(jax.devices()[:1]))
    for integer in (qjax.load(file), qjax.lower(sim)):
        assert [w.format.layout.major_to_minor for w in integer.weights.values() if w.ndim == 2] == [(1, 0)]
        assert identical(integer(x), by_rows(x))
        assert identical(jax.jit(integer.__call__)(x), by_rows(x))
    assert identical(pickle.loads(pickle.dumps(integer))(x), by_rows(x))
    qjax.save(integer, file)
    assert file.read_bytes() == content
