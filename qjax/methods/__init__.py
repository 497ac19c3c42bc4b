"""Methods: passes that change weights so that they survive quantization."""

from qjax.methods.bias_correction import BiasCorrection
from qjax.methods.equalize import Equalize
from qjax.methods.gptq import GPTQ
from qjax.methods.method import Method
from qjax.methods.tune import Tune

__all__ = ["GPTQ", "BiasCorrection", "Equalize", "Method", "Tune"]
