"""Our own file: one .safetensors for any of the three readings. docs/file-format.md specifies it."""

import hashlib
import itertools
import json
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

import jax
import numpy as np
import safetensors

from qjax.devices import check_devices
from qjax.errors import QjaxError, QjaxWarning, unknown
from qjax.files import atomic_write
from qjax.limits import check_nodes, check_tensor
from qjax.ops.gradients import CustomGradient
from qjax.passes.free_batch import output_axes
from qjax.readings.integer import IntegerModel, pack_weights, parameter_layout
from qjax.readings.layout import laid_out
from qjax.readings.model import Model
from qjax.readings.plan import Plan
from qjax.readings.reading import Reading
from qjax.readings.simulated import SimulatedModel
from qjax.schemes import QuantParams, stored_scales
from qjax.schemes.bitstream import BitOrder, pack, packed_size, unpack
from qjax.storage.consistency import check_model
from qjax.storage.container import Container
from qjax.storage.dequantize import float_model
from qjax.storage.description import describe, from_description
from qjax.storage.own_schemes import with_plain_schemes
from qjax.training.settings import ESTIMATORS, Train

FORMAT = 2

# All the metadata is under one key: safetensors orders several at random, and equal models should give
# equal files.
_KEY = "qjax"
# Each reading, with the other keys of its description.
_READINGS = {"float": {"graph"}, "simulated": {"plan"}, "integer": {"plan", "packed", "bit_order"}}
# What JSON of the wrong structure raises when it is used.
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError)

Arrays = dict[str, np.ndarray]
Groups = dict[str, dict[str, Any]]  # by kind and then by name


def write(model: Reading, path: Path, bit_order: BitOrder = "little") -> None:
    """Saves a model. `bit_order` is that of packed codes: "little" or "mindspore"."""
    _check_bit_order(bit_order)
    if isinstance(model, SimulatedModel | IntegerModel):
        model = with_plain_schemes(model)
    description, groups = _take_apart(_without_code(model), bit_order)
    check_nodes(len(model.graph.nodes))
    specs = {f"{group}/{name}": x for group, arrays in groups.items() for name, x in arrays.items()}
    made = _packed(model, groups, bit_order) if isinstance(model, IntegerModel) else ()

    def metadata(checksum: str) -> dict[str, str]:
        return {_KEY: _json({"format": FORMAT, "sha256": checksum, "model": description})}

    with atomic_write(path) as temporary, temporary.open("w+b") as file:
        container = Container(file, specs, metadata("0" * 64))
        held = ((name, x) for name, x in specs.items() if not isinstance(x, jax.ShapeDtypeStruct))
        for name, array in itertools.chain(held, made):
            container.write(name, np.asarray(array))
        container.write_header(metadata(_checksum(description, specs, container.chunks)))


def read(path: Path, as_float: bool = False) -> Reading:
    """The model in a file, once its checksum has been verified and its parts are known to fit."""
    description, tensors = _verified(path)
    check_devices()  # codes are packed there
    try:
        model = _put_together(description, tensors)
        check_model(model)
        if not model.graph.output_axes:  # as in format 1
            model = model._with_graph(model.graph.replace(output_axes=output_axes(model)))
    except MemoryError:
        raise
    except Exception as error:  # JAX has no one type for an op that cannot take its arguments.
        raise QjaxError(
            f"The model {path} is intact, but describes something that cannot be built "
            f"({_cause(error)}). "
            "If a newer qjax wrote it, upgrade qjax-quant."
        ) from error
    if as_float and not isinstance(model, Model):
        return float_model(model)
    return laid_out(model) if isinstance(model, IntegerModel) else model


def _without_code(model: Reading) -> Reading:
    nodes = model.graph.nodes if isinstance(model, Reading) else ()
    if not (custom := [node for node in nodes if isinstance(node.op, CustomGradient)]):
        return model
    warnings.warn(
        f"A file holds no code, so the custom derivatives at {[node.name for node in custom]!r:.200} are "
        "left out. The model that is loaded gives the same values, but other gradients.",
        QjaxWarning,
        stacklevel=4,
    )
    return model._with_graph(model.graph.replace(n.forward_only() if n in custom else n for n in nodes))


