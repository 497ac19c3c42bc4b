"""`qjax verify`: an exported file in its real runtime, beside the integer model."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from qjax.cli.shared import Shapes, pins, start_jax, stderr, stdout


def verify(
    file: Annotated[Path, Argument(help="A quantized .onnx, .tflite or .qonnx file, or a .gguf file.")],
    data: Annotated[
        str | None, Option(help="Inputs, such as an .npz file. By default, seeded random ones.")
    ] = None,
    model: Annotated[
        Path | None,
        Option(help="The integer model (.safetensors) to compare with. By default, FILE imported."),
    ] = None,
    shapes: Shapes = None,
) -> None:
    """Run a file beside the integer model, or compare a GGUF file's weights. Exits with 1 on a mismatch."""
    start_jax()
    import qjax
    from qjax.errors import QjaxError
    from qjax.passes.pinning import pin_shapes
    from qjax.progress import show_progress
    from qjax.verification.verify import imported

    is_gguf = file.suffix.lower() == ".gguf"
    if is_gguf and (data or shapes):
        raise QjaxError(f"Only the weights of {file} are compared. Leave out --data and --shape.")
    integer: Any = qjax.load(model) if model else None if is_gguf else imported(file)
    if shapes:  # Only now: the runtime takes the file as it is, with its free axes.
        integer = integer._with_graph(pin_shapes(integer.graph, pins(shapes)["shapes"]))
    inputs = None if data is None else qjax.data.load(data, inputs=integer)
    with show_progress(stderr):
        report = qjax.verify(file, inputs, integer)
    stdout.print(str(report))
    if report.mismatches:
        raise typer.Exit(1)
