"""Keeps a decoder's config and tokenizer with its graph, for the files that hold them beside the weights."""

import json
import os
from typing import Any

from qjax.errors import QjaxError
from qjax.importers.hub.checkpoint import Checkpoint
from qjax.importers.hub.labels import with_metadata
from qjax.importers.hub.llama import Family, read_layout
from qjax.importers.hub.tokenizer import read_tokenizer
from qjax.readings.model import Model
from qjax.targets.gguf.source import DecoderSource, TokenizerSource, digests, entry

_ROLES = ("bos", "eos", "unk", "sep", "pad")
_TEMPLATE = "chat_template.jinja"
_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt")
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "generation_config.json", _TEMPLATE)


def with_decoder_source(model: Model, family: Family, checkpoint: Checkpoint) -> Model:
    layout = read_layout(family, checkpoint)
    rotation = layout.rotation
    decoder = DecoderSource(
        model_type=family.model_type,
        activation=checkpoint.setting("hidden_act", "silu"),
        layers=len(layout.sliding),
        heads=layout.heads,
        key_heads=layout.key_heads,
        head_size=layout.head_size,
        epsilon=layout.epsilon,
        experts=layout.experts,
        chosen_experts=layout.chosen_experts,
        window=rotation.window,
        sliding=min(filter(None, layout.sliding), default=None),
        base=rotation.base,
        stretch=float(rotation.stretch),
        original=int(rotation.original or rotation.window),
        frequencies=rotation.frequencies.tolist(),
        factor=rotation.factor,
        digests=digests(model.graph),
    )
    return with_metadata(model, entry(decoder), entry(_any_tokenizer(checkpoint)))


def _any_tokenizer(checkpoint: Checkpoint) -> TokenizerSource:
    """The model computes without one. Its files are fetched first, since a failed download is an error."""
    if (vocabulary := next(filter(checkpoint.has, _VOCABULARIES), None)) is None:
        return TokenizerSource(
            failure="Put tokenizer.json beside the model's config.json, and load it again."
        )
    older = () if vocabulary == "tokenizer.json" else ("merges.txt", "added_tokens.json")
    for name in (*_SETTINGS, *older):
        checkpoint.has(name)
    try:
        return _tokenizer(checkpoint)
    except QjaxError as error:
        return TokenizerSource(failure=_without_paths(str(error), checkpoint))


def _without_paths(message: str, checkpoint: Checkpoint) -> str:
    """Equal checkpoints give equal graphs and files, wherever they lie."""
    folder = os.path.normpath(os.path.expanduser(checkpoint.name.removeprefix("hf:")))
    message = message.replace(f"tokenizer of {checkpoint.name}", "checkpoint's tokenizer")
    return message.replace(f"{folder}{os.sep}", "")


def _tokenizer(checkpoint: Checkpoint) -> TokenizerSource:
    tokenizer = read_tokenizer(checkpoint)
    settings = checkpoint.optional_json("tokenizer_config.json")
    named = checkpoint.optional_json("special_tokens_map.json") | {k: v for k, v in settings.items() if v}
    configs = checkpoint.optional_json("generation_config.json"), checkpoint.config

    def ids(role: str) -> list[int]:
        """The tokenizer's own choice, and then those of the configs."""
        token = named.get(f"{role}_token")
        text = token.get("content") if isinstance(token, dict) else token
        found: list[Any] = [tokenizer.compiled.token_to_id(text) if isinstance(text, str) else None]
        for given in (config.get(f"{role}_token_id") for config in configs):
            found += given if isinstance(given, list) else [given]
        return [index for index in found if type(index) is int and index >= 0]

    try:
        saved = json.loads(tokenizer.editable.to_str())
        around, text = (list(encoding.ids) for encoding in tokenizer.encode(["", "a"]))
        first = next(
            (i for i, pair in enumerate(zip(around, text, strict=False)) if len(set(pair)) > 1), None
        )
        start = around[:first]
        templates = _templates(checkpoint, settings)
    except Exception as error:  # The library raises plain exceptions.
        raise QjaxError(f"Cannot read the tokenizer of {checkpoint.name}. {error}") from error
    special = {role: found[0] for role in _ROLES if (found := ids(role))}
    return TokenizerSource(None, saved, special, start, around[len(start) :], ids("eos"), templates)


def _templates(checkpoint: Checkpoint, settings: dict[str, Any]) -> dict[str, str]:
    """As in `transformers`, a file of its own goes before the settings."""
    if checkpoint.has(_TEMPLATE):
        return {"default": checkpoint.file(_TEMPLATE).read_text(encoding="utf-8")}
    given = settings.get("chat_template") or []
    listed = [{"name": "default", "template": given}] if isinstance(given, str) else given
    if not all(isinstance(x, dict) and type(x.get("name")) is type(x.get("template")) is str for x in listed):
        raise QjaxError("Its chat_template must be a text, or a list of names with templates.")
    return {choice["name"]: choice["template"] for choice in listed}
