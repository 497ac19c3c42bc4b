from pathlib import Path

import numpy as np
import pytest

from qjax.data import load
from qjax.errors import QjaxError

INPUTS = {"left": (1, 2, 2), "right": (None, 1)}
FILES = {"a.raw": "1 2 3 4", "b c.raw": "5 6\r\n7 8e0 \r\n", "p.raw": "-1.5", "q.raw": "9", "two.raw": "1 2"}


@pytest.fixture(autouse=True)
def tensor_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("lists").mkdir()
    for name, text in {**FILES, "nan.raw": "1 nan 3 4", "comma.raw": "1,5 2 3 4", "empty.raw": ""}.items():
        Path("lists", name).write_text(text)


def read(text, inputs=INPUTS):
    Path("lists/list.csv").write_bytes(text.encode())
    return next(iter(load("lists/list.csv", inputs=inputs)))


@pytest.mark.parametrize(
    "text",
    [
        "2,0,a.raw\n2,1,p.raw\n10,0,b c.raw\n10,1,q.raw",
        "2;0;a.raw\n2;1;p.raw\n10;0;b c.raw\n10;1;q.raw",
        "2,0,a.raw,\n2,1,p.raw,\n10,0,b c.raw,,\n10,1,q.raw, ",
        '\ufeff10, 1, q.raw \r\n\r\n"2","0","a.raw"\r\n,,\r\n 10 ,0, "b c.raw"\r\n2,1,lists/p.raw\r\n',
    ],
)
def test_rows_of_a_pass_are_merged_in_ascending_order(text):
    np.testing.assert_equal(read(text), {"left": np.arange(1, 9).reshape(2, 2, 2), "right": [[-1.5], [9]]})


def test_working_directory_comes_first():
    Path("p.raw").write_text("7")
    assert read("0,0,p.raw", {"x": (1, 1)})["x"] == 7


@pytest.mark.parametrize(
    ("shape", "expected"), [((None, 2), (2, 2)), ((2, 2), (2, 2)), ((None, None, 2), (1, 2, 2))]
)
def test_batches_and_free_axes(shape, expected):
    assert read("0,0,a.raw", {"x": shape})["x"].shape == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1,0", "expected 3 fields"),
        ("pass,binding,path", "pass id must be a whole number"),
        ("1,-1,a.raw", "binding id must be"),
        ("1,2,a.raw", "no input has the binding id 2"),
        ("1,0,", "path .* is missing"),
        ("0,0,a.raw", "already has input 0, on line 1"),
        ("1,0,a.raw", "no row for input 1"),
        ("1,0,gone.raw\n1,1,p.raw", "gone.raw does not exist"),
        ("1,0,two.raw\n1,1,p.raw", "holds 2 numbers.* needs 4"),
        ("1,0,nan.raw\n1,1,p.raw", "NaN"),
        ("1,0,comma.raw\n1,1,p.raw", "decimal numbers"),
        ("1,0,empty.raw\n1,1,p.raw", "is empty"),
    ],
)
def test_bad_row_is_named(row, message):
    with pytest.raises(QjaxError, match=rf"list\.csv, line 4: .*{message}"):
        read(f"0,0,a.raw\n0,1,p.raw\n\n{row}\n")


@pytest.mark.parametrize(
    ("text", "inputs", "message"),
    [
        ("\n\n", INPUTS, "no rows"),
        ("0,0,a.raw", None, "`inputs`"),
        ("0,0,a.raw", {"x": (None, 3)}, "needs 3 or a multiple"),
        ("0,0,a.raw", {"x": (1, None, None)}, "several free axes"),
        ("0,0,a.raw\n0,1,two.raw", INPUTS, "1 on line 1, 2 on line 2"),
    ],
)
def test_unusable_list(text, inputs, message):
    with pytest.raises(QjaxError, match=message):
        read(text, inputs)
