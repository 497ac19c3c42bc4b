"""Methods: passes that change weights so that they survive quantization."""

from qjax.methods.method import Method

__all__ = ["Method"]