def _with_plain_options(plan: Plan) -> Plan:
    """The plan with its options of training as a mapping, less those that are code."""
    if plan.train is None:
        return plan
    options = plan.train.changed_fields()
    if type(estimator := options.get("estimator")) in ESTIMATORS.values():
        options["estimator"] = {estimator.name: estimator.changed_fields()}
    for name, value in list(options.items()):
        try:
            describe(value)
        except QjaxError:
            del options[name]
            warnings.warn(
                f"A file holds no code, so the recipe's {name} is left out. The model that is loaded gives "
                "the same values, but other gradients.",
                QjaxWarning,
                stacklevel=5,
            )
    return plan.replace(train=options or None)


def _take_apart(model: Reading, bit_order: BitOrder) -> tuple[dict[str, Any], Groups]:
    """The description and the arrays. Of those that `_packed` will make, just the shapes and types."""
    if isinstance(model, Model):
        return {"reading": "float", "graph": describe(model.graph)}, {"weights": model.stored}
    if isinstance(model, SimulatedModel):
        ranges = model.stored["ranges"]
        return {"reading": "simulated", "plan": describe(_with_plain_options(model.plan))}, {
            "weights": model.stored["weights"],
            "scales": {name: params.scale for name, params in ranges.items()},
            "zero_points": {name: params.zero_point for name, params in ranges.items()},
        }
    if not isinstance(model, IntegerModel):
        raise QjaxError(f"save takes a model from qjax and then a path, not a {type(model).__name__}.")
    packed = {
        name: jax.ShapeDtypeStruct((packed_size(codes.size, scheme.bits),), np.uint8)
        for name, codes in model.weights.items()
        if (scheme := model.plan.scheme(name)) and scheme.bits not in (8, 16)
    }
    description: dict[str, Any] = {
        "reading": "integer",
        "plan": describe(model.plan),
        "packed": {name: list(model.weights[name].shape) for name in sorted(packed)},
        "bit_order": bit_order,
    }
    constants = {f"{node}/{key}": x for node, own in model.constants.items() for key, x in own.items()}
    groups: Groups = {"weights": model.weights | packed, "constants": constants}
    for name in sorted(model.scales):
        for kind, spec in parameter_layout(model, name).items():
            groups.setdefault(kind, {})[name] = spec
        if model.graph.is_constant(name) and stored_scales.needs_shape(model.plan.schemes[name]):
            description.setdefault("scale_shapes", {})[name] = list(model.scales[name].shape)
    return description, groups


def _packed(model: IntegerModel, groups: Groups, bit_order: BitOrder) -> Iterator[tuple[str, np.ndarray]]:
    """Narrow codes and the constants' parameters as the file holds them, one tensor's at a time."""
    for name, spec in groups["weights"].items():
        if isinstance(spec, jax.ShapeDtypeStruct) and (scheme := model.plan.scheme(name)):
            yield f"weights/{name}", pack(np.asarray(model.weights[name]), scheme.bits, bit_order)
    for name in filter(model.graph.is_constant, model.scales):
        scheme, zero_point = model.plan.schemes[name], model.zero_points.get(name, 0)
        try:
            arrays = stored_scales.stored(scheme, model.scales[name], zero_point, bit_order)
        except QjaxError as error:
            raise QjaxError(f"Tensor {name!r}: {error}") from None
        yield from ((f"{kind}/{name}", array) for kind, array in arrays.items())


