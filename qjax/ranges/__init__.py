"""Range passes: each is a function from a `Task` to `{tensor: (lo, hi) or QuantParams}`."""

from qjax.batching.rows import Batch
from qjax.ranges.calibrated import MSE, MinMax, Percentile
from qjax.ranges.fisher import Fisher
from qjax.ranges.kl import KL
from qjax.ranges.learned import Learned
from qjax.ranges.propagate import Propagate
from qjax.ranges.static import Static
from qjax.ranges.task import Task

__all__ = ["KL", "MSE", "Batch", "Fisher", "Learned", "MinMax", "Percentile", "Propagate", "Static", "Task"]
