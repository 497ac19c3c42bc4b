"""`Recipe`: every choice about how a model is quantized."""

from qjax.recipe.recipe import Override, Recipe
from qjax.recipe.select import Select

__all__ = ["Override", "Recipe", "Select"]