def _put_together(description: dict[str, Any], tensors: Arrays) -> Model | SimulatedModel | IntegerModel:
    groups: Groups = {kind: {} for kind in ("weights", "constants", *stored_scales.KINDS)}
    for key, array in tensors.items():
        group, name = key.split("/", 1)
        groups[group][name] = array
    weights, scales, zero_points = groups["weights"], groups["scales"], groups["zero_points"]
    if description.keys() - {"scale_shapes"} != {"reading", *_READINGS[description["reading"]]}:
        raise ValueError(f"the {description['reading']} reading does not have the keys {list(description)}")
    if description["reading"] == "float":
        return jax.device_put(Model(from_description(description["graph"]), weights))
    plan = from_description(description["plan"])
    if description["reading"] == "simulated":
        plan = plan.replace(train=Train(**plan.train) if plan.train else None)
        ranges = {
            name: QuantParams.tree_unflatten(scheme, (scales[name], zero_points[name]))
            for name, scheme in plan.schemes.items()
        }
        return jax.device_put(SimulatedModel(plan, {"weights": weights, "ranges": ranges}))
    _check_bit_order(description["bit_order"])
    for name, shape in description["packed"].items():
        scheme = plan.scheme(name)
        codes = unpack(weights[name], scheme.bits, math.prod(shape), scheme.dtype, description["bit_order"])
        weights[name] = codes.reshape(shape)
    for name in filter(plan.graph.is_constant, list(scales)):
        shape = tuple(description.get("scale_shapes", {}).get(name, scales[name].shape))
        check_tensor(f"The scale of {name!r}", shape)
        arrays = {kind: groups[kind][name] for kind in stored_scales.KINDS if name in groups[kind]}
        scales[name], zero_point = stored_scales.restored(
            plan.schemes[name], arrays, shape, description["bit_order"]
        )
        zero_points |= {} if zero_point is None else {name: zero_point}
    constants: dict[str, Any] = {node: {} for node in plan.integer_nodes}
    for key, array in groups["constants"].items():
        node, name = key.rsplit("/", 1)
        constants[node][name] = array
    return jax.device_put(IntegerModel(plan, pack_weights(plan, weights), scales, zero_points, constants))


def _verified(path: Path) -> tuple[dict[str, Any], Arrays]:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            header = _header(path, file.metadata() or {})
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        if header["sha256"] != _checksum(header["model"], tensors):
            raise ValueError("its checksum does not match")
    except QjaxError:
        raise
    except (safetensors.SafetensorError, *_MALFORMED) as error:
        raise QjaxError(
            f"The model {path} is truncated or damaged ({_cause(error)}). Copy or save it again."
        ) from error
    return header["model"], tensors


def _header(path: Path, metadata: Mapping[str, str]) -> dict[str, Any]:
    if _KEY not in metadata:
        raise QjaxError(
            f"{path} holds tensors but no graph: qjax.save did not write it. If it is a checkpoint from the "
            "hub, load the folder that holds it and its config.json."
        )
    header = json.loads(metadata[_KEY])
    if header["format"] > FORMAT:
        raise QjaxError(
            f"The model {path} has format {header['format']}, and this qjax reads up to {FORMAT}. "
            "Upgrade qjax-quant."
        )
    if header["format"] not in range(1, FORMAT + 1):
        raise ValueError(f"there is no format {header['format']}")
    return header


def _check_bit_order(bit_order: str) -> None:
    if bit_order not in get_args(BitOrder):
        raise unknown("bit_order", bit_order, get_args(BitOrder))


def _cause(error: Exception) -> str:
    cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error)
    return cause.partition("\n")[0][:300].rstrip(".")


def _json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def _checksum(
    description: dict[str, Any],
    tensors: Mapping[str, Any],
    chunks: Callable[[str], Iterable[bytes]] | None = None,
) -> str:
    """With `chunks` to give each tensor's bytes, only the shapes and types of `tensors` are read."""
    digest = hashlib.sha256(_json(description).encode())
    for name, array in sorted(tensors.items()):
        digest.update(_json([name, array.dtype.name, array.shape]).encode())
        for chunk in chunks(name) if chunks else [array.reshape(-1).view(np.uint8).data]:
            digest.update(chunk)
    return digest.hexdigest()
