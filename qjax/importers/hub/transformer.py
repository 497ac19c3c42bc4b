"""The layers that transformers share (Vaswani et al. 2017, arXiv 1706.03762), from `transformers` weights.

Nodes are named after the source's modules, without the prefix that a head puts before the base model's.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from qjax.errors import QjaxError
from qjax.graph.size import Size, smallest
from qjax.importers.builder import Builder
from qjax.importers.hub.checkpoint import Checkpoint
from qjax.ops.arithmetic import Add, Subtract
from qjax.ops.dense import Dense, MatMul
from qjax.ops.discrete import Compare
from qjax.ops.elementwise import Elementwise
from qjax.ops.indexing import Arange, CumulativeSum
from qjax.ops.layer_norm import LayerNorm
from qjax.ops.movement import Embedding, Reshape, Slice, Transpose
from qjax.ops.softmax import Softmax
from qjax.readings.model import Model

ACTIVATIONS = {
    "gelu": Elementwise.of("gelu"),
    "gelu_new": Elementwise.of("gelu_tanh"),
    "gelu_pytorch_tanh": Elementwise.of("gelu_tanh"),
    "relu": Elementwise.of("clip", 0, math.inf),
    "silu": Elementwise.of("silu"),
    "swish": Elementwise.of("silu"),
    "tanh": Elementwise.of("tanh"),
}
IDS, MASK, SEGMENTS = "input_ids", "attention_mask", "token_type_ids"
LOGITS, HIDDEN = "logits", "last_hidden_state"

# Checkpoints converted from TensorFlow keep its names for a norm's weights.
_OLD_NAMES = {"weight": "gamma", "bias": "beta"}


class Block(NamedTuple):
    """What a family calls the modules of one block, and whether it normalizes before each half or after."""

    attention: str
    query: str
    key: str
    value: str
    projection: str
    attention_norm: str
    expand: str
    activation: str
    contract: str
    mlp_norm: str
    norm_first: bool


class Transformer(Builder):
    def __init__(
        self, checkpoint: Checkpoint, prefix: str, heads: int, activation: str, epsilon: float
    ) -> None:
        super().__init__()
        if activation not in ACTIVATIONS:
            raise QjaxError(
                f"{checkpoint.name} has the activation {activation!r}. Supported: {', '.join(ACTIVATIONS)}."
            )
        self.checkpoint, self.prefix, self.heads, self.epsilon = checkpoint, prefix, heads, epsilon
        self.activation = ACTIVATIONS[activation]
        checkpoint.check_settings(pruned_heads={})

    def stored_as(self, name: str) -> str | None:
        module, _, part = name.rpartition(".")
        old = f"{module}.{_OLD_NAMES.get(part, part)}"
        spellings = (f"{self.prefix}.{name}", f"{self.prefix}.{old}", old, name)
        return next((spelling for spelling in spellings if spelling in self.checkpoint.weights), None)

    def take(self, name: str, rank: int) -> np.ndarray:
        return self.checkpoint.take(self.stored_as(name) or name, rank).astype(np.float32, copy=False)

    def take_either(self, name: str, tied: str, rank: int) -> np.ndarray:
        """A weight, or else the one that it is tied to: a checkpoint may store either alone."""
        return self.take(name if self.stored_as(name) or not self.stored_as(tied) else tied, rank)

    def check_sizes(self, name: str, *keys: str) -> None:
        """Refuses a config whose `keys`, one for each axis of a stored weight, give it another shape."""
        stored = self.stored_as(name) or name
        for key, size in zip(keys, self.checkpoint.weights[stored].shape, strict=True):
            self.checkpoint.check_size(stored, size, key, self.checkpoint.config.get(key, size))

    def weight(self, name: str, rank: int) -> str:
        return self.constant(name, self.take(name, rank))

    def linear(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """A module's weight `[in, out]` and bias."""
        return self.take(f"{name}.weight", rank=2).T, self.take(f"{name}.bias", rank=1)

    def dense(self, name: str, x: str, output: str | None = None, factor: float = 1.0) -> str:
        weight, bias = (array * np.float32(factor) for array in self.linear(name))
        constants = self.constant(f"{name}.weight", weight), self.constant(f"{name}.bias", bias)
        return self.add(Dense(), x, *constants, name=name, output=output)

    def norm(self, name: str, x: str) -> str:
        gamma, beta = (self.weight(f"{name}.{part}", rank=1) for part in ("weight", "bias"))
        return self.add(LayerNorm(self.epsilon), x, gamma, beta, name=name)

    def block(self, name: str, modules: Block, x: str, mask: str | None = None) -> str:
        def attention(x: str) -> str:
            return self.dense(f"{name}.{modules.projection}", self._attend(name, modules, x, mask))

        def mlp(x: str) -> str:
            x = self.dense(f"{name}.{modules.expand}", x)
            x = self.add(self.activation, x, name=f"{name}.{modules.activation}")
            return self.dense(f"{name}.{modules.contract}", x)

        for half, norm in ((attention, modules.attention_norm), (mlp, modules.mlp_norm)):
            update = half(self.norm(f"{name}.{norm}", x) if modules.norm_first else x)
            x = self.add(Add(), x, update, name=f"{name}.{half.__name__}_residual")
            x = x if modules.norm_first else self.norm(f"{name}.{norm}", x)
        return x

    def first_token(self, x: str) -> str:
        token = self.add(Slice(((None, None, None), (0, 1, None))), x, name="first_token")
        return self.add(Reshape((-1, self.specs[x].shape[-1])), token, name="first_token.flat")

    def finish(self, *outputs: str, unused: tuple[str, ...] = ()) -> Model:
        """`unused` are the endings of stored weights that play no part in these outputs."""
        self.checkpoint.check_all_taken(ignored_suffixes=unused)
        return self.build(*outputs)

    def rows(self, x: str) -> tuple[Any, Any]:
        """The batch size and the number of tokens of a tensor `[batch, tokens, width]`."""
        return -1, self.specs[x].shape[1]

    def _attend(self, block: str, modules: Block, x: str, mask: str | None) -> str:
        width, scope = self.specs[x].shape[-1], f"{block}.{modules.attention}"
        if width % self.heads:
            raise QjaxError(
                f"{self.checkpoint.name} cannot split a width of {width} into {self.heads} heads."
            )
        head_size = width // self.heads
        self.checkpoint.check_settings(head_dim=head_size, num_attention_heads=self.heads)

        def by_head(module: str, order: tuple[int, ...], factor: float = 1.0) -> str:
            name = f"{block}.{module}"
            split = Reshape((*self.rows(x), self.heads, head_size))
            y = self.add(split, self.dense(name, x, factor=factor), name=f"{name}.split")
            return self.add(Transpose(order), y, name=f"{name}.heads")

        query = by_head(modules.query, (0, 2, 1, 3), factor=head_size**-0.5)
        key, value = by_head(modules.key, (0, 2, 3, 1)), by_head(modules.value, (0, 2, 1, 3))
        scores = self.add(MatMul(), query, key, name=f"{scope}.scores")
        shares = self.add(Softmax(), scores, *([mask] if mask else []), name=f"{scope}.softmax")
        context = self.add(MatMul(), shares, value, name=f"{scope}.context")
        context = self.add(Transpose((0, 2, 1, 3)), context, name=f"{scope}.context.tokens")
        return self.add(Reshape((*self.rows(x), width)), context, name=f"{scope}.context.merged")


