"""`Scheme`: a number format plus the way it is scaled to a tensor."""

import dataclasses
import math
import re
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal, get_args

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from qjax.display import html_table
from qjax.errors import QjaxError, unknown
from qjax.schemes import scaling
from qjax.schemes.number_formats import NAMED_FORMATS, Codebook, Grid, NumberFormat, OneBit
from qjax.schemes.rounding import ROUNDINGS, Rounding, check_rounding
from qjax.schemes.scale_formats import OFFSET_PRECISION, SCALE_FORMATS, formats_of
from qjax.schemes.scale_rules import SCALE_RULES, ScaleRule, observe

if TYPE_CHECKING:
    from qjax.schemes.params import QuantParams

Granularity = Literal["auto", "tensor", "channel", "filter", "group", "token"]

_FAMILIES: dict[str, dict[str, Any]] = {
    "uint{}": {"signed": False, "symmetric": False, "narrow": False},
    "int{}": {"signed": True, "symmetric": True, "narrow": True},
    "int{}-asym": {"signed": True, "symmetric": False, "narrow": False},
    "int{}-full": {"signed": True, "symmetric": True, "narrow": False},
}
_NAMED: dict[str, dict[str, Any]] = {
    family.format(bits): {"bits": bits, **fields}
    for bits in (8, 16, 4, 2, 3, 5, 6, 7, *range(9, 16))
    for family, fields in _FAMILIES.items()
}
_ARM_NN = {"QAsymmU8": "uint8", "QAsymmS8": "int8-asym", "QSymmS8": "int8-full", "QSymmS16": "int16-full"}
_NAMED |= {name: {**_NAMED[ours], "rounding": "half_away"} for name, ours in _ARM_NN.items()}
_NAMED |= NAMED_FORMATS
_MODIFIERS: dict[str, dict[str, Any]] = {
    **{name: {"granularity": name, "group_size": None} for name in ("tensor", "channel", "filter", "token")},
    "pow2": {"power_of_two": True},
    **{rounding: {"rounding": rounding} for rounding in ROUNDINGS},
    **{rule: {"scale_rule": rule} for rule in SCALE_RULES},
}


def modified_fields(name: str) -> dict[str, Any]:
    """The fields that are set by the parts of a short name that follow its first."""
    fields: dict[str, Any] = {}
    for modifier in (part.strip() for part in name.split("/")[1:]):
        if group := re.fullmatch(r"group(\d+)", modifier):
            fields |= {"granularity": "group", "group_size": int(group[1])}
        elif block := re.fullmatch(r"block(\d+)(?:x(\d+))?", modifier):
            rows, columns = int(block[1]), int(block[2] or block[1])
            fields |= {"granularity": "group", "group_size": rows, "group_columns": columns}
        elif modifier in _MODIFIERS:
            fields |= _MODIFIERS[modifier]
        else:
            raise unknown(f"part of the scheme {name!r}:", modifier, [*_MODIFIERS, "group128", "block128"])
    return fields


def _rule_name(rule: Any) -> str:
    """A function's name is in angle brackets, since `parse` cannot read it."""
    return (
        rule if isinstance(rule, str) else f"<{getattr(rule, '__name__', type(rule).__name__).strip('<>')}>"
    )


