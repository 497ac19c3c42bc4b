"""A tiny experiment on disk, shared by the tests of metrics, of comparisons and of `qjax run`."""

import json

import numpy as np

import qjax
from qjax.cli import main
from qjax.importers.builder import Builder
from qjax.ops.dense import Dense


def classifier(seed=0):
    rng, graph = np.random.default_rng(seed), Builder()
    x = graph.input("x", (None, 6))
    return graph.build(graph.add(Dense(), x, graph.constant("w", rng.normal(size=(6, 8)))))


def examples(count=150, seed=1):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, 6)).astype(np.float32)
    scores = x @ np.asarray(classifier().params["w"]) + rng.normal(size=(count, 8))
    return {"x": x, "label": scores.argmax(-1)}


def write_experiment(folder, recipes, **keys):
    qjax.save(classifier(), folder / "float.safetensors")
    np.savez(folder / "data.npz", **examples())
    data = {"calibration": "data.npz", "evaluation": "data.npz"}
    file = folder / "experiment.yaml"
    file.write_text(json.dumps({"model": "float.safetensors", "data": data, "recipes": recipes} | keys))
    return file


def run(*arguments):
    """The exit status of `qjax run`, in this process."""
    try:
        main(["run", *map(str, arguments)])
    except SystemExit as stop:
        return stop.code


def rows(out):
    return json.loads((out / "results.json").read_text())["rows"]


def untimed(out):
    return [row | {"seconds": None} for row in rows(out)]
