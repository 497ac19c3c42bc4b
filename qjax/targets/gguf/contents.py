"""What the file of a model holds: the entries of its header, and tensors that are read part by part."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from qjax.errors import QjaxError
from qjax.graph.deferred import Deferred
from qjax.readings.integer import IntegerModel
from qjax.readings.model import Model, stored_constants
from qjax.readings.streamed import of_columns
from qjax.schemes import QuantParams
from qjax.schemes.packed import Packed
from qjax.targets.gguf.decoder import BLOCKS, HEAD, STRETCHES, TABLE, Decoder, Module
from qjax.targets.gguf.vocabulary import vocabulary

PART_VALUES = 2**24
# Marks a file whose blocks all come from our codes.
SIGNATURE = {"general.quantized_by": "qjax"}


class Tensor(NamedTuple):
    """Its rows are the columns of our `weights`, one weight after the other.

    Attributes:
        shape: as NumPy has it, which is the reverse of the file's order.
        head_size: set where llama.cpp turns neighbours, and not the two halves of a head.
    """

    name: str
    type: str
    shape: tuple[int, ...]
    weights: tuple[str, ...]
    head_size: int | None = None

    def in_order(self, rows: np.ndarray) -> np.ndarray:
        """Those of a part, as the file has them."""
        if not self.head_size:
            return rows
        return rows.reshape(-1, 2, self.head_size // 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)


class Part(NamedTuple):
    """Some columns of a weight: codes, or floats where `params` is None. A vector is one row."""

    weight: str
    params: QuantParams | None
    data: np.ndarray


class Contents:
    def __init__(self, model: Any) -> None:
        if not isinstance(model, Model | IntegerModel):
            raise QjaxError(
                "A .gguf file holds the IntegerModel from qjax.lower, or a float Model, "
                f"not a {type(model).__name__}."
            )
        self._model: Any = model
        self._schemes = {} if isinstance(model, Model) else model.plan.schemes
        if isinstance(model, IntegerModel):
            live = [*model.plan.by_token, *(x for x in self._schemes if not model.graph.is_constant(x))]
            if live:
                raise QjaxError(
                    f"GGUF holds weights alone, but the model quantizes activations, as at {live[0]!r}. "
                    "Quantize it with target='gguf'."
                )
        self._decoder = decoder = Decoder(model.graph)
        self._weights = dict(stored_constants(model) if isinstance(model, Model) else model.weights)
        self.architecture, modules = decoder.architecture, decoder.modules
        self.tensors = [tensor for module in modules.values() for tensor in self._tensors(module)]
        if decoder.stretches is not None:
            self._weights[STRETCHES] = decoder.stretches
            self.tensors.append(Tensor(f"{STRETCHES}.weight", "F32", decoder.stretches.shape, (STRETCHES,)))
        entries, self.cautions = vocabulary(model.graph, self.tensors[0].shape[0])
        self.entries = (SIGNATURE if self._schemes else {}) | decoder.settings(self._weights) | entries

    @property
    def main_type(self) -> str:
        """That of most matrices."""
        return Counter(tensor.type for tensor in self.tensors if tensor.shape[1:]).most_common(1)[0][0]

    def _tensors(self, module: Module) -> Iterator[Tensor]:
        decoder, names = self._decoder, module.weights
        kind, shape = module.type_of([self._schemes.get(x) for x in names]), self._weights[names[0]].shape
        if shape[0] % BLOCKS.get(kind, 1):
            raise QjaxError(
                f"{kind.lower()} has blocks of {BLOCKS[kind]}, which do not divide the width {shape[0]} of "
                f"{module.nodes[0].name!r}. Quantize with target='gguf', which finds a type that does."
            )
        is_turned = decoder.architecture == "llama" and module.kind in ("attn_q", "attn_k")
        head_size = decoder.source.head_size if is_turned else None
        if module.name != HEAD or names != decoder.modules[TABLE].weights:
            experts = (len(names),) if module.kind.endswith("_exps") else ()
            yield Tensor(f"{module.name}.weight", kind, (*experts, *shape[::-1]), names, head_size)
        if biases := decoder.biases(module, self._weights):
            yield Tensor(f"{module.name}.bias", "F32", shape[-1:], biases, head_size)

    def parts(self, tensor: Tensor) -> Iterator[Part]:
        for name in tensor.weights:
            weight, params = self._weights[name], self._model._params(name) if name in self._schemes else None
            width, unit = weight.shape[-1], tensor.head_size or 1
            step = max(PART_VALUES // math.prod(weight.shape[:-1]) // unit, 1) * unit
            for columns in (slice(at, at + step) for at in range(0, width, step)):
                data = np.atleast_2d(_columns(weight, columns))
                yield Part(name, params and of_columns(params, columns), data)


def _columns(weight: Any, columns: slice) -> np.ndarray:
    if isinstance(weight, Deferred):
        return np.asarray(weight.read(columns))
    if not isinstance(weight, Packed):
        return np.asarray(weight)[..., columns]
    # Blocks divide the rows, so the codes that share a byte are in one column.
    planes: Any = [np.asarray(plane).reshape(-1, weight.shape[1])[:, columns] for plane in weight.planes]
    shape = weight.shape[0], planes[0].shape[1]
    return np.asarray(Packed(tuple(plane.ravel() for plane in planes), weight.bits, shape, weight.dtype))
