"""The fields of a recipe, and how they are read from and written to a config."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator

from qjax.errors import QjaxError, unknown
from qjax.graph.interface import OUTPUT_KINDS
from qjax.methods.method import AnyMethod, Method
from qjax.options import Options
from qjax.ranges.calibrated import DEFAULT_PASS
from qjax.ranges.task import AnyRangePass, RangePass
from qjax.recipe.presets import preset_fields
from qjax.recipe.select import Kinds, Select
from qjax.schemes import Scheme
from qjax.schemes.scheme import modified_fields
from qjax.targets import get_target
from qjax.training.estimators import NamedEstimator
from qjax.training.settings import Train


def _scheme(choice: Any) -> Any:
    if choice is None or choice == "auto":
        return choice
    if choice in ("float", "float32", "none", "None"):
        raise QjaxError(f"{choice!r} is not a scheme. To stay in float, give None, or null in a config.")
    if isinstance(choice, Mapping):
        fields = [field.name for field in dataclasses.fields(Scheme)]
        for key in choice:
            if key not in fields:
                raise unknown("Scheme key", key, fields)
        return pydantic.TypeAdapter(Scheme).validate_python(choice)
    return Scheme.parse(choice)


def _ascending(bounds: tuple[float, float]) -> tuple[float, float]:
    if not (math.isfinite(bounds[0]) and math.isfinite(bounds[1]) and bounds[0] <= bounds[1]):
        raise QjaxError(f"A range must be finite, with its minimum first, but got {bounds}.")
    return bounds


def _output_kinds(kinds: Any) -> Any:
    for kind in kinds.values() if isinstance(kinds, Mapping) else [kinds]:
        if kind not in OUTPUT_KINDS:
            raise unknown("kind of output", kind, OUTPUT_KINDS)
    return kinds


Bounds = Annotated[tuple[float, float], AfterValidator(_ascending)]
OutputKinds = Annotated[dict[str, str] | str, BeforeValidator(_output_kinds)]
SchemeChoice = Annotated[Scheme | Literal["auto"] | None, PlainValidator(_scheme)]
ConstantsChoice = Annotated[
    Scheme | Literal["auto", "weights"] | None,
    PlainValidator(lambda choice: choice if choice == "weights" else _scheme(choice)),
]


class Override(Options):
    """What differs for some nodes of a `Recipe`.

    Only the fields that are given count, and a dict of them will do.

    Attributes:
        weights: The scheme of their weights, or None for float.
        activations: The scheme of their results, or None for float.
        product_inputs: The scheme in which they read activations, if they are products.
        cache: The scheme of their keys and values, if they belong to an attention.
        constants: The scheme of their constant operands that are not weights.
        ranges: The range pass for their results and their weights.
        accumulator_bits: The signed width that their sums may not exceed.
    """

    weights: SchemeChoice = "auto"
    activations: SchemeChoice = "auto"
    product_inputs: SchemeChoice = "auto"
    cache: SchemeChoice = "auto"
    constants: ConstantsChoice = "auto"
    ranges: AnyRangePass | None = None
    accumulator_bits: int | None = Field(default=None, ge=8, le=48)


class Recipe(Options):
    """Every choice about how a model is quantized. Its fields go by name, and are the same in a config.

    Wherever a scheme is asked for, give a `Scheme`, a short name such as "int4", None for float, or "auto".

    Attributes:
        weights: The scheme of weights. "auto" is the target's 8-bit choice.
        activations: The scheme of activations, likewise.
        product_inputs: The scheme of the activations that dense layers, convolutions and matrix products
            read, where that is to differ from `activations`. A scheme per token or per group applies to dense
            layers alone, and leaves `activations` in float if it is given there.
        cache: The scheme of attention's keys and values, which `generate` keeps. A scheme per token has
            scales for each head. "auto" and None leave them as other inputs of products are.
        state: The scheme of a carry or a state that accumulates, such as an LSTM's cell, with its gates.
            "auto" gives it 16 bits where activations have 8 and the target can run that. None treats it like
            any activation.
        constants: The scheme of constant operands that are not weights. "auto" is the activations' with at
            least 8 bits, and leaves batch norm's vectors as they are; any other scheme quantizes those too.
            "weights" is the weights' scheme, per tensor. A scheme with groups is for embedding tables alone.
        ranges: A range pass, its name, or `{name: options}`. The name "default" stands for the default; "mse"
            alone does not search the weights' ranges.
        input_ranges: `{input: (lo, hi)}`. These win over any pass.
        tensor_ranges: The same for any tensor, which goes by its own name or by that of its node.
        output_kinds: `{output: kind}`, or the kind of the only output: "logits", "probabilities" or
            "indices".
        overrides: `{glob on node or input names: Override}`. Later ones win.
        select: Which nodes are quantized: a `Select` or its fields. An override that gives a scheme wins.
        keep_input_range: Op kinds whose output takes its input's scale and zero point.
        bias_bits: Refuses a bias that needs more bits. With None, its weight's scale grows until it fits.
        edge_bits: The least width of the first and last weighted layers, their inputs, and the outputs.
        accumulator_bits: The signed width that no dense layer's or convolution's sum may exceed on any input.
        methods: Passes that change weights, in order. Each is a `Method`, its name, or `{name: options}`.
        train: Quantization-aware training: a `Train`, its fields, or True for the defaults.
        target: Whose arithmetic to reproduce: a `Target` or its name.
        fold_batch_norm: Folds batch norm, and any scale or shift by channel, into the product before it.
        fuse_activations: Makes ReLU and other clips part of the op before them.
        simulation: "exact" runs the integer arithmetic, and "float" is the textbook fake quantization.
        preserve_type: Whether calling the integer model takes and returns floats. If not, it takes and
            returns codes.
    """

    weights: SchemeChoice = "auto"
    activations: SchemeChoice = "auto"
    product_inputs: SchemeChoice = "auto"
    cache: SchemeChoice = "auto"
    state: SchemeChoice = "auto"
    constants: ConstantsChoice = "auto"
    ranges: AnyRangePass = DEFAULT_PASS
    input_ranges: dict[str, Bounds] = {}  # noqa: RUF012
    tensor_ranges: dict[str, Bounds] = {}  # noqa: RUF012
    output_kinds: OutputKinds = {}  # noqa: RUF012
    overrides: dict[str, Override] = {}  # noqa: RUF012
    select: Select = Select()
    keep_input_range: Kinds = ()
    bias_bits: int | None = Field(default=None, ge=8, le=32)
    edge_bits: int | None = Field(default=None, ge=2, le=16)
    accumulator_bits: int | None = Field(default=None, ge=8, le=48)
    methods: tuple[AnyMethod, ...] = ()
    train: Annotated[
        Train | None, BeforeValidator(lambda on: {True: {}, False: None}[on] if isinstance(on, bool) else on)
    ] = None
    target: Annotated[Any, AfterValidator(lambda target: get_target(target) and target)] = "generic"
    fold_batch_norm: bool = True
    fuse_activations: bool = True
    simulation: Literal["exact", "float"] = "exact"
    preserve_type: bool = True

    @classmethod
    def preset(cls, name: str, /, **changes: Any) -> "Recipe":
        """Looks up a named recipe.

        Args:
            name: "w8a8", "w8a16", "w4a8", "w4a4", "transformer-w8a8", "transformer-integer", "decoder-w8a8",
                "decoder-w4a4", "gguf-q4_0", "gguf-q8_0", "armnn", "mindspore" or "mindspore-weights".
            **changes: Fields that replace the preset's.

        Returns:
            The recipe.
        """
        return cls(**preset_fields(name, changes))

    def overridden(self, fields: Mapping[str, Mapping[str, Any]]) -> "Recipe":
        """Adds overrides to those that the recipe has.

        Args:
            fields: `{node: {field: value}}`, such as an entry of `Diagnosis.widened.overrides`.

        Returns:
            A new recipe.
        """
        own = {pattern: override.changed_fields() for pattern, override in self.overrides.items()}
        return self.replace(
            overrides=own | {name: {**own.get(name, {}), **new} for name, new in fields.items()}
        )

    def to_config(self) -> dict[str, Any]:
        """Writes the recipe as a config would hold it.

        Returns:
            The fields that were given, as plain values. Functions of your own stay objects.
        """
        return _plain(self)


def _plain(value: Any) -> Any:
    if isinstance(value, Scheme) and type(value) is Scheme:
        described = {*"[<"} & {*value.name} or value.name.startswith("codebook") or value.zero_point_first
        named = value.limits is None and not described
        return value.name if named else _plain(vars(value))
    if isinstance(value, Options):
        fields = _plain(value.changed_fields())
        if isinstance(value, RangePass | Method | NamedEstimator):
            return (
                value if "name" not in vars(type(value)) else {value.name: fields} if fields else value.name
            )
        for name, scheme in value if isinstance(value, Train) else ():
            # A gradient's name that says nothing of rounding would be read as stochastic.
            if isinstance(scheme, Scheme) and isinstance(short := fields[name], str):
                fields[name] = short if "rounding" in modified_fields(short) else f"{short}/{scheme.rounding}"
        return fields
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, tuple | list) else value
