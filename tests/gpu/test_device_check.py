"""The CPU plays an accelerator, with and without a fault."""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qjax
from qjax import device_check, devices
from qjax.cli import main
from qjax.kernels import conv, fixed_point, wide
from qjax.ops.elementwise import FUNCTIONS
from qjax.schemes import packed, rounding
from qjax.schemes.number_formats import Grid
from qjax.targets.litert import rescalers
from qjax.targets.onnxruntime import float32
from tests.experiment.tiny import classifier, examples, run, write_experiment
from tests.gpu import checks
from tests.loose import loose

PARAMS, X = qjax.QuantParams("uint8", 0.5), np.float32([1, 2])


def all_ones(self, scaled, *_):
    """What ptxas 13.0 made of every code."""
    return jnp.full(scaled.shape, -1, jnp.int32)


@pytest.fixture
def pretend(monkeypatch, without_native_kernels):
    """Makes the CPU a device that has yet to be checked, with faults. The result lists each check."""
    runs, every = [], device_check.all_probes

    def start(*fault, only=""):
        def probes():
            runs.append(only)
            return [probe for probe in every() if only in probe.name]

        monkeypatch.setattr(devices, "accelerators", lambda: tuple(jax.local_devices()))
        monkeypatch.setattr(devices, "_faults", {})
        monkeypatch.setattr(device_check, "all_probes", probes)
        if fault:
            (monkeypatch.setitem if isinstance(fault[0], dict) else monkeypatch.setattr)(*fault)
            jax.clear_caches()
        return runs

    yield start
    jax.clear_caches()


def test_the_cpu_is_never_checked(monkeypatch):
    monkeypatch.setattr(device_check, "all_probes", pytest.fail)
    with jax.default_device(jax.devices("cpu")[0]):
        assert PARAMS.quantize(X).tolist() == [2, 4]


@pytest.mark.long
def test_a_sound_device_is_checked_once_even_under_jit_and_grad(pretend):
    runs = pretend()
    assert jax.jit(jax.grad(lambda x: PARAMS.fake_quantize(x).sum()))(X).tolist() == [1, 1]
    assert PARAMS.quantize(X).tolist() == [2, 4]
    assert len(runs) == 1


@pytest.mark.long
def test_codes_that_are_all_ones_stop_every_use(pretend, tmp_path, capsys):
    model, data = classifier(), examples()
    x, config = data["x"], write_experiment(tmp_path, {"w8a8": {}})
    sim = qjax.quantize(model, qjax.Recipe(ranges="minmax"), data)
    integer, stored = qjax.lower(sim), tmp_path / "integer.safetensors"
    qjax.save(integer, stored)
    runs = pretend(Grid, "encode", all_ones, only="quantizing")
    for use in (
        lambda: jax.jit(PARAMS.quantize)(X),
        lambda: jax.grad(lambda params: sim.apply(params, x).sum())(sim.params),
        lambda: PARAMS.dequantize(np.uint8([1])),
        lambda: qjax.quantize(model, calibration=data),
        lambda: qjax.lower(sim),
        lambda: sim(x),
        lambda: sim.qparams,
        lambda: integer(x),
        lambda: integer.capture(x),
        lambda: integer.run_codes(np.zeros((1, 6), np.uint8)),
        lambda: qjax.load(stored),
        lambda: qjax.evaluate(integer, data),
        lambda: qjax.compare(model, {"w8a8": {}}, calibration=data, evaluation=data),
    ):
        with pytest.raises(qjax.QjaxError, match=r"quantizing to uint8.*--device cpu.*JAX_PLATFORMS=cpu"):
            use()
    assert run(config, "--out", tmp_path / "out") == 2
    with pytest.raises(SystemExit, match="2"):
        main(["quantize", str(tmp_path / "float.safetensors"), "-o", str(tmp_path / "out.safetensors")])
    assert capsys.readouterr().err.count("--device cpu") == 2
    assert not list(tmp_path.glob("out*"))
    assert len(runs) == 1


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("quantizing to int16", (rounding._RULES, "half_even", rounding._RULES["half_away"])),
        ("dequantizing uint8", (Grid, "decode", lambda _, codes: codes.view(jnp.int8).astype(jnp.float32))),
        ("packing int7", (packed, "_fields", lambda bits: [(0, 4), (4, 2)])),
        ("the float32 quotient", (rounding, "to_float32", lambda x: x)),
        ("the float32 multiply-add", (float32, "single", float32.wide)),
        ("the int8 convolution", (conv, "pad_by_rows", lambda x, pads, _: conv.pad_spatial(x, pads, 1))),
        ("int16 dense", (wide, "byte_offset", lambda dtype: 0)),
        ("uint8 dense", (fixed_point, "shift_right", loose(lambda x, shift, _: x >> shift))),
        (
            "int8 conv layer",
            (
                rescalers,
                "multiply",
                lambda x, c: fixed_point.multiply(x, c["multiplier"], c["shift"], "half_up"),
            ),
        ),
        ("a lookup table", (FUNCTIONS, "tanh", lambda x: jnp.tanh(x.astype(jnp.bfloat16)))),
    ],
)
def test_a_broken_primitive_is_named(pretend, name, fault):
    pretend(*fault, only=name)
    with pytest.raises(qjax.QjaxError, match=f"wrong answers for: .*{name}"):
        PARAMS.quantize(X)