@dataclass(frozen=True, repr=False)
class Scheme:
    """How a tensor is quantized: `code = clip(round(x / scale) + zero_point, qmin, qmax)`.

    The defaults use every code, so `Scheme(4)` is "int4-full", from -8 to 7. The name "int4" is `Scheme(4,
    narrow=True)`, from -7 to 7. As a change to a MindSpore preset, a name gives only the width and the sign,
    and the preset's other fields stay.

    Subclass it and override `params` to derive scales in another way.

    Attributes:
        bits: The width of a code, 2 to 16, or 1 for a codebook of two levels. All other fields go by name.
        signed: Whether codes are two's complement.
        symmetric: Whether the zero point is fixed in the middle of the grid, or fitted to the range.
        narrow: Gives up the lowest code, so that a signed grid is its own negative.
        granularity: One scale per "tensor", per "channel" (the last axis), or per "group" of rows (the
            second-last axis) in each channel. "auto" is per channel for weights, and else per tensor.
            "filter" is per channel for a tensor of four axes and else per tensor, as in MindSpore Lite. An
            activation's scales per "token" (a row of the last axis), or per group within one, are found on
            each call.
        group_size: The number of rows in a group. Giving it makes the granularity "group".
        power_of_two: Rounds scales up to a power of two. With "exponent", the largest value gets the format's
            largest exponent instead and may clip, as in the MX formats.
        rounding: The rule for values between two codes: "half_even", "half_away", "half_up", "floor",
            "toward_zero", "stochastic", or a function from floats to whole numbers.
        zero_point_first: Adds the zero point before rounding, in float64, and spreads a symmetric range over
            all codes, as MindSpore Lite does.
        limits: An explicit `(qmin, qmax)`, in place of what `bits`, `signed` and `narrow` give.
        levels: A codebook of ascending values, in place of the integer grid. It runs in integers if they are
            whole multiples of a step.
        scale_rule: "absmax", "absmean", or a function from the values that share a scale, as `[values, *the
            scale's shape]`, to their reach or their bounds `(lo, hi)`. It takes the place of the recipe's
            range pass.
        group_columns: How many neighbouring channels of a weight share each group's scale, as a block.
        scale_format: What scales are rounded to and stored as: "float16", "fp8-e4m3", or "uint2" to "uint8".
        outer_format: The format of a second scale, by which those are multiplied. It may also be "float32".
        outer_groups: How many groups of a channel share an outer scale. With None, the whole tensor or token
            does.
        mirrored: Lets each group turn the levels round, so that their longer side faces its largest value. A
            file holds that as the sign of the scale. Here it is the zero point: the middle of a grid or one
            less, and 0 or 1 for a codebook.
        offset: Makes values `code * scale - offset`, where the offset is stored as the scales are. The zero
            point is then `offset / scale`, and need not be whole.
    """

    bits: int = 8
    _: dataclasses.KW_ONLY
    signed: bool = True
    symmetric: bool = True
    narrow: bool = False
    granularity: Granularity = "auto"
    group_size: int | None = None
    power_of_two: bool | Literal["exponent"] = False
    rounding: Rounding = "half_even"
    zero_point_first: bool = False
    limits: tuple[int, int] | None = None
    levels: tuple[float, ...] | None = None
    scale_rule: ScaleRule | None = None
    group_columns: int = 1
    scale_format: str | None = None
    outer_format: str | None = None
    outer_groups: int | None = None
    mirrored: bool = False
    offset: bool = False

    def __post_init__(self) -> None:
        for field in ("bits", "group_size", "group_columns", "outer_groups"):
            if isinstance(getattr(self, field), np.integer):  # as from a sweep over np.arange
                object.__setattr__(self, field, int(getattr(self, field)))
        if not isinstance(self.bits, int) or not 1 + (self.levels is None) <= self.bits <= 16:
            hint = " Scheme.parse reads a short name." if isinstance(self.bits, str) else ""
            hint = " One bit is for two levels, as in 'binary'." if self.bits == 1 else hint
            raise QjaxError(f"A scheme has 2 to 16 bits, not {self.bits!r}.{hint}")
        for field in ("group_size", "group_columns", "outer_groups"):
            size = getattr(self, field)
            if (size is not None or field == "group_columns") and not (isinstance(size, int) and size > 0):
                raise QjaxError(f"A scheme needs a whole, positive {field}, not {size!r}.")
        if self.granularity not in get_args(Granularity):
            raise unknown("granularity", self.granularity, get_args(Granularity))
        check_rounding(self.rounding)
        if callable(self.rounding) and self.zero_point_first:
            raise QjaxError("A rounding function is given x / scale, so it cannot have zero_point_first.")
        if not callable(self.scale_rule) and self.scale_rule not in (None, *SCALE_RULES):
            raise unknown("scale_rule", self.scale_rule, SCALE_RULES)
        if self.group_size is not None and self.granularity == "auto":
            object.__setattr__(self, "granularity", "group")
        if (self.granularity == "group") != (self.group_size is not None):
            raise QjaxError(
                "Granularity 'group' and a positive group_size go together, as in 'int4/group128'."
            )
        if self.limits is not None:
            self._check_limits(self.limits)
        if self.levels is not None:
            self._check_levels(tuple(float(level) for level in self.levels))
        self._check_scales()

    def _check_scales(self) -> None:
        if self.group_size is None:
            object.__setattr__(self, "group_columns", 1)
        if self.scale_format not in (None, *(inner := [name for name in SCALE_FORMATS if name != "float32"])):
            raise unknown("scale_format", self.scale_format, inner)
        if self.outer_format not in (None, *SCALE_FORMATS):
            raise unknown("outer_format", self.outer_format, SCALE_FORMATS)
        if self.mirrored or self.offset:
            object.__setattr__(self, "symmetric", False)
        precision = sum(own.precision for own in formats_of(self))
        faults = {
            "blocks cannot have a scale_rule": self.group_columns > 1 and self.scale_rule,
            "powers of two cannot have a scale_format": self.power_of_two and self.scale_format,
            "an outer_format needs a scale_format": self.outer_format and not self.scale_format,
            "outer_groups needs an outer_format": self.outer_groups and not self.outer_format,
            "mirrored needs a scale_format with a sign, and a codebook or an even number of codes": (
                self.mirrored
                and (
                    (self.scale_format or "uint").startswith("uint")
                    or (self.levels is None and (self.qmax - self.qmin) % 2 == 0)
                )
            ),
            "an offset needs codes that start at 0, with no codebook and no mirroring": (
                self.offset and (self.signed or self.qmin or self.levels or self.mirrored)
            ),
            # Then a value is rounded only once, whether or not a backend fuses the product with the sum.
            "an offset needs a scale_format whose products with the codes are exact in float32": (
                self.offset and not 0 < precision <= min(OFFSET_PRECISION, 24 - self.bits)
            ),
        }
        for fault in (fault for fault, found in faults.items() if found):
            raise QjaxError(f"In a scheme, {fault}.")

    def _check_limits(self, limits: tuple[int, int]) -> None:
        if np.shape(limits) != (2,):
            raise QjaxError(f"limits must be a pair (qmin, qmax), not {limits!r}.")
        object.__setattr__(self, "limits", tuple(int(limit) for limit in limits))
        lowest, highest = self._storable
        if not lowest <= self.qmin < self.qmax <= highest:
            raise QjaxError(
                f"limits {limits} must ascend and lie in {lowest}..{highest}: see bits and signed."
            )
        if self.symmetric and self.qmax - self.qmin < 2:
            raise QjaxError(f"A symmetric scheme needs at least three codes, not {limits}.")

    def _check_levels(self, levels: tuple[float, ...]) -> None:
        ascending = all(a < b for a, b in pairwise(levels)) and all(map(math.isfinite, levels))
        if not ascending or not 2 <= len(levels) <= 2**self.bits:
            raise QjaxError(f"levels must be 2 to {2**self.bits} finite values in ascending order.")
        for field, value in {"levels": levels, "signed": False, "symmetric": True}.items():
            object.__setattr__(self, field, value)

    @staticmethod
    def parse(name: "str | Scheme") -> "Scheme":
        """Reads a scheme's short name.

        Args:
            name: Such as "uint8", "int4/group128" or "int8/tensor/pow2/floor". A `Scheme` stands for itself.

        Returns:
            The scheme.
        """
        if isinstance(name, Scheme):
            return name
        base = str(name).split("/")[0].strip()
        if base not in _NAMED:
            if re.fullmatch(r"u?int\d+(-asym|-full)?", base):
                raise QjaxError(
                    f"Unknown scheme {base!r}: a scheme has 2 to 16 bits, as in 'int8' or 'int16'. "
                    "For one bit, use 'binary'."
                )
            raise unknown("scheme", base, dict.fromkeys([*_ARM_NN, *NAMED_FORMATS, *_NAMED]))
        return Scheme(**_NAMED[base] | modified_fields(name))

    def replace(self, **changes: Any) -> "Scheme":
        """Changes some fields.

        Args:
            **changes: The new values, by field.

        Returns:
            A new scheme.
        """
        return dataclasses.replace(self, **changes)

    def _as_data(self) -> "Scheme":
        from qjax.schemes.storage_class import storage_class

        return storage_class(self)

    def for_rank(self, rank: int) -> "Scheme":
        """The scheme with the granularity "filter" settled for a tensor with this many axes."""
        if self.granularity != "filter":
            return self
        return self.replace(granularity="channel" if rank == 4 else "tensor")

    @property
    def _storable(self) -> tuple[int, int]:
        lowest = -(2 ** (self.bits - 1)) if self.signed else 0
        return lowest, lowest + 2**self.bits - 1

    @property
    def format(self) -> NumberFormat:
        if self.levels is not None:
            return (OneBit if self.bits == 1 else Codebook)(self.levels)
        lowest, highest = self._storable
        return Grid(*(self.limits or (lowest + self.narrow, highest)))

    @property
    def uniform(self) -> bool:
        """Whether codes are evenly spaced about a whole zero point."""
        return isinstance(self.format, Grid) and not self.offset

    @property
    def _is_centred_on_zero(self) -> bool:
        return not self.uniform or self.qmin < 0 < self.qmax

    @property
    def dynamic(self) -> bool:
        """Whether, on an activation, its scales are found on each call."""
        return self.granularity in ("token", "group")

    @property
    def qmin(self) -> int:
        """The lowest code."""
        return self.format.code_range[0]

    @property
    def qmax(self) -> int:
        """The highest code."""
        return self.format.code_range[1]

    @property
    def dtype(self) -> np.dtype:
        """The smallest integer type that holds a code."""
        return np.dtype(f"{'int' if self.signed and self.uniform else 'uint'}{8 if self.bits <= 8 else 16}")

    def params(self, lo: ArrayLike, hi: ArrayLike) -> "QuantParams":
        """Finds the scale and the zero point that cover a range, which is first widened to hold zero.

        An asymmetric grid has `scale = (hi - lo) / (qmax - qmin)`, and a signed symmetric one `scale =
        max(-lo, hi) / qmax`.

        Args:
            lo: The lower bound: a scalar, or an array with an entry for each scale, as `observe` gives.
            hi: The upper bound, likewise.

        Returns:
            Parameters in the shape of the bounds.
        """
        from qjax.schemes.params import QuantParams

        return QuantParams(self, *scaling.fit(self, lo, hi))

    def observe(self, x: ArrayLike) -> tuple[Array, Array]:
        """Finds a tensor's bounds at this granularity: its extremes, unless there is a `scale_rule`.

        Args:
            x: A weight `[..., rows, channels]`, or an activation `[..., channels]`.

        Returns:
            `(lo, hi)`, each `[]` per tensor, `[channels]` per channel, `[groups, channels]` per group or
            `[..., 1]` per token. It is `params` that joins the channels of a block.
        """
        return observe(self, jnp.asarray(x, jnp.float32))

    @property
    def name(self) -> str:
        """The short name that `parse` reads, or a description where there is none."""
        scope = [] if self.granularity == "auto" else [f"{self.granularity}{self.group_size or ''}"]
        if self.group_columns > 1:
            scope = [
                f"block{self.group_size}" + f"x{self.group_columns}" * (self.group_columns != self.group_size)
            ]
        parts = [*scope, *["pow2"] * (self.power_of_two is True)]
        parts += [
            _rule_name(rule) for rule in (self.rounding, self.scale_rule) if rule not in (None, "half_even")
        ]
        for base, fields in _NAMED.items():
            if (fields["bits"], fields.get("levels")) == (self.bits, self.levels):
                implied = (
                    fields.get("rounding"),
                    fields.get("scale_rule"),
                    f"group{fields.get('group_size')}",
                )
                name = "/".join([base, *(part for part in parts if part not in implied)])
                named = {
                    field: rule
                    for field in ("rounding", "scale_rule")
                    if callable(rule := getattr(self, field))
                }
                if Scheme(**fields | modified_fields(re.sub(r"/<[^/]*", "", name)) | named) == self:
                    return name
        grid = f"[{self.qmin}..{self.qmax}]{'' if self.symmetric else '-asym'}"
        base = (
            f"{'int' if self.signed else 'uint'}{self.bits}{grid}"
            if isinstance(self.format, Grid)
            else f"codebook{self.bits}"
        )
        parts += [f"{self._scales} scales"] if self.scale_format else []
        flags = (flag for flag in ("mirrored", "offset", "zero_point_first") if getattr(self, flag))
        return "/".join([base, *parts, *flags])

    @property
    def _scales(self) -> str:
        if self.outer_format:
            return f"{self.scale_format} x {self.outer_format} per {self.outer_groups or 'tensor'}"
        return self.scale_format or ("powers of two" if self.power_of_two else "any")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name})"

    def _repr_html_(self) -> str:
        cells = {
            "bits": self.bits,
            "codes": f"{self.qmin} to {self.qmax}",
            "values": "evenly spaced" if self.uniform else "{:g} to {:g}".format(*self.format.value_range),
            "zero point": scaling.centre(self) if self.symmetric else "fitted",
            "scale per": f"{self.granularity} {self.group_size or ''}".replace(
                "auto", "weight channel, else tensor"
            ),
            "scales": self._scales,
            "rounding": _rule_name(self.rounding),
        }
        return html_table(repr(self), list(cells), [list(cells.values())])
