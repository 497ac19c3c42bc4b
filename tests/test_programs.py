"""What is compiled, and what is kept. These tests count compilations and take no times."""

import gc
from collections import OrderedDict

import jax
import numpy as np
import pytest

import qjax
from qjax import programs
from qjax.importers.builder import Builder
from qjax.ops.dense import Dense
from qjax.ranges import weight_search
from qjax.schemes import Scheme
from tests.compiling import compilations

pytestmark = pytest.mark.filterwarnings("ignore::qjax.QjaxWarning")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(16, 6)).astype(np.float32)


@pytest.fixture(scope="module")
def model():
    builder = Builder()
    x = builder.input("x", (None, 6))
    for name, shape, clip in (("first", (6, 8), (0.0, np.inf)), ("last", (8, 3), None)):
        w, b = (RNG.normal(size=size).astype(np.float32) for size in (shape, shape[1:]))
        constants = builder.constant(f"{name}.w", w), builder.constant(f"{name}.b", b)
        x = builder.add(Dense(), x, *constants, name=name, clip=clip)
    return builder.build(x)


def readings(model, **fields):
    sim = qjax.quantize(model, qjax.Recipe(**fields), X)
    integer = qjax.lower(sim)
    np.testing.assert_array_equal(sim(3 * X), integer(3 * X))
    return sim, integer


@pytest.mark.long
@pytest.mark.parametrize("target", ["generic", "litert"])
def test_another_width_compiles_nothing_and_keeps_its_limits(model, target):
    readings(model, target=target, weights="int8")
    with compilations() as compiled:
        sim, integer = readings(model, target=target, weights="int3")
    assert compiled == []
    assert sim.qparams["first.w"].scheme == integer.qparams["first.w"].scheme == sim.plan.schemes["first.w"]
    assert np.abs(integer.weights["first.w"]).max() == 3

    # Within another program the limits are constants. These weights lie far beyond them.
    weights = {name: 4 * np.asarray(weight) for name, weight in sim.params["weights"].items()}
    moved = sim.replace(params=sim.params | {"weights": weights})
    np.testing.assert_array_equal(moved(3 * X), jax.jit(lambda own: own(3 * X))(moved))


def test_an_activation_on_the_grid_of_a_constant_is_encoded_within_its_limits():
    x, base = np.abs(X), np.linspace(0.5, 2, 6, dtype=np.float32)
    model = qjax.trace(lambda base, x: base[None] ** x, base, x)
    sim = qjax.quantize(model, qjax.Recipe(ranges="minmax", keep_input_range=["power"]), x)
    assert sim(x).any()
    np.testing.assert_array_equal(qjax.lower(sim)(x), sim(x))


def test_code_that_asks_for_a_width_gets_the_real_one():
    @programs.program(static="scheme", shared=True)
    def filled(scheme):
        return jax.numpy.full(scheme.bits, scheme.qmax)

    for bits in (3, 4):
        np.testing.assert_array_equal(filled(Scheme(bits)), [2 ** (bits - 1) - 1] * bits)


@pytest.mark.parametrize(("name", "groups"), [("int4/channel", 2), ("uint3/tensor", 1)])
def test_the_search_on_the_host_finds_the_errors_that_xla_finds(name, groups):
    weight, rows = (RNG.normal(size=shape).astype(np.float32) for shape in ((2, 3, 4), (groups, 5, 6)))
    scheme = Scheme.parse(name)
    tried = scheme.params(*(np.multiply.outer([0.5, 1], end) for end in scheme.observe(weight)))
    found = weight_search._errors_on_host(tried, weight, rows, 0.1)
    np.testing.assert_allclose(found, weight_search._errors(tried, weight, rows, 0.1), rtol=1e-5)


@pytest.mark.long
def test_the_same_work_compiles_once_at_any_seed(model):
    def work(seed):
        sim = qjax.quantize(model, qjax.Recipe(methods=["gptq"], train={"steps": 3}), X, seed=seed)
        qjax.evaluate(qjax.lower(sim), (X, np.arange(len(X)) % 3))
        return np.asarray(sim.params["weights"]["first.w"])

    first = work(0)
    with compilations() as compiled:
        again, _ = work(0), work(1)
    assert compiled == []
    np.testing.assert_array_equal(first, again)


@pytest.mark.long
def test_a_users_loss_is_read_anew_on_each_run(model):
    seen = []

    def loss(ours, theirs, labels):
        seen.append(None)
        return (ours - theirs).sum()

    for count in (1, 2):
        qjax.quantize(model, qjax.Recipe(train={"steps": 1, "loss": loss}), X)
        assert len(seen) == count


@pytest.mark.long
@pytest.mark.parametrize("limit", ["KEPT", "MAX_MAPPINGS"])
def test_old_programs_go_and_the_users_stay(model, monkeypatch, request, limit):
    monkeypatch.setattr(programs, "_kept", {False: OrderedDict(), True: OrderedDict()})
    monkeypatch.setattr(programs, "_COUNT_EVERY", 0)
    if limit == "KEPT":
        monkeypatch.setattr(programs, "KEPT", 2)
    else:
        monkeypatch.setattr(
            programs, "mappings", lambda: programs.MAX_MAPPINGS - 1 + len(programs._kept[False])
        )
    own, client = jax.jit(lambda x: x + 1), jax.devices()[0].client

    def executables(rows):
        for count in rows:
            model(X[:count]).block_until_ready()
        gc.collect()
        return len(client.live_executables())

    own(X)
    gc.freeze()  # or each collection would go over all that earlier tests left
    request.addfinalizer(gc.unfreeze)
    assert executables([1, 2]) == executables([3, 4, 5])
    with compilations() as compiled:
        own(X), executables([4, 5])
    assert compiled == []
