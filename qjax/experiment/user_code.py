"""Functions that a config names."""

import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from qjax.errors import QjaxError, unknown
from qjax.options import Options


class Python(Options):
    """`module:function`. The module is looked for in `folder`, and then wherever Python looks."""

    python: str
    folder: str = "."

    def function(self) -> Callable[..., Any]:
        module, name = self._module(), self.python.rpartition(":")[2]
        if not callable(function := getattr(module, name, None)):
            known = [key for key, value in vars(module).items() if callable(value)]
            raise unknown(f"function in {module.__name__}:", name, known)
        return function

    def files(self) -> list[Path]:
        """The module's file, and those of the user's other modules that have been imported from beside it."""
        own = Path(getattr(self._module(), "__file__", None) or self.folder)
        others = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]))
        loaded = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
        near = [Path(file) for file in loaded if isinstance(file, str) and file.startswith(str(own.parent))]
        theirs = {file for file in near if not any(map(file.is_relative_to, others))}
        return sorted(file for file in {own, *theirs} if file.is_file())

    def _module(self) -> Any:
        module, _, function = self.python.rpartition(":")
        if not all(part.isidentifier() for part in (*module.split("."), function)):
            raise QjaxError(f'Write python as "module:function", as in "models:build", not {self.python!r}.')
        if self.folder not in sys.path:
            sys.path.insert(0, self.folder)
        try:
            return importlib.import_module(module.removesuffix(".py"))
        except (ImportError, SyntaxError) as error:
            raise QjaxError(f"Cannot import {module!r} from {self.folder}: {error}.") from error
