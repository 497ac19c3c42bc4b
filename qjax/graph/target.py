"""The record that describes a runtime's arithmetic, and the contract of an integer form."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import mul
from pkgutil import resolve_name
from typing import Any, NamedTuple, Protocol, SupportsIndex

import jax.numpy as jnp
from jax import Array

from qjax.errors import require
from qjax.promotion import lifted
from qjax.schemes import QuantParams, Scheme
from qjax.schemes.params import decode
from qjax.schemes.rounding import Rounding, divide_wide

# What a form derives from scales, once, and `lower` stores. No array in it may be 64 bits wide.
Constants = dict[str, Array]


class Operand(NamedTuple):
    """An input of a node, as known before any data arrives."""

    params: QuantParams  # None for a bias, a float parameter or an index
    data: Array  # a constant's codes, a bias's words or a parameter's floats; None for an activation

    @property
    def real_values(self) -> Array:
        """Those of a constant, whether or not it is quantized."""
        return self.data if self.params is None else decode(self.params, self.data)


class Codes(NamedTuple):
    """An input of a node when it runs."""

    values: Array
    zero_point: Array  # int32; 0 for what is not quantized

    @property
    def steps(self) -> Array:
        """The int32 distance from the zero point, which times the scale is the real value."""
        return self.values.astype("int32") - lifted(self.zero_point, self.values.ndim)


def with_zero_point(steps: Array, constants: Constants) -> Array:
    """A node's output codes, in the type of these int32 or int64 steps."""
    return steps + constants["zero_point"].astype(steps.dtype)


@dataclass(frozen=True)
class Site:
    """All that is static about one node of a quantized graph."""

    name: str
    op: Any
    inputs: tuple[Scheme | None, ...]  # None for a bias, a float parameter or an index
    constant: tuple[bool, ...]  # which inputs are known before any data arrives
    output: Scheme | None  # None if the result is a float or an index
    clip: tuple[float, float] | None  # a fused activation
    target: "Target"
    accumulator_bits: int | None = None  # proved by `lower`; else forms go by schemes and shapes

    @property
    def form(self) -> "IntegerForm":
        return self.target.form(self.op)

    @property
    def rescaler(self) -> "Rescaler":
        rule = self.target.rescalers.get(self.op.kind, self.target.rescaler)
        return rule(self) if callable(rule) else rule

    @property
    def rounding(self) -> Rounding:
        return self.output.rounding if self.output else "half_even"

    def scheme(self, index: int) -> Scheme:
        """The scheme of an input that is known to be quantized."""
        scheme = self.inputs[index]
        assert scheme is not None
        return scheme


class IntegerForm:
    """How a node computes on codes. Each op is its own form, unless the target has another.

    `prepare` and `execute` are called where 64-bit types are enabled, by both the simulation and the
    integer model, and are never differentiated.
    """

    def supports(self, site: Site) -> bool:
        """Whether this form can run the node, given that its operands are on uniform grids."""
        return site.output is not None

    def keeps_params(self, op: Any) -> bool:
        """Whether the output takes the first input's scale and zero point."""
        return False

    def fixed_output(self, op: Any, scheme: Scheme) -> tuple[float, int] | None:
        """The scale and zero point that the runtime prescribes for the output, if any."""
        return None

    def prepare(self, site: Site, operands: Sequence[Operand], output: QuantParams) -> Constants:
        """Multipliers, tables and offsets."""
        return {}

    def execute(self, site: Site, constants: Constants, *inputs: Codes) -> Array:
        """The output's codes, in any integer type, before they are clamped.

        `constants["zero_point"]` is the output's zero point.
        """
        raise NotImplementedError


class _Unlisted(IntegerForm):
    """Stands in for the form of an op that a target does not run on codes."""

    def supports(self, site: Site) -> bool:
        return False


def scale_ratio(scales: Sequence[Array], output_scale: Array) -> Array:
    """`prod(scales) / output_scale` in float64, where the product of two float32 scales is exact."""
    return divide_wide(reduce(mul, (scale.astype(jnp.float64) for scale in scales)), output_scale)


class Rescaling(NamedTuple):
    """A rescaler's arithmetic as data that a native kernel reads.

    Attributes:
        rule: "float32" (ties to even) or "float64" (ties away), for a product in that type, with a float64
            held as two words; or, for `multiplier / 2^shift` with 31 significant bits, gemmlowp's "twice" or
            the name of one rounding.
    """

    rule: str | Rounding
    multiplier: Array
    shift: Array | None = None


