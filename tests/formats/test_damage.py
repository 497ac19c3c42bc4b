import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import qjax
from qjax import limits
from tests.formats.mutations import parts, sealed

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests" / "fixtures" / "format-1"


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")
def test_random_damage_gives_an_error_or_the_right_model():
    files = [STORED / f"{name}.safetensors" for name in ("float", "simulated", "int4")]
    command = [sys.executable, "-m", "tests.formats.mutations", "0", "30", *files]
    child = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert child.returncode == 0, child.stderr
    *failures, counts = child.stdout.splitlines()
    assert failures == []
    assert json.loads(counts)["refused"] > 200 and json.loads(counts)["runs"] > 0


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("int4", '"little"', '"big"', "Unknown bit_order 'big'"),
        ("int4", '"reading": "integer"', '"reading": "simulated"', "does not have the keys"),
        ("int4", '"preserve_type": true', '"preserve_type": null', "not a boolean"),
        ("int4", '[0.0, {"float": "inf"}]', "[1.0, 0.0]", "is no range"),
        ("ops-resize", '"sizes": [7, 4]', f'"sizes": [{2**40}, 4]', "limit of 4,294,967,296 values"),
        ("ops-pooling", "[[1, 1], [1, 0]]", f"[[{2**40}, 1], [1, 0]]", "limit of 4,294,967,296 values"),
        ("ops-movement", '[0, 0]], "mode": "reflect"', '[0, 999]], "mode": "reflect"', "limit of 100 times"),
        ("ops-movement", '"shape": [1, 5, 6, 4]', f'"shape": [{2**40}, 1, 5, 6, 4]', "result of .* limit"),
    ],
)
def test_a_description_that_cannot_be_right_is_refused(tmp_path, name, old, new, message):
    description, tensors = parts(STORED / f"{name}.safetensors")
    text = json.dumps(description)
    assert old in text
    (tmp_path / "m.safetensors").write_bytes(sealed(json.loads(text.replace(old, new)), tensors))
    with pytest.raises(qjax.QjaxError, match=message):
        qjax.load(tmp_path / "m.safetensors")


@pytest.mark.parametrize(
    ("ending", "change", "message"),
    [
        ("/table", lambda table: table[:-1], "the constants of .* do not fit"),
        ("scales/x", np.negative, "not a positive float32"),
        ("weights/v", lambda codes: codes.view(np.uint8), "uint8 codes, not int8"),
    ],
)
def test_a_tensor_that_does_not_fit_its_description_is_refused(tmp_path, ending, change, message):
    description, tensors = parts(STORED / "target-generic.safetensors")
    name = next(name for name in tensors if name.endswith(ending))
    (tmp_path / "m.safetensors").write_bytes(
        sealed(description, tensors | {name: np.asarray(change(tensors[name]))})
    )
    with pytest.raises(qjax.QjaxError, match=message):
        qjax.load(tmp_path / "m.safetensors")


def test_a_graph_over_the_limit_is_neither_loaded_nor_saved(tmp_path, monkeypatch):
    model = qjax.load(STORED / "float.safetensors")
    monkeypatch.setattr(limits, "MAX_NODES", len(model.graph.nodes) - 1)
    with pytest.raises(qjax.QjaxError, match="more nodes than the limit"):
        qjax.load(STORED / "float.safetensors")
    with pytest.raises(qjax.QjaxError, match="more nodes than the limit"):
        qjax.save(model, tmp_path / "m.safetensors")
