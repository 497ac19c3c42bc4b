"""Methods: passes that change weights so that they survive quantization."""

from qjax.methods.adaround import AdaRound
from qjax.methods.awq import AWQ
from qjax.methods.bias_correction import BiasCorrection
from qjax.methods.equalize import Equalize
from qjax.methods.gptq import GPTQ
from qjax.methods.method import Method
from qjax.methods.mixed_precision import LearnedWidths, MixedPrecision
from qjax.methods.rotate import Rotate
from qjax.methods.smooth import Smooth
from qjax.methods.spin import Spin
from qjax.methods.tune import Tune

__all__ = [
    "AWQ",
    "GPTQ",
    "AdaRound",
    "BiasCorrection",
    "Equalize",
    "LearnedWidths",
    "Method",
    "MixedPrecision",
    "Rotate",
    "Smooth",
    "Spin",
    "Tune",
]
