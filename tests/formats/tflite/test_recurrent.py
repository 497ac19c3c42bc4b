"""TFLite's recurrent operators, against LiteRT over several calls."""

from itertools import chain

import numpy as np
import pytest

import qjax
from qjax.targets.litert.file import serialize
from qjax.targets.litert.file.interpreter import open_interpreter
from tests.formats.tflite.files import File, constant, edited, tensor

rng = np.random.default_rng(0)
TANH, RELU, UNITS = 4, 1, 5


@pytest.fixture(autouse=True)
def tables_of_options(monkeypatch):
    for code, table in {
        **{name: name for name in ("LSTM", "RNN", "SVDF")},
        **{f"BIDIRECTIONAL_SEQUENCE_{name}": f"BidirectionalSequence{name}" for name in ("LSTM", "RNN")},
        "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
        "UNIDIRECTIONAL_SEQUENCE_RNN": "SequenceRNN",
    }.items():
        monkeypatch.setitem(serialize._OPTIONS, code, table)


def weight(*shape):
    return constant(rng.normal(0, 0.6, shape), "float32")


def state(batch, size, *grid):
    return tensor((batch, size), *grid, variable=True)


def lstm(batch, features=3, coupled=False, peepholes=False, projected=0, norm=False):
    """Its weights, its state and its norms."""

    def gates(*shape, count=4, given=True):
        return [weight(*shape) if given and (index or not coupled) else None for index in range(count)]

    width = projected or UNITS
    weights = [*gates(UNITS, features), *gates(UNITS, width), *gates(UNITS, count=3, given=peepholes)]
    weights += [*gates(UNITS), *([weight(width, UNITS), weight(width)] if projected else [None, None])]
    return weights, [state(batch, width), state(batch, UNITS)], gates(UNITS, given=norm)


def sequence_lstm(shape, time_major=False, free=(), **kind):
    file, operands = File(x := tensor(shape, free=free)), lstm(shape[time_major], **kind)
    options = {"fusedActivationFunction": TANH, "cellClip": 0.9, "projClip": 0.7, "timeMajor": time_major}
    file("UNIDIRECTIONAL_SEQUENCE_LSTM", x, *chain(*operands), **options)
    return file


def both_ways():
    file, (one, two) = File(x := tensor((2, 4, 3))), (lstm(2), lstm(2, coupled=True))
    options = {"fusedActivationFunction": TANH, "timeMajor": False}
    operands = *one[0], *two[0], *one[1], *two[1], *[None] * 9
    y = file("BIDIRECTIONAL_SEQUENCE_LSTM", x, *operands, out=[tensor(), tensor()], **options)
    sides = [part for _ in range(2) for part in (weight(4, UNITS), weight(4, 4), weight(4), state(2, 4))]
    y = file("BIDIRECTIONAL_SEQUENCE_RNN", y, *sides, None, None, None, mergeOutputs=True, **options)
    file("UNIDIRECTIONAL_SEQUENCE_RNN", y, weight(2, 8), weight(2, 2), weight(2), state(2, 2), **options)
    return file


def frames(batch=1):
    file = File(x := tensor((batch, 3)))
    y = file(
        "SVDF",
        x,
        weight(8, 3),
        weight(8, 3),
        weight(4),
        state(batch, 24),
        rank=2,
        fusedActivationFunction=RELU,
    )
    y = file("SVDF", y, weight(3, 4), weight(3, 2), None, state(batch, 6), rank=1)
    y = file("RNN", y, weight(3, 3), weight(3, 3), weight(3), state(batch, 3), fusedActivationFunction=RELU)
    file("LSTM", y, *chain(*lstm(batch)), fusedActivationFunction=TANH)
    return file


FILES = {
    "free batch": lambda: sequence_lstm((1, 4, 3), free=(0,)),
    "time-major": lambda: sequence_lstm((4, 1, 3), True, coupled=True, peepholes=True, projected=2),
    "norms": lambda: sequence_lstm((4, 2, 3), True, peepholes=True, norm=True),
    "both ways": both_ways,
    "frames": frames,
}


