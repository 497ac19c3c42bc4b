"""Whole networks, from floats in to floats out. Inputs are random, since values cost no time."""

import os
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from timing import time_in_turn

import qjax
from contests import Contest, Ratio, peers

RESNET18 = "hf:timm/resnet18.a1_in1k"
DISTILBERT = "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def images(model: qjax.Model, count: int) -> np.ndarray:
    return np.random.default_rng(0).uniform(0, 2, (count, *model.graph.inputs[0].example[1:])).astype("f")


def sentences() -> dict[str, np.ndarray]:
    ids = np.random.default_rng(0).integers(1000, 30000, (8, 128), np.int32)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def lowered(model: qjax.Model, data: Any, **fields: Any) -> qjax.IntegerModel:
    return qjax.lower(qjax.quantize(model, qjax.Recipe(ranges="minmax", **fields), data))


def float_onnx(model: qjax.Model, folder: str) -> Path:
    """The same network, with batch norm folded, for ONNX Runtime's own quantizer."""
    file = Path(folder, "float.onnx")
    qjax.save(lowered(model, None, weights=None, activations=None, target="onnxruntime"), file)
    return file


def resnet18() -> Iterator[Contest]:
    from contests.flax_resnet import qwix_runner

    model = qjax.load(RESNET18)
    x, name = images(model, 16), model.inputs[0]
    integer = lowered(model, x[:2])
    with tempfile.TemporaryDirectory() as folder:
        file = peers.quantize_static(float_onnx(model, folder), [{name: x[:2]}])
        many, one = (peers.onnx_runner(file, {name: x[:size]}) for size in (16, 1))
    x = jnp.asarray(x)
    rivals = {"int8": partial(integer, x), "float": partial(model, x), "ONNX Runtime": many}
    ratios = [
        Ratio("int8", "ONNX Runtime", at_most=1),
        Ratio("float", "int8", at_least=2.5),
        Ratio("Qwix", "int8", at_least=1.8),
        Ratio("float", "ONNX Runtime"),
    ]
    yield Contest("ResNet-18, batch 16", time_in_turn(rivals | {"Qwix": qwix_runner(x)}, 9), ratios)
    seconds = time_in_turn({"int8": partial(integer, x[:1]), "ONNX Runtime": one}, 40)
    yield Contest("ResNet-18, batch 1", seconds, [Ratio("int8", "ONNX Runtime", at_most=1)])


def tiny() -> Iterator[Contest]:
    """MLPerf Tiny's models, beside their official int8 files."""
    folder = Path(os.environ["QJAX_DATA"], "mlperf-tiny")
    for work, floats, official in (
        ("MobileNetV1", "vww_96_float", "vww_96_int8"),
        ("ResNet-8", "pretrainedResnet", "pretrainedResnet_quant"),
    ):
        model = qjax.load(folder / f"{floats}.tflite")
        x = images(model, 100)
        rivals = {
            "int8": partial(lowered(model, x), jnp.asarray(x)),
            "float": partial(model, jnp.asarray(x)),
            "LiteRT": peers.litert_runner(folder / f"{official}.tflite", x),
        }
        ratios = [Ratio("float", "int8", at_least=2), Ratio("int8", "LiteRT", at_most=1.2)]
        yield Contest(f"{work}, batch 100", time_in_turn(rivals), ratios)
    with tempfile.TemporaryDirectory() as scratch:
        qjax.save(lowered(model, x, activations="int16", target="litert"), file := Path(scratch, "m.tflite"))
        rivals = {
            "W8A8": rivals["int8"],
            "W8A16": partial(lowered(model, x, activations="int16"), jnp.asarray(x)),
            "LiteRT W8A16": peers.litert_runner(file, x),
        }
    ratios = [Ratio("W8A16", "W8A8"), Ratio("LiteRT W8A16", "W8A16", at_least=10)]
    yield Contest("ResNet-8 W8A16, batch 100", time_in_turn(rivals, 7), ratios)


def distilbert() -> Iterator[Contest]:
    model, text = qjax.load(DISTILBERT), sentences()
    recipe = qjax.Recipe.preset("transformer-w8a8", ranges="minmax")
    with tempfile.TemporaryDirectory() as folder:
        rivals = {
            "W8A8": partial(qjax.lower(qjax.quantize(model, recipe, text)), text),
            "float": partial(model, text),
            "ONNX Runtime": peers.onnx_runner(peers.quantize_dynamic(float_onnx(model, folder)), text),
        }
    ratios = [Ratio("W8A8", "ONNX Runtime", at_most=1), Ratio("float", "W8A8")]
    yield Contest("DistilBERT, 8 × 128 tokens", time_in_turn(rivals, 7), ratios)


def training() -> Iterator[Contest]:
    """SGD with momentum. The float model has its batch norm folded, as the simulation does."""
    model = qjax.load(RESNET18)
    x, labels, optimizer = jnp.asarray(images(model, 8)), jnp.arange(8), optax.sgd(1e-4, 0.9)
    sim = qjax.quantize(model, qjax.Recipe(ranges="minmax"), np.asarray(x))

    @jax.jit
    def step(reading: Any, state: Any, x: jax.Array) -> tuple[Any, Any]:
        def loss(params: Any) -> jax.Array:
            return optax.softmax_cross_entropy_with_integer_labels(reading.apply(params, x), labels).mean()

        updates, state = optimizer.update(jax.grad(loss)(reading.params), state)
        return optax.apply_updates(reading.params, updates), state

    readings = {"exact simulation": sim, "float": qjax.Model(sim.graph, sim.params["weights"])}
    rivals = {name: partial(step, own, optimizer.init(own.params), x) for name, own in readings.items()}
    ratios = [Ratio("exact simulation", "float", at_most=1.2)]
    yield Contest("training step, ResNet-18, batch 8", time_in_turn(rivals, 7), ratios)