class Rescaler(Protocol):
    """Takes an accumulator whose unit is a product of scales to the output's scale.

    Native kernels take its layers only if it also has `as_data(constants, rounding)`, giving a `Rescaling`.
    """

    def prepare(self, scales: Sequence[Array], output_scale: Array) -> Constants: ...

    def apply(self, accumulator: Array, constants: Constants, rounding: Rounding) -> Array:
        """The result in output steps, without the zero point. It must not wrap."""


# Named, since pickle cannot store a lambda.
def _widest(site: Site) -> int:
    return 64


def _no_objection(site: Site) -> str | None:
    return None


def _unchanged(scheme: Scheme) -> Scheme:
    return scheme


@dataclass(frozen=True)
class Runtime:
    """The program that runs a target's files. Its code needs optional packages, so it is only named here.

    Attributes:
        writer: "module:function", which writes such a file from `(model, path, **options)`.
        session: "module:class" of the `qjax.targets.sessions.Session` that runs one, unless the runtime
            has arithmetic of its own that qjax does not reproduce.
        extra, modules: qjax's extra that installs it, and the modules that come with that.
        buffers: "module:function", which lists the `Buffer`s that the runtime needs for an integer model,
            if those are not its graph's.
    """

    name: str
    suffix: str
    writer: str
    session: str | None
    extra: str
    modules: tuple[str, ...]
    buffers: str | None = None

    def check_installed(self) -> None:
        for module in self.modules:
            require(module, self.extra)


class WeightsOnly(NamedTuple):
    """How a target whose files hold nothing but weights takes part in `quantize`.

    Attributes:
        settle: `(model, settings by node, the nodes and fields that the recipe singles out)` to the settings
            in force. It refuses what a file cannot hold.
        as_stored: `(plan, weights)` to the weights, with those in float rounded as a file rounds them.
        check: refuses a model that has gained what a file cannot hold.
        fixed: a graph's weights that a file leaves out, and that training must therefore leave alone.
    """

    settle: Callable[..., Any]
    as_stored: Callable[..., Any]
    check: Callable[..., None]
    fixed: Callable[..., set[str]]


@dataclass(frozen=True, eq=False)
class Target:
    """One runtime's arithmetic and constraints. A recipe's `target` takes one, or its name.

    Only the attributes below are public. The others, from which a target of your own is made, may change
    between releases.

    Attributes:
        name: The name by which recipes and files know it.
        weights: The scheme that "auto" stands for on weights.
        activations: The scheme that "auto" stands for on activations, unless the target quantizes weights
            alone.
    """

    name: str
    weights: Scheme
    activations: Scheme
    # The default rule, and those of particular op kinds, which may depend on the site.
    rescaler: Rescaler
    rescalers: Mapping[str, Rescaler | Callable[[Site], Rescaler]] = field(default_factory=dict)
    # Integer forms that replace an op's own, for some of `integer_kinds`.
    forms: Mapping[str, IntegerForm] = field(default_factory=dict)
    # The widest accumulator at a site.
    accumulator_bits: Callable[[Site], int] = _widest
    # Why the runtime cannot run a site, and what would work; or None.
    objection: Callable[[Site], str | None] = _no_objection
    # A recipe's activation scheme, with the ties and limits that the runtime gives it.
    adapt: Callable[[Scheme], Scheme] = _unchanged
    # Functions from a float model to one in the runtime's ops. They run after folding and fusion.
    rewrites: tuple[Callable[[Any], Any], ...] = ()
    # Whether it may use what no runtime has: integer division and casts, scales that are found on each
    # call, and the nodes that built-in methods add.
    unrestricted: bool = False
    # The op kinds that it runs on codes; any other stays in float. None stands for all.
    integer_kinds: frozenset[str] | None = None
    # What runs its exported files, if it has a file format.
    runtime: Runtime | None = None
    # Set if "auto" leaves activations in float.
    weights_only: WeightsOnly | None = None

    def lists(self, op: Any) -> bool:
        return self.integer_kinds is None or op.kind in self.integer_kinds

    def form(self, op: Any) -> IntegerForm:
        """The integer form that this target runs an op in."""
        return self.forms.get(op.kind, op) if self.lists(op) else _Unlisted()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """A built-in target is pickled by name, so that it comes back as the same object."""
        targets = resolve_name("qjax.targets")  # which lie above this module
        if targets.TARGETS.get(self.name) is self:
            return targets.get_target, (self.name,)
        return super().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Target":
        """Targets compare by identity, so a copied model has to keep the same one."""
        return self

    def __repr__(self) -> str:
        return f"Target({self.name})"
