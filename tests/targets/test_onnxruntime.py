"""The target's kernels on every pair of codes, against the real runtime, and what the target refuses."""

import jax
import numpy as np
import pytest

import qjax
from qjax.importers.builder import Builder
from qjax.ops.arithmetic import Add, Multiply
from qjax.ops.conv import Conv
from qjax.ops.pooling import AveragePool, Mean
from qjax.ops.softmax import Softmax
from qjax.pipeline import prepare
from qjax.readings.integer import assemble

SHAPE = (None, 4, 4, 4)


@pytest.mark.long
@pytest.mark.parametrize("scheme", ["uint8", "int8-asym"])
def test_kernels_equal_the_runtime_near_ties(tmp_path, scheme):
    """Scales in ratios of small numbers put many results within a float32 rounding of a tie."""
    builder = Builder()
    a, b = builder.input("a", SHAPE), builder.input("b", SHAPE)
    unary = (Mean((1, 2)), AveragePool((2, 3), (1, 1)), Softmax())
    spread = builder.add(Add(), builder.add(Mean((3,), keepdims=True), b), a)
    model = builder.build(
        spread, builder.add(Add(), a, b), builder.add(Multiply(), a, b), *(builder.add(op, a) for op in unary)
    )
    plan = prepare(model, qjax.Recipe(target="onnxruntime", activations=scheme)).plan
    rng, lowest = np.random.default_rng(0), qjax.Scheme.parse(scheme).qmin
    pairs = rng.permutation(np.indices((256, 256)).reshape(2, -1), axis=1).reshape(2, -1, *SHAPE[1:]) + lowest
    for _ in range(6):
        qparams = {
            name: qjax.QuantParams(own, rng.integers(1, 9) * 0.1, lowest + rng.integers(100, 156))
            for name, own in plan.schemes.items()
        }
        qparams["softmax"] = qjax.QuantParams(plan.schemes["softmax"], 1 / rng.uniform(200, 256), lowest)
        integer = assemble(plan, qparams, {})
        qjax.save(integer, tmp_path / "model.onnx")
        data = jax.device_get(
            {name: qparams[name].dequantize(codes) for name, codes in zip("ab", pairs, strict=True)}
        )
        report = qjax.verify(tmp_path / "model.onnx", [data], integer)
        assert (report.mismatches, report.float_nodes) == (0, ())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"activations": "int16"}, "int16/tensor activations.*activations='uint8'"),
        ({"activations": "QAsymmU8"}, "ties to even.*activations='uint8'"),
        ({"activations": "uint8/channel"}, "one scale for an activation"),
        ({"weights": "int16"}, "int16/channel weights.*weights='int8'"),
        ({"weights": "int4/group2"}, "group2 weights"),
        ({"weights": "uint8"}, "one zero point.*'uint8/tensor'"),
    ],
)
def test_what_the_runtime_cannot_run_is_refused_before_calibration(fields, message):
    builder = Builder()
    x, weight = builder.input("x", SHAPE), builder.constant("w", np.ones((1, 1, 4, 2)))
    model = builder.build(builder.add(Conv(), x, weight, name="stem"))
    with pytest.raises(qjax.QjaxError, match=f"onnxruntime target cannot run 'stem'.*{message}"):
        qjax.quantize(model, qjax.Recipe(target="onnxruntime", **fields), calibration="never read")
