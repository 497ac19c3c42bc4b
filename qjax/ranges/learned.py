"""Ranges learned by gradient descent on the simulated model, with the weights frozen."""

from qjax.ranges.calibrated import MSE
from qjax.ranges.task import AnyRangePass, RangePass, Ranges, Task
from qjax.training.settings import Learning
from qjax.training.trainer import train


class Learned(Learning, RangePass):
    """Learns every scale and zero point, starting from another pass. `Learning` has the other options."""

    name = "learned"

    start: AnyRangePass = MSE(weights=True)

    @property
    def rereads_data(self) -> bool:
        return True

    def __call__(self, task: Task) -> Ranges:
        task.data.keep()
        return train(task.simulate(self.start(task)), task.model, task.data, self, task.seed).params["ranges"]
