"""`load` and `save`: the format follows from the file's name."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal, TypedDict, TypeVar, Unpack, overload

from qjax.errors import QjaxError, unknown
from qjax.files import as_path, checked_file, format_suffix
from qjax.importers.inputs import Pinning
from qjax.passes.pinning import pin_reading, pin_shapes
from qjax.readings.integer import IntegerModel
from qjax.readings.model import Model
from qjax.readings.reading import Reading
from qjax.readings.simulated import SimulatedModel
from qjax.schemes.bitstream import BitOrder
from qjax.storage import model_file
from qjax.targets import DEFAULT_TARGETS, RUNTIMES, runtime_for

_OWN_SUFFIX = ".safetensors"
HEADER_SUFFIX = ".h"  # a file for TFLite Micro as C source, which is only ever written
# The target whose arithmetic runs each format that a model can be exported to.
EXPORT_TARGETS = {suffix[1:]: target.name for suffix, target in DEFAULT_TARGETS.items()}
# How to come by each reading.
_WAY_TO = {
    Model: "For its float form, load it with as_float=True.",
    SimulatedModel: "A simulation comes from qjax.quantize, and is kept only by a .safetensors file.",
    IntegerModel: "An integer model comes from qjax.quantize and then qjax.lower.",
}

R = TypeVar("R", Model, SimulatedModel, IntegerModel)


class _LoadOptions(TypedDict, total=False):
    as_float: bool
    signature: str | None
    shapes: Mapping[str, Sequence[int | None]] | None
    constants: Mapping[str, Any] | None


class _SaveOptions(TypedDict, total=False):
    edges: Literal["float", "integer"] | None
    types: Literal["8bit", "vnni", "native"]
    bit_order: BitOrder


@overload
def load(source: str | os.PathLike[str], *, expect: type[R], **options: Unpack[_LoadOptions]) -> R: ...
@overload
def load(source: str | os.PathLike[str], *, expect: None = None, **options: Unpack[_LoadOptions]) -> Any: ...
def load(
    source: str | os.PathLike[str],
    *,
    expect: type[Reading] | None = None,
    as_float: bool = False,
    signature: str | None = None,
    shapes: Mapping[str, Sequence[int | None]] | None = None,
    constants: Mapping[str, Any] | None = None,
) -> Any:
    """Reads a model from a file, a folder or the Hugging Face hub. Loading never runs code from it.

    Args:
        source: A .safetensors file that qjax wrote, an .onnx or .tflite file, "hf:owner/name" for a model on
            the hub, or a folder with a copy of one.
        expect: `Model`, `SimulatedModel` or `IntegerModel`. A source that gives another reading is refused,
            and a type checker knows the result.
        as_float: Gives a float `Model` whatever the file holds, with its weights dequantized and its
            activations no longer rounded. It can be quantized again.
        signature: Which one to read of a .tflite file that has several.
        shapes: Pins free axes by input name, such as `{"x": (1, 3, 48, 192)}`. None leaves an axis as it is.
        constants: Turns inputs of a float model into constants, such as `{"sr": 16000}`. With `shapes`, they
            decide a file's shape arithmetic and its branches.

    Returns:
        The reading that a .safetensors file was saved from, an `IntegerModel` for an .onnx or .tflite file
        with quantized activations, or a float `Model`. An .onnx file in which qjax quantized only the weights
        gives an `IntegerModel` too.
    """
    if expect not in (None, *_WAY_TO):
        raise QjaxError(f"expect takes qjax.Model, qjax.SimulatedModel or qjax.IntegerModel, not {expect!r}.")
    model = _read(source, as_float, signature, shapes, constants)
    if expect is not None and not isinstance(model, expect):
        raise QjaxError(
            f"{source} loads as {type(model).__name__}, but {expect.__name__} is expected. {_WAY_TO[expect]}"
        )
    return model


def _read(
    source: str | os.PathLike[str], as_float: bool, signature: str | None, shapes: Any, constants: Any
) -> Reading:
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


def save(model: Reading, path: str | os.PathLike[str], **options: Unpack[_SaveOptions]) -> None:
    """Writes a model, replacing any file of that name only once the new one is complete.

    Args:
        model: Any of the three readings for .safetensors, an integer or a float model for .gguf, and an
            `IntegerModel` for the other formats.
        path: Its suffix chooses the format: .safetensors, .onnx, .tflite, .h, .qonnx or .gguf.
        **options: Those below. One that the format does not have is refused.

    Keyword Args:
        edges (str): For .onnx, .tflite and .h: whether the file takes and returns "float" values or "integer"
            codes. By default it has codes where the model's source had them, or if the recipe had
            `preserve_type=False`.
        types (str): For .onnx. The default, "8bit", is exact on every x86 processor. With "vnni", 8-bit
            weights are int8, which needs VNNI or a session option to be exact. With "native", schemes of up
            to 4 bits and of more than 8 get ONNX's 4- and 16-bit types, which ONNX Runtime computes in float.
        bit_order (str): For .safetensors. A packed code starts with its least significant bit under "little",
            the default, and with its most significant one under "mindspore".
    """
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
