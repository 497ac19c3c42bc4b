"""The programs that a GPU gets, read and run on the CPU."""

import ast
import re
from collections import defaultdict
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qjax
from qjax import device_check
from qjax.experiment.compare import Comparison
from qjax.graph.deferred import Deferred, loaded
from qjax.graph.graph import Graph, Input, Node
from qjax.kernels.conv import conv_float
from qjax.ops.conv import Conv
from qjax.ops.pooling import MaxPool
from qjax.pipeline import prepare
from qjax.readings.model import stored_constants
from qjax.schemes.params import encode
from tests.experiment.tiny import run, write_experiment
from tests.gpu.checks import identical, network
from tests.gpu.programs import for_cuda, lost_roundings

PROBES = device_check.all_probes()
PRODUCTS = re.compile(
    r"(jnp|lax|jax\..*)\.(\w*dot(_general)?|matmul|einsum|inner|conv(olve|_\w+)?|correlate)"
)


def simulated(name, **fields):
    """With any ranges, since it is only traced."""
    model, x = network(name)
    task = prepare(model, qjax.Recipe(**fields))
    return task.simulate(dict.fromkeys(task.activations, (-1.0, 1.0))), x


@pytest.mark.long
def test_the_cuda_forms_give_the_known_answers():
    arguments = [probe.arguments for probe in PROBES]
    exported = for_cuda(
        lambda *flat: device_check.program(PROBES)(jax.tree.unflatten(jax.tree.structure(arguments), flat)),
        *jax.tree.leaves(arguments),
    )
    for probe, result in zip(PROBES, exported.call(*jax.tree.leaves(arguments)), strict=True):
        np.testing.assert_allclose(np.float64(result), probe.answer, 0, probe.tolerance, err_msg=probe.name)


@pytest.mark.parametrize(
    "probe",
    [p for p in PROBES if re.match("quantizing to u?int\\d+$|the int8", p.name)],
    ids=lambda p: p.name,
)
def test_only_the_cpu_reads_a_floats_bits_and_fences_loops(probe):
    tricks = "bitcast_convert|optimization_barrier|stablehlo.convolution"
    assert not re.search(tricks, for_cuda(probe.function, *probe.arguments).mlir_module())
    on_cpu = jax.export.export(jax.jit(probe.function), platforms=["cpu"])(*probe.arguments).mlir_module()
    assert bool(re.search(tricks, on_cpu)) == ("matrix" not in probe.name)


@pytest.mark.parametrize(("shape", "groups"), [((3, 3, 3, 8), 1), ((3, 3, 1, 3), 3)])
def test_a_float_convolution_and_its_gradient_are_xlas_own(shape, groups):
    def loss(x, w):
        options = {"strides": (2, 2), "dilation": (1, 1), "padding": [(1, 1)] * 2}
        return jnp.square(conv_float(x, w, groups=groups, **options)).sum()

    text = for_cuda(jax.grad(loss, (0, 1)), np.ones((2, 8, 8, 3), "f"), np.ones(shape, "f")).mlir_module()
    assert text.count("stablehlo.convolution") == 3
    assert not re.search("stablehlo.(pad|optimization_barrier)", text)


@pytest.mark.long
def test_no_rounding_to_float32_is_a_cast_that_a_gpu_would_drop():
    def there_and_back(x):
        with jax.enable_x64(True):
            return (x.astype(jnp.float64) / 3).astype(jnp.float32)[None].astype(jnp.float64).astype(jnp.int32)

    assert lost_roundings(there_and_back, np.float32(1))
    assert not lost_roundings(device_check.program(PROBES), [probe.arguments for probe in PROBES])
    assert not lost_roundings(lambda sim, x: sim(x), *simulated("attention", weights="int4/group16"))
    assert not lost_roundings(lambda x: encode(qjax.Scheme().params(x.min(), x.max()), x), np.ones(3, "f"))


def precisions(function, *args):
    """Those that the products ask for, by the type of their result."""
    text, found = for_cuda(function, *args).mlir_module(), defaultdict(set)
    for line, dtype in re.findall(r"(stablehlo.(?:dot_general|convolution).*-> tensor<[\dx]*(\w+)>)", text):
        found[dtype].add(match[0] if (match := re.search("HIGHEST|HIGH|bf16", line)) else "DEFAULT")
    return found


@pytest.mark.long
def test_a_chosen_precision_reaches_the_float_model_and_the_backward_pass():
    (model, x), (sim, _) = network("convolutional"), simulated("convolutional")
    with jax.default_matmul_precision("tensorfloat32"):
        assert precisions(lambda x: model(x), x)["f32"] == {"HIGH"}
        step = jax.grad(lambda params: sim.apply(params, x).sum())
        assert precisions(step, sim.params) == {"f32": {"HIGH"}, "i32": {"DEFAULT"}}


