"""The reference networks, written with `qjax.nn`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array

from qjax import nn
from qjax.zoo.training import Fitting, Trainable

CLASSES = 10

Params = dict[str, dict[str, Array]]
# Applies the batch norm of this name: with running statistics, or in training with the batch's.
Normalize = Callable[[str, Array], Array]


@dataclass(frozen=True)
class Network:
    """An image classifier, and the training settings that suit it."""

    image: tuple[int, int, int]
    init: Callable[[Array], Params]
    logits: Callable[[Params, Array, Normalize], Array]
    epochs: int
    batch_size: int
    learning_rate: float
    generator: str = "threefry2x32"  # of the initial weights

    def train(self, params: Params, key: Array, x: Array) -> tuple[Array, Params]:
        running = {}

        def normalize(name: str, x: Array) -> Array:
            x, running[name] = nn.batch_norm_train(params[name], x)
            return x

        return self.logits(params, x, normalize), running

    def predict(self, params: Params, x: Array) -> Array:
        return self.logits(params, x, lambda name, x: nn.batch_norm(params[name], x))

    @property
    def trainable(self) -> Trainable:
        return Trainable(
            lambda seed: jax.jit(self.init)(jax.random.key(seed, impl=self.generator)),
            self.train,
            self.predict,
        )

    @property
    def fitting(self) -> Fitting:
        return Fitting(epochs=self.epochs, batch_size=self.batch_size, learning_rate=self.learning_rate)


def _init(key: Array, features: int, **convolutions: dict[str, Any]) -> Params:
    """Convolutions, each with its batch norm, and a dense head."""
    *keys, head_key = jax.random.split(key, len(convolutions) + 1)
    params = {"head": nn.init_dense(head_key, features, CLASSES)}
    for own_key, (name, sizes) in zip(keys, convolutions.items(), strict=True):
        params[name] = nn.init_conv(own_key, **sizes, bias=False)
        params[f"{name}_norm"] = nn.init_batch_norm(sizes["outputs"])
    return params


def _init_digits(key: Array) -> Params:
    return _init(key, 4 * 4 * 32, conv1={"inputs": 1, "outputs": 16}, conv2={"inputs": 16, "outputs": 32})


def _digits(params: Params, x: Array, normalize: Normalize) -> Array:
    x = nn.relu(normalize("conv1_norm", nn.conv(params["conv1"], x)))
    x = nn.relu(normalize("conv2_norm", nn.conv(params["conv2"], x, stride=2)))
    return nn.dense(params["head"], nn.flatten(x))


def _init_fashion(key: Array) -> Params:
    return _init(
        key,
        3 * 3 * 64,
        stem={"inputs": 1, "outputs": 32, "window": 4},
        down={"inputs": 32, "outputs": 48},
        residual={"inputs": 48, "outputs": 48},
        depthwise={"inputs": 48, "outputs": 48, "groups": 48},
        pointwise={"inputs": 48, "outputs": 48, "window": 1},
        mix={"inputs": 96, "outputs": 64},
    )


def _fashion(params: Params, x: Array, normalize: Normalize) -> Array:
    """2.4 million multiply-adds, nearly all at 7×7, where wide layers are cheap and forgive 4-bit codes."""

    def layer(name: str, x: Array, **geometry: Any) -> Array:
        return normalize(f"{name}_norm", nn.conv(params[name], x, **geometry))

    x = nn.relu(layer("stem", x, stride=2))
    x = nn.relu(layer("down", x, stride=2))
    x = nn.relu(nn.add(x, layer("residual", x)))
    branch = nn.relu(layer("depthwise", x, groups=x.shape[-1]))
    branch = nn.relu(layer("pointwise", branch))
    x = nn.relu(layer("mix", nn.concat([x, branch]), stride=2, padding="VALID"))
    return nn.dense(params["head"], nn.flatten(x))


NETWORKS = {
    # JAX's default generator takes longer to compile than this network takes to train.
    "digits-cnn": Network(
        (8, 8, 1), _init_digits, _digits, epochs=12, batch_size=64, learning_rate=0.01, generator="rbg"
    ),
    "fashion-cnn": Network(
        (28, 28, 1), _init_fashion, _fashion, epochs=6, batch_size=128, learning_rate=0.006
    ),
}
