"""The static description of a network: hashable, so that it can ride along in a pytree."""

import dataclasses
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jax import Array

from qjax.errors import QjaxError, unknown
from qjax.graph.interface import OUTPUT_KINDS, Interface
from qjax.graph.op import Op, clip_values
from qjax.graph.size import Dim, Size, map_sizes, measured_tensors

BATCH = "batch"


@dataclass(frozen=True)
class Input:
    """An input tensor.

    Attributes:
        sizes: ints, and on free axes variables or multiples of them. A name stands for that variable, and
            None for "batch" on the batch axis and for a variable of its own elsewhere.
        example: one shape that is known to work.
        batch_axis: None if all the examples of a call share the input, as they do a scalar.
    """

    name: str
    sizes: tuple[Any, ...]
    example: tuple[int, ...]
    dtype: str = "float32"
    batch_axis: int | None = 0

    def __post_init__(self) -> None:
        def dim(axis: int, size: Dim | str | None) -> Dim:
            unnamed = BATCH if axis == self.batch_axis else f"{self.name}_{axis}"
            return Size.named(size or unnamed) if isinstance(size, str | None) else size

        object.__setattr__(self, "sizes", tuple(dim(*pair) for pair in enumerate(self.sizes)))
        if not self.sizes:
            object.__setattr__(self, "batch_axis", None)

    @property
    def shape(self) -> tuple[int | None, ...]:
        """`sizes`, with None on the free axes."""
        return tuple(None if isinstance(size, Size) else size for size in self.sizes)

    @property
    def batch(self) -> Dim | None:
        return None if self.batch_axis is None else self.sizes[self.batch_axis]

    def replace(self, **changes: Any) -> "Input":
        return dataclasses.replace(self, **changes)


def first_axis_if_batch(spec: Input, earlier: Iterable[Input]) -> Input:
    """For a source that names no batch: the first input's first axis, and the others' where they match it."""
    first = next((other for other in earlier if other.batch_axis is not None), spec)
    matches = first.batch_axis is not None and spec.shape[:1] == (first.shape[first.batch_axis],)
    return spec.replace(batch_axis=0 if matches else None)


@dataclass(frozen=True)
class Constraint:
    """What the inputs' shapes must satisfy: `slack`, a size that measures them, is not negative."""

    text: str
    slack: Size


@dataclass(frozen=True)
class Node:
    """One op applied to named tensors, then an optional fused clip such as ReLU's `(0, inf)`."""

    name: str
    op: Op
    inputs: tuple[str, ...]
    output: str
    clip: tuple[float, float] | None = None

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """The inputs, and the tensors that are only read for their shape."""
        return (*self.inputs, *measured_tensors(self.op))

    def sized_op(self, tensors: Mapping[str, Any]) -> Op:
        """The op with its sizes worked out from the tensors' shapes."""
        return map_sizes(self.op, lambda size: size.evaluate(tensors))

    def clipped(self, x: Array) -> Array:
        return x if self.clip is None else clip_values(x, *self.clip)

    def apply(self, tensors: Mapping[str, Any]) -> Array:
        """The float form, on the tensors computed so far."""
        return self.clipped(self.sized_op(tensors).apply(*(tensors[name] for name in self.inputs)))

    def replace(self, **changes: Any) -> "Node":
        return dataclasses.replace(self, **changes)

    def forward_only(self) -> "Node":
        op = self.op.forward_only()
        return self if op == self.op else self.replace(op=op, inputs=self.inputs[:1])

    def renamed(self, names: Mapping[str, str]) -> "Node":
        """This node with some of the tensors that it reads or writes called otherwise."""
        return self.replace(
            op=map_sizes(self.op, lambda size: size.renamed(names)),
            inputs=tuple(names.get(name, name) for name in self.inputs),
            output=names.get(self.output, self.output),
        )


@dataclass(frozen=True)
class Origin:
    """Where a weight came from in the user's pytree: a leaf, then reshapes and transposes."""

    tensor: str
    leaf: str
    views: tuple[tuple[Op, tuple[int, ...]], ...] = ()  # each op, with the shape that it was applied to


