"""Places quantizers: decides which tensor gets which scheme, and which tensors share parameters."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from qjax.errors import QjaxError
from qjax.graph.attention import cached_operands
from qjax.graph.graph import Graph, Node, claim_name
from qjax.graph.loops import Carry, Scan, fed_back
from qjax.graph.op import FloatOp, Op, Role, WeightedOp
from qjax.graph.target import Target
from qjax.ops.dense import Dense
from qjax.ops.lookup import Lookup
from qjax.ops.movement import Identity
from qjax.ops.requantize import Requantize
from qjax.ops.tokens import RoundTokens
from qjax.readings.model import Model, infer_specs, is_float
from qjax.readings.plan import Plan, has_integer_kernels, make_plan
from qjax.schemes import Scheme


@dataclass(frozen=True)
class Settings:
    """The schemes of one node or model input. None means float."""

    weights: Scheme | None
    activations: Scheme | None  # of the output, and of any input that arrives in float
    constants: Scheme | None  # of constant operands that are not weights
    parameters: Scheme | None = None  # of vectors such as batch norm's, which need none
    reads: Scheme | None = None  # of a product's live inputs, whatever they arrive as
    cache: Scheme | None = None  # of the keys or the values that a product of attention reads
    requantize: bool = False  # `activations` holds even if the op could keep its input's parameters
    keep_params: bool = False  # the output takes its input's parameters even though the op computes
    skipped: str | None = None  # why the node was left in float


def place(
    model: Model, settings: Mapping[str, Settings], inputs: Mapping[str, Settings], target: Target
) -> tuple[Model, Plan]:
    """The model with any nodes that quantizers need, and its plan. `settings` is by node name."""
    fed: dict[str, Scheme | None] = {}
    # What is fed back decides the scheme of what takes it in, and so of all that only moves those values.
    for _ in range(len(model.graph.nodes) + 2):
        placer = _Placer(model, target, fed)
        placer.run(settings, inputs)
        fed = {name: placer.schemes.get(source) for name, source in placer.sources().items()}
        if all(placer.schemes.get(name) == scheme for name, scheme in fed.items()):
            break
    placed = Model(model.graph.replace(placer.nodes), model.stored)
    skipped = {name: own.skipped for name, own in settings.items() if own.skipped}
    plan = make_plan(placed, target, placer.schemes, placer.shared, skipped, placer.dynamic)
    tied = {name: source for name, source in placer.sources().items() if fed[name] and name != source}
    return placed, plan.replace(tied=tied)


class _Placer:
    def __init__(self, model: Model, target: Target, fed: Mapping[str, Scheme | None]) -> None:
        self.graph, self.target, self.fed = model.graph, target, fed
        specs = infer_specs(model)
        self.real = {name for name, spec in specs.items() if is_float(spec)}
        self.taken = self.graph.names()
        self.cached = cached_operands(self.graph, specs)
        self.tables: dict[str, Scheme | None] = {}
        self.nodes: list[Node] = []
        self.schemes: dict[str, Scheme] = {}
        self.shared: dict[str, str] = {}
        self.dynamic: dict[str, Scheme] = {}
        self.quantized_copies: dict[tuple[str, Scheme], str] = {}

    def run(self, settings: Mapping[str, Settings], inputs: Mapping[str, Settings]) -> None:
        for name in self.graph.input_names:
            readers = [settings[node.name] for node in self.graph.consumers(name)]
            wanted = any((reader.activations or reader.reads) and not reader.skipped for reader in readers)
            wanted |= inputs[name].requantize or not readers
            self.own(name, self.fed.get(name, inputs[name].activations if wanted else None))
        self.tables = _tied_tables(self.graph, settings)
        for node in self.graph.nodes:
            if self.graph.is_constant(node.output):
                self.nodes.append(node)
            elif isinstance(node.op, Carry) and node.output in self.real:
                self.add_carry(node, settings[node.name])
            else:
                self.add(node, settings[node.name])

    def add_carry(self, node: Node, settings: Settings) -> None:
        """The first value is brought to the grid that all later ones arrive on."""
        initial = self.insert(Requantize(), node.inputs[0], f"{node.name}:initial")
        self.own(initial, self.fed.get(initial, settings.activations))
        self.nodes.append(node.replace(inputs=(initial, node.inputs[1])))
        self.shared |= {node.output: initial} if initial in self.schemes else {}

    def sources(self) -> dict[str, str]:
        """For each state input and first value of a carry, the tensor whose grid it must be on."""
        initials = {node.output: node.inputs[0] for node in self.nodes if isinstance(node.op, Carry)}
        feeds = dict(self.graph.state) | {initials[carry]: x for carry, x in fed_back(self.nodes).items()}

        def source(name: str) -> str:
            path: list[str] = []
            while name in feeds and name not in path:
                path.append(name)
                name = self.shared.get(feeds[name], feeds[name])
            return min(path[path.index(name) :]) if name in path else name  # some only swap places

        return {name: source(name) for name in feeds if name in self.real}

    def scheme(self, tensor: str) -> Scheme | None:
        return self.schemes.get(self.shared.get(tensor, tensor))

    def own(self, tensor: str, scheme: Scheme | None, default: str = "tensor") -> None:
        if scheme is None or tensor not in self.real:
            return
        if scheme.granularity == "token" or (scheme.group_size and default == "tensor"):
            raise QjaxError(
                f"{scheme.name} cannot quantize {tensor!r}: only weights have groups, and the inputs of "
                "dense layers groups or tokens."
            )
        self.schemes[tensor] = scheme.replace(granularity=default) if scheme.granularity == "auto" else scheme

    def fresh(self, wanted: str) -> str:
        name = claim_name(wanted, self.taken)
        self.real.add(name)
        return name

    def insert(self, op: Op, source: str, wanted: str) -> str:
        name = self.fresh(wanted)
        self.nodes.append(Node(name, op, (source,), name))
        return name

    def add(self, node: Node, settings: Settings) -> None:
        form = self.target.form(node.op)
        keeps = (form.keeps_params(node.op) or settings.keep_params) and not settings.skipped
        inputs = tuple(self.operand(node, index, settings, keeps) for index in range(len(node.inputs)))
        node, incoming = node.replace(inputs=inputs), self.scheme(inputs[0]) if inputs else None
        if node.output not in self.real or (keeps and incoming is None and inputs[0] in self.real):
            self.nodes.append(node)
        elif keeps and incoming is not None and has_integer_kernels(incoming):
            wanted = settings.activations and settings.activations.replace(granularity=incoming.granularity)
            requantized = settings.requantize and wanted not in (None, incoming)
            kept = self.fresh(f"{node.output}:kept") if requantized else node.output
            self.nodes.append(node.replace(output=kept))
            self.shared[kept] = self.shared.get(inputs[0], inputs[0])
            if requantized:
                self.nodes.append(
                    Node(self.fresh(f"{node.name}:requantize"), Requantize(), (kept,), node.output)
                )
                self.own(node.output, settings.activations)
        else:
            self.nodes.append(node)
            self.own(node.output, settings.activations)

    def operand(self, node: Node, index: int, settings: Settings, keeps: bool) -> str:
        """The tensor that the node reads in place of an input, with its scheme set."""
        name, role = node.inputs[index], node.op.role(index)
        if isinstance(node.op, Scan) and name in self.real and self.graph.is_constant(name):
            self.own(name := self.insert(Identity(), name, f"{name}@{node.name}"), settings.activations)
        if name not in self.real or role is Role.PASSIVE:
            return name
        if name in self.tables:
            self.own(name, self.tables[name], "channel")
            return name
        if self.graph.is_constant(name):
            if self.graph.uses(name) > 1:  # each use has its own scale, though all train the one weight
                name = self.insert(Identity(), name, f"{name}@{node.name}")
            if role is Role.WEIGHT:
                self.own(name, settings.weights, "channel")
            elif role is not Role.BIAS:
                self.own(name, settings.parameters if role is Role.PARAMETER else settings.constants)
            return name
        if settings.cache and index == self.cached[node.name].side:
            if settings.cache.dynamic:
                rounding = RoundTokens(settings.cache, self.cached[node.name].width_axis)
                name = self.insert(rounding, name, f"{name}:cache")
            else:
                settings, keeps = dataclasses.replace(settings, reads=settings.cache, skipped=None), False
        if settings.reads and settings.reads.dynamic:
            self.dynamic[node.name] = settings.reads
            return name
        scheme, arriving = settings.reads or settings.activations, self.scheme(name)
        runs_in_float = isinstance(node.op, FloatOp) or (
            isinstance(node.op, WeightedOp) and not settings.weights
        )
        if scheme is None or keeps or runs_in_float or settings.skipped:
            return name
        if arriving and (not settings.reads or arriving == scheme.replace(granularity=arriving.granularity)):
            return name
        if (name, scheme) not in self.quantized_copies:
            self.quantized_copies[name, scheme] = self.insert(Requantize(), name, f"{name}:quantize")
            self.own(self.quantized_copies[name, scheme], scheme)
        return self.quantized_copies[name, scheme]


def _tied_tables(graph: Graph, settings: Mapping[str, Settings]) -> dict[str, Scheme | None]:
    """The tables that a head reads too, with the widest scheme of their uses, so that each is stored once."""
    tables = {}
    for table in {node.inputs[0] for node in graph.live_nodes if isinstance(node.op, Lookup)}:
        readers = graph.consumers(table)
        biases = sum(len(node.inputs) > 2 for node in readers)  # each bounds its weight's scale
        if biases < 2 and all(isinstance(node.op, Lookup | Dense) for node in readers):
            schemes = [settings[node.name].weights for node in readers if node.name in settings]
            if len(schemes) == graph.uses(table) > 1:
                tables[table] = max(schemes, key=lambda scheme: scheme.bits if scheme else 32)
    return tables
