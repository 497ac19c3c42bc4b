"""Whole models use the native kernels under JAX's transformations, and give what they give without them."""

import os
import shutil
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

import jax
import numpy as np
import pytest

import qjax
from qjax.importers.builder import Builder
from qjax.native import call, library
from qjax.ops.dense import Dense
from qjax.ops.lookup import Lookup
from qjax.ops.movement import Embedding, Transpose
from qjax.readings.integer import IntegerModel
from tests.conftest import skip_outside_ci
from tests.formats.tflite import cases


@pytest.fixture(autouse=True, scope="module")
def native():
    if library.kernels().path is None:
        skip_outside_ci(f"needs the native kernels, but {library.kernels().reason}")


@contextmanager
def only_xla():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(call, "kernels", lambda: library.Kernels(None))
        yield


def kernel_calls(function, *arguments):
    return jax.jit(function).lower(*arguments).as_text().count(f"@{library.kernels().target}")


def outputs(model, x):
    """Not through the model's own `jit`, which would remember the kernels."""
    tensors = model.forward(x)
    return [tensors[name] for name in model.outputs]


def assert_same(ours, theirs):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), ours, theirs)


@pytest.fixture(scope="module")
def sim():
    return qjax.quantize(cases.build(cases.convolutions), qjax.Recipe(ranges="minmax"), cases.inputs(0))


@pytest.mark.long
def test_layers_run_natively_and_exports_hold_no_kernel(sim):
    model, x = qjax.lower(sim), cases.inputs(1, spread=1.5)
    assert kernel_calls(outputs, model, x) == 3  # two of the five have too few outputs in a group
    exported = jax.export.export(jax.jit(lambda x: outputs(model, x)))(x)
    assert "qjax_" not in exported.mlir_module().replace("qjax_kernel", "")
    assert_same(list(model(x)), exported.call(x))


def test_vmap_over_inputs_is_one_call_and_over_weights_is_right(sim):
    model, x = qjax.lower(sim), cases.inputs(1, (3, 2, *cases.SHAPE))
    mapped = jax.vmap(outputs, (None, 1))
    assert kernel_calls(mapped, model, x) == 3
    alone = [model({name: values[:, i] for name, values in x.items()}) for i in (0, 1)]
    assert_same(jax.jit(mapped)(model, x), [np.stack(pair) for pair in zip(*alone, strict=True)])
    twins = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), model)
    assert_same(jax.jit(jax.vmap(outputs, (0, 1)))(twins, x), jax.jit(mapped)(model, x))


@pytest.mark.long
def test_the_simulation_has_the_same_values_and_gradients(sim):
    x = cases.inputs(1)

    def step():
        return jax.value_and_grad(lambda sim: (outputs(sim, x)[0] ** 2).sum())

    assert kernel_calls(step(), sim) == 1
    with only_xla():
        assert kernel_calls(step(), sim) == 0
        loss, gradients = jax.jit(step())(sim)
    ours = jax.jit(step())(sim)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4), ours, (loss, gradients))
    assert np.any(gradients.params["weights"]["weight"])


@pytest.mark.parametrize("weights", ["q4_0", "uint4/group64"])
def test_decoding_reads_codes_and_is_the_float_product(weights):
    builder, rng = Builder(), np.random.default_rng(0)
    table = builder.constant("table", rng.normal(size=(300, 128)))
    x = builder.add(Embedding(), table, builder.input("ids", (None,), "int32"), name="embedding")
    y = builder.add(Dense(), x, builder.add(Transpose((1, 0)), table), builder.constant("bias", np.ones(300)))
    recipe = qjax.Recipe(weights=weights, activations=None, overrides={"embedding": {"weights": weights}})
    sim, ids = qjax.quantize(builder.build(y), recipe, np.int32([1, 2])), np.int32([299, 0, 7, 8, 9])
    model: IntegerModel = qjax.lower(sim)
    assert isinstance(model.graph.live_nodes[0].op, Lookup)
    assert [kernel_calls(outputs, model, {"ids": ids[:count]}) for count in (2, 5)] == [1, 0]
    with only_xla():
        assert_same(jax.jit(lambda x: outputs(model, x))({"ids": ids[:2]}), [few := model(ids[:2])])
    assert_same(few, sim(ids[:2]))
    weight = np.asarray(model.real_values(model.weights)[model.graph.live_nodes[0].inputs[0]], np.float64)
    np.testing.assert_allclose(few, weight.T[ids[:2]] @ weight + 1, atol=1e-4)


def run(*arguments, **environment):
    done = subprocess.run([sys.executable, *arguments], env=os.environ | environment, capture_output=True)
    return " ".join((done.stdout + done.stderr).decode().split())


@pytest.mark.long
def test_each_device_computes_its_own_rows():
    script = """
        import jax, numpy as np, qjax
        from jax.sharding import Mesh, NamedSharding, PartitionSpec
        from tests.formats.tflite import cases
        graph, x = cases.build(lambda g: [next(cases.convolutions(g))]), cases.inputs(0)
        model = qjax.lower(qjax.quantize(graph, qjax.Recipe(ranges="minmax"), x))
        split = jax.device_put(x, NamedSharding(Mesh(np.array(jax.devices()), "d"), PartitionSpec("d")))
        text = jax.jit(lambda x: model(x)).lower(split).compile().as_text()
        print("qjax_" in text, "all-gather" in text, np.array_equal(model(split), model(x)))
    """
    assert run("-c", textwrap.dedent(script), JAX_NUM_CPU_DEVICES="2") == "True False True"


@pytest.mark.long
def test_the_command_says_which_kernels_are_in_use():
    command = "-m", "qjax.cli", "kernels"
    assert f"native ({library.kernels().path})" in run(*command)
    assert "XLA. There are no native ones, since QJAX_KERNELS is xla" in run(*command, QJAX_KERNELS="xla")
    assert "Did you mean 'avx2'" in run(*command, QJAX_KERNELS="avx")


def test_a_library_that_was_cut_short_is_built_again(monkeypatch, tmp_path):
    paths = library.processor_paths()
    monkeypatch.setattr(library, "SOURCE", shutil.copytree(library.SOURCE, tmp_path / "source"))
    (tmp_path / "__pycache__").mkdir()
    for built in Path(library.__file__).parent.glob("__pycache__/processor-*.so"):
        (tmp_path / "__pycache__" / built.name).write_bytes(built.read_bytes()[:1000])
    assert library.processor_paths() == paths
    assert max(file.stat().st_size for file in tmp_path.glob("*/*.so")) > 1000


def test_without_a_compiler_there_is_xla_and_a_broken_one_is_reported(monkeypatch):
    monkeypatch.setattr(library, "_digest", lambda: "never built")
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "need a C++ compiler" in library.kernels.__wrapped__().reason
    monkeypatch.setenv("CXX", "false")
    with pytest.warns(qjax.QjaxWarning, match="did not compile"):
        assert library.kernels.__wrapped__().path is None