@dataclass(frozen=True)
class Graph:
    """Nodes in the order that they run. A tensor that is no input and no node's output is a stored weight.

    `output_kinds` is empty, or has for each output one of `OUTPUT_KINDS` if the user declared it, else None.
    `output_axes` is empty if each output has the batch first, or else has each one's batch axis or None.
    `state` pairs each input that is fed by an output of the call before with that output.
    """

    inputs: tuple[Input, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    origins: tuple[Origin, ...] = ()
    interface: Interface | None = None
    output_kinds: tuple[str | None, ...] = ()
    output_axes: tuple[int | None, ...] = ()
    constraints: tuple[Constraint, ...] = ()
    state: tuple[tuple[str, str], ...] = ()

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return by_fields(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Graph":
        """A graph never changes, and the code in an opaque node cannot be copied."""
        return self

    @cached_property
    def _hash(self) -> int:
        return hash((self.inputs, self.nodes, self.outputs))

    @cached_property
    def input_names(self) -> tuple[str, ...]:
        return tuple(spec.name for spec in self.inputs)

    @property
    def input_shapes(self) -> dict[str, tuple[int | None, ...]]:
        return {spec.name: spec.shape for spec in self.inputs}

    def batch_axis(self, edge: str) -> int | None:
        """The axis of an input or an output that holds the examples, if it has one."""
        axes = dict(zip(self.outputs, self.output_axes, strict=False))
        return (axes | {spec.name: spec.batch_axis for spec in self.inputs}).get(edge, 0)

    @property
    def results(self) -> tuple[str, ...]:
        """The outputs that are not fed back as state; or all, if there are no others."""
        return tuple(name for name in self.outputs if name not in dict(self.state).values()) or self.outputs

    @property
    def fixed_batch(self) -> int | None:
        """The number of examples that the graph is written for, unless that is free."""
        return next((spec.batch for spec in self.inputs if isinstance(spec.batch, int)), None)

    @cached_property
    def producers(self) -> dict[str, Node]:
        return {node.output: node for node in self.nodes}

    @cached_property
    def _consumers(self) -> dict[str, list[Node]]:
        consumers = defaultdict(list)
        for node in self.nodes:
            for name in node.reads:
                consumers[name].append(node)
        return dict(consumers)

    def consumers(self, tensor: str) -> list[Node]:
        """The nodes that read a tensor, once for each use."""
        return self._consumers.get(tensor, [])

    def uses(self, tensor: str) -> int:
        """How often a tensor is read, as a model output too."""
        return len(self.consumers(tensor)) + self.outputs.count(tensor)

    @cached_property
    def activations(self) -> dict[str, None]:
        """The tensors that depend on an input, in order. All others are constant."""
        names = dict.fromkeys(self.input_names)
        for node in self.nodes:
            if node.op.varies or any(name in names for name in node.reads):
                names[node.output] = None
        return names

    def kind_of(self, output: str) -> str | None:
        """What the user declared an output to be."""
        return dict(zip(self.outputs, self.output_kinds, strict=False)).get(output)

    def declare(self, kinds: Mapping[str, str] | str) -> "Graph":
        """The graph with the kinds of some outputs stated. A lone kind is that of the only output."""
        if not isinstance(kinds, Mapping) and len(self.outputs) > 1:
            raise QjaxError(f"The model has the outputs {list(self.outputs)}. Say which one holds {kinds}.")
        kinds = kinds if isinstance(kinds, Mapping) else {self.outputs[0]: kinds}
        for name, kind in kinds.items():
            if name not in self.outputs:
                raise unknown("output", name, self.outputs)
            if kind not in OUTPUT_KINDS:
                raise unknown("kind of output", kind, OUTPUT_KINDS)
        stated = tuple(kinds.get(name, self.kind_of(name)) for name in self.outputs)
        return self.replace(output_kinds=stated) if kinds else self

    def is_constant(self, tensor: str) -> bool:
        return tensor not in self.activations

    @cached_property
    def constant_nodes(self) -> tuple[Node, ...]:
        """Nodes that derive one constant from others, such as the transpose of a tied weight."""
        return tuple(node for node in self.nodes if self.is_constant(node.output))

    @cached_property
    def live_nodes(self) -> tuple[Node, ...]:
        """Nodes that run on data."""
        return tuple(node for node in self.nodes if not self.is_constant(node.output))

    @cached_property
    def tensors(self) -> frozenset[str]:
        return frozenset((*self.input_names, *self.producers, *self._consumers, *self.outputs))

    def forward_only(self) -> "Graph":
        """The graph without what only shapes its derivatives."""
        return self.replace(node.forward_only() for node in self.nodes)

    def names(self) -> set[str]:
        """Those of all tensors and nodes, as a new set for `claim_name`."""
        return {*self.tensors, *(node.name for node in self.nodes)}

    def replace(self, nodes: Iterable[Node] | None = None, **changes: Any) -> "Graph":
        return dataclasses.replace(self, nodes=self.nodes if nodes is None else tuple(nodes), **changes)


def unique_name(wanted: str, taken: Container[str]) -> str:
    """`wanted`, with the first free numeric suffix if it is taken."""
    name, count = wanted, 0
    while name in taken:
        count += 1
        name = f"{wanted}_{count}"
    return name


def claim_name(wanted: str, taken: set[str]) -> str:
    """A unique name, which is added to `taken`."""
    taken.add(name := unique_name(wanted, taken))
    return name


def by_fields(record: Any) -> tuple[Any, ...]:
    """How to pickle a dataclass without its cached hash, since strings hash otherwise in each process."""
    return type(record), tuple(getattr(record, field.name) for field in dataclasses.fields(record))