class TextTransformer(Transformer):
    """One that takes token ids and a mask, both `[any batch, any length]`."""

    def rows(self, x: str) -> tuple[Any, Any]:
        return Size.of(IDS, 0), Size.of(IDS, 1)

    def text_inputs(self, window: int, *others: str) -> tuple[str, str]:
        """Declares the inputs. Gives the index of each column, and the keys to attend to as booleans."""
        for name in (IDS, MASK, *others):
            self.input(name, (None, "length"), "int32", example=(2, min(window, 16)))
        batch, length = self.rows(IDS)
        # An exported file has no check of `tokens`. Past the window its shapes no longer match instead.
        columns = self.add(Arange(0, smallest(length, window), tokens=length), name="columns")
        kept = self.add(Compare("ne"), MASK, self.constant("mask.zero", np.int32(0)), name="mask.tokens")
        return columns, self.add(Reshape((batch, 1, 1, length)), kept, name="mask.keys")

    def causal(self, columns: str, keys: str) -> str:
        """The mask in which no token sees a later one."""
        rows = self.add(Reshape((-1, 1)), columns, name="mask.rows")
        earlier = self.add(Compare("ge"), rows, columns, name="mask.causal")
        return self.add(Compare("and"), keys, earlier, name="mask")

    def positions(self) -> str:
        """Each counts the real tokens before it, so that padding on either side is harmless."""
        return self.add(
            Subtract(), self.add(CumulativeSum(), MASK, name="mask.count"), MASK, name="positions"
        )

    def embed(self, name: str, table: np.ndarray, ids: str) -> str:
        return self.add(Embedding(), self.constant(f"{name}.weight", table), ids, name=name)

    def embed_tokens(self, name: str, head: str) -> str:
        tied = head if self.checkpoint.setting("tie_word_embeddings", True) else name
        table, stated = self.take_either(f"{name}.weight", f"{tied}.weight", rank=2), self.checkpoint.config
        self.checkpoint.check_size(name, len(table), "vocab_size", stated.get("vocab_size", len(table)))
        return self.embed(name, table, IDS)

    def vocabulary_head(self, name: str, x: str, tokens: str, *bias: str) -> str:
        """A score for each token, by the table of the embedding `tokens` if the head is tied to it.

        As in `transformers`, a stored head that differs from the table is used whatever the config says.
        """
        own, table = f"{name}.weight", f"{tokens}.weight"
        is_tied = self.checkpoint.setting("tie_word_embeddings", True)
        if is_tied and np.array_equal(self.take_either(own, table, rank=2), self.params[table]):
            weight = self.add(Transpose((1, 0)), table, name=own)
        else:
            weight = self.constant(own, self.take(own, rank=2).T)
        return self.add(Dense(), x, weight, *bias, name=name, output=LOGITS)
