"""A model seen as a language model: which input is which, and the scores of the next token."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import jax
import numpy as np

from qjax.errors import QjaxError
from qjax.generation import cached
from qjax.generation.cached import Held, Scores
from qjax.generation.layout import Layout, NoCache, lay_out
from qjax.graph.graph import Graph
from qjax.graph.shapes import Specs, graph_specs
from qjax.importers.hub.transformer import HIDDEN, IDS, LOGITS, MASK
from qjax.ops.lookup import Lookup
from qjax.ops.movement import Gather
from qjax.readings.model import is_float
from qjax.readings.reading import Reading, Tensors, check_constraints
from qjax.schemes.scaling import holds_zero

POSITIONS = "position_ids"
# Buffers hold a multiple of this many tokens, so that calls with other counts share their programs.
_BUCKET = 64


@dataclass(frozen=True)
class Signature:
    """A graph with the roles of its inputs. `length` is the number of tokens, if the graph fixes it."""

    graph: Graph
    constants: tuple[tuple[str, jax.ShapeDtypeStruct], ...]
    inexact_zeros: frozenset[str]
    ids: str
    mask: str | None
    output: str
    length: int | None

    @staticmethod
    def of(model: Reading) -> "Signature":
        graph, plan = model.graph, getattr(model, "plan", None)
        mask = next((name for name in graph.input_names if "mask" in name), None)
        others = [x for x in graph.inputs if x.name not in (mask, POSITIONS)]
        are_rows = all(len(x.shape) == 2 and x.batch_axis == 0 for x in graph.inputs)
        if len(others) != 1 or "int" not in str(others[0].dtype) or not are_rows:
            raise QjaxError(
                f"generate needs a model that takes token ids (batch, length), and at most {MASK} and "
                f"{POSITIONS} beside them. This one takes {graph.input_shapes}."
            )
        schemes = {name: plan.scheme(name) for name in graph.activations} if plan else {}
        return Signature(
            graph,
            tuple(model.constant_specs.items()),
            frozenset(name for name, scheme in schemes.items() if scheme and not holds_zero(scheme)),
            others[0].name,
            mask,
            LOGITS if LOGITS in graph.outputs else graph.results[0],
            others[0].shape[1],
        )

    def inputs(self, ids: np.ndarray, real: np.ndarray) -> Tensors:
        given = {self.ids: ids, self.mask: real, POSITIONS: np.maximum(real.cumsum(1) - 1, 0)}
        return jax.device_put({x.name: given[x.name].astype(x.dtype) for x in self.graph.inputs})

    def capacity(self, batch: int, tokens: int) -> int:
        """How many tokens the buffers hold."""
        if self.length and tokens > self.length:
            raise QjaxError(f"The model's window is {self.length} tokens.")
        with suppress(QjaxError):
            _specs(self, batch, rounded := self.length or -(-tokens // _BUCKET) * _BUCKET)
            return rounded
        _specs(self, batch, tokens)
        return tokens

    def vocabulary(self, batch: int, length: int) -> int:
        """The number of tokens that the model can read. Raises unless its output scores them."""
        specs = _specs(self, batch, length)
        scores, tables = specs[self.output], []
        for node in self.graph.consumers(self.ids):
            if isinstance(node.op, Lookup | Gather) and node.inputs[1] == self.ids:
                tables.append(specs[node.inputs[0]].shape[getattr(node.op, "axis", 1)])
        by_token = scores.shape[:-1] == (batch, length) and is_float(scores)
        if not by_token or self.output == HIDDEN or scores.shape[-1] > min(tables, default=np.inf):
            raise QjaxError(
                f"generate needs a score for each token of the vocabulary at each position. From {IDS} of "
                f"shape {(batch, length)}, this model gives {self.output!r} of shape {scores.shape}."
            )
        return min(tables, default=scores.shape[-1])

    def hides_padding(self, batch: int, length: int) -> bool:
        """Whether a row gives the same with padding before it: its positions have to follow the mask."""
        following = {self.mask, POSITIONS}
        with suppress(NoCache):
            layout = _layout(self, batch, length)
            for node in layout.fixed:
                following |= {node.output} if following.intersection(node.inputs) else set()
            masks = {name for name, _, _ in layout.masks}
            return self.mask is not None and following >= layout.positions | masks
        return False


@lru_cache(maxsize=32)
def _specs(signature: Signature, batch: int, length: int) -> Specs:
    graph = signature.graph
    inputs = tuple(spec.replace(example=(batch, length)) for spec in graph.inputs)
    check_constraints(graph, {x.name: jax.ShapeDtypeStruct(x.example, x.dtype) for x in inputs})
    return graph_specs(graph.replace(inputs=inputs), dict(signature.constants))


@lru_cache(maxsize=32)  # the programs go by the identity of their layout
def _layout(signature: Signature, batch: int, length: int) -> Layout:
    specs = _specs(signature, batch, length)
    return lay_out(signature.graph, specs, signature.ids, signature.output, signature.inexact_zeros)


class Decoder:
    """Rows that share a call. `obstacle` says why they can have no cache, if they cannot."""

    def __init__(self, model: Reading, signature: Signature, real: np.ndarray, total: int) -> None:
        """`real [batch, prompt]` is false at padding, and `total` counts the new tokens too."""
        self.model, self.signature, self.prompt = model, signature, real.shape[1]
        self.length = signature.capacity(len(real), total)
        self.real = np.pad(real, ((0, 0), (0, self.length - self.prompt)), constant_values=True)
        self.obstacle: str | None = None
        try:
            self.layout = _layout(signature, len(real), self.length)
            self.fixed = self._fixed()
        except NoCache as obstacle:
            self.obstacle = str(obstacle)
        self.cache: Held = {}
        self.seen = 0
        self.ahead: list[Scores] = []

    def _inputs(self, length: int) -> Tensors:
        return self.signature.inputs(np.zeros_like(self.real[:, :length]), self.real[:, :length])

    def _fixed(self) -> Held:
        fixed = cached.fixed_tensors(self.model, self.layout, self._inputs(self.length), self.prompt)
        if self.signature.length is None:
            specs = _specs(self.signature, len(self.real), self.prompt)
            producers = self.signature.graph.producers
            own = (producers[node.output] for node in self.layout.fixed)
            nodes = tuple(node.replace(op=node.sized_op(specs)) for node in own)
            short = cached.held_tensors(self.model, nodes, tuple(fixed), self._inputs(self.prompt))
            cached.check_prefixes(short, fixed)
        return fixed

    def with_cache(self, ids: np.ndarray, greedy: int, stops: np.ndarray) -> Scores:
        """The scores of what follows `ids [batch, tokens]`, which extend those of the call before.

        `greedy` promises that so many calls to come add the most likely tokens, up to one that `stops` marks.
        """
        start, self.seen = self.seen, ids.shape[1]
        new = ids[:, start:].astype(self.layout.specs[self.layout.ids].dtype)
        arguments = self.model, self.layout, self.fixed, self.cache, new, start
        if not start:
            scores, self.cache = cached.advance(*arguments)
            return scores
        if not self.ahead:
            steps, run, self.cache = cached.follow(*arguments, 1 + greedy, stops)
            self.ahead += map(Scores, *(np.asarray(side)[: int(steps)] for side in run))
        return self.ahead.pop(0)

    def without_cache(self, ids: np.ndarray) -> Scores:
        """Filler after the text keeps the shape, and so the program, where it is known to be harmless."""
        tokens = ids.shape[1]
        length = self.signature.length or (tokens if self.obstacle else self.length)
        filled = (np.pad(x, ((0, 0), (0, length - tokens))) for x in (ids, self.real[:, :tokens]))
        return cached.scores_at(self.model, self.signature.output, self.signature.inputs(*filled), tokens - 1)


def calls(signature: Signature, real: np.ndarray, length: int) -> Iterator[tuple[np.ndarray, int]]:
    """The rows of each call, and the columns of padding that it leaves out."""
    padding, size = real.argmax(1), signature.graph.fixed_batch
    if padding.any() and signature.hides_padding(size or len(real), length):
        padding = np.zeros_like(padding)
    for skipped in np.unique(padding):
        rows = np.flatnonzero(padding == skipped)
        for start in range(0, len(rows), size or len(rows)):
            yield np.resize(rows[start:], size or len(rows)), int(skipped)
