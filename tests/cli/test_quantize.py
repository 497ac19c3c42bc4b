"""`qjax quantize` and `qjax inspect`."""

from pathlib import Path

import numpy as np
import pytest

import qjax
from qjax.cli import main
from qjax.importers.builder import Builder
from qjax.ops.dense import Dense
from qjax.ops.softmax import Softmax

NAME = "[bold]fc\x1b[2J" + "x" * 90


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    builder = Builder()
    weight = builder.constant("w", np.arange(8.0).reshape(2, 4))
    logits = builder.add(Dense(), builder.input("x", (None, 2)), weight, name=NAME)
    qjax.save(builder.build(builder.add(Softmax(), logits)), tmp_path / "float.safetensors")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "cache"))
    for index, text in enumerate(["-1 2", "0.5 4"]):
        (tmp_path / f"{index}.raw").write_text(text)
    (tmp_path / "list.csv").write_text("0, 0, 0.raw\n1, 0, 1.raw\n")
    (tmp_path / "bad.csv").write_text("0, 0, 0.raw\n1, 0\n")

    def run(line):
        with pytest.raises(SystemExit) as stopped:
            main(line.split())
        return stopped.value.code, "".join(capsys.readouterr())

    return run


QUANTIZE = "quantize float.safetensors -o out.safetensors"


@pytest.mark.long
def test_static_ranges_then_refinement_from_a_list(command):
    code, printed = command(f"{QUANTIZE} --preset armnn")
    assert code == 0 and "default (-15.0, 15.0)" in printed
    refine = f"{QUANTIZE} --preset armnn --calibration list.csv --no-preserve-type"
    code, printed = command(refine)
    assert code == 2 and "--force" in printed
    assert qjax.load("out.safetensors").qparams["x"].scale == np.float32(30 / 255)
    assert command(f"{refine} --force")[0] == 0
    integer = qjax.load("out.safetensors")
    assert integer.qparams["x"].scale == np.float32(5 / 255) and not integer.plan.preserve_type


@pytest.mark.long
@pytest.mark.parametrize("suffix", [".safetensors", ".onnx", ".tflite"])
def test_no_data_is_needed_for_any_format(command, suffix):
    assert command(f"quantize float.safetensors -o new/out{suffix} --input-range -1,4")[0] == 0
    integer = qjax.load(f"new/out{suffix}")
    assert integer.qparams[integer.inputs[0]].scale == np.float32(5 / 255)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--activations QSymm16", "Did you mean 'QSymmS16'"),
        ("--preset arm", "Did you mean 'armnn'"),
        ("--input-range 3", "LO,HI"),
        ("--input-range 3,1", "minimum first"),
        ("--input-range y=0,1", "Unknown input"),
        ("--preset mindspore", "--calibration"),
        ("--ranges static --calibration list.csv", "reads no data"),
        ("--calibration bad.csv", "line 2"),
        ("--bit-order big", "mindspore"),
        ("-o out.h5", ".safetensors"),
        ("-o list.csv/out.onnx", "not a folder"),
    ],
)
def test_bad_flags_are_named(command, tmp_path, flags, message):
    code, printed = command(f"{QUANTIZE} {flags}")
    assert code == 2 and message in printed
    assert not list(tmp_path.glob("out*"))


def test_inspect_takes_every_reading(command):
    recipe = qjax.Recipe.preset("armnn", input_ranges={"x": (0, 255)}, select={"skip": "softmax"})
    sim = qjax.quantize(qjax.load("float.safetensors"), recipe)
    qjax.save(sim, "sim.safetensors")
    qjax.save(qjax.lower(sim), "integer.safetensors")
    for reading, size in (("float", "32"), ("sim", "32"), ("integer", "8")):
        code, printed = command(f"inspect {reading}.safetensors")
        assert code == 0 and NAME.replace("\x1b", "\\x1b") in printed and "\x1b" not in printed
        _, _, x, _, weight, softmax, _, *costs = (" ".join(line.split()) for line in printed.splitlines())
        assert costs == [
            f"file size: {Path(f'{reading}.safetensors').stat().st_size:,} bytes",
            "peak activation memory: 32 bytes for one example",
            "multiply-adds: 8 for one example",
        ]
        assert weight.endswith(f"2x4 {size}")
        if reading != "float":
            assert x == "x input uint8/tensor/half_away [0, 255] 1 0 2"
            assert softmax.endswith("skipped: softmax is in select.skip")


@pytest.mark.long
def test_ranges_kinds_and_any_other_field_can_be_given(command):
    flags = "--calibration list.csv --tensor-range x=-4,4 --output-kind probabilities"
    assert command(f"{QUANTIZE} {flags} --set overrides.*.weights=int4")[0] == 0
    integer = qjax.load("out.safetensors")
    assert integer.qparams["x"].scale == np.float32(8 / 255) and integer.qparams["w"].scheme.bits == 4
    assert integer.graph.output_kinds == ("probabilities",)
    again = "quantize out.safetensors -o again.safetensors --calibration list.csv"
    assert "--as-float" in command(again)[1] and command(f"{again} --as-float")[0] == 0


def test_shapes_and_constants(command):
    builder = Builder()
    x, weight = builder.input("x", (None, None, 2)), builder.input("w", (2, 4))
    qjax.save(builder.build(builder.add(Dense(), x, weight)), "float.safetensors")
    assert "7x4" in command("inspect float.safetensors --shape x=?x7x2")[1]
    assert command(f"{QUANTIZE} --preset armnn --shape x=1x7x2 --constant w=[[1,2,3,4],[5,6,7,8]]")[0] == 0
    assert qjax.load("out.safetensors").graph.input_shapes == {"x": (1, 7, 2)}
    for flags, message in {
        "--shape 1x7x2": "name first",
        "--shape x=1,7,2": "1x3x48x192",
        "--shape x=1x7x3": "cannot take",
        "--shape x=1x7x2 --shape x=1x7x2": "twice",
        "--constant w=one": "a number",
    }.items():
        code, printed = command(f"inspect float.safetensors {flags}")
        assert code == 2 and message in printed
