"""Pretrained models from the Hugging Face hub, or from a folder laid out like one of its repositories."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, get_args

from qjax.errors import QjaxError
from qjax.graph.deferred import any_deferred
from qjax.importers.canonical import canonicalize
from qjax.importers.hub import bert, gpt2, llama, resnet, timm, vit
from qjax.importers.hub.checkpoint import Checkpoint
from qjax.importers.hub.decoder_source import with_decoder_source
from qjax.importers.hub.labels import read_labels, with_labels
from qjax.readings.model import Model

__all__ = ["preprocessing", "read"]


class Architecture(NamedTuple):
    build: Callable[[Checkpoint], Model]
    preprocessing: Callable[[Checkpoint], dict[str, Any]] = lambda _: {}
    family: llama.Family | None = None


# By the config's "architecture" (timm), or the first of its "architectures" (transformers).
ARCHITECTURES = {
    **{
        name: Architecture(partial(resnet.build, layout), timm.preprocessing)
        for name, layout in resnet.LAYOUTS.items()
    },
    **{
        f"{name}{head}": Architecture(partial(bert.build, family, head))
        for name, family in bert.FAMILIES.items()
        for head in get_args(bert.Head)
    },
    **{f"GPT2{head}": Architecture(partial(gpt2.build, head)) for head in get_args(gpt2.Head)},
    **{
        f"{name}{head}": Architecture(partial(llama.build, family, head), family=family)
        for name, family in llama.FAMILIES.items()
        for head in get_args(llama.Head)
    },
    **{
        f"ViT{head}": Architecture(partial(vit.build, head), vit.preprocessing) for head in get_args(vit.Head)
    },
}


def read(source: str | os.PathLike[str]) -> Model:
    """The float model of "hf:owner/name[@revision]", or of a folder with config.json and its safetensors."""
    checkpoint = Checkpoint(source)
    model = _architecture(checkpoint).build(checkpoint)
    # The decoders are written in whole ops, and looking for patterns would load their weights.
    model = model if any_deferred(model.stored) else canonicalize(model, keep_layout=True)
    if family := _architecture(checkpoint).family:
        model = with_decoder_source(model, family, checkpoint)
    return with_labels(model, read_labels(checkpoint))


def preprocessing(source: str | os.PathLike[str]) -> dict[str, Any]:
    """The fields of `Preprocess` that the model's config asks for, for images from 0 to 255."""
    checkpoint = Checkpoint(source)
    return _architecture(checkpoint).preprocessing(checkpoint)


def _architecture(checkpoint: Checkpoint) -> Architecture:
    config = checkpoint.config
    name = config.get("architecture") or config.get("architectures") or config.get("model_type")
    name = str(name[0] if isinstance(name, list) else name)
    if name not in ARCHITECTURES:
        raise QjaxError(
            f"The model {checkpoint.name} has the architecture {name!r}. "
            f"Supported: {', '.join(ARCHITECTURES)}. "
            "For another, load an ONNX export of it, or trace a JAX version with qjax.trace."
        )
    return ARCHITECTURES[name]
