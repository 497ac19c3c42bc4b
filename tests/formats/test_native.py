import dataclasses
import json
import math
import struct

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import qjax
from qjax.graph.graph import Origin
from qjax.graph.op import Op
from qjax.graph.size import Size
from qjax.importers.builder import Builder
from qjax.ops.dense import Dense
from qjax.ops.elementwise import Elementwise
from qjax.ops.movement import Pad, Reshape, Slice, Transpose
from qjax.ops.opaque import Opaque
from qjax.schemes.number_formats import Codebook, Grid
from qjax.storage import model_file
from qjax.storage.description import describe, from_description
from qjax.targets.generic import GENERIC
from tests.random_graphs import random_model

X = np.random.default_rng(0).normal(size=(8, 5)).astype(np.float32)


def small_model(last=None):
    rng, builder = np.random.default_rng(1), Builder()
    x = builder.input("in/put", (None, 5))
    weights = builder.constant("w/1", rng.normal(size=(5, 3))), builder.constant("β", rng.normal(size=3))
    x = builder.add(Dense(), x, *weights, name="a/dense", clip=(-1.0, math.inf))
    x = builder.add(last or Elementwise.of("tanh"), x, name="last")
    return builder.build(builder.add(Reshape((-1, 3, 1)), x))


def quantized(**fields):
    return qjax.quantize(
        small_model(), qjax.Recipe(ranges="static", input_ranges={"in/put": (-3, 3)}, **fields)
    )


def reloaded(model, folder, **options):
    qjax.save(model, folder / "model.safetensors", **options)
    return qjax.load(folder / "model.safetensors")


def assert_identical(loaded, model):
    assert jax.tree.structure(loaded) == jax.tree.structure(model)
    for ours, theirs in zip(jax.tree.leaves(loaded), jax.tree.leaves(model), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def payload_size(path):
    content = path.read_bytes()
    return len(content) - 8 - struct.unpack("<Q", content[:8])[0]


@pytest.fixture(scope="module")
def sim():
    return quantized(weights="int4")


@pytest.fixture
def saved(sim, tmp_path):
    qjax.save(qjax.lower(sim), tmp_path / "saved.safetensors")
    return tmp_path / "saved.safetensors"


@pytest.mark.long
def test_each_reading_comes_back_and_runs(sim, tmp_path):
    for model in (small_model(), sim, qjax.lower(sim)):
        loaded = reloaded(model, tmp_path)
        assert_identical(loaded, model)
        np.testing.assert_array_equal(loaded(X), model(X))


@pytest.mark.parametrize("seed", range(3))
def test_random_graphs_come_back(seed, tmp_path):
    model, _ = random_model(seed)
    assert_identical(reloaded(model, tmp_path), model)


@pytest.mark.long
@pytest.mark.parametrize(
    "weights", ["int8", "uint3/tensor", "int12", "int4/group2", "mxfp4", "uint8/tensor/pow2", None]
)
def test_the_payload_is_nbytes_in_either_bit_order(weights, tmp_path):
    integer = qjax.lower(quantized(weights=weights))
    for order in ("little", "mindspore"):
        assert_identical(reloaded(integer, tmp_path, bit_order=order), integer)
        assert payload_size(tmp_path / "model.safetensors") == integer.nbytes


def header(path):
    with safetensors.safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["qjax"])


def test_mxfp4_takes_four_bits_and_a_quarter_in_a_file(tmp_path):
    builder, file = Builder(), tmp_path / "mxfp4.safetensors"
    w = np.random.default_rng(0).normal(size=(64, 3)) * [1e-30, 1, 1e30]
    model = builder.build(builder.add(Dense(), builder.input("x", (None, 64)), builder.constant("w", w)))
    integer = qjax.lower(qjax.quantize(model, qjax.Recipe(weights="mxfp4", activations=None)))
    qjax.save(integer, file)
    assert 8 * integer.nbytes == 8 * payload_size(file) == 4.25 * w.size
    scales = safetensors.numpy.load_file(file)["scales/w"].view(ml_dtypes.float8_e8m0fnu)
    expected = 2 ** (np.floor(np.log2(np.abs(w).reshape(2, 32, 3).max(1))) - 2)
    np.testing.assert_array_equal(scales.astype(np.float64), expected)


@pytest.mark.parametrize(("order", "step"), [("little", -1), ("mindspore", 1)])
def test_codes_lie_in_the_file_as_documented(sim, order, step, tmp_path):
    integer = qjax.lower(sim)
    qjax.save(integer, tmp_path / "m.safetensors", bit_order=order)
    bits = "".join(f"{code & 15:04b}"[::step] for code in np.ravel(integer.weights["w/1"]).tolist()) + "0000"
    expected = [int(bits[start : start + 8][::-1], 2) for start in range(0, 64, 8)]
    assert safetensors.numpy.load_file(tmp_path / "m.safetensors")["weights/w/1"].tolist() == expected


def test_equal_models_give_equal_files(saved, tmp_path):
    qjax.save(qjax.load(saved), tmp_path / "again.safetensors")
    assert (tmp_path / "again.safetensors").read_bytes() == saved.read_bytes()


