import numpy as np
import pytest

import qjax
from tests.methods.models import awkward, chain, error, quantized

pytestmark = pytest.mark.long

SEQUENTIAL = {"bias_correction": {"sequential": True}}


def test_methods_compose_on_an_awkward_graph_and_end_in_an_exact_integer_model():
    fields = {"weights": "int3", "activations": "uint6"}
    widths = {"mixed_precision": {"bit_operations": 2 * 3 * 256 * 3 * 6, "widths": [3, 6], "samples": 16}}
    methods = [
        "equalize",
        widths,
        "gptq",
        {"adaround": {"steps": 20}},
        SEQUENTIAL,
    ]
    sim, data = quantized(awkward(), **fields, methods=methods), awkward()[1]
    integer = qjax.lower(sim)
    np.testing.assert_array_equal(integer(data), sim(data))
    assert integer.float_ops == ("power",)
    assert error(awkward(), integer) < error(awkward(), quantized(awkward(), **fields)) / 2


def test_tuning_learns_ranges_and_keeps_the_codes():
    fields = {"weights": "int3", "activations": "uint3"}
    tune = {"tune": {"steps": 100, "learning_rate": 0, "scale_rate": 0.02}}
    rounded, tuned = (quantized(chain(), **fields, methods=["gptq", *more]) for more in ([], [tune]))
    assert error(chain(), tuned) < 0.9 * error(chain(), rounded)
    before, after = (
        sim.qparams["middle.weight"].quantize(sim.params["weights"]["middle.weight"])
        for sim in (rounded, tuned)
    )
    np.testing.assert_array_equal(before, after)


def test_batches_of_different_shapes_all_count():
    builder_input = chain()[0].graph.inputs[0]
    free = type(builder_input)("x", (None, None, 16), (2, 2, 16))
    model = qjax.Model(chain()[0].graph.replace(inputs=(free,)), chain()[0].params)
    x = chain()[1]
    batches = iter([x[:96].reshape(-1, 3, 16), x[96:].reshape(-1, 5, 16)])
    sim = quantized((model, batches), weights="int3", activations=None, methods=[SEQUENTIAL])
    np.testing.assert_allclose(np.mean(sim(x[None]) - model(x[None]), axis=(0, 1)), 0, atol=1e-5)


def test_a_method_without_data_says_so():
    with pytest.raises(qjax.QjaxError, match="needs calibration data"):
        qjax.quantize(chain()[0], qjax.Recipe(ranges="static", methods=["gptq"]))
