import numpy as np
import pytest
import scipy.linalg

import qjax
from qjax.graph.deferred import Deferred
from qjax.methods.walk import BlockWalk
from qjax.ops.hadamard import Hadamard
from qjax.readings.simulated import unquantized
from qjax.readings.stepwise import activations
from qjax.training import checkpoint
from tests.decoders import texts, write_llama

pytestmark = pytest.mark.filterwarnings("ignore:The output 'logits'")
CALIBRATION, TEXT = texts(32), texts(32, seed=1)
WEIGHTS = {"weights": "int3/group32", "activations": None, "ranges": "minmax", "edge_bits": 8}
W4A4 = {**WEIGHTS, "weights": "int4", "product_inputs": "uint4/token", "cache": "uint4/token"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"))


def logits(model):
    return np.asarray(dict(activations(model, TEXT, ["logits"]))["logits"])


def error(folder, **fields):
    integer = qjax.lower(qjax.quantize(qjax.load(folder), qjax.Recipe(**fields), CALIBRATION))
    return np.square(integer(TEXT) - logits(qjax.load(folder))).mean()


@pytest.mark.long
@pytest.mark.parametrize(
    ("width", "block"), [(64, 64), (576, 576), (960, 960), (1536, 1536), (86, 2), (7, 1)]
)
def test_a_hadamard_matrix_is_orthogonal_and_flat(width, block):
    matrix = np.asarray(Hadamard(width).apply(np.eye(width, dtype=np.float32)), np.float64)
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(width), atol=1e-6)
    flat = scipy.linalg.block_diag(*np.full((width // block, block, block), block**-0.5))
    np.testing.assert_allclose(np.abs(matrix), flat, atol=1e-7)


@pytest.mark.parametrize("methods", [["awq"], ["rotate"], [{"spin": {"steps": 3}}, "awq"]], ids=str)
def test_the_function_stays_what_it_was(folder, methods):
    fields = {"weights": "int8", "activations": None, "product_inputs": "int16/token", "ranges": "minmax"}
    sim = qjax.quantize(qjax.load(folder), qjax.Recipe(**fields, methods=methods), CALIBRATION)
    name = "layers.1.mlp.down_proj.weight"
    assert not np.allclose(sim.stored["weights"][name], qjax.load(folder).stored[name], atol=0.01)
    np.testing.assert_allclose(logits(unquantized(sim)), logits(qjax.load(folder)), atol=2e-4)


@pytest.mark.long
def test_awq_and_then_gptq_lower_the_error_of_weights(folder):
    errors = [error(folder, **WEIGHTS, methods=methods) for methods in ([], ["awq"], ["awq", "gptq"])]
    assert errors[1] < 0.7 * errors[0] and errors[2] < 0.9 * errors[1]


@pytest.mark.long
def test_rotations_lower_the_error_of_activations_and_learning_lowers_it_further(folder):
    spin = {"spin": {"steps": 60, "batch_size": 32}}
    errors = [error(folder, **W4A4, methods=methods) for methods in ([], ["rotate"], [spin])]
    assert errors[1] < 0.7 * errors[0] and errors[2] < errors[1]


@pytest.mark.long
def test_online_rotations_run_in_integers(folder):
    sim = qjax.quantize(
        qjax.load(folder), qjax.Recipe.preset("transformer-integer", methods=["rotate"]), TEXT
    )
    integer, expected = qjax.lower(sim), logits(qjax.load(folder))
    assert not integer.float_ops and "layers.0.mlp.gated:rotate" in integer.nodes
    np.testing.assert_array_equal(integer(TEXT), sim(TEXT))
    assert np.std(integer(TEXT) - expected) < 0.1 * np.std(expected)


@pytest.mark.parametrize("method", ["awq", "rotate"])
def test_a_model_with_nothing_to_change_is_refused(method):
    model = qjax.trace(lambda w, x: x @ w, np.ones((4, 4), np.float32), x := np.ones((2, 4), np.float32))
    with pytest.raises(qjax.QjaxError, match="Remove it from methods"):
        qjax.quantize(model, qjax.Recipe(activations=None, methods=[method]), x)


@pytest.mark.long
@pytest.mark.parametrize(
    "fields",
    [{**WEIGHTS, "methods": ["awq", "gptq"]}, {"activations": None, "product_inputs": "uint8"}],
    ids=str,
)
def test_no_step_keeps_the_weights_and_the_codes_are_those_of_a_loaded_model(
    folder, fields, monkeypatch, tmp_path
):
    with monkeypatch.context() as patch:
        patch.delattr(Deferred, "keep")
        patch.setattr(
            Deferred, "parts", lambda self: [slice(0, 32), slice(32, None)][: 1 + (self.shape[-1] > 32)]
        )
        sim = qjax.quantize(qjax.load(folder), qjax.Recipe(**fields), CALIBRATION)
        qjax.save(qjax.lower(sim), tmp_path / "streamed.safetensors")
    assert not any(isinstance(weight, Deferred) for weight in sim.params["weights"].values())
    streamed, whole = qjax.load(tmp_path / "streamed.safetensors"), qjax.lower(sim)
    assert streamed.weights.keys() == whole.weights.keys() and "lm_head.weight" not in whole.weights
    for name, codes in whole.weights.items():
        np.testing.assert_array_equal(streamed.weights[name], codes)
    np.testing.assert_array_equal(streamed(TEXT), sim(TEXT))


def test_a_killed_run_goes_on_to_the_same_codes(folder, monkeypatch, tmp_path):
    monkeypatch.setattr(checkpoint, "INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpoint, "WORK_PER_SAVE", 0)
    inputs, measured = BlockWalk.inputs, []

    def run(stop_at=None):
        def counted(walk, layer, spared):
            if layer.name == stop_at:
                raise KeyboardInterrupt
            measured.append(layer.name)
            return inputs(walk, layer, spared)

        measured.clear()
        monkeypatch.setattr(BlockWalk, "inputs", counted)
        return qjax.lower(
            qjax.quantize(qjax.load(folder), qjax.Recipe(**WEIGHTS, methods=["gptq"]), CALIBRATION)
        )

    expected = run()
    with checkpoint.checkpointing(tmp_path), pytest.raises(KeyboardInterrupt):
        run(stop_at="layers.1.mlp.gate_proj")
    for left in (2, 8):  # a damaged file costs the work, and nothing else
        with checkpoint.checkpointing(tmp_path):
            found = run()
        assert len(measured) == left
        for name, codes in expected.weights.items():
            np.testing.assert_array_equal(found.weights[name], codes)
        (tmp_path / "0" / "3.npz").write_bytes(b"PK")