@pytest.mark.parametrize(
    "value",
    [
        Elementwise((("pow", "x", 2), ("mul", "t0", 2.0), ("clip", "t1", -math.inf, 1e-45))),
        Slice(((None, Size.of("x", 1) // 2 - 1, -1),)),
        Pad(((0, 0), (1, Size.of("x", 0))), value=-0.0),
        Origin("w", "['a']", ((Transpose((1, 0)), (2, 3)),)),
        qjax.Scheme(bits=2, levels=(-1, 0, 0.1, 3)),
    ],
)
def test_descriptions_keep_types(value):
    rebuilt = from_description(json.loads(json.dumps(describe(value), allow_nan=False)))
    assert rebuilt == value
    assert repr(rebuilt) == repr(value)


class Headroom(qjax.Scheme):
    def params(self, lo, hi):
        return super().params(2 * lo, 2 * hi)

    @property
    def format(self):
        return Grid(-5, 5)


class PowersOfTwo(qjax.Scheme):
    @property
    def format(self):
        return Codebook((-4.0, -2.0, -1.0, 0.0, 1.0, 2.0, 4.0))


class Squares:
    """Signed codes, rounded before they are squared."""

    code_range, value_range = (-3, 3), (-9.0, 9.0)

    def encode(self, scaled, zero_point, rounding, noise):
        return jnp.clip(jnp.round(jnp.sign(scaled) * jnp.sqrt(jnp.abs(scaled))), -3, 3)

    def decode(self, codes):
        return (codes * jnp.abs(codes)).astype(jnp.float32)


class Squared(qjax.Scheme):
    format = Squares()


@pytest.mark.long
@pytest.mark.parametrize("scheme", [Headroom(bits=4), PowersOfTwo(bits=3), Squared(bits=3)])
def test_a_users_scheme_is_stored_resolved(scheme, tmp_path):
    integer = qjax.lower(quantized(weights=scheme))
    loaded = reloaded(integer, tmp_path)
    assert type(loaded.qparams["w/1"].scheme) is qjax.Scheme
    np.testing.assert_array_equal(loaded(X), integer(X))


def test_a_users_rounding_that_no_codebook_has_is_refused(tmp_path):
    with pytest.raises(qjax.QjaxError, match="Squared of 'w/1'"):
        reloaded(quantized(weights=Squared(bits=3)), tmp_path)


@dataclasses.dataclass(frozen=True)
class Doubled(Op):
    def apply(self, x):
        return 2 * x


@pytest.mark.parametrize(
    ("op", "named"), [(Opaque("cumsum", lambda _, x: x.cumsum(1)), "cumsum"), (Doubled(), "Doubled")]
)
def test_code_is_refused_by_name_and_the_old_file_stays(op, named, saved):
    before = saved.read_bytes()
    model = small_model()
    nodes = [node.replace(op=op) if node.name == "last" else node for node in model.graph.nodes]
    with pytest.raises(qjax.QjaxError, match=rf"'last' \({named}\)"):
        qjax.save(qjax.Model(model.graph.replace(nodes), model.params), saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_a_users_target_is_refused_even_under_our_name(sim, tmp_path):
    own = qjax.SimulatedModel(sim.plan.replace(target=dataclasses.replace(GENERIC)), sim.params)
    with pytest.raises(qjax.QjaxError, match="target 'generic' is your own"):
        reloaded(own, tmp_path)


def test_wrong_arguments_are_named(sim, tmp_path):
    with pytest.raises(qjax.QjaxError, match="Did you mean 'mindspore'"):
        reloaded(sim, tmp_path, bit_order="mindspor")
    with pytest.raises(qjax.QjaxError, match="not a dict"):
        reloaded(sim.params, tmp_path)


def test_a_truncated_file_is_refused(saved):
    content = saved.read_bytes()
    for size in (1, 7, 8, 100, len(content) // 2, len(content) - 1):
        saved.write_bytes(content[:size])
        with pytest.raises(qjax.QjaxError, match=r"saved\.safetensors is truncated or damaged"):
            qjax.load(saved)


@pytest.mark.long
def test_a_flipped_bit_gives_an_error_or_the_same_model(saved):
    content, model, rng = saved.read_bytes(), qjax.load(saved), np.random.default_rng(0)
    payload = range(len(content) - payload_size(saved), len(content))
    for position in [*range(8), *range(8, payload.start, 5), *payload]:
        mutated = bytearray(content)
        mutated[position] ^= 1 << rng.integers(8)
        saved.write_bytes(mutated)
        try:
            loaded = qjax.load(saved)
        except qjax.QjaxError as error:
            assert "saved.safetensors" in str(error)
        else:
            assert position not in payload
            assert_identical(loaded, model)


def test_a_checkpoint_is_told_from_our_file(tmp_path):
    safetensors.numpy.save_file({"fc.weight": X}, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(qjax.QjaxError, match=r"no graph.*config\.json"):
        qjax.load(tmp_path / "model.safetensors")


def test_a_newer_format_asks_for_an_upgrade(saved):
    newer = json.dumps(header(saved) | {"format": model_file.FORMAT + 1})
    saved.write_bytes(safetensors.numpy.save(safetensors.numpy.load_file(saved), {"qjax": newer}))
    with pytest.raises(qjax.QjaxError, match=rf"has format {model_file.FORMAT + 1}.*pgrade"):
        qjax.load(saved)


def test_a_newer_op_asks_for_an_upgrade(tmp_path, monkeypatch):
    with monkeypatch.context() as newer:
        newer.setattr(Dense, "kind", "sparse")
        qjax.save(small_model(), tmp_path / "new.safetensors")
    with pytest.raises(qjax.QjaxError, match=r"no op 'sparse'.*pgrade"):
        qjax.load(tmp_path / "new.safetensors")


def test_a_file_without_a_weight_is_refused(tmp_path):
    model = small_model()
    with pytest.raises(qjax.QjaxError, match="lacks the tensors"):
        reloaded(model.replace(params={"β": model.params["β"]}), tmp_path)
