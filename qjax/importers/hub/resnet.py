"""timm's ResNets (He et al. 2016, arXiv 1512.03385), channels-last, with nodes named after its modules."""

import math
from typing import NamedTuple

from qjax.errors import QjaxError
from qjax.importers.builder import Builder
from qjax.importers.hub import timm
from qjax.importers.hub.checkpoint import Checkpoint
from qjax.ops.arithmetic import Add
from qjax.ops.batch_norm import BatchNorm
from qjax.ops.conv import Conv
from qjax.ops.dense import Dense
from qjax.ops.elementwise import Elementwise
from qjax.ops.pooling import MaxPool, Mean
from qjax.readings.model import Model


class Layout(NamedTuple):
    depths: tuple[int, ...]  # the blocks in each stage
    convolutions: int  # in a block
    strided: int  # which of them has the block's stride, from 1


LAYOUTS = {
    "resnet18": Layout((2, 2, 2, 2), convolutions=2, strided=1),
    "resnet34": Layout((3, 4, 6, 3), convolutions=2, strided=1),
    "resnet50": Layout((3, 4, 6, 3), convolutions=3, strided=2),
    "resnet101": Layout((3, 4, 23, 3), convolutions=3, strided=2),
    "resnet152": Layout((3, 8, 36, 3), convolutions=3, strided=2),
}


def build(layout: Layout, checkpoint: Checkpoint) -> Model:
    """From "x", of any height and width, to "logits"; or to "global_pool" if the model has no classes."""
    timm.check_standard(checkpoint)
    height, width, channels = timm.image_size(checkpoint)
    _check_size(checkpoint, "in_chans", channels, checkpoint.take("conv1.weight", rank=4).shape[1])
    net = _ResNet(checkpoint)
    x = net.input("x", (None, None, None, channels), example=(2, height, width, channels))
    x = net.relu("act1", net.normalized_conv("conv1", "bn1", x, stride=2))
    x = net.add(MaxPool((3, 3), (2, 2), ((1, 1), (1, 1))), x, name="maxpool")
    for stage, depth in enumerate(layout.depths, start=1):
        for index in range(depth):
            x = net.block(f"layer{stage}.{index}", layout, x, stride=2 if stage > 1 and index == 0 else 1)
    x = net.add(Mean((1, 2)), x, name="global_pool")
    if (classes := timm.class_count(checkpoint)) != 0:
        _check_size(checkpoint, "num_classes", classes, len(checkpoint.take("fc.bias", rank=1)))
        weight = net.constant("fc.weight", checkpoint.take("fc.weight", rank=2).T)
        x = net.add(Dense(), x, weight, net.vector("fc.bias"), name="fc", output="logits")
    checkpoint.check_all_taken(ignored_suffixes=(".num_batches_tracked",))
    return net.build(x)


def _check_size(checkpoint: Checkpoint, key: str, stated: int | None, stored: int) -> None:
    if stated not in (None, stored):
        raise QjaxError(
            f"The config of {checkpoint.name} makes {key} {stated!r}, but its weights are for {stored}. "
            f"Set {key} in its model_args, or save the model again with timm."
        )


class _ResNet(Builder):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.checkpoint = checkpoint

    def vector(self, name: str) -> str:
        return self.constant(name, self.checkpoint.take(name, rank=1))

    def relu(self, name: str, x: str) -> str:
        return self.add(Elementwise.of("clip", 0, math.inf), x, name=name)

    def normalized_conv(self, conv: str, norm: str, x: str, stride: int) -> str:
        weight = self.checkpoint.take(f"{conv}.weight", rank=4).transpose(2, 3, 1, 0)
        padding = tuple((size // 2, size // 2) for size in weight.shape[:2])
        x = self.add(Conv((stride, stride), padding), x, self.constant(f"{conv}.weight", weight), name=conv)
        vectors = (
            self.vector(f"{norm}.{part}") for part in ("weight", "bias", "running_mean", "running_var")
        )
        return self.add(BatchNorm(1e-5), x, *vectors, name=norm)

    def block(self, name: str, layout: Layout, x: str, stride: int) -> str:
        shortcut = x
        for index in range(1, layout.convolutions + 1):
            own_stride = stride if index == layout.strided else 1
            x = self.normalized_conv(f"{name}.conv{index}", f"{name}.bn{index}", x, own_stride)
            if index < layout.convolutions:
                x = self.relu(f"{name}.act{index}", x)
        if stride > 1 or self.specs[x].shape[-1] != self.specs[shortcut].shape[-1]:
            shortcut = self.normalized_conv(f"{name}.downsample.0", f"{name}.downsample.1", shortcut, stride)
        return self.relu(f"{name}.act{layout.convolutions}", self.add(Add(), x, shortcut, name=f"{name}.add"))
