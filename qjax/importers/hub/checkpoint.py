"""The files of one repository: fetched from the hub when first needed, or read from a folder."""

import json
import os
import re
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qjax.errors import QjaxError
from qjax.files import checked_file
from qjax.graph.deferred import Deferred
from qjax.importers.hub.download import AbsentFileError, Repository
from qjax.importers.hub.tensors import Tensor, read_tensors

PREFIX = "hf:"
_WEIGHTS = "model.safetensors"
_INDEX = f"{_WEIGHTS}.index.json"

Setting = TypeVar("Setting", bool, int, float, str)


class Checkpoint:
    """A config, and weights by the names that the source library gave them."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self.name = os.fspath(source)
        self._repository = self.name.removeprefix(PREFIX).strip()
        folder = Path(self._repository).expanduser()
        if not self._repository:
            raise QjaxError("Name a model after 'hf:', as in hf:timm/resnet18.a1_in1k.")
        is_path = not self.name.startswith(PREFIX) or self._repository.startswith((".", "/", "~"))
        if is_path and not folder.is_dir():
            raise QjaxError(f"The model folder {folder} does not exist. A name on the hub starts with 'hf:'.")
        self._folder = folder if folder.is_dir() else None
        self._taken: set[str] = set()

    def file(self, name: str) -> Path:
        """The local path of one of the repository's files."""
        return checked_file(self._folder / name if self._folder else self._download(name), "model file")

    def has(self, name: str) -> bool:
        if self._folder:
            return (self._folder / name).exists()
        try:
            return self._download(name).exists()
        except AbsentFileError:
            return False

    def optional_json(self, name: str) -> dict[str, Any]:
        return self.json(name) if self.has(name) else {}

    def json(self, name: str) -> dict[str, Any]:
        path = self.file(name)
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise QjaxError(f"{path} is not valid JSON: {error}.") from error
        if not isinstance(content, dict):
            raise QjaxError(f"{path} must hold a JSON object, not {content!r:.40}.")
        return content

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.json("config.json")

    def setting(self, key: str, default: Setting) -> Setting:
        """A value of the config, which must have the type of its default. Numbers must be positive."""
        value = self.config.get(key, default)
        if type(value) is not type(default) or (type(value) in (int, float) and not float(value) > 0):
            raise QjaxError(
                f"{key} in the config of {self.name} must be like {default!r}, not {value!r:.60}."
            )
        return value

    def index(self, key: str, default: int) -> int:
        """A whole number of the config that may be zero."""
        value = self.config.get(key, default)
        return 0 if value == 0 else self.setting(key, default)

    def check_size(self, weight: str, size: int, key: str, stated: Any) -> None:
        """Refuses a weight with an axis of `size` where the config's `key` makes that `stated`."""
        if size != stated:
            raise QjaxError(
                f"The weights of {self.name} do not fit its config: {key} is {stated!r:.40}, "
                f"but {weight!r} has {size}."
            )

    def check_settings(self, **implemented: Any) -> None:
        """Refuses options that change the arithmetic but not the weights."""
        for key, value in implemented.items():
            if (self.config.get(key, value) or None) != (value or None):
                raise QjaxError(
                    f"{self.name} is a variant with {key} = {self.config[key]!r}. Supported: {value!r}."
                )

    def refuse_model_types(self, *others: str) -> None:
        """Refuses the families that compute otherwise from tensors of the same names and shapes."""
        if (name := self.config.get("model_type")) in others:
            raise QjaxError(
                f"{self.name} is a variant with model_type = {name!r}, which computes otherwise than its "
                "architecture. Load an ONNX export of it, or correct model_type in its config.json."
            )

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        """Those of the one file, or else of all the shards that an index lists."""
        self.check_settings(quantization_config=None, transformers_weights=_WEIGHTS)
        if self.has(_WEIGHTS) or not self.has(_INDEX):
            return read_tensors(self.file(_WEIGHTS))
        files = self.json(_INDEX).get("weight_map")
        if not isinstance(files, dict) or not all(map(_is_shard, files.values())):
            raise QjaxError(f"{_INDEX} of {self.name} must map each weight to a .safetensors file beside it.")
        weights: dict[str, Tensor] = {}
        for file in dict.fromkeys(files.values()):
            for name, weight in read_tensors(self.file(file)).items():
                if name not in weights or files.get(name) == file:  # Of two copies, the index names one.
                    weights[name] = weight
        return weights

    def take(self, name: str, rank: int) -> np.ndarray:
        """A weight that the architecture must have."""
        return self._tensor(name, rank).read()

    def take_transposed(self, name: str) -> Deferred:
        """A matrix that stays on disk, as `[in, out]`."""
        tensor, source = self._tensor(name, rank=2), self.name

        def read(columns: slice) -> Array:
            matrix, is_finite = _transposed(tensor.read(columns))
            if not is_finite:
                raise QjaxError(f"Weight {name!r} of {source} holds NaN or infinity.")
            return matrix

        return Deferred(tensor.shape[::-1], read)

    def are_equal(self, first: str, second: str) -> bool:
        a, b = self.weights[first], self.weights[second]
        parts = self.take_transposed(first).parts()
        return a.shape == b.shape and all(np.array_equal(a.read(rows), b.read(rows)) for rows in parts)

    def _tensor(self, name: str, rank: int) -> Tensor:
        if name not in self.weights or len(self.weights[name].shape) != rank:
            raise QjaxError(
                f"The weights of {self.name} do not fit its config: there is no {name!r} with {rank} axes."
            )
        if not jnp.issubdtype(dtype := self.weights[name].dtype, jnp.floating):
            raise QjaxError(f"Weight {name!r} of {self.name} is {dtype}. Give a checkpoint in floats.")
        self._taken.add(name)
        return self.weights[name]

    def check_all_taken(self, ignored_suffixes: tuple[str, ...] = ()) -> None:
        """A weight left over means a variant with more layers, which must not be dropped in silence."""
        left = sorted(n for n in self.weights if n not in self._taken and not n.endswith(ignored_suffixes))
        if left:
            raise QjaxError(
                f"{self.name} is a variant that qjax does not support: its architecture has no place for "
                f"{len(left)} of its weights, such as {left[:3]}."
            )

    def _download(self, name: str) -> Path:
        return Repository(self.name, self._repository).download(name)


@jax.jit
def _transposed(rows: Array) -> tuple[Array, Array]:
    return rows.T.astype(jnp.float32), jnp.isfinite(rows).all()


def _is_shard(name: Any) -> bool:
    return isinstance(name, str) and re.fullmatch(r"[\w.-]+\.safetensors", name) is not None
