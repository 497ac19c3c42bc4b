"""The options of learning."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import optax
from pydantic import BeforeValidator, NonNegativeFloat, PositiveFloat, PositiveInt

from qjax.errors import QjaxError, unknown
from qjax.options import Options, choose
from qjax.schemes.estimators import Estimator
from qjax.training.estimators import EWGS, LSQ, PACT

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


class Learning(Options):
    """How ranges are learned. Rates fall to zero along a cosine.

    Attributes:
        loss: "distill" matches the float model and needs no labels; "labels" is cross-entropy for integer
            labels and squared error for float ones; or a function of `(outputs, float_outputs, labels)`.
        temperature: softens a classifier's outputs when distilling.
        augment: when distilling, shifts images by up to a sixteenth of their size.
        optimizer: a name, or a function from a learning-rate schedule to an optax optimizer.
        estimator: the gradient of rounding: "lsq", "pact", "ewgs", `{name: options}` or a function.
        scale_rate: the learning rate of log scales.
        zero_point_rate: that of zero points, as a fraction of the grid.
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
    """Quantization-aware training: the weights learn too.

    Attributes:
        learning_rate: that of weights, as a fraction of each tensor's root mean square. The default is 0.01
            at 2 bits, and less for wider schemes, which have less to repair.
        dampening: the final weight of a penalty that stops weights from oscillating between two codes.
        keep_codes: weights move with their scale, so that learning it does not undo a method's rounding.
    """

    steps: PositiveInt = 2000
    learning_rate: NonNegativeFloat | None = None
    dampening: NonNegativeFloat = 0.0
    keep_codes: bool = False
