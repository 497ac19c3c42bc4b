"""How ranges move while they are learned."""

from collections.abc import Iterator
from contextlib import contextmanager

import pandas as pd

from qjax.diagnosis import plots
from qjax.readings.encoding import ParamsByTensor
from qjax.schemes.params import bounds
from qjax.training.trainer import watching
from qjax.views.figure import Plot


class RangeHistory:
    """Snapshots of every range, from `record_ranges`.

    Runs that follow one another continue the count of steps.
    """

    def __init__(self) -> None:
        self._rows: list[tuple[int, str, float, float]] = []
        self._earlier_steps = self._done = 0

    @property
    def frame(self) -> pd.DataFrame:
        """The columns `step`, `tensor`, `lo` and `hi`. Of per-channel ranges, it has the widest."""
        return pd.DataFrame(self._rows, columns=["step", "tensor", "lo", "hi"])

    def plot(self, tensors: plots.Names = None) -> Plot:
        """Draws the ends of some ranges against the step.

        Args:
            tensors: A name or several. By default, the six that moved most.

        Returns:
            A matplotlib figure.
        """
        return plots.learned_ranges(self.frame, tensors)

    def _record(self, done: int, ranges: ParamsByTensor) -> None:
        if done <= self._done:
            self._earlier_steps += self._done
        self._done = done
        self._rows += [(self._earlier_steps + done, name, *bounds(own)) for name, own in ranges.items()]


@contextmanager
def record_ranges() -> Iterator[RangeHistory]:
    """Records the ranges of any "learned" pass or training that runs inside this `with` block.

    Yields:
        The history, which fills as the block runs.
    """
    history = RangeHistory()
    with watching(history._record):
        yield history
