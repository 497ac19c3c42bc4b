"""`qjax vectors`: each layer's inputs, accumulator and output, for a test bench."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from qjax.cli.shared import start_jax, stdout
from qjax.errors import QjaxError


def vectors(
    model: Annotated[Path, Argument(help="An integer model: .safetensors, or a quantized .onnx or .tflite.")],
    data: Annotated[str, Option(help="Inputs, such as an .npz file.")],
    out: Annotated[Path, Option("--out", "-o", help="An .npz file, or a new folder for hex files.")],
    limit: Annotated[int, Option(min=1, help="The most examples to run, spread evenly.")] = 1,
    force: Annotated[bool, Option("--force", help="Replace the .npz file if it exists.")] = False,
) -> None:
    """Write each layer's inputs, constants, accumulator and output as test vectors."""
    if out.expanduser().is_file() and not force:
        raise QjaxError(f"The output {out} exists. Name another, or replace an .npz file with --force.")
    start_jax()
    import qjax
    from qjax.batching.sequences import batches_for

    integer = qjax.load(model)
    if not isinstance(integer, qjax.IntegerModel):
        raise QjaxError(f"{model} holds no integer model. Make one with `qjax quantize`.")
    batch = batches_for(integer, qjax.data.load(data, inputs=integer), "data").sample(limit)
    qjax.save_vectors(integer, out, {name: batch.inputs[name] for name in integer.inputs})
    stdout.print(f"Wrote {out}")
