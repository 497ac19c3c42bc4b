"""Symbolic sizes, and what a model does with a size that it was not made for."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import qjax
from qjax import nn
from qjax.graph.graph import Graph, Input, Node
from qjax.graph.shapes import graph_shapes, graph_specs
from qjax.graph.size import ARITHMETIC, Size, substituted
from qjax.ops import conv, dense, discrete, indexing, movement, pooling, requantize, resize, softmax
from qjax.readings.model import infer_shapes

H, W = Size.named("h"), Size.named("w")
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.normal(size=shape).astype("f")


def symbolic(shape, constraints=()):
    return jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape, constraints=constraints), "float32")


def computed(tree, values):
    if not isinstance(tree, tuple):
        return values.get(tree, tree)
    return ARITHMETIC[tree[0]](computed(tree[1], values), computed(tree[2], values))


DIVISORS = st.sampled_from([-3, 2, 3, 4, "h", "w"])
TREES = st.recursive(
    st.sampled_from(["h", "w", "h", -7, -1, 0, 1, 2, 5]),
    lambda inner: (
        st.tuples(st.sampled_from(["add", "sub", "mul", "max", "min"]), inner, inner)
        | st.tuples(st.sampled_from(["floordiv", "mod"]), inner, DIVISORS)
    ),
    max_leaves=8,
)


@pytest.mark.long
@settings(max_examples=500)
@given(TREES)
def test_simplifying_a_size_changes_no_value(tree):
    size = computed(tree, {"h": H, "w": W})
    for h, w in itertools.product((1, 2, 7, 12), (1, 3, 8)):
        assert substituted(size, {H: h, W: w}.get) == computed(tree, {"h": h, "w": w})


def test_equal_sizes_compare_equal():
    assert (2 * H) // 2 == H and H * W - W * H == 0 and (6 * H * W + 3 * W) // (2 * H + 1) == 3 * W
    assert -(-H // 2) == (H + 1) // 2 and ((H + 1) // 2 + 1) // 2 == (H + 3) // 4 and (4 * H) % 2 == 0
    assert H // 2 * 2 != H


X, FREE = ("b", "h", "w", 4), Size.of("x0", 1)
RULES = [
    *((conv.Conv((2, 3), pads, (2, 1)), X, (3, 2, 4, 5)) for pads in ("SAME", "VALID", ((2, 0), (-1, 3)))),
    (conv.Conv((1, 1), ((1, 2), (0, 0)), input_dilation=(2, 3)), X, (3, 2, 4, 5)),
    *(
        (pooling.MaxPool((3, 2), (2, 3), pads, ceil_mode=ceil), X)
        for pads in ("SAME_LOWER", "VALID", ((1, 1), (1, 1)))
        for ceil in (False, True)
    ),
    (pooling.Mean((1, -1)), X),
    (pooling.Sum((2,), keepdims=True), X),
    (discrete.ArgMax(1), X),
    (dense.Dense(), X, (4, 3)),
    (dense.MatMul(), X, ("h", 4, "w")),
    (dense.MatMul(), X, (4,)),
    (movement.Reshape((-1, FREE * 2, 2)), X),
    (movement.Transpose((2, 0, 3, 1)), X),
    (movement.Broadcast((FREE, 1, 1, 1, 1)), X),
    *(
        (movement.Slice(((None, None, None), bounds)), X)
        for bounds in ((2, -1, 3), (None, None, -2), (-3, 1, -1), (-9, 2**63 - 1, 1), (FREE - 1, None, None))
    ),
    (movement.Pad(((0, 0), (1, FREE), (2, 0), (0, 0))), X),
    (requantize.Concat(1), X, ("b", 3, "w", 4)),
    (resize.Resize(scales=(2.0, 0.75)), X),
    (resize.Resize(sizes=(FREE * 3, 5)), X),
    (softmax.Softmax(1), X),
    (indexing.TopIndices(8, 1), X),
    (indexing.Arange(FREE, -2, -3), X),
]


@pytest.mark.parametrize(
    ("op", "shapes"), [(op, shapes) for op, *shapes in RULES], ids=lambda x: getattr(x, "kind", "")
)
def test_an_ops_rule_gives_the_shapes_of_its_float_form(op, shapes):
    def graph(values):
        examples = (tuple(values.get(size, size) for size in shape) for shape in shapes)
        inputs = tuple(Input(f"x{i}", *pair) for i, pair in enumerate(zip(shapes, examples, strict=True)))
        return Graph(
            inputs,
            (Node("y", op, () if op.kind == "arange" else tuple(x.name for x in inputs), "y"),),
            ("y",),
        )

    first = graph({"b": 2, "h": 6, "w": 5})
    sizes = graph_shapes(first, graph_specs(first, {}))["y"]
    for h, w in ((6, 5), (7, 6), (8, 7), (13, 12)):
        values = {"b": 3, "h": h, "w": w}
        found = substituted(sizes, lambda variable, values=values: values[variable.arguments[0]])
        assert found == graph_specs(graph(values), {})["y"].shape


def strided(k, x):
    return lax.conv_general_dilated(x, k, (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


@pytest.mark.long
def test_a_size_that_is_not_the_multiple_it_was_traced_as_is_refused(tmp_path):
    k = normal(3, 3, 2, 4)
    model = qjax.trace(strided, k, symbolic("b, 2*h, 2*w, 2"))
    assert infer_shapes(model)["output"] == (Size.named("b"), H, W, 4)
    x = normal(3, 6, 10, 2)
    np.testing.assert_allclose(model(x), strided(k, x), atol=1e-5)
    qjax.save(qjax.lower(qjax.quantize(model, qjax.Recipe(ranges="minmax"), x)), tmp_path / "m.safetensors")
    for reading in (model, qjax.load(tmp_path / "m.safetensors")):
        with pytest.raises(qjax.QjaxError, match=r"axis 1 of 'x' is 2\*h.*\(1, 7, 8, 2\)"):
            reading(normal(1, 7, 8, 2))


def test_stated_constraints_and_shared_variables_are_checked():
    h = symbolic("b, h", ["h >= 8", "mod(h, 4) == 0"])
    model = qjax.trace(lambda _, x, y: x[:, 7:] + y[:, 7:], None, h, h)
    assert model(normal(2, 12), normal(2, 12)).shape == (2, 5)
    for x, y, problem in ((4, 4, "h >= 8"), (10, 10, "4"), (12, 8, "axis 1 of 'y' is h")):
        with pytest.raises(qjax.QjaxError, match=problem):
            model(normal(2, x), normal(2, y))


def test_one_row_of_an_input_serves_all_examples_only_where_they_stay_apart():
    x, y = normal(4, 3), normal(1, 3)
    np.testing.assert_array_equal(qjax.trace(lambda _, x, y: x * y, None, x, x)(x, y), x * y)
    joined = qjax.trace(lambda _, x, y: jnp.concatenate([x, y]).reshape(2, x.shape[0], 3), None, x, x)
    with pytest.raises(qjax.QjaxError, match="axis 0 of 'y' is batch"):
        joined(x, y)


def test_inputs_that_are_equally_long_by_chance_may_differ_later():
    def attend(_, q, k, v):
        return (q @ k.T) @ v

    q, k = normal(2, 3), normal(5, 3)
    np.testing.assert_allclose(qjax.trace(attend, None, q, q, q)(q, k, k), attend(None, q, k, k), atol=1e-5)


BRANCHES = {
    "one": lambda _, x: x if x.shape[0] == 1 else 2 * x,
    "operand": lambda _, x: (x if x.shape[0] == 1 else jnp.sin(x)) + jnp.sin(x),
    "columns": lambda _, x: x[:, :2] if x.shape[0] == 1 else x[:, 2:],
    "weights": lambda _, x: x * np.float32([[1, 2, 3, 4 if x.shape[0] == 1 else 5]]),
    "even": lambda _, x: x if x.shape[0] % 2 == 0 else -x,
    "fourth": lambda _, x: x if x.shape[0] % 4 == 0 else -x,
    "large": lambda _, x: x if x.shape[0] > 16 else -x,
    "count": lambda _, x: x / len(x),
    "mean": lambda _, x: x - x.reshape(len(x), -1).mean(0, keepdims=True),
}


@pytest.mark.long
@pytest.mark.parametrize("example", [1, 2, 3])
@pytest.mark.parametrize("name", BRANCHES)
def test_a_function_of_the_batch_size_is_right_or_refuses(name, example):
    model = qjax.trace(BRANCHES[name], None, normal(example, 4))
    for size in (1, 2, 3, 6, 24):
        x = normal(size, 4)
        try:
            np.testing.assert_allclose(model(x), BRANCHES[name](None, x), atol=1e-6)
        except qjax.QjaxError:
            assert size != example


@pytest.mark.parametrize("with_len", [False, True])
def test_the_batch_of_an_output_need_not_be_its_first_axis(with_len):
    def fn(w, x):
        return ((x.reshape(len(x), -1, 4) if with_len else x) @ w).transpose(1, 0, 2)

    w, x = normal(4, 3), normal(5, 16, 4)
    model = qjax.trace(fn, w, x[:1])
    assert model.graph.batch_axis("output") == 1
    np.testing.assert_allclose(model(x), fn(w, x), atol=1e-5)


def test_scalars_and_a_batch_on_another_axis():
    def fn(w, x, state, rate):
        return jnp.tanh((x @ w)[None] + state * rate)

    w = normal(3, 8)
    model = qjax.trace(fn, w, normal(4, 3), normal(2, 4, 8), np.float32(1))
    assert [spec.batch_axis for spec in model.graph.inputs] == [0, 1, None]
    inputs = normal(5, 3), normal(2, 5, 8), 0.5
    np.testing.assert_allclose(model(*inputs), fn(w, *inputs), atol=1e-5)


def test_pinning_shapes():
    k = {"weight": normal(3, 3, 2, 4)}
    model = qjax.trace(lambda k, x: nn.flatten(nn.conv(k, x, stride=2)), k, symbolic("b, 2*h, w, 2"))
    pinned, x = model.specialize({"x": (None, 6, 5, 2)}), normal(3, 6, 5, 2)
    assert infer_shapes(pinned)["output"][1:] == (36,)
    np.testing.assert_array_equal(pinned(x), model(x))
    with pytest.raises(qjax.QjaxError, match="must have the shape"):
        pinned(normal(3, 8, 5, 2))
    for shapes in (
        {"x": (1, 7, 5, 2)},
        {"x": (1, 6, 5, 3)},
        {"x": (1, 6, 5)},
        {"x": (1, 0, 5, 2)},
        {"x": "1x6x5x2"},
    ):
        with pytest.raises(qjax.QjaxError, match=r"has the shape \(b, 2\*h, w, 2\)"):
            model.specialize(shapes)
    with pytest.raises(qjax.QjaxError, match="Unknown input 'y'"):
        model.specialize({"y": (1,)})


@pytest.mark.parametrize("rate", [8000, 16000])
def test_a_constant_decides_a_branch(rate):
    def fn(p, x, rate):
        return lax.cond(rate == 8000, lambda: x[:, ::2] @ p["slow"], lambda: jnp.tanh(x @ p["fast"]))

    p, x = {"slow": normal(4, 3), "fast": normal(8, 3)}, normal(2, 8)
    model = qjax.trace(fn, p, x, np.int32(0))
    pinned = model.specialize(constants={"rate": rate})
    assert pinned.inputs == ("x",) and set(pinned.params) == {"slow" if rate == 8000 else "fast"}
    for found in (pinned(x), model(x, rate)):
        np.testing.assert_allclose(found, fn(p, x, rate), atol=1e-5)
    assert qjax.lower(qjax.quantize(pinned, qjax.Recipe(ranges="minmax"), x)).float_ops == ()
