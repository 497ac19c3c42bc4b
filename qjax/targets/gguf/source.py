"""What a GGUF file needs of a checkpoint beside its weights. It travels in the metadata of the graph."""

import dataclasses
import json
import zlib
from typing import Any, NamedTuple, TypeVar

from qjax.errors import QjaxError
from qjax.graph.graph import Graph, Node


class DecoderSource(NamedTuple):
    """The config of a decoder.

    Attributes:
        sliding: the fewest tokens that a layer sees, if not all.
        base, stretch, original: those of the rotary embedding, and the window from before its scaling.
        frequencies, factor: what follows from them, as in the op `Rotary`.
        digests: those of the graph as it was loaded.
    """

    model_type: str
    activation: str
    layers: int
    heads: int
    key_heads: int
    head_size: int
    epsilon: float
    experts: int | None
    chosen_experts: int | None
    window: int
    sliding: int | None
    base: float
    stretch: float
    original: int
    frequencies: list[float]
    factor: float
    digests: dict[str, int]


class TokenizerSource(NamedTuple):
    """A tokenizer, or why there is none.

    Attributes:
        saved: its JSON form in the library `tokenizers`.
        special: the ids of "bos", "eos", "unk", "sep" and "pad".
        start, end: the ids that it puts around a text.
        stops: the ids at which generation ends.
        templates: chat templates by name.
    """

    failure: str | None = None
    saved: Any = None
    special: Any = None
    start: Any = None
    end: Any = None
    stops: Any = None
    templates: Any = None


Source = TypeVar("Source", DecoderSource, TokenizerSource)
_KEYS: dict[type, str] = {DecoderSource: "qjax.decoder", TokenizerSource: "qjax.tokenizer"}


def entry(source: DecoderSource | TokenizerSource) -> tuple[str, bytes]:
    return _KEYS[type(source)], zlib.compress(json.dumps(source._asdict(), sort_keys=True).encode(), 1)


def source_of(graph: Graph, kind: type[Source]) -> Source:
    content: Any = dict(graph.interface.metadata if graph.interface else ()).get(_KEYS[kind])
    if content is None:
        raise QjaxError(
            "GGUF holds a Llama, Mistral, Mixtral, Qwen2 or Qwen3 language model that qjax.load read from "
            "the hub or from a folder, and this model is none. Use another target and another format."
        )
    try:
        return kind(**json.loads(zlib.decompress(content)))
    except (TypeError, ValueError, zlib.error) as error:
        raise QjaxError(
            f"The model's metadata {_KEYS[kind]!r} cannot be read. Load the model from its checkpoint again."
        ) from error


def digests(graph: Graph) -> dict[str, int]:
    """For each node, a checksum of its op and of the nodes that feed it. Its weights play no part."""

    def digest(node: Node) -> int:
        op: Any = node.op
        # Without defaults, so that a stored model outlives a new field of an op.
        fields = {
            f.name: value for f in dataclasses.fields(op) if (value := getattr(op, f.name)) != f.default
        }
        feeds = [
            (place, graph.producers[name].name if name in graph.producers else name)
            for place, name in enumerate(node.inputs)
            if not graph.is_constant(name)
        ]
        facts = op.kind, fields, node.clip, feeds, node.output in graph.outputs
        return zlib.crc32(json.dumps(facts, default=str).encode())

    return {node.name: digest(node) for node in graph.live_nodes}
