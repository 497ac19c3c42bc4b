import warnings

import jax
import numpy as np
import pytest

import qjax
from qjax.diagnosis import widening
from qjax.importers.builder import Builder
from qjax.ops.dense import Dense
from qjax.ops.lookup import Lookup
from qjax.ops.requantize import Concat
from qjax.pipeline import prepare
from tests.compiling import compilations

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 6)).astype(np.float32)
WEIGHTS = {
    name: RNG.normal(size=shape).astype(np.float32)
    for name, shape in {"first": (6, 8), "<b>$x^$": (8, 8), "last": (8, 3)}.items()
}
WEIGHTS["first"][:, 2] = 0
NARROW = "<b>$x^$"
RECIPE = qjax.Recipe(ranges="minmax", input_ranges={"x": (-1, 3)}, overrides={"<b>*": {"weights": "int2"}})


def network(batch=None):
    builder = Builder()
    x = builder.input("x", (batch, 6))
    for name, weight in WEIGHTS.items():
        clip = None if name == "last" else (0.0, np.inf)
        x = builder.add(Dense(), x, builder.constant(f"{name}.w", weight), name=name, clip=clip)
    return builder.build(x)


def sqnr(exact, noisy):
    return 10 * np.log10(np.square(exact).sum() / np.square(noisy - exact).sum())


@pytest.fixture(scope="module")
def sim():
    return qjax.quantize(network(), RECIPE, X)


@pytest.fixture(scope="module")
def diagnosis(sim):
    """The last batch is short, so its filler must not count."""
    with compilations() as compiled:
        found = qjax.diagnose(sim, iter([X[:24], X[24:]]))
    assert compiled.count("_outputs") == 1
    return found


@pytest.mark.long
def test_tensors_match_numpy(sim, diagnosis):
    exact, simulated = (jax.device_get(model.capture(X)) for model in (network(), sim))
    params, row = sim.qparams[NARROW], diagnosis.tensors.loc[NARROW]
    rounded = np.asarray(sim.qparams[f"{NARROW}.w"].fake_quantize(WEIGHTS[NARROW]))
    assert diagnosis.examples == 40
    assert row["sqnr"] == pytest.approx(sqnr(exact[NARROW], simulated[NARROW]), abs=1e-3)
    local = (simulated["first"] @ WEIGHTS[NARROW]).clip(0)
    assert row["local_sqnr"] == pytest.approx(sqnr(local, simulated[NARROW]), abs=1e-3)
    assert row["codes_used"] == len(np.unique(simulated[NARROW]))
    assert row["clipped"] == pytest.approx((simulated["first"] @ rounded > 255.5 * params.scale).mean())
    assert row["headroom"] == 32 - qjax.lower(sim).plan.accumulator_bits[NARROW]

    weight = diagnosis.tensors.loc[f"{NARROW}.w"]
    assert weight["sqnr"] == pytest.approx(sqnr(WEIGHTS[NARROW], rounded), abs=1e-3)
    assert (weight["codes_used"], weight["codes"]) == (3, 3)
    assert diagnosis.tensors.loc["x", "clipped"] == pytest.approx(((X < -64.5 * 4 / 255) | (X > 3)).mean())


def test_sensitivity_matches_numpy_and_finds_the_narrow_layer(sim, diagnosis):
    first, middle, last = WEIGHTS.values()
    hidden = (X @ first).clip(0) @ np.asarray(sim.qparams[f"{NARROW}.w"].fake_quantize(middle))
    alone, exact = (
        np.asarray(sim.qparams[NARROW].fake_quantize(hidden.clip(0))) @ last,
        np.asarray(network()(X)),
    )
    assert diagnosis.layers.index[0] == NARROW
    assert set(diagnosis.layers.index) == {"x", *WEIGHTS}
    assert diagnosis.layers.loc[NARROW, "sqnr"] == pytest.approx(sqnr(exact, alone), abs=1e-2)
    assert diagnosis.layers.loc[NARROW, "agreement"] == (alone.argmax(1) == exact.argmax(1)).mean()


@pytest.mark.long
def test_widening_gives_overrides_that_do_what_it_says(sim, diagnosis):
    widened, exact = diagnosis.widened, network()(X)
    assert list(widened.index) == [0, 1, 2, 4] and widened.overrides[0] == {}
    assert widened.overrides[1] == {NARROW: {"weights": "int8", "activations": "int16"}}
    assert widened.sqnr[0] == pytest.approx(sqnr(exact, sim(X)), abs=0.1)
    recipe = RECIPE.overridden(widened.overrides[1])
    assert widened.sqnr[1] == pytest.approx(sqnr(exact, qjax.quantize(network(), recipe, X)(X)), abs=1)
    assert widened.sqnr[1] > widened.sqnr[0] + 1


@pytest.mark.parametrize(("target", "widened"), [("litert", 4), ("onnxruntime", 0)])
def test_only_what_the_target_runs_is_widened(target, widened):
    plan = prepare(network(), qjax.Recipe(target=target)).plan
    assert sum(bool(change.fields) for _, change in widening._changes(plan)) == widened


def test_weights_that_were_changed_still_count_as_error(sim, diagnosis):
    """Rounding methods leave weights that lie on the grid."""
    name = f"{NARROW}.w"
    weights = sim.params["weights"] | {name: sim.qparams[name].fake_quantize(WEIGHTS[NARROW])}
    changed = sim.replace(params=sim.params | {"weights": weights})
    found = qjax.diagnose(changed, [X[:24], X[24:]])
    assert found.tensors.loc[name, "sqnr"] == diagnosis.tensors.loc[name, "sqnr"]
    detached = qjax.diagnose(qjax.SimulatedModel(changed.plan, changed.params), [X[:24]], sensitivity=False)
    assert detached.layers.empty
    assert "its own float weights" in detached.warnings[-1]