@pytest.mark.long
def test_bfloat16_reaches_convolutions_and_the_gradients_of_float_nodes_but_not_their_values():
    (model, x), (sim, _) = network("convolutional"), simulated("convolutional", activations=None)
    values = sim(x)
    with jax.default_matmul_precision("BF16_BF16_F32"):
        assert precisions(lambda x: model(x), x) == {"bf16": {"bf16"}, "f32": {"bf16"}}
        assert identical(sim(x), values)
        gradient = for_cuda(jax.grad(lambda x: sim(x).sum()), x).mlir_module()
    assert re.search(r"stablehlo.convolution.*-> tensor<32x8x8x3xbf16>", gradient)


def test_a_chosen_precision_changes_no_weight_that_is_a_product():
    """Of all products, the CPU rounds only a convolution's operands to bfloat16."""
    graph = Graph((Input("x", (), ()),), (Node("merge", Conv(), ("a", "b"), "w"),), ("w",))
    arrays = dict(zip("ab", np.random.default_rng(0).normal(size=(2, 2, 2, 2, 2)).astype("f"), strict=True))
    deferred = {name: Deferred(w.shape, lambda at, w=w: w[..., at]) for name, w in arrays.items()}
    expected = stored_constants(qjax.Model(graph, arrays))["w"]
    with jax.default_matmul_precision("BF16_BF16_F32"):
        for weights in (arrays, deferred):
            assert identical(loaded(stored_constants(qjax.Model(graph, weights))["w"]), expected)


@pytest.mark.long
@pytest.mark.parametrize("fields", [{}, {"activations": None}, {"activations": "int8/group16"}], ids=str)
def test_a_chosen_precision_changes_no_quantized_value(fields):
    sim, x = simulated("attention", **fields)
    with jax.default_matmul_precision("BF16_BF16_F32"):
        found = precisions(lambda x: sim(x), x)
    assert found["f32"] <= {"HIGHEST"} and found["i32"] <= {"DEFAULT"}


def test_a_gpu_pools_codes_without_the_cpus_copies():
    pool = MaxPool((3, 3), (2, 2), "SAME").apply
    assert "optimization_barrier" not in for_cuda(pool, np.ones((2, 8, 8, 4), np.uint8)).mlir_module()


@pytest.mark.long
@pytest.mark.parametrize("name", ["convolutional", "attention"])
def test_every_float_product_of_a_training_step_is_at_full_precision(name):
    sim, x = simulated(name)
    text = for_cuda(jax.grad(lambda params: sim.apply(params, x).sum()), sim.params).mlir_module()
    products = re.findall(r"stablehlo.(?:dot_general|convolution).*-> tensor<[\dx]*f32>", text)
    assert products
    assert all("HIGHEST" in product for product in products)


def imprecise_products(source):
    """JAX's products without a `precision`, and `@` in any function that uses `jnp` or `lax`."""
    found = set()
    for function in (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef)):
        nodes = list(ast.walk(function))
        uses_jax = any(isinstance(node, ast.Name) and node.id in ("jnp", "lax") for node in nodes)
        for node in nodes if uses_jax else ():
            is_product = isinstance(node, ast.Call) and PRODUCTS.fullmatch(ast.unparse(node.func))
            is_operator = isinstance(getattr(node, "op", None), ast.MatMult)
            if is_operator or (is_product and "precision" not in [keyword.arg for keyword in node.keywords]):
                found.add(node.lineno)
    return sorted(found)


@pytest.mark.long
def test_no_float_product_in_the_source_leaves_its_precision_to_the_device():
    assert imprecise_products("def f(a):\n jnp.abs(a) @ a\n jnp.dot(a, a)\n jnp.dot(a, a, precision=p)") == [
        2,
        3,
    ]
    files = Path(qjax.__file__).parent.rglob("*.py")
    assert {
        str(file): lines for file in files if (lines := imprecise_products(file.read_text("utf-8")))
    } == {}


@pytest.mark.long
def test_a_config_s_precision_holds_for_its_run_and_is_not_resumed_at_another(tmp_path, monkeypatch):
    seen, compute = [], Comparison.run

    def noting(*arguments):
        seen.append(jax.config.jax_default_matmul_precision)
        return compute(*arguments)

    monkeypatch.setattr(Comparison, "run", noting)
    monkeypatch.setattr(qjax.Report, "write_html", lambda self, path: path.write_text(""))
    config = write_experiment(tmp_path, {"w8a8": {"ranges": "minmax"}})
    for overrides in (["precision=bfloat16"], ["precision=bfloat16"], []):
        assert run(config, *overrides, "--out", tmp_path / "out") == 0
    assert seen == ["BF16_BF16_F32", None]
    assert run(config, "precision=half", "--dry-run") == 2
