"""The options of learning."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, Literal

import optax
from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PlainValidator,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
)

from qjax.errors import QjaxError, unknown
from qjax.options import Options, choose
from qjax.schemes import Scheme
from qjax.schemes.estimators import Estimator
from qjax.schemes.scheme import modified_fields
from qjax.training.backward import Gradients
from qjax.training.estimators import EWGS, LSQ, PACT
from qjax.training.schedules import Schedule

ESTIMATORS = {estimator.name: estimator for estimator in (LSQ, PACT, EWGS)}
# Gradients shrink fast in the first steps. With a long memory of them, Adam would then hardly move.
OPTIMIZERS: dict[str, Callable[..., Any]] = {
    "adam": partial(optax.adam, b2=0.99),
    "adamw": partial(optax.adamw, b2=0.99),
    "sgd": optax.sgd,
}
LOSSES = ("distill", "labels")


def _named(what: str, known: Any) -> BeforeValidator:
    def check(choice: Any) -> Any:
        if isinstance(choice, str) and choice not in known:
            raise unknown(what, choice, known)
        if isinstance(choice, optax.GradientTransformation):
            raise QjaxError(
                "Give a function of the learning rate, such as optax.adam itself, not optax.adam(rate). "
                "Weights, scales and zero points each have their own rate among these options."
            )
        return choice

    return BeforeValidator(check)


def _gradient_scheme(choice: Any) -> Scheme | None:
    """Per tensor, and rounded at random, unless the name says otherwise."""
    if choice is None:
        return None
    if isinstance(choice, Mapping):  # as a config holds a scheme that has no name
        if extra := choice.keys() - (known := vars(Scheme())):
            raise unknown("Scheme key", min(extra), known)
        scheme = TypeAdapter(Scheme).validate_python({"rounding": "stochastic", **choice})
    else:
        scheme = Scheme.parse(choice)
    if isinstance(choice, str):
        scheme = scheme.replace(**{"rounding": "stochastic"} | modified_fields(choice))
    if scheme.granularity in ("token", "filter"):
        raise QjaxError(f"A gradient has scales per tensor, per channel or per group, and not {choice!r}.")
    return scheme


GradientScheme = Annotated[Scheme | None, PlainValidator(_gradient_scheme)]


class Learning(Options):
    """How ranges are learned. Rates fall to zero along a cosine.

    Attributes:
        steps: The number of steps. Learning rates fall to zero over them, along a cosine.
        batch_size: The number of examples in each step.
        loss: "distill" matches the float model and needs no labels. "labels" is cross-entropy for integer
            labels and squared error for float ones. A function takes `(outputs, float_outputs, labels)`, and
            returns a scalar.
        temperature: Softens a classifier's outputs when distilling.
        augment: When distilling, shifts images by up to a sixteenth of their size.
        optimizer: "adam", "adamw", "sgd", or a function from a learning-rate schedule to an optax optimizer.
        estimator: The gradient of rounding: "lsq", "pact", "ewgs", `{"ewgs": {"delta": 0.2}}`, or a function
            of a `Rounded`. One that has a parameter `step` is told the step.
        scale_rate: The learning rate of log scales.
        zero_point_rate: The learning rate of zero points, as a fraction of the grid.
    """

    steps: PositiveInt = 1000
    batch_size: PositiveInt = 32
    loss: Annotated[str | Callable[..., Any], _named("loss", LOSSES)] = "distill"
    temperature: PositiveFloat = 2.0
    augment: bool = True
    optimizer: Annotated[str | Callable[..., Any], _named("optimizer", OPTIMIZERS)] = "adam"
    estimator: Annotated[Estimator, BeforeValidator(lambda name: choose("estimator", name, ESTIMATORS))] = (
        LSQ()
    )
    scale_rate: NonNegativeFloat = 1e-2
    zero_point_rate: NonNegativeFloat = 3e-3


class Train(Learning):
    """The options of quantization-aware training, in which weights and ranges learn together.

    Attributes:
        learning_rate: The learning rate of weights, as a fraction of each tensor's root mean square. None
            gives 0.01 at 2 bits, and less for wider schemes, which have less to repair.
        dampening: The final weight of a penalty that stops weights from oscillating between two codes.
        keep_codes: Moves weights with their scale, so that learning it does not undo a method's rounding.
        freeze: Globs on the names of layers and weights that stay as they are.
        weight_ranges: "learned", "derived" from the weights at each step, or "fixed". "auto" chooses by the
            scheme.
        activation_ranges: "learned", a moving "average" of each batch's extremes, or "fixed". "auto" chooses
            by the scheme.
        momentum: The share of the moving average that each step keeps.
        widths: A schedule of the least number of bits that any quantizer has: `{step: bits}` with straight
            lines between, or a function of the step.
        input_gradients: The scheme of the backward product that gives a layer's input its gradient, such as
            "int8" or "fp8-e5m2". It rounds stochastically unless its name says otherwise.
        weight_gradients: The same for the product that gives the weight its gradient.
        batch_norm_batches: After training, the statistics of the batch norms that are not folded are
            estimated again on this many batches.
    """

    steps: PositiveInt = 2000
    learning_rate: NonNegativeFloat | None = None
    dampening: NonNegativeFloat = 0.0
    keep_codes: bool = False
    freeze: Annotated[
        tuple[str, ...], BeforeValidator(lambda globs: (globs,) if isinstance(globs, str) else globs)
    ] = ()
    weight_ranges: Literal["auto", "learned", "derived", "fixed"] = "auto"
    activation_ranges: Literal["auto", "learned", "average", "fixed"] = "auto"
    momentum: float = Field(default=0.99, ge=0, le=1)
    widths: Schedule | None = None
    input_gradients: GradientScheme = None
    weight_gradients: GradientScheme = None
    batch_norm_batches: NonNegativeInt = 0

    @property
    def gradients(self) -> Gradients:
        return Gradients(self.input_gradients, self.weight_gradients)

    def range_rule(self, scheme: Scheme, is_weight: bool, calibrated: bool = False) -> str:
        """How a quantizer finds its range. Unless that is stated, it learns where rounding errors are large.

        Ranges that start `calibrated` learn at any width.
        """
        if scheme.dynamic and not is_weight:
            return "derived"
        if (rule := self.weight_ranges if is_weight else self.activation_ranges) != "auto":
            return rule
        if scheme.scale_rule and not (is_weight and self.keep_codes):
            return "derived" if is_weight else "average"
        if calibrated:
            follows = is_weight and (scheme.group_size or scheme.power_of_two) and not self.keep_codes
            return "derived" if follows else "learned"
        if not is_weight:
            return "learned" if scheme.bits < 8 else "average"
        return (
            "learned" if scheme.bits < 8 and not scheme.group_size and not scheme.power_of_two else "derived"
        )
