from pathlib import Path

import numpy as np
import pytest

from qjax.data.source import Source, load
from qjax.errors import QjaxError


@pytest.fixture(autouse=True)
def numbers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez_compressed("d.npz", x=np.arange(70), y=np.arange(70) % 3)


def values(dataset):
    return [int(value) for batch in dataset for value in batch["x"]]


def test_batches_cover_everything_each_time():
    dataset = load("d.npz")
    assert values(dataset) == values(dataset) == list(range(70))
    assert [len(batch["label"]) for batch in dataset.batches(30)] == [30, 30, 10]


def test_parts():
    assert values(load("d.npz", limit=3)) == [0, 1, 2]
    assert values(load("d.npz", offset=5, step=10, limit=3)) == [5, 15, 25]
    assert values(load("d.npz", offset=60, limit=99)[1::4]) == [61, 65, 69]
    assert values(load(Source(path="d.npz", offset=5, limit=9), limit=1)) == [5]


def test_fingerprint_follows_content_and_options_but_not_names():
    options = [{}, {"limit": 5}, {"limit": 5, "offset": 1}, {"step": 2}, {"preprocess": {"scale": 2}}]
    seen = [load("d.npz", **chosen).fingerprint() for chosen in options]
    assert load(Path("d.npz").rename("moved.npz")).fingerprint() == seen[0]
    np.savez("d.npz", x=np.arange(70), y=np.arange(70) % 4)
    assert len({*seen, load("d.npz").fingerprint()}) == 6


def test_source_is_a_string_or_a_record():
    assert Source.model_validate("d.npz") == Source(path=Path("d.npz"))
    source = Source(path="images", classes=["a"], preprocess={"scale": "1/255", "resize": [4, 5]})
    assert Source.model_validate_json(source.model_dump_json()) == source


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("gone.npz", r"gone\.npz does not exist"),
        ("pointer.npz", "Git LFS pointer"),
        ("table.xlsx", r"Give a \.npz"),
        ("digit:test", "Did you mean 'digits:test'"),
        ("fashion-mnist", "fashion-mnist:train"),
        ({"path": "d.npz", "limt": 1}, "Did you mean 'limit'"),
        ({"path": "d.npz", "limit": 0}, "limit: .*greater than 0"),
        ({"path": "d.npz", "offset": 70}, "70 examples.*leaves none"),
        ({"path": "d.npz", "classes": ["a"]}, "`classes` is for folders"),
    ],
)
def test_bad_source(source, message):
    Path("pointer.npz").write_text("version https://git-lfs.github.com/spec/v1\n")
    Path("table.xlsx").write_text("cells")
    with pytest.raises(QjaxError, match=message):
        load(source)
