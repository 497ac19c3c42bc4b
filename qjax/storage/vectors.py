"""`save_vectors`: what goes into each layer and what comes out, for the test bench of a circuit."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from qjax.errors import QjaxError
from qjax.files import as_path, atomic_write
from qjax.graph.graph import Node, claim_name
from qjax.graph.interpreter import interpret
from qjax.graph.loops import Handover, Scan, Steps, enclosing_loops
from qjax.graph.op import AccumulatingOp, NormalizingOp, Role, WeightedOp
from qjax.kernels.fixed_point import split_words
from qjax.programs import program
from qjax.readings.encoding import biased_nodes
from qjax.readings.execute import execute_integer
from qjax.readings.integer import IntegerModel
from qjax.readings.reading import Tensors, bind, over_batch
from qjax.schemes import Scheme
from qjax.schemes.rounding import deterministic

_INDEX = "index.json"
_LONGEST_NAME = 64


class _Vector(NamedTuple):
    values: np.ndarray
    bits: int

    @staticmethod
    def of(values: Any, scheme: Scheme | None = None) -> "_Vector":
        """Codes at their scheme's width, and anything else at its type's."""
        values = np.asarray(values)
        if scheme:
            return _Vector(values.astype(scheme.dtype), scheme.bits)
        return _Vector(values, 1 if values.dtype == bool else 8 * values.itemsize)


def save_vectors(model: IntegerModel, path: str | os.PathLike[str], /, *args: Any, **kwargs: Any) -> None:
    """Runs a model once, and writes each layer's inputs, constants, accumulator and output.

    Args:
        model: An integer model of any target.
        path: One that ends in .npz is one file. Any other is a new folder, with a file for Verilog's
            `$readmemh` for each array.
        *args: The inputs by position, as real values.
        **kwargs: The inputs by name.
    """
    if not isinstance(model, IntegerModel):
        raise QjaxError(f"save_vectors takes the IntegerModel from qjax.lower, not a {type(model).__name__}.")
    path = as_path(path, "test vectors")
    is_archive = path.suffix.lower() == ".npz"
    if not is_archive and path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise QjaxError(f"{path} exists already. Name a new or empty folder, or an .npz file.")
    inputs, qparams = bind(model.graph, args, kwargs), model.qparams
    codes = {name: model._encode(name, x) for name, x in inputs.items()}
    tensors, sums = model.weights | model.capture_codes(codes), _accumulators(model, codes)
    loops = enclosing_loops(model.graph.nodes)
    layers, vectors = [], dict[str, _Vector]()
    nodes = [node for node in model.graph.live_nodes if not isinstance(node.op, Steps | Scan)]
    for place, node in enumerate(nodes):
        # The number keeps names apart that differ only in case, or in what is replaced here.
        stem = f"{place:03}_{re.sub(r'[^A-Za-z0-9]+', '_', node.name)[:_LONGEST_NAME]}"
        own = dict(_vectors(model, node, tensors, sums.get(node.output), qparams))
        vectors |= {f"{stem}.{role}": vector for role, vector in own.items()}
        scheme = model.plan.site(node).output
        layers.append(
            {
                "name": node.name,
                "kind": node.op.kind,
                "attributes": vars(node.op),
                "integer": node.name in model.plan.integer_nodes,
                "rounding": scheme and deterministic(scheme.rounding),
                "inputs": node.inputs,
                "output": node.output,
                "loops": len(loops[node.output]),
                "arrays": {role: _entry(f"{stem}.{role}", vector) for role, vector in own.items()},
            }
        )
    index = json.dumps({"target": model.plan.target.name, "layers": layers}, indent=1, default=str)
    if not is_archive:
        _write_folder(path, vectors, index)
        return
    arrays: dict[str, Any] = {key: vector.values for key, vector in vectors.items()}
    with atomic_write(path) as temporary, temporary.open("wb") as stream:
        np.savez_compressed(stream, index=index, **arrays)


@program
def _accumulators(model: IntegerModel, codes: Tensors) -> Tensors:
    """By the name of each node's output, as pairs of int32 words.

    Each such node gets a twin that stops before the rescale, and that a loop records like any other node.
    """
    plan, taken, twins = model.plan, model.graph.names(), dict[str, Node]()
    nodes = []
    for node in model.graph.live_nodes:
        nodes.append(node)
        if node.name in plan.integer_nodes and isinstance(plan.target.form(node.op), AccumulatingOp):
            twins[name := claim_name(f"{node.output}:accumulator", taken)] = node
            nodes.append(node.replace(output=name))

    def run(node: Node, tensors: Mapping[str, Array]) -> Array:
        if node.output not in twins:
            return model.execute_node(node, tensors)
        constants, read = model.constants.get(node.name, {}), dict(tensors)
        with jax.enable_x64(True):
            _, total = execute_integer(plan, twins[node.output], constants, model.zero_points, read)
            assert total is not None
            return split_words(total.astype(np.int64))

    def forward(inputs: Tensors) -> Tensors:
        tensors = interpret(nodes, model.weights | inputs, run)
        return {node.output: tensors[name] for name, node in twins.items()}

    names = [node.output for node in twins.values()]
    return dict(zip(names, over_batch(model.graph, forward, codes, names), strict=True))


def _vectors(
    model: IntegerModel, node: Node, tensors: Tensors, total: Any, qparams: Mapping[str, Any]
) -> Iterator[tuple[str, _Vector]]:
    """Each array of a node, with its role."""
    plan, is_integer = model.plan, node.name in model.plan.integer_nodes
    sum_bits = plan.accumulator_bits.get(node.name)
    biases = {layer.inputs[2] for layer, _ in biased_nodes(plan)}
    operands = node.inputs[:1] if isinstance(node.op, Handover) else node.inputs
    roles = [_role(node, index) for index in range(len(operands))]
    for role, name in (*zip(roles, operands, strict=True), ("output", node.output)):
        if name in biases:
            bias = np.asarray(tensors[name])
            yield role, _sums(_joined(bias) if bias.ndim == 2 else bias, sum_bits)
            continue
        yield role, _Vector.of(tensors[name], scheme := plan.scheme(name))
        if scheme:
            yield f"{role}_scale", _Vector.of(qparams[name].scale)
            yield (
                f"{role}_zero_point",
                _Vector.of(qparams[name].zero_point, None if scheme.offset else scheme),
            )
        view = plan.made_as(name) if role == "output" else plan.read_as(name)
        if is_integer and view and view.table is not None:
            table = _Vector.of(view.table) if role == "output" else _Vector.of(view.table, view.scheme)
            yield f"{role}_table", table
    if total is not None:
        yield "accumulator", _sums(_joined(total), sum_bits)
    constants = dict(model.constants.get(node.name, {}))
    if isinstance(node.op, WeightedOp):  # it belongs to our kernels, and the accumulator includes it
        constants.pop("offset", None)
    if is_integer and (scheme := plan.scheme(node.output)):
        yield "limits", _Vector.of(constants.pop("limits", (scheme.qmin, scheme.qmax)), scheme)
    for role, value in constants.items():
        is_wide = isinstance(node.op, NormalizingOp) and role in ("offset", "epsilon")
        yield role, _Vector.of(_joined(value) if is_wide else value)


def _role(node: Node, index: int) -> str:
    role = node.op.role(index)
    return role.value if role in (Role.WEIGHT, Role.BIAS) else f"input{index}"


def _joined(words: Any) -> np.ndarray:
    return np.ascontiguousarray(words).view(np.int64)[..., 0]


def _sums(values: np.ndarray, proved_bits: int | None) -> _Vector:
    bits = proved_bits or 64
    return _Vector(values.astype(np.int32 if bits <= 32 else np.int64), bits)


def _entry(key: str, vector: _Vector) -> dict[str, Any]:
    values, bits = vector
    kind = {"i": "signed", "f": "float"}.get(values.dtype.kind, "unsigned")
    return {"key": key, "shape": values.shape, "bits": bits, "type": kind}


def _hex(vector: _Vector) -> str:
    """A value on each line, in row-major order: two's complement at its width, or a float's bits."""
    values, bits = vector
    words = values.view(f"u{values.itemsize}") if values.dtype.kind == "f" else values
    mask, digits = 2**bits - 1, -(-bits // 4)
    return "".join(f"{word & mask:0{digits}x}\n" for word in words.ravel().tolist())


def _write_folder(path: Path, vectors: Mapping[str, _Vector], index: str) -> None:
    """The index comes last, so a folder that has one is complete."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        for key, vector in vectors.items():
            (path / f"{key}.hex").write_text(_hex(vector))
        (path / _INDEX).write_text(index)
    except OSError as error:
        raise QjaxError(f"Cannot write {path}: {error.strerror or error}.") from error
