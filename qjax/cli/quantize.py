"""`qjax quantize`: one model and one recipe, with no config."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Argument, Option

from qjax.cli.shared import Constants, Device, Shapes, Signature, pins, say, start_jax, stderr, stdout
from qjax.errors import QjaxError, unknown
from qjax.files import format_suffix

_TEXT_LENGTH, _TEXT_EXAMPLES = 512, 64


def quantize(
    model: Annotated[str, Argument(help="A float .onnx, .tflite or .safetensors, hf:NAME or a folder.")],
    out: Annotated[Path, Option("--out", "-o", help="A .safetensors, .onnx, .tflite, .h, .qonnx, .gguf.")],
    preset: Annotated[str | None, Option(help="w8a16, gguf-q4_0, armnn, mindspore, ...")] = None,
    weights: Annotated[str | None, Option(help="A scheme such as int4/group128, or float.")] = None,
    activations: Annotated[str | None, Option(help="A scheme such as QSymmS16, or float.")] = None,
    ranges: Annotated[
        str | None, Option(help="A range pass. By default the preset's; with none and no data, propagate.")
    ] = None,
    calibration: Annotated[
        str | None, Option(help="A .npz, a .npy, a folder of images, text, an Arm NN list or a data set.")
    ] = None,
    tokenizer: Annotated[
        str | None, Option(help="For text: hf:NAME or a folder. A hub model brings its own.")
    ] = None,
    length: Annotated[
        int | None, Option(min=1, help="The tokens in each example of text. For the Llama family, 512.")
    ] = None,
    limit: Annotated[
        int | None,
        Option(min=1, help="The most examples to calibrate on, spread evenly. For a Llama's text, 64."),
    ] = None,
    input_range: Annotated[
        list[str] | None,
        Option(metavar="[NAME=]LO,HI", help="An input's range. Repeat it for several inputs."),
    ] = None,
    tensor_range: Annotated[
        list[str] | None, Option(metavar="NAME=LO,HI", help="Pins the range of any tensor or node.")
    ] = None,
    output_kind: Annotated[
        list[str] | None, Option(metavar="[NAME=]KIND", help="logits, probabilities or indices.")
    ] = None,
    fields: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any other field of the recipe, in YAML.")
    ] = None,
    as_float: Annotated[bool, Option("--as-float", help="Dequantize the model first.")] = False,
    signature: Signature = None,
    shapes: Shapes = None,
    constants: Constants = None,
    preserve_type: Annotated[bool, Option(help="Floats in and out, or codes.")] = True,
    target: Annotated[str | None, Option(help="By default the runtime of the output's format.")] = None,
    bit_order: Annotated[str | None, Option(help="Of packed codes: little or mindspore.")] = None,
    force: Annotated[bool, Option("--force", help="Replace the output if it exists.")] = False,
    device: Device = None,
) -> None:
    """Quantize one model and save its integer form."""
    out = out.expanduser()
    _check_output(out, force)
    bounds = [_parse_range("--input-range", text) for text in input_range or ()]
    pinned = [_parse_range("--tensor-range", text) for text in tensor_range or ()]
    kinds = [(name.strip(), kind) for name, _, kind in (text.rpartition("=") for text in output_kind or ())]
    if calibration is None and (length or limit):
        raise QjaxError("--length and --limit are options of --calibration. Give that, or leave them out.")
    start_jax(device)
    import qjax
    from qjax.experiment.config_file import parse_override, set_key
    from qjax.formats import EXPORT_TARGETS, HEADER_SUFFIX

    options = _save_options(out, bit_order)
    flags = {"weights": weights, "activations": activations, "ranges": ranges}
    changes: dict[str, Any] = {
        field: None if value == "float" and field != "ranges" else value
        for field, value in flags.items()
        if value is not None
    }
    changes["preserve_type"] = preserve_type
    by_suffix = EXPORT_TARGETS | {HEADER_SUFFIX[1:]: "litert-micro"}
    if target := target or by_suffix.get(format_suffix(out)[1:]):
        changes["target"] = target
    for text in fields or ():
        set_key(changes, *parse_override(text))
    recipe = _recipe(preset, changes, calibrated=calibration is not None)

    for method in recipe.methods:
        if limit and (most := getattr(method, "samples", limit)) < limit:
            say(
                f"{method.name} reads only {most} examples. Raise its `samples` with --set methods=...",
                "warning",
            )

    source = qjax.load(model, as_float=as_float, signature=signature, **pins(shapes, constants))
    if not isinstance(source, qjax.Model):
        raise QjaxError(f"{model} is quantized already. Name its float model, or pass --as-float.")
    source = source.declare(_by_name("--output-kind", "outputs", kinds, source.outputs))
    recipe = recipe.replace(
        input_ranges=recipe.input_ranges | _by_name("--input-range", "inputs", bounds, source.inputs),
        tensor_ranges=recipe.tensor_ranges | _by_name("--tensor-range", "nodes", pinned, source.nodes),
    )
    data = None if calibration is None else _calibration(calibration, model, source, tokenizer, length, limit)
    with _resumable(out, source, recipe, data):
        integer = qjax.lower(qjax.quantize(source, recipe, data))
        _check_output(out, force)
        qjax.save(integer, out, **options)
    stdout.print(f"Wrote {out} ({out.stat().st_size:,} bytes)")
    if integer.float_ops and not integer.plan.target.weights_only:
        count = f"{len(integer.float_ops)} of {len(integer.graph.live_nodes)}"
        stdout.print(f"{count} nodes compute in float. `qjax inspect` says why.")
    if left := integer.float_weights:
        # A GGUF file holds them in another type than the model does.
        size = "" if out.suffix.lower() == ".gguf" else f" of {sum(map(integer.weight_bytes, left)):,} bytes"
        stdout.print(f"{len(left)} weights{size} stay in float.")


def _calibration(
    path: str, name: str, model: Any, tokenizer: str | None, length: int | None, limit: int | None
) -> Any:
    from qjax.data.dataset import thinned
    from qjax.data.source import described
    from qjax.data.text import SUFFIXES
    from qjax.formats import is_hub_model
    from qjax.importers.hub.checkpoint import Checkpoint
    from qjax.importers.hub.tokenizer import text_limits

    is_llama = any(node.op.kind == "rotary" for node in model.graph.nodes)
    folder = name if is_hub_model(name) else tokenizer
    if is_llama and folder and Path(path).suffix.lower() in SUFFIXES:
        # The attention of a whole window of such a model would not fit in memory.
        length = length or min(text_limits(Checkpoint(folder)).window or _TEXT_LENGTH, _TEXT_LENGTH)
        limit = limit or _TEXT_EXAMPLES
    # A hub model says how its text and its image files are read. Arrays are taken as they are.
    steps: Any = None if os.path.isdir(os.path.expanduser(path)) else {}
    chosen = described({"path": path, "tokenizer": tokenizer, "preprocess": steps, "length": length})
    data = chosen.open(model.graph, name)
    return thinned(data, limit) if limit else data


@contextmanager
def _resumable(out: Path, model: Any, recipe: Any, data: Any) -> Iterator[None]:
    """Keeps the work on a large model beside the output, until that is written."""
    from qjax.experiment import fingerprint
    from qjax.graph.deferred import any_deferred
    from qjax.progress import show_progress
    from qjax.training.checkpoint import checkpointing

    folder = out.with_name(f".{out.name}.partial")
    key = None
    if any_deferred(model.stored) and recipe.methods and data is not None:
        given = fingerprint.of_code(), fingerprint.of_model(model), recipe.to_config(), data.fingerprint()
        key = fingerprint.of_values(*given)
    with show_progress(stderr), checkpointing(folder / key if key else None):
        yield
    shutil.rmtree(folder, ignore_errors=True)


def _check_output(out: Path, force: bool) -> None:
    if out.is_dir():
        raise QjaxError(f"The output {out} is a folder. Name a file.")
    if out.exists() and not force:
        raise QjaxError(f"The output {out} exists. Name another file, or replace it with --force.")
    folder = next(parent for parent in out.absolute().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise QjaxError(f"Cannot write {out}: {folder} is not a folder that can be written to.")


def _save_options(out: Path, bit_order: str | None) -> dict[str, Any]:
    from qjax.formats import writer
    from qjax.schemes.bitstream import BitOrder

    writer(out)
    if bit_order is None:
        return {}
    if bit_order not in get_args(BitOrder):
        raise unknown("--bit-order", bit_order, get_args(BitOrder))
    if out.suffix.lower() != ".safetensors":
        raise QjaxError(f"--bit-order is for .safetensors files; {out.suffix} has an order of its own.")
    return {"bit_order": bit_order}


def _recipe(preset: str | None, changes: dict[str, Any], calibrated: bool) -> Any:
    """Unless --ranges is given, data turns static ranges into observed ones, as Arm NN's list does."""
    from qjax.ranges import Propagate, Static
    from qjax.recipe import Recipe
    from qjax.targets import get_target

    recipe = Recipe(**changes) if preset is None else Recipe.preset(preset, **changes)
    if "ranges" not in changes and calibrated and isinstance(recipe.ranges, Static):
        recipe = recipe.replace(ranges="minmax")
    if "ranges" not in recipe.model_fields_set and not calibrated:
        recipe = recipe.replace(ranges="propagate")
    is_weights_alone = recipe.activations is None and recipe.product_inputs in (None, "auto")
    if not calibrated and is_weights_alone and recipe.methods and "methods" not in changes:
        say(
            f"Without --calibration, {preset} rounds each weight to its nearest code, which loses more.",
            "warning",
        )
        recipe = recipe.replace(methods=())
    data_free = isinstance(recipe.ranges, Static | Propagate)
    if calibrated and data_free:
        raise QjaxError(f"--ranges {changes['ranges']} reads no data. Leave out either it or --calibration.")
    if not (calibrated or data_free or recipe.activations is None or get_target(recipe.target).weights_only):
        raise QjaxError("These ranges need data. Pass --calibration, or --ranges static or propagate.")
    return recipe


def _parse_range(flag: str, text: str) -> tuple[str, tuple[float, float]]:
    name, _, numbers = text.rpartition("=")
    try:
        lo, hi = map(float, numbers.split(","))
    except ValueError:
        raise QjaxError(f"{flag} takes LO,HI or NAME=LO,HI, such as 0,255, not {text!r}.") from None
    if not -float("inf") < lo <= hi < float("inf"):
        raise QjaxError(f"{flag} must be finite, with its minimum first, but got {text!r}.")
    return name.strip(), (lo, hi)


def _by_name(flag: str, what: str, given: list[tuple[str, Any]], names: tuple[str, ...]) -> dict[str, Any]:
    """A value without a name is for the only one of `names`."""
    values = {}
    for name, value in given:
        if not name and len(names) > 1:
            raise QjaxError(f"The model has the {what} {list(names)!r:.300}. Say which: {flag} NAME=...")
        if (name := name or names[0]) in values:
            raise QjaxError(f"{flag} is given twice for {name!r}.")
        values[name] = value
    return values