@pytest.mark.long
def test_a_fixed_batch_of_one_is_mapped():
    sim = qjax.quantize(network(batch=1), qjax.Recipe(activations=None, ranges="static"))
    found = qjax.diagnose(sim, X)
    assert found.tensors.loc["last", "sqnr"] == pytest.approx(sqnr(network()(X), sim(X)), abs=1e-2)


def test_warnings_name_dead_channels_and_unfit_ranges(sim, diagnosis):
    assert diagnosis.tensors.loc["first", "dead_channels"] == 1
    assert any("dead" in text and "'first' (1)" in text for text in diagnosis.warnings)
    assert any("Ranges clip much" in text and "'x' (1" in text for text in diagnosis.warnings)
    assert not any("wider" in text for text in diagnosis.warnings)
    tiny = qjax.diagnose(sim, [X[:24] / 1000], sensitivity=False)
    assert any("wider" in text and "'x'" in text for text in tiny.warnings)
    assert any("stuck on one code" in text and "'first' (7)" in text for text in tiny.warnings)


def concat_of(boxes, **recipe):
    builder = Builder()
    inputs = (builder.input(name, (None, 2)) for name in ("boxes", "scores"))
    model = builder.build(builder.add(Concat(), *inputs, name="head"))
    data = {"boxes": np.float32([boxes]), "scores": np.float32([[0.9, 0.1]])}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", qjax.QjaxWarning)
        sim = qjax.quantize(model, qjax.Recipe(ranges="minmax", **recipe), data)
    return sim, data, [str(warning.message) for warning in caught if warning.category is qjax.QjaxWarning]


def test_a_concat_that_flattens_an_input_is_named():
    sim, data, (message,) = concat_of([640, 320])
    assert not np.any(sim(data)[:, 2:])
    assert "concat 'head' flattens its input 'scores'" in message
    assert concat_of([6, -3])[2] == concat_of([640, 320], activations="int16")[2] == []


def test_data_shows_a_flattened_input_that_its_range_hides():
    sim, data, messages = concat_of([640, 320], input_ranges={"scores": (0, 640)})
    assert messages == []
    found = qjax.diagnose(sim, data, sensitivity=False)
    assert any("concat 'head' flattens its input 'scores'" in text for text in found.warnings)


def test_an_absurd_range_is_named_by_quantize():
    assert "range of 'boxes', -1e+09 to 0, is absurdly wide" in concat_of([-1e9, 0])[2][0]


def test_displays_and_plots_keep_names_as_text(sim, diagnosis):
    for shown in (diagnosis, network(), sim, qjax.lower(sim)):
        assert "&lt;b&gt;$x^$" in shown._repr_html_()
        assert NARROW not in shown._repr_html_()
    assert NARROW in repr(diagnosis)
    errors, histograms = diagnosis.plot_errors(), diagnosis.plot_histograms([NARROW, "last.w"])
    widths = [bar.get_width() for bar in errors.axes[1].patches]
    assert widths == diagnosis.layers.loc[["x", *WEIGHTS], "sqnr"].tolist()
    assert [panel.patches[0].get_data().values.sum() for panel in histograms.axes] == [40 * 8, 8 * 3]
    assert errors._repr_png_().startswith(b"\x89PNG")


def test_bad_arguments_are_named(sim, diagnosis):
    with pytest.raises(qjax.QjaxError, match=r"SimulatedModel from qjax\.quantize, not Model"):
        qjax.diagnose(network(), X)
    with pytest.raises(qjax.QjaxError, match="must have the shape"):
        qjax.diagnose(sim, X[:, :3])
    with pytest.raises(qjax.QjaxError, match="Did you mean 'first'"):
        diagnosis.plot_histograms("frist")


def test_ranges_are_recorded_from_start_to_end():
    recipe = qjax.Recipe(ranges={"learned": {"steps": 8, "start": "minmax"}}, activations="uint4")
    with qjax.record_ranges() as history:
        sim = qjax.quantize(network(), recipe, X)
    rows = history.frame.query("tensor == 'first'")
    assert rows["step"].tolist() == list(range(9))
    assert rows["hi"].iloc[0] == pytest.approx((X @ WEIGHTS["first"]).max())
    assert rows["hi"].iloc[-1] == pytest.approx(float(sim.qparams["first"].range[1]))
    assert rows["hi"].iloc[-1] != rows["hi"].iloc[0]
    assert history.plot("first").axes[0].lines[2].get_ydata().tolist() == rows["hi"].tolist()
    with qjax.record_ranges() as empty, pytest.raises(qjax.QjaxError, match="No training ran"):
        empty.plot()


@pytest.mark.long
def test_a_tied_table_has_one_histogram():
    builder, ids = Builder(), np.arange(8, dtype=np.int32)
    table = builder.constant("table", WEIGHTS["first"])
    x = builder.add(Lookup(), table, builder.input("ids", (None,), "int32"), name="embedding")
    model = builder.build(builder.add(Dense(), x, table, name="head"))
    found = qjax.diagnose(qjax.quantize(model, qjax.Recipe(activations=None)), ids, sensitivity=False)
    assert found.tensors.index.has_duplicates and len(found.plot_histograms().axes) == 1