def test_a_device_that_cannot_run_the_primitives_is_refused(pretend):
    def refuse(*_):
        raise jax.errors.JaxRuntimeError("UNIMPLEMENTED: no f64")

    pretend(device_check, "program", refuse)
    with pytest.raises(qjax.QjaxError, match=r"no f64.*--device cpu"):
        PARAMS.quantize(X)


SECOND_DEVICE = """
import jax, numpy as np, qjax
from qjax import devices

jax.config.update("jax_num_cpu_devices", 2)
first, second = jax.devices("cpu")
jax.config.update("jax_default_device", first)
devices.accelerators, devices._find_faults = lambda: (second,), lambda device: ["everything"]
params, x = qjax.QuantParams("uint8", 0.5), np.float32([1, 2])
for use in (
    lambda: params.quantize(x),
    lambda: params.quantize(jax.device_put(x, second)),
    lambda: jax.device_put(params, second).quantize(x),
    lambda: jax.jit(params.quantize)(jax.device_put(x, second)),
    lambda: jax.default_device(second)(params.quantize)(x),
    lambda: qjax.data_parallel().__enter__(),
):
    try:
        use()
        print("ran")
    except qjax.QjaxError:
        print("refused")
"""


def python(*arguments):
    root = Path(__file__).parents[2]
    return subprocess.run(
        [sys.executable, *arguments], cwd=root, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


@pytest.mark.long
def test_a_device_that_is_not_the_default_is_checked_when_it_is_used():
    assert python("-c", SECOND_DEVICE).split() == ["ran", *["refused"] * 5]


def test_a_tpu_is_refused_with_the_reason(capsys):
    assert run("digits", "--device", "tpu") == 2
    assert "IEEE float64" in capsys.readouterr().err
    assert not run("--help")
    assert "tpu" not in capsys.readouterr().out.replace("output", "")


@pytest.mark.long
def test_the_gpu_checks_pass_on_a_stand_in():
    assert python("-m", "tests.gpu.checks", "--stand-in", "attention").count("ok  ") == 2 + len(
        checks.FAST_FORMS
    )


@pytest.mark.long
def test_the_gpu_checks_fail_on_a_constant_output(monkeypatch, request):
    request.addfinalizer(jax.clear_caches)
    monkeypatch.setattr(Grid, "encode", all_ones)
    jax.clear_caches()
    cpu = jax.devices("cpu")[0]
    assert "dB from float" in next(checks.failures("generic", cpu, cpu))
