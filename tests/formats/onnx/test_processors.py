"""The default file in a default session on x86 without VNNI, whose uint8 × int8 kernels saturate."""

import platform
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

import qjax
from qjax.importers.builder import Builder
from qjax.ops.conv import Conv
from qjax.ops.dense import Dense, MatMul
from qjax.targets.onnxruntime import session
from tests.conftest import skip_outside_ci

CHILD = """
import sys, numpy, onnxruntime
x = numpy.load(sys.argv[1])
for path in sys.argv[2:]:
    numpy.savez(path, *onnxruntime.InferenceSession(path).run(None, {"x": x}))
"""
X = np.random.default_rng(0).uniform(0, 1, (4, 4, 16, 16)).astype(np.float32)


@pytest.fixture(scope="module")
def integer():
    """Every kind of product, on large codes of one sign."""
    builder, rng = Builder(), np.random.default_rng(0)
    x = builder.input("x", (None, 4, 16, 16))
    layers = [(Conv(), (3, 3, 16, 16)), (Conv(groups=16), (3, 3, 1, 16)), (Dense(), (16, 16))]
    outputs = [builder.add(op, x, builder.constant("w", rng.uniform(0.5, 1, shape))) for op, shape in layers]
    model = builder.build(*outputs, builder.add(MatMul(), x, x))
    recipe = qjax.Recipe(target="onnxruntime", activations="int8", ranges="minmax")
    return qjax.lower(qjax.quantize(model, recipe, X))


@pytest.fixture(scope="module")
def files(integer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("processors")
    qjax.save(integer, folder / "default.onnx")
    qjax.save(integer, folder / "vnni.onnx", types="vnni")
    return folder / "default.onnx", folder / "vnni.onnx"


def without_vnni(files):
    """Each file's outputs: on this processor if it saturates, and otherwise on an emulated one."""
    if session.saturates():
        return [onnxruntime.InferenceSession(path).run(None, {"x": X}) for path in files]
    if platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"):
        skip_outside_ci("needs x86-64, and qemu-x86_64 (Debian's qemu-user) to hide VNNI")
    np.save(inputs := files[0].with_name("x.npy"), X)
    command = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", CHILD, inputs, *files]
    subprocess.run(command, check=True, timeout=300)
    return [list(np.load(f"{path}.npz").values()) for path in files]


def test_the_default_file_is_exact_without_vnni_and_the_int8_one_is_not(integer, files):
    default, vnni = (list(map(np.array_equal, integer(X), outputs)) for outputs in without_vnni(files))
    assert all(default) and not all(vnni)


def test_verify_judges_a_default_session_and_names_the_option(integer, files):
    default, vnni = (qjax.verify(path, X, integer) for path in files)
    assert (default.mismatches, default.with_options, default.cautions) == (0, {}, ())
    assert bool(vnni.mismatches) == session.saturates() and "without VNNI" in str(vnni)
    assert vnni.with_options == ({"session.x64quantprecision=1": 0} if session.saturates() else {})


def test_a_file_that_is_exact_thanks_to_the_processor_is_pointed_out(files, monkeypatch):
    monkeypatch.setattr(session, "saturates", lambda: False)
    (caution,) = session.OnnxSession(files[1]).cautions()
    assert "without VNNI, though not on this processor" in caution


def test_the_advice_for_int8_activations_is_the_option_that_their_kernels_take(files, monkeypatch):
    assert "Set session.x64quantprecision=1" in session.OnnxSession(files[1]).cautions()[0]
    monkeypatch.setattr(session, "has_int8_activations", lambda graph: True)
    assert "Set session.qdqisint8allowed=1" in session.OnnxSession(files[1]).cautions()[0]
