"""The error and the warning that qjax raises about what a user supplied."""

import difflib
import importlib
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType

_EXTRAS = {"onnx": "onnx onnxruntime", "litert": "ai-edge-litert", "hub": "huggingface_hub tokenizers"}
_EXTRAS |= {"micro": "ai-edge-litert tflite-micro", "qonnx": "onnx onnxruntime qonnx", "gguf": "gguf"}


class QjaxError(ValueError):
    """A mistake in a model, recipe, config or data set. The message names it and says what to do."""


class QjaxWarning(UserWarning):
    """Something that works, but is likely to cost accuracy or exactness."""


def unknown(what: str, name: object, known: Iterable[str]) -> QjaxError:
    """The error for a name that is not among `known`, suggesting the nearest one."""
    choices = list(known)
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1, cutoff=0.5)
    hint = f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""
    listed = ", ".join(choices[:24]) + (", ..." if len(choices) > 24 else "")
    return QjaxError(f"Unknown {what} {name!r}.{hint} Known: {listed or 'none'}.")


def require(module: str, extra: str) -> ModuleType:
    """Imports a module that one of the extras brings, or says what to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise QjaxError(
            f"This needs {module.partition('.')[0]}, which comes with qjax's extra `{extra}`. Install qjax "
            f"with that extra, or run: pip install {_EXTRAS[extra]}"
        ) from error


def warn(message: str) -> None:
    warnings.warn(message, QjaxWarning, stacklevel=3)


@contextmanager
def blaming(culprit: object) -> Iterator[None]:
    """Puts `culprit` before the message of a `QjaxError` from inside the block."""
    try:
        yield
    except QjaxError as error:
        raise QjaxError(f"{culprit}: {error}") from error.__cause__
