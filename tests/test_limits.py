"""What docs/limits.md promises: a small file cannot ask for anything huge, and no file's code is run."""

import io
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from numpy.lib import format as npy
from PIL import EpsImagePlugin

import qjax
from qjax import QjaxError, limits
from qjax.training.checkpoint import Checkpoints, checkpointing
from tests.formats.tflite.files import File, constant, tensor

HUGE = 2**20  # as each of two axes
TOO_LARGE = "limit of 4,294,967,296 values"


def onnx_file(folder, body, shape="2", functions=""):
    header = '<ir_version: 10, opset_import: ["": 19, "own": 1]>'
    text = f"{header} g (float[{shape}] x) => (float y) {{ {body} }} {functions}"
    onnx.save(onnx.parser.parse_model(text), folder / "m.onnx")
    return folder / "m.onnx"


def ints(name, *values):
    return f"{name} = Constant<value_ints = {list(values)}>() "


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("y = Relu(x)", f"{HUGE}, {HUGE}"),
        (ints("s", HUGE, HUGE, 2) + "y = Expand(x, s)", "2"),
        (ints("s", HUGE, HUGE, 2) + "c = ConstantOfShape(s) y = Exp(c)", "2"),
        (ints("s", HUGE, 1) + "c = ConstantOfShape(s) t = Transpose(c) y = Add(c, t)", "2"),
        (f"a = Constant<value_int = 1>() b = Constant<value_int = {HUGE**2}>() y = Range(a, b, a)", "2"),
    ],
    ids=["input", "activation", "constant", "outer sum", "range"],
)
def test_onnx_tensors(tmp_path, body, shape):
    with pytest.raises(QjaxError, match=TOO_LARGE):
        qjax.load(onnx_file(tmp_path, body, shape))


def test_onnx_functions_count_with_their_bodies(tmp_path):
    header = '<domain: "own", opset_import: ["": 19, "own": 1]>'
    doubling = (f"{header} f{n + 1} (x) => (y) {{ t = own.f{n}(x) y = own.f{n}(t) }}" for n in range(40))
    functions = f"{header} f0 (x) => (y) {{ y = Neg(x) }} {' '.join(doubling)}"
    assert qjax.load(onnx_file(tmp_path, "y = own.f1(x)", functions=functions)).outputs == ("y",)
    with pytest.raises(QjaxError, match="more nodes than the limit of 200,000"):
        qjax.load(onnx_file(tmp_path, "y = own.f40(x)", functions=functions))


def test_tflite_tensors_and_nodes(tmp_path, monkeypatch):
    filled, counted = File(tensor((1,))), File(tensor((1,)))
    filled("BROADCAST_TO", filled.inputs[0], [HUGE, HUGE])
    counted("RANGE", *(constant(bound, "int64") for bound in (0, HUGE**2, 1)))
    for file in (filled, counted):
        with pytest.raises(QjaxError, match=TOO_LARGE):
            qjax.load(file.save(tmp_path / "m.tflite"))
    monkeypatch.setattr(limits, "MAX_NODES", 0)
    with pytest.raises(QjaxError, match="more nodes than the limit"):
        qjax.load(tmp_path / "m.tflite")


@pytest.mark.parametrize(
    ("shape", "message"), [((HUGE, HUGE), TOO_LARGE), ((HUGE**2, 0), TOO_LARGE), ((2**30,), "shape needs")]
)
def test_npz_headers_are_checked_before_anything_is_allocated(tmp_path, shape, message):
    header = io.BytesIO()
    npy.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
    with zipfile.ZipFile(tmp_path / "d.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(QjaxError, match=message):
        qjax.data.load(tmp_path / "d.npz")


def test_the_page_has_every_number():
    page = (Path(__file__).parents[1] / "docs" / "limits.md").read_text()
    numbers = {name: value for name, value in vars(limits).items() if name.startswith("MAX_")}
    assert [name for name, value in numbers.items() if f"| {value:,} |" not in page] == []


class Touch:
    """Makes a file when it is unpickled."""

    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return Path.touch, (self.file,)


@pytest.fixture
def trap(tmp_path):
    """An object that the test must never unpickle."""
    trap = Touch(tmp_path / "ran")
    pickle.loads(pickle.dumps(trap))
    trap.file.unlink()
    yield trap
    assert not trap.file.exists()


@pytest.mark.parametrize(
    ("name", "save"), [("d.npy", np.save), ("d.npz", np.savez), ("d.npz", np.savez_compressed)]
)
def test_pickled_arrays_are_refused(tmp_path, trap, name, save):
    save(tmp_path / name, np.array([trap]))
    with pytest.raises(QjaxError, match="pickled"):
        qjax.data.load(tmp_path / name)


@pytest.mark.parametrize("suffix", ["npy", "npz", "pkl", "pt", "safetensors", "onnx", "tflite"])
def test_a_pickle_is_refused_under_any_name(tmp_path, trap, suffix):
    (tmp_path / f"m.{suffix}").write_bytes(pickle.dumps(trap))
    for load in (qjax.load, qjax.data.load):
        with pytest.raises(QjaxError):
            load(tmp_path / f"m.{suffix}")


def test_a_hub_folders_pickles_and_modules_are_left_alone(tmp_path, trap):
    config = {"architectures": ["BertModel"], "auto_map": {"AutoModel": "modeling.Own"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "modeling.py").write_text(f"open({str(trap.file)!r}, 'w')")
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(trap))
    with pytest.raises(QjaxError, match=r"model\.safetensors does not exist"):
        qjax.load(tmp_path)


def test_a_checkpoint_of_pickles_is_discarded(tmp_path, trap, monkeypatch):
    monkeypatch.setattr("qjax.training.checkpoint.INTERVAL_SECONDS", 0)
    folder = tmp_path / "checkpoints"

    def restore():
        with checkpointing(folder):
            done, state = Checkpoints().restore([np.zeros(2, np.float32)])
        return done, state[0].tolist()

    with checkpointing(folder):
        Checkpoints().save_if_due(3, [np.ones(2, np.float32)])
    assert restore() == (3, [1, 1])
    for file in filter(Path.is_file, folder.rglob("*")):
        file.write_bytes(pickle.dumps(trap))
    assert restore() == (0, [0, 0])


def test_postscript_named_as_an_image_does_not_reach_ghostscript(tmp_path, monkeypatch):
    monkeypatch.setattr(EpsImagePlugin, "Ghostscript", lambda *_, **__: pytest.fail("It ran."))
    (tmp_path / "a.png").write_text("%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n%%EndComments\n%%EOF\n")
    with pytest.raises(QjaxError, match=r"Cannot decode the image .*a\.png"):
        qjax.data.load(tmp_path).take([0])