def called(path, calls):
    """Each output of each call. Allocating the tensors again would clear the variables."""
    interpreter, results = open_interpreter(path.read_bytes()), []
    interpreter.allocate_tensors()
    for x in calls:
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
        interpreter.invoke()
        results.append([interpreter.get_tensor(y["index"]) for y in interpreter.get_output_details()])
    return [*map(np.stack, zip(*results, strict=True))]


def streamed(model, calls):
    axis = model.graph.inputs[0].batch_axis
    results = model.stream(np.moveaxis(calls, 0, axis + 1))
    return [np.moveaxis(y, axis + 1, 0) for y in (results if isinstance(results, tuple) else [results])]


@pytest.mark.parametrize("name", FILES)
def test_the_state_lasts_as_in_litert(name, tmp_path):
    file = FILES[name]()
    path, calls = file.save(tmp_path / "m.tflite"), np.float32(rng.normal(size=(4, *file.inputs[0].shape)))
    model = qjax.load(path)
    assert [x.batch_axis for x in model.graph.inputs[1:]] == [0] * len(model.graph.state)
    for ours, theirs in zip(streamed(model, calls), called(path, calls), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)


@pytest.mark.long
def test_an_svdf_quantizes_and_exports_with_its_state(tmp_path):
    file = File(x := tensor((1, 3)))
    file("SVDF", x, weight(4, 3), weight(4, 3), weight(2), state(1, 12), rank=2)
    model = qjax.load(file.save(tmp_path / "m.tflite"))
    calls = list(np.float32(rng.normal(size=(6, *file.inputs[0].shape))))
    integer = qjax.lower(qjax.quantize(model, qjax.Recipe(target="litert", ranges="minmax"), calls))
    qjax.save(integer, path := tmp_path / "int8.tflite")
    assert qjax.verify(path, calls, integer).mismatches == 0
    assert len(qjax.load(path).graph.state) == 1


def codes(x, dtype="int8", scale=0.015):
    highest = np.iinfo(dtype).max
    return x and tensor(x.shape, dtype, scale, data=np.rint(x.data / scale).clip(-highest, highest))


@pytest.mark.parametrize("code", ["SVDF", "UNIDIRECTIONAL_SEQUENCE_LSTM"])
def test_a_quantized_one_loads_as_float(code, tmp_path):
    file = File(x := tensor((1, 3) if code == "SVDF" else (1, 4, 3), "int8", 0.02))
    if code == "SVDF":
        operands = codes(weight(4, 3)), codes(weight(4, 3), "int16", 1e-3), codes(weight(2), "int32", 1e-6)
        y, options = tensor((), "int8", 0.05, 3), {"rank": 2, "fusedActivationFunction": RELU}
        file(code, x, *operands, state(1, 12, "int16", 1e-3), out=y, **options)
    else:
        weights = lstm(1)[0]
        operands = *map(codes, weights[:11]), *(codes(b, "int32", 0.02 * 0.015) for b in weights[11:])
        y = tensor((), "int8", 1 / 128)
        variables = state(1, UNITS, "int8", 1 / 128), state(1, UNITS, "int16", 2**-11)
        file(code, x, *operands, *variables, *[None] * 4, out=y, fusedActivationFunction=TANH)

    def add_intermediates(model):
        """Only the last counts without layer norms: it is the hidden state's grid."""
        (main,) = model.subgraphs
        main.operators[0].intermediates = [main.operators[0].inputs[18]] * 5 if code != "SVDF" else None

    path = edited(file.save(tmp_path / "m.tflite"), add_intermediates)
    with pytest.raises(qjax.QjaxError, match="as_float=True"):
        qjax.load(path)
    calls = np.int8(rng.integers(-60, 60, (5, *x.shape)))
    (ours,), (theirs,) = streamed(qjax.load(path, as_float=True), calls * x.scale), called(path, calls)
    np.testing.assert_allclose(ours, (theirs - y.zero_point) * y.scale, atol=2 * y.scale[0])
