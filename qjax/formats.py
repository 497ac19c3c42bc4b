"""`load` and `save`: the format follows from the file's name."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from qjax.errors import QjaxError, unknown
from qjax.files import as_path, checked_file, format_suffix
from qjax.importers.inputs import Pinning
from qjax.passes.pinning import pin_reading, pin_shapes
from qjax.readings.reading import Reading
from qjax.storage import model_file
from qjax.targets import DEFAULT_TARGETS, RUNTIMES, runtime_for

_OWN_SUFFIX = ".safetensors"
HEADER_SUFFIX = ".h"  # a file for TFLite Micro as C source, which is only ever written
# The target whose arithmetic runs each format that a model can be exported to.
EXPORT_TARGETS = {suffix[1:]: target.name for suffix, target in DEFAULT_TARGETS.items()}


def load(
    source: str | os.PathLike[str],
    *,
    as_float: bool = False,
    signature: str | None = None,
    shapes: Mapping[str, Sequence[int | None]] | None = None,
    constants: Mapping[str, Any] | None = None,
) -> Any:
    """The `Model`, `SimulatedModel` or `IntegerModel` in a file. Loading never runs code from it.

    "hf:owner/name" is a model on the Hugging Face hub, and a folder is a copy of one.

    Args:
        as_float: gives a float `Model` whatever the file holds, with its weights dequantized and its
            activations no longer rounded. It can be quantized again.
        signature: which one to read of a .tflite file that has several.
        shapes: pins free axes by input name, such as `{"x": (1, 3, 48, 192)}`. None leaves an axis as it is.
        constants: turns inputs of a float model into constants, such as `{"sr": 16000}`. With `shapes`, they
            decide a file's shape arithmetic and its branches.
    """
    path = as_path(source, "model")
    if signature is not None and path.suffix.lower() != ".tflite":
        raise QjaxError(f"Only a .tflite file has signatures. Load {source} without signature=.")
    options = {} if signature is None else {"signature": signature}
    try:
        if is_hub_model(source):
            return pin_reading(resolve_name("qjax.importers.hub:read")(source), shapes, constants)
        if path.suffix.lower() == HEADER_SUFFIX:
            raise QjaxError(
                f"qjax writes C headers such as {source}, but does not read them. Save the model as .tflite "
                "too, with the target litert-micro, which gives the same bytes."
            )
        if _suffix(path) == _OWN_SUFFIX:
            return pin_reading(model_file.read(checked_file(path, "model"), as_float), shapes, constants)
        if _suffix(path) == ".gguf":
            raise QjaxError(
                f"qjax writes and verifies GGUF files, but does not load them. In place of {source}, load "
                "the checkpoint that it was made from, or the model saved as .safetensors."
            )
        if _suffix(path) == ".qonnx":
            raise QjaxError(
                f"qjax writes and verifies QONNX files, but does not load them. In place of {source}, load "
                "the model saved as .safetensors. To verify the file, give that as the model."
            )
        # An importer's package is named after its files' suffix. It needs an optional package too.
        read = resolve_name(f"qjax.importers{_suffix(path)}.reader:read")
        model = read(checked_file(path, "model"), as_float, pinning=Pinning(shapes, constants), **options)
        # The import frees a batch of 1 where it can, and that may be a pin.
        pins = {name: shape for name, shape in (shapes or {}).items() if name in model.inputs}
        return model._with_graph(pin_shapes(model.graph, pins)) if pins else model
    except MemoryError as error:
        raise QjaxError(f"There is not enough memory to load the model {source}.") from error


def is_hub_model(source: str | os.PathLike[str]) -> bool:
    return os.fspath(source).startswith("hf:") or os.path.isdir(os.path.expanduser(source))


def save(model: Reading, path: str | os.PathLike[str], **options: Any) -> None:
    """Writes a model, replacing any file of that name only once the new one is complete."""
    if not isinstance(path, str | os.PathLike):
        raise QjaxError(f"save takes a model and then a path, but the path is a {type(path).__name__}.")
    path = as_path(path, "model")
    write = writer(path, model)
    known = list(inspect.signature(write).parameters)[2:]
    for option in options:
        if option not in known:
            raise unknown(f"option for a {format_suffix(path)} file:", option, known)
    write(model, path, **options)


def writer(path: Path, model: Reading | None = None) -> Callable[..., Any]:
    """The function that writes such a file. Asking for it checks the suffix and any optional package."""
    if path.suffix.lower() == HEADER_SUFFIX:
        return resolve_name("qjax.targets.litert_micro.header:write")
    suffix = _suffix(path, HEADER_SUFFIX)
    return model_file.write if suffix == _OWN_SUFFIX else resolve_name(runtime_for(suffix, model).writer)


def _suffix(path: Path, *others: str) -> str:
    if format_suffix(path) not in (known := sorted((_OWN_SUFFIX, *RUNTIMES, *others))):
        raise unknown(f"model format of {str(path)!r}:", path.suffix, known)
    return format_suffix(path)
