"""A matplotlib figure that needs no pyplot, and so changes none of its global state."""

import io
import warnings
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from qjax.display import shortened

BLUE, ORANGE, GREY = "#1f6fb4", "#e07b1a", "#777777"


class Plot(Figure):
    """A notebook shows it even though pyplot never set up its inline backend."""

    def _repr_png_(self) -> bytes:
        return png(self, dpi=100)


def panels(count: int, columns: int, size: tuple[float, float], **options: Any) -> tuple[Plot, list[Axes]]:
    """A figure with `count` axes, each of `size` inches."""
    columns = min(count, columns)
    rows = -(-count // columns)
    figure = Plot(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **options).ravel())
    for unused in axes[count:]:
        unused.remove()
    for panel in axes[:count]:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
        panel.set_axisbelow(True)
    return figure, axes[:count]


def label(name: Any) -> str:
    """A user's name as matplotlib text: short, and with no "$" to start a formula."""
    return shortened(" ".join(str(name).split())).replace("$", r"\$")


def png(figure: Figure, dpi: int) -> bytes:
    image = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the tables show such names in full
        figure.savefig(image, format="png", dpi=dpi, metadata={"Software": None})
    return image.getvalue()
