"""`qjax verify`: an exported file in its real runtime, beside the integer model."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from qjax.cli.shared import Shapes, pins, start_jax, stderr, stdout


def verify(
    file: Annotated[Path, Argument(help="A quantized .onnx or .tflite file.")],
    data: Annotated[
        str | None, Option(help="Inputs, such as an .npz file. By default, seeded random ones.")
    ] = None,
    model: Annotated[
        Path | None,
        Option(help="The integer model (.safetensors) to compare with. By default, FILE imported."),
    ] = None,
    shapes: Shapes = None,
) -> None:
    """Run a file in ONNX Runtime or LiteRT beside the integer model. Exits with 1 on a true mismatch."""
    start_jax()
    import qjax
    from qjax.passes.pinning import pin_shapes
    from qjax.progress import show_progress
    from qjax.verification.verify import imported

    integer = imported(file) if model is None else qjax.load(model)
    if shapes:  # Only now: the runtime takes the file as it is, with its free axes.
        integer = integer._with_graph(pin_shapes(integer.graph, pins(shapes)["shapes"]))
    inputs = None if data is None else qjax.data.load(data, inputs=integer)
    with show_progress(stderr):
        report = qjax.verify(file, inputs, integer)
    stdout.print(str(report))
    if report.mismatches:
        raise typer.Exit(1)
