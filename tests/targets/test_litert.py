"""The `litert` target's arithmetic over many scales, against the runtime; and what it refuses."""

import math

import jax
import numpy as np
import pytest

import qjax
from qjax.importers.builder import Builder
from qjax.ops.arithmetic import Add
from qjax.ops.conv import Conv
from qjax.ops.dense import Dense
from qjax.ops.elementwise import Elementwise
from qjax.ops.pooling import AveragePool, MaxPool
from qjax.ops.softmax import Softmax
from qjax.pipeline import prepare
from qjax.readings.integer import assemble
from qjax.targets.litert import name_activations
from tests.formats.tflite import cases
from tests.formats.tflite.files import File, assert_all_equal, litert, tensor

SHAPE = (8, 5, 5, 12)


def draw_file(rng, dtype):
    """One operator for each rule. Every third scale is a power of two, which makes ties common."""
    wide, limit = dtype == "int16", np.iinfo(dtype).max

    def scale(lo, hi):
        exponent = rng.uniform(math.log2(lo), math.log2(hi))
        return 2.0 ** (round(exponent) if rng.random() < 1 / 3 else exponent)

    def codes(reach, shape=()):
        return tensor(
            shape, dtype, scale(reach / 4, reach * 2) / (limit + 1), 0 if wide else rng.integers(-99, 99)
        )

    reach = scale(0.1, 100)
    f = File(x := codes(reach, SHAPE), y := codes(reach, SHAPE))
    for code, shape in (("FULLY_CONNECTED", (3, 12)), ("CONV_2D", (3, 1, 1, 12))):
        scales = np.float32([scale(0.001, 0.004) for _ in range(3)])
        w = tensor(shape, "int8", scales, data=np.append(rng.integers(-127, 128, 35), 127))
        bias = tensor((3,), "int64" if wide else "int32", scales * x.scale, data=rng.integers(-999, 999, 3))
        f(code, x, w, bias, out=codes(reach), **({"strideH": 1, "strideW": 1} if code == "CONV_2D" else {}))
    for code in ("ADD", "SUB"):
        f(code, x, y, out=codes(reach), potScaleInt16=False)
    f("MUL", x, y, out=codes(reach**2))
    f("BATCH_MATMUL", x, y, out=codes(4 * reach**2), adjY=True)
    f("MEAN", x, [1, 2], out=codes(reach / 2))
    f("AVERAGE_POOL_2D", x, out=x.replace(name="pooled"), strideH=2, strideW=2, filterHeight=2, filterWidth=3)
    f("SOFTMAX", x, out=tensor((), dtype, *((2**-15, 0) if wide else (2**-8, -128))), beta=1.0)
    f("LEAKY_RELU", x, out=codes(reach), alpha=0.1)
    for code in ("QUANTIZE", "RELU", *(() if wide else ("HARD_SWISH",))):
        f(code, x, out=codes(reach))
    return f


@pytest.mark.long
@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_arithmetic_equals_litert_at_any_scale(dtype, tmp_path):
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    for _ in range(20):
        file = draw_file(rng, dtype)
        for index, made in enumerate(
            [*file.inputs, *(t for op in file.operators for t in (*op.inputs, *op.outputs))]
        ):
            made.name = f"t{index}"  # equal graphs compile once
        path = file.save(tmp_path / "m.tflite")
        loaded = qjax.load(path)
        model = assemble(
            loaded.plan.replace(accumulator_bits={}), loaded.qparams, loaded.weights
        )  # our tables
        codes = [rng.integers(limits.min, limits.max + 1, SHAPE).astype(dtype) for _ in range(2)]
        assert_all_equal([op.code for op in file.operators], model.run_codes(*codes), litert(path, *codes))


@pytest.mark.long
def test_the_simulation_has_the_integer_model_s_values_and_gradients_everywhere():
    def layers(g):
        x = g.add(Add(), g.add(Dense(), g.a, g.weight(4, 4)), g.b)
        yield g.add(Softmax(), g.add(Elementwise.of("tanh"), g.add(AveragePool((2, 2), (2, 2)), x)))

    x = cases.inputs(0)
    sim = qjax.quantize(cases.build(layers), qjax.Recipe(target="litert", ranges="minmax"), x)

    def loss(params):
        y = sim.apply(params, x)
        return (y**2).sum(), y

    gradients, y = jax.jit(jax.grad(loss, has_aux=True))(sim.params)
    np.testing.assert_array_equal(y, qjax.lower(sim)(x))
    assert np.all(gradients["weights"]["weight"] != 0) and gradients["ranges"]["add"].scale != 0
    assert [sim.qparams[name].scale for name in ("elementwise", "softmax")] == [1 / 128, 1 / 256]


def one_node(op, shape, *weights):
    builder = Builder()
    x = builder.input("x", (None, *shape))
    constants = [builder.constant("w", np.ones(weight)) for weight in weights]
    return builder.build(builder.add(op, x, *constants, name="layer"))


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"weights": "uint8"}, "weights='int8'"),
        ({"weights": "int16"}, "weights='int8'"),
        ({"weights": "int4/group2"}, "weights='int4'"),
        ({"weights": "uint8/tensor", "activations": "int16"}, "weights='int8'"),
        ({"activations": "uint16"}, "activations='int16'"),
        ({"activations": "int8/floor"}, "activations='auto'"),
        ({"activations": "int8/channel"}, "activations='auto'"),
    ],
)
def test_schemes_that_litert_lacks_are_refused_without_data(fields, advice):
    with pytest.raises(qjax.QjaxError, match=f"litert target cannot run 'layer'.*{advice}"):
        qjax.quantize(one_node(Dense(), (4,), (4, 2)), qjax.Recipe(target="litert", **fields))


@pytest.mark.parametrize(
    "model",
    [
        lambda: one_node(Conv((1, 1, 1)), (2, 2, 2, 1), (1, 1, 1, 1, 1)),
        lambda: one_node(MaxPool((2, 2), (1, 1), dilation=(2, 2)), (5, 5, 1)),
    ],
)
def test_ops_that_litert_lacks_are_refused_without_data(model):
    with pytest.raises(qjax.QjaxError, match=r"cannot run 'layer'.*target='generic'"):
        qjax.quantize(model(), qjax.Recipe(target="litert"))


@pytest.mark.parametrize(
    ("asked", "given"), [("auto", "int8-asym"), ("int16", "int16-full"), ("uint8", "uint8"), ("int4", "int4")]
)
def test_activations_round_and_saturate_as_the_runtime_does(asked, given):
    plan = prepare(one_node(Dense(), (4,), (4, 2)), qjax.Recipe(target="litert", activations=asked)).plan
    assert plan.scheme("x").name == f"{given}/tensor/half_away"
    assert plan.scheme("w").name == "int8/channel"


def test_a_spelled_out_activation_gets_its_name():
    spelled = Elementwise(
        (("add", "x", 3.0), ("clip", "t0", 0.0, 6.0), ("mul", "x", "t1"), ("div", "t2", 6.0))
    )
    other = Elementwise((("sigmoid", "x"), ("mul", "x", "t0")))
    for op, expected in ((spelled, Elementwise.of("hard_swish")), (other, other)):
        assert name_activations(one_node(op, (4,))).graph.nodes[0].op == expected
