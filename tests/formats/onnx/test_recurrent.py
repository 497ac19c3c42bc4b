"""LSTM, GRU, RNN and Scan, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest

import qjax
from tests.formats.onnx.test_reader import assert_matches_runtime, kinds, load, normal, proto_of

BOTH = 'direction = "bidirectional"'


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def layer(kind, options, operands, sizes="?,?"):
    """A model's text and weights. It has 3 features and 4 hidden units."""
    sides, gates, batch = 1 + (BOTH in options), {"LSTM": 4, "GRU": 3, "RNN": 1}[kind], sizes.split(",")[1]
    types = {
        "x": f"float[{sizes},3]",
        "n": f"int32[{batch}]",
        **dict.fromkeys("hc", f"float[{sides},{batch},4]"),
    }
    shapes = {"w": (4 * gates, 3), "r": (4 * gates, 4), "b": (8 * gates,), "p": (12,)}
    outputs = ["y", "last", "cell"][: 2 + (kind == "LSTM")]
    text = f"""({", ".join(f"{types[name]} {name}" for name in types if name in operands)})
        => ({", ".join(f"float[] {name}" for name in outputs)}) {{
        [rnn] {", ".join(outputs)} = {kind} <hidden_size = 4, {options}> ({operands}) }}"""
    return text, {name: normal(sides, *shape) / 2 for name, shape in shapes.items() if name in operands}


@pytest.mark.parametrize(
    ("kind", "options", "operands"),
    [
        ("LSTM", f"{BOTH}, clip = 0.8", "x, w, r, b, n, h, c, p"),
        (
            "LSTM",
            'input_forget = 1, activations = ["HardSigmoid", "Softsign", "Elu"], '
            "activation_alpha = [0.3, 0.7], activation_beta = [0.4]",
            "x, w, r",
        ),
        ("GRU", 'direction = "reverse", linear_before_reset = 1', "x, w, r, b, , h"),
        ("GRU", f"{BOTH}, clip = 0.8", "x, w, r, b, n"),
        (
            "RNN",
            f'{BOTH}, activations = ["LeakyRelu", "ScaledTanh"], '
            "activation_alpha = [0.2, 0.5], activation_beta = [2.0]",
            "x, w, r, b",
        ),
    ],
)
def test_layers_match_the_runtime(path, kind, options, operands):
    text, weights = layer(kind, options, operands)
    model, sides = load(path, text, 17, **weights), len(weights["w"])
    feeds = {
        "x": normal(5, 3, 3),
        "n": np.int32([5, 2, 0]),
        "h": normal(sides, 3, 4),
        "c": normal(sides, 3, 4),
    }
    assert_matches_runtime(model, path, *map(feeds.get, model.inputs))
    assert kinds(model).count("scan") == sides
    assert [model.graph.batch_axis(name) for name in ("x", "y", "last")] == [1, 2, 1]
    assert sum(x.size for x in model.params.values()) <= sum(x.size for x in weights.values()) + 8


@pytest.mark.parametrize("layout", [0, 1])
def test_a_layer_written_for_one_example_takes_a_batch(path, layout):
    text, weights = layer("GRU", "layout = 0", "x, w, r, b")
    onnx.save(proto_of(text, 17, **weights), path)
    y, last = onnxruntime.InferenceSession(path).run(None, {"x": (x := normal(5, 3, 3))})
    if layout:  # which the runtime lacks
        x, y, last = x.swapaxes(0, 1), y.transpose(2, 0, 1, 3), last.swapaxes(0, 1)
    model = load(
        path, layer("GRU", f"layout = {layout}", "x, w, r, b", "1,5" if layout else "5,1")[0], 17, **weights
    )
    for ours, theirs in zip(model(x), (y, last), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5, strict=True)


@pytest.mark.long
def test_an_lstm_quantizes_with_its_layers_named(path):
    text, weights = layer("LSTM", "layout = 0", "x, w, r, b")
    model, x = load(path, text, 17, **weights), normal(6, 8, 3)
    assert {"rnn:input", "rnn:recurrent"} < set(model.nodes) and {"w", "r", "b"} <= set(model.params)
    simulated = qjax.quantize(model, qjax.Recipe(overrides={"rnn:recurrent": {"weights": "int6"}}), x)
    integer = qjax.lower(simulated)
    assert not integer.float_ops and integer.plan.scheme("r").bits == 6
    np.testing.assert_array_equal(y := integer(x)[0], simulated(x)[0])
    np.testing.assert_allclose(y, model(x)[0], atol=0.1)


def test_scan_with_axes_directions_and_outer_names(path):
    text = """(float[batch,T,3] x, float[batch,3] start) => (float[] last, float[] series) {
        last, series = Scan <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = step (float[] h, float[] frame) => (float[] next, float[] out) {
                [mix] mixed = MatMul(h, w)
                total = Add(mixed, frame)
                next = Tanh(total)
                out = Mul(next, start)
            }> (start, x)
    }"""
    model = load(path, text, 17, w=normal(3, 3))
    assert "mix" in model.nodes and kinds(model).count("scan") == 1
    assert_matches_runtime(model, path, normal(2, 7, 3), normal(2, 3))


@pytest.mark.long
@pytest.mark.parametrize(("target", "suffix"), [("litert", ".tflite"), ("onnxruntime", ".onnx")])
def test_a_wide_cell_is_exact_in_the_runtimes(path, target, suffix):
    text, weights = layer("LSTM", "layout = 0", "x, w, r, b, n, h, c", "3,?")
    data = {"x": normal(3, 16, 3), "n": np.int32([3, 2] * 8), "h": normal(1, 16, 4), "c": normal(1, 16, 4)}
    integer = qjax.lower(qjax.quantize(load(path, text, 17, **weights), qjax.Recipe(target=target), data))
    cell = next(node.output for node in integer.graph.nodes if node.name == "rnn:cell")
    assert not integer.float_ops and integer.plan.scheme(cell).bits == 16
    qjax.save(integer, file := path.with_name(f"integer{suffix}"))
    found = qjax.verify(file, data, integer)
    assert found.mismatches == found.rounded == 0
