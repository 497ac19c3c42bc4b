"""The ranges of tensors whose scheme has a scale rule, which takes the place of the range pass."""

import jax
import numpy as np

from qjax.batching.masked_tokens import find_paddings, with_real_places
from qjax.errors import QjaxError
from qjax.programs import program
from qjax.ranges.task import Ranges, Task
from qjax.readings.model import infer_specs
from qjax.readings.reading import compute

# A rule sees all its values at once, so it gets as many examples as keep these tensors within this many.
_VALUES = 2**26

_real_places = program(with_real_places, static="names")


def ruled_ranges(task: Task) -> Ranges:
    ruled = [name for name, scheme in task.schemes.items() if scheme.scale_rule and name not in task.pins]
    ranges = {name: task.extremes(name) for name in ruled if name not in task.activations}
    if not (names := tuple(name for name in ruled if name in task.activations)):
        return ranges
    if task.calibration is None:
        raise QjaxError(
            f"The scale rule of {task.schemes[names[0]].name} needs the values of {names[0]!r}. Give "
            "calibration data, or fix its range in tensor_ranges."
        )
    specs, inputs = infer_specs(task.model), task.model.graph.inputs
    traced = next((x.example[x.batch_axis] for x in inputs if x.batch_axis is not None), 1)
    task.data.keep()
    sample = task.data.sample(max(_VALUES * traced // max(sum(specs[x].size for x in names), 1), 1)).inputs
    if (paddings := find_paddings(task.model, sample)) is None:
        tensors = [(x, True) for x in compute(task.model, sample, names)]
    else:
        tensors = _real_places(task.model, sample, paddings, names)
    for name, (x, real) in zip(names, jax.device_get(tensors), strict=True):
        scheme, real = task.schemes[name], np.broadcast_to(real, x.shape)
        values = x[real.all(axis=-1)] if scheme.granularity == "channel" and x.ndim > 1 else x[real]
        if values.size:
            ranges[name] = jax.device_get(scheme.observe(values))
    return ranges
