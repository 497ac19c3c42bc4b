"""`Recipe`: every choice about how a model is quantized."""

from qjax.recipe.recipe import Recipe

__all__ = ["Recipe"]
