"""Every case that Arm NN 20.08 produced. Where it has a defect, the corrected result is asserted."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qjax
from qjax import QjaxError, Recipe, Scheme
from qjax.batching.batches import Batches
from qjax.importers.builder import Builder
from qjax.ops.weighted import bias_integers
from qjax.pipeline import prepare
from qjax.ranges import Static
from qjax.schemes.number_formats import Grid
from qjax.schemes.rounding import divide
from tests.reference.vectors import ARMNN, add_nodes, array, each, model_of, planned, to_ours

SCHEMES = ("QAsymmU8", "QAsymmS8", "QSymmS8", "QSymmS16")
pytestmark = pytest.mark.filterwarnings("ignore::qjax.QjaxWarning")

# The ranges in place of upstream's, by case. None is a tensor that is not quantized.
CORRECTED = {
    "Activation_BoundedReLu_negative_floor": {"y": (-1, 1.5)},
    "Activation_TanH_scaled": {"y": (-2.66, 2.66)},
    "Activation_Linear": {"y": (1.25 * -5.56 - 1.94, 1.25 * 7.12 - 1.94)},
    "Activation_Sigmoid": {"y": (0, 1)},
    "Activation_Sqrt": {"y": (0, 11.25**0.5)},
    "Activation_Square": {"y": (0, 5.89**2)},
    "Activation_Elu": {"y": (np.expm1(-4.39), 4.95)},
    "Activation_HardSwish": {"y": (-0.375, 0.79 * 3.79 / 6)},
    "Stack": {"y": (-8.76, 7.3)},
    "Transpose": {"y": (-2.78, 10.79)},
    "Slice": {"y": (-2.14, 5.23)},
    "Pad": {"y": (-7.83, 10.72)},
    "Mean": {"y": (-2.88, 7.04)},
    "SpaceToDepth": {"y": (-3.0, 4.81)},
    "DepthToSpace": {"y": (-5.98, 7.03)},
    "Comparison": {"y": None},
    "ArgMinMax": {"y": None},
    "Division": {"y": (-15, 15)},
    "Maximum": {"y": (-7.66, 7.52)},
    "Floor": {"y": (-2, 6)},
    "splitter": {"s:1": (-4.0, 8.59)},
    "override_is_discarded": {"x": (-100.0, 76.99)},
    "multiplication_refused": {"y": (1.476 * -1.675, 1.355 * 3.17)},
}
REFUSED = {"override_unknown_input": "no_such_input", "override_min_above_max": "minimum first"}
NO_RULE = {
    *("Subtraction", "Multiplication", "Prelu", "LogSoftmax", "Normalization", "InstanceNormalization"),
    *("ElementwiseUnary_Abs", "ElementwiseUnary_Rsqrt", "Division", "input_default"),
    *("concat_one_input_not_overridden", "constant_all_positive"),
}


def pair(params):
    return [np.float32(params.scale), int(params.zero_point)]


def expected_pair(scale, offset):
    return [np.float32(scale), offset]


@each(ARMNN["scheme_params"])
def test_scheme_params(case):
    for name in SCHEMES:
        if "error" in case:
            with pytest.raises(QjaxError, match="minimum"):
                Scheme.parse(name).params(case["min"], case["max"])
        else:
            assert pair(Scheme.parse(name).params(case["min"], case["max"])) == expected_pair(*case[name])


@each(ARMNN["quantize"])
def test_quantize(case):
    values, scale = np.float32(case["values"]), np.float32(case["scale"])
    if case["type"] == "int32":  # no scheme is that wide, but the grid and the division that they use are
        grid = Grid(-(2**31), 2**31 - 1)
        codes = grid.encode(divide(values, scale), jnp.float32(0), "half_away", None).astype(jnp.int32)
        restored = grid.decode(codes) * scale
    else:
        scheme = {"uint8": "QAsymmU8", "int8": "QAsymmS8", "int16": "QSymmS16"}[case["type"]]
        params = qjax.QuantParams(scheme, scale, case["offset"])
        restored = params.dequantize(codes := params.quantize(values))
    assert codes.dtype == case["type"] and codes.tolist() == case["q"]
    np.testing.assert_array_equal(restored, np.float32(case["dequantized"]))


def test_a_scale_never_underflows_and_bounds_must_be_finite():
    assert Scheme.parse("QAsymmU8").params(0, 1e-44).scale > 0
    with pytest.raises(QjaxError, match="finite"):
        Scheme.parse("QAsymmU8").params(0, np.nan)


@each(ARMNN["static_graphs"])
def test_static_ranges(case):
    model, corrected = model_of(case["nodes"]), CORRECTED.get(case["name"], {})
    assert bool(corrected or case["name"] in REFUSED) == ("quirks" in case or "error" in case)
    if case["name"] in REFUSED:
        with pytest.raises(QjaxError, match=REFUSED[case["name"]]):
            qjax.quantize(model, Recipe.preset("armnn", input_ranges=case["overrides"]))
        return
    # Arm NN has two layers for |x|. qjax has the activation; the other is that with its rule taken away.
    rules = {"y": lambda x: None} if case["name"] == "ElementwiseUnary_Abs" else {}
    for scheme in SCHEMES:
        changes = {"activations": scheme, "constants": scheme, "ranges": Static(rules=rules)}
        recipe = Recipe.preset("armnn", input_ranges=case["overrides"], **changes)
        task, ranges, warned = planned(model, recipe)
        assert ("default" in warned) == (case["name"] in NO_RULE)
        params = task.simulate(ranges).params["ranges"]
        for name, bounds in corrected.items():
            if bounds is None:
                assert task.plan.scheme(name) is None
            else:
                np.testing.assert_allclose(ranges[name], bounds, rtol=1e-4)
        for name, expected in case.get("expected", {}).items():
            if name not in corrected:
                found = ranges[name] if name in ranges else task.extremes(name)
                np.testing.assert_array_equal(np.float32(found), np.float32(expected["range"]))
                assert task.plan.scheme(name) == Scheme.parse(f"{scheme}/tensor")
                assert pair(params[task.plan.owner(name)]) == expected_pair(*expected[scheme])


@pytest.mark.long
@pytest.mark.parametrize("scheme", ["QAsymmU8", "QSymmS16"])
def test_every_layer_kind_runs_and_lowers(scheme):
    cases = [
        case for case in ARMNN["static_graphs"] if case["name"][0].isupper() or case["name"] == "splitter"
    ]
    builder = Builder()
    outputs = [name for case in cases for name in add_nodes(builder, case["nodes"], f"{case['name']}/")]
    model, random = builder.build(*outputs), np.random.default_rng(0)
    bounds = {f"{case['name']}/{name}": own for case in cases for name, own in case["overrides"].items()}
    inputs = {
        spec.name: random.uniform(0.3, 0.45, spec.shape).astype(np.float32) for spec in model.graph.inputs
    }
    integer = qjax.lower(
        qjax.quantize(model, Recipe.preset("armnn", activations=scheme, input_ranges=bounds))
    )
    in_float = {"Comparison", "LogSoftmax", "Normalization", "InstanceNormalization"}
    assert {name.split("/")[0] for name in integer.float_ops} == in_float
    for name, result, real in zip(outputs, integer(inputs), model(inputs), strict=True):
        assert (result.shape, result.dtype) == (real.shape, real.dtype)
        if scheme == "QSymmS16":  # what is left is the error of 8-bit weights
            np.testing.assert_allclose(np.float32(result), np.float32(real), atol=0.05, err_msg=name)


@pytest.mark.long
@each(ARMNN["refine"])
def test_refinement(case):
    model, corrected = model_of(case["nodes"]), CORRECTED.get(case["name"], {})
    shapes = {spec.name: spec.shape for spec in model.graph.inputs}
    batches = [{name: np.float32(x).reshape(shapes[name]) for name, x in b.items()} for b in case["batches"]]
    data = Batches(model.graph, batches)
    for scheme in SCHEMES:
        changes = {"activations": scheme, "constants": scheme, "input_ranges": case["overrides"]}
        recipe = Recipe.preset("armnn", ranges="minmax", **changes)
        task = prepare(model, recipe).replace(calibration=data)
        params = task.simulate(ranges := recipe.ranges(task)).params["ranges"]
        for name, bounds in corrected.items():
            np.testing.assert_allclose(
                pair(params[name]), pair(Scheme.parse(scheme).params(*bounds)), rtol=1e-5
            )
        for name, expected in case.get("expected", {}).items():
            if name not in corrected:
                owner = task.plan.owner(name)
                found = ranges[owner] if owner in ranges else task.extremes(name)
                np.testing.assert_allclose(found, expected["range"], rtol=1e-5)
                np.testing.assert_allclose(params[owner].scale, expected[scheme][0], rtol=1e-5)
                assert params[owner].zero_point == expected[scheme][1]


@pytest.mark.long
@each(ARMNN["preserve_type"])
def test_preserve_type(case):
    changes = {"activations": case["scheme"], "preserve_type": case["preserve_type"]}
    recipe = Recipe.preset("armnn", input_ranges=case["overrides"], **changes)
    integer = qjax.lower(qjax.quantize(model_of(case["nodes"]), recipe))
    nodes = {node["name"]: node for node in case["expected_nodes"]}
    for node in (node for node in nodes.values() if "scale" in node):
        params = integer.qparams[node["inputs"][0] if node["op"] == "Quantize" else node["name"]]
        assert params.scheme == Scheme.parse(f"{node['dtype']}/tensor")
        assert pair(params) == expected_pair(node["scale"], node["offset"])
    # Graphs compute in float32, which holds every float16.
    dtypes = {"Float32": np.float32, "Float16": np.float16, "QAsymmU8": np.uint8}
    inputs = [np.ones((1, 4), dtypes[nodes[name]["dtype"]]) for name in integer.inputs]
    results = jax.tree.leaves(jax.eval_shape(integer, *inputs))
    outputs = [nodes[node["inputs"][0]] for node in nodes.values() if node["op"] == "Output"]
    assert [x.dtype for x in results] == [
        np.float32 if n["op"] == "Dequantize" else np.uint8 for n in outputs
    ]


def weighted_nodes(case):
    tensors = case["tensors"]
    if case["op"] == "Constant":
        shape = tensors["value"]["shape"]
        middle = [{"name": "y.value", "op": "Constant", "inputs": [], "attrs": tensors}]
        middle.append({"name": "y", "op": "Addition", "inputs": ["x", "y.value"]})
    else:
        size = next(iter(tensors.values()))["shape"]
        channels = size[{"FullyConnected": 0, "DepthwiseConvolution2d": 1}.get(case["op"], -1)]
        shape = (1, 3, 3, channels) if len(size) == 4 else (1, channels)
        middle = [{"name": "y", "op": case["op"], "inputs": ["x"], "attrs": tensors}]
    output = {"name": "out", "op": "Output", "inputs": ["y"]}
    return [{"name": "x", "op": "Input", "inputs": [], "shape": shape}, *middle, output]


def with_weights(cases, scheme):
    builder = Builder()
    outputs = [
        name for case in cases for name in add_nodes(builder, weighted_nodes(case), f"{case['name']}/")
    ]
    bounds = {f"{case['name']}/x": case["input_range"] for case in cases if "input_range" in case}
    with warnings.catch_warnings(action="ignore"):
        recipe = Recipe.preset("armnn", activations=scheme, input_ranges=bounds)
        return qjax.quantize(builder.build(*outputs), recipe)


def overflows(case, scheme):
    return "error" in case.get("expected_bias", {}).get(scheme, {})


@functools.cache
def all_weights(scheme):
    return qjax.lower(
        with_weights([c for c in ARMNN["weights_and_bias"] if not overflows(c, scheme)], scheme)
    )


@pytest.mark.long
@pytest.mark.parametrize("scheme", SCHEMES)
@each(ARMNN["weights_and_bias"])
def test_weights_and_biases(case, scheme):
    if overflows(case, scheme):
        with pytest.raises(QjaxError, match=f"'{case['name']}/y' overflows int32"):
            with_weights([case], scheme)
        return
    integer, layer = all_weights(scheme), f"{case['name']}/y"
    qparams = integer.qparams
    for role, expected in case["expected"].items():
        codes = to_ours(case["op"], np.reshape(expected["data"], case["tensors"][role]["shape"]))
        np.testing.assert_array_equal(integer.weights[f"{layer}.{role}"], codes.astype(np.uint8), strict=True)
        assert pair(qparams[f"{layer}.{role}"]) == expected_pair(expected["scale"], expected["offset"])
    if "output_tensor" in case:  # upstream's label, for which qjax would also encode the data
        value, own = array(case["tensors"]["value"]), Scheme.parse(scheme)
        assert pair(own.params(*own.observe(value))) == expected_pair(*case["output_tensor"][scheme])
    if expected := case.get("expected_bias", {}).get(scheme):
        assert qparams[f"{case['name']}/x"].scale * qparams[f"{layer}.weights"].scale == np.float32(
            expected["scale"]
        )
        with jax.enable_x64(True):
            codes = np.asarray(bias_integers(integer.weights[f"{layer}.bias"]))
        # Upstream truncates, and its float32 product loses the last bits of a large code.
        np.testing.assert_allclose(codes, expected["data"], atol=1, rtol=2.0**-22)
        exact = array(case["tensors"]["bias"]).astype(np.float64) / expected["scale"]
        np.testing.assert_allclose(codes, exact, atol=0.5, rtol=2.0**-22)


def average_pool(x):
    return jax.lax.reduce_window(x, 0.0, jax.lax.add, (1, 2, 2, 1), (1, 2, 2, 1), "VALID") / 4


IN_JAX = {
    "abs": (jnp.abs, (0, 15)),
    "softplus": (jax.nn.softplus, (0, 15)),
    "relu6": (jax.nn.relu6, (0, 6)),
    "relu of linear": (lambda x: jax.nn.relu(2 * x + 1), (0, 15)),
    "leaky_relu": (lambda x: jax.nn.leaky_relu(x, 0.1), (-5, 15)),
    "scaled tanh": (lambda x: 2.5 * jnp.tanh(0.3 * x), (-2.5, 2.5)),
    "sigmoid": (jax.nn.sigmoid, (0, 1)),
    "softmax": (jax.nn.softmax, (0, 1)),
    "log_softmax": (jax.nn.log_softmax, (-15, 15)),
    "rsqrt": (jax.lax.rsqrt, (-15, 15)),
    "average pool": (average_pool, (-3, 7)),
    "resize": (lambda x: jax.image.resize(x, (x.shape[0], 8, 8, 2), "bilinear"), (-3, 7)),
}


@pytest.mark.parametrize("name", IN_JAX)
def test_a_layer_in_plain_jax_gets_its_range(name):
    function, expected = IN_JAX[name]
    model = qjax.trace(lambda params, x: function(x), {}, np.ones((2, 4, 4, 2), np.float32))
    _, ranges, _ = planned(model, Recipe.preset("armnn", input_ranges={model.inputs[0]: (-3, 7)}))
    assert ranges[model.outputs[0]] == expected


@pytest.mark.long
@pytest.mark.parametrize(
    ("size", "method", "antialias", "recognised"),
    [
        (7, "linear", True, True),
        (3, "linear", False, True),
        (3, "linear", True, False),
        (7, "cubic", True, False),
    ],
)
def test_only_plain_linear_resizing_is_the_resize_layer(size, method, antialias, recognised):
    def resize(params, x):
        return jax.image.resize(x, (x.shape[0], size, size, 2), method, antialias)

    x = np.random.default_rng(0).normal(size=(2, 4, 4, 2)).astype(np.float32)
    model = qjax.trace(resize, {}, x)
    assert ([node.op.kind for node in model.graph.nodes] == ["resize"]) == recognised
    np.testing.assert_allclose(model(x), jax.jit(resize)({}, x), atol=1e-5)
