import jax
import numpy as np
import pytest

import qjax
from qjax.graph.op import OPS, FloatOp
from qjax.importers.builder import Builder
from qjax.ops.elementwise import FUNCTIONS, Elementwise
from qjax.readings.model import constant_values
from tests.ops import cases
from tests.twin import differing_nodes

CASES = cases.CASES + cases.DECODER_CASES


def test_every_op_has_a_case():
    ours = {kind for kind, op in OPS.items() if op.__module__.startswith("qjax.")}
    with_the_tracer = {"opaque", "literal", "arange", "stop_gradient", "custom_gradient"}
    loops = {"steps", "carry", "scan", "last", "stacked"}
    with_the_formats = {"detect", "detection_field", "suppress"}
    assert ours - {op.kind for op, *_ in CASES} == with_the_tracer | loops | with_the_formats


@pytest.fixture(scope="module")
def readings():
    """All the cases side by side in one model, so that they compile once."""
    builder, rng, inputs, outputs = Builder(), np.random.default_rng(1), {}, []
    for op, *operands in CASES:
        names = []
        for position, operand in enumerate(operands):
            if not isinstance(operand, tuple):
                names.append(builder.constant("constant", operand))
                continue
            # What is cast to integers stays in float, and so cannot be shared with the other cases.
            names.append(f"input{position}{operand}{op.kind * (op.kind == 'cast')}")
            if names[-1] not in inputs:
                x = cases.drawn(operand, rng)
                inputs[builder.input(names[-1], (None, *operand[1:]), x.dtype)] = x
        outputs.append(builder.add(op, *names))
    model = builder.build(*outputs)
    sim = qjax.quantize(model, qjax.Recipe(activations="uint12", ranges="minmax"), inputs)
    integer = qjax.lower(sim)
    return sim, integer, sim.capture(inputs), integer(inputs), sim(inputs)


@pytest.mark.long
@pytest.mark.parametrize("index", range(len(CASES)), ids=[op.kind for op, *_ in CASES])
def test_the_integer_form_is_the_rounded_float_form(readings, index):
    sim, integer, tensors, executed, simulated = readings
    node, qparams = sim.graph.producers[sim.outputs[index]], sim.qparams
    np.testing.assert_array_equal(executed[index], simulated[index])
    assert (node.name in integer.float_ops) == isinstance(node.op, FloatOp)

    weights = constant_values(qjax.Model(sim.graph, sim.params["weights"]))
    known = {
        name: qparams[name].fake_quantize(w) if name in qparams else w
        for name, w in weights.items()
        if name in node.inputs
    }
    expected = np.asarray(jax.jit(node.apply)({name: (tensors | known)[name] for name in node.inputs}))
    if node.op.kind == "round_tokens":  # its float form, like any quantizer's, changes nothing
        expected = node.op.rounded(expected)
    if node.output not in qparams:
        np.testing.assert_array_equal(executed[index], expected)
        return
    step = float(qparams[node.output].scale)
    # Half a step is the rounding itself. The rest allows for the bias's and the interpolation's grids.
    np.testing.assert_allclose(
        executed[index], np.clip(expected, *qparams[node.output].range), atol=0.7 * step
    )


def test_the_twin_gives_the_codes_of_every_case(readings):
    sim, _, tensors, *_ = readings
    stored = dict(tensors)
    for name in stored.keys() & (qparams := jax.device_get(sim.qparams)).keys():
        stored[name] = np.rint(np.asarray(stored[name]) / qparams[name].scale) + qparams[name].zero_point
    assert differing_nodes(sim, stored) == []


@pytest.mark.long
def test_indices_and_masks_do_not_stand_in_the_way_of_gradients(readings):
    sim, _, tensors, *_ = readings
    inputs = {name: tensors[name] for name in sim.inputs}
    gradients = jax.eval_shape(jax.grad(lambda params: sim.apply(params, inputs)[0].sum()), sim.params)
    assert {leaf.dtype for leaf in jax.tree.leaves(gradients)} == {np.dtype("float32")}


@pytest.mark.long
def test_every_function_evaluates_in_float64():
    """Tables do this inside a program that is otherwise 32-bit, which not every JAX function survives."""
    constants = {"where": ("x", 1.0), "clip": (0.0, 1.0), "not": (), "lookup": (0.0, 1.0, 5.0, 6.0, 7.0)}
    binary = "add sub mul div pow max min gt ge lt le eq ne and or leaky_relu elu"
    ops = [Elementwise(((f, "x", *constants.get(f, (1.5,) * (f in binary.split()))),)) for f in FUNCTIONS]

    def both_widths(x):
        with jax.enable_x64(True):
            wide = [op.apply(x.astype("float64")).astype("float32") for op in ops]
        return wide, [op.apply(x).astype("float32") for op in ops]

    np.testing.assert_allclose(*jax.jit(both_widths)(np.float32([0.3, 1.7, 2.9])), rtol=1e-5)
