"""fashion-cnn from random weights, in Brevitas and in qjax: accuracy over seeds, and the cost of a step.

    python experiments/brevitas_from_scratch.py --seeds 0 1 2 [--only LIBRARY] [--json FILE]

Both have the same network, He-normal weights, Adam with a warm-up and a cosine, batches and epochs. The
first and last layers keep 8 bits, and neither estimates batch statistics again. qjax's accuracy is that of
its integer model, and Brevitas's that of its simulation. Runs that FILE already holds are not repeated, so
the libraries can run apart. It needs the `bench` extra; `--only brevitas --rounds 0` needs only Brevitas.
"""

import argparse
import gzip
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np

# The bits of the inner layers' weights, and of the activations that they read.
ROWS = {"float": None, "w2a2": (2, 2), "w1a2": (1, 2)}
BATCH, RATE, WARM_UP = 128, 0.006, 0.15
Data = dict[str, np.ndarray]


def read(folder: Path, prefix: str) -> Data:
    images, labels = (
        np.frombuffer(gzip.decompress((folder / f"{prefix}-{name}-ubyte.gz").read_bytes()), np.uint8)
        for name in ("images-idx3", "labels-idx1")
    )
    return {"x": images[16:].reshape(-1, 28, 28, 1) / np.float32(255), "label": labels[8:].astype(np.int64)}


class Qjax:
    def __init__(self, row: str, seed: int, train: Data, epochs: float) -> None:
        import qjax
        from qjax.batching.batches import Batches
        from qjax.zoo.networks import NETWORKS
        from qjax.zoo.training import Fit, Fitting

        model, self.training, self.calibration = qjax.zoo.outline("fashion-cnn"), None, train["x"][:1024]
        if bits := ROWS[row]:
            weights = "binary" if bits[0] == 1 else f"int{bits[0]}"
            recipe = qjax.Recipe(weights=weights, activations=f"uint{bits[1]}", edge_bits=8)
            self.training = qjax.Training(model, recipe, seed)
        fitting = Fitting(
            epochs=epochs, batch_size=BATCH, learning_rate=RATE, weight_decay=0, reestimate=False
        )
        network, data = NETWORKS["fashion-cnn"].trainable, Batches(model.graph, train)
        self.fit = Fit(network, data, len(train["x"]), fitting, seed, self.training)

    def stepper(self) -> Callable[[], Any]:
        return partial(self.fit.step, next(self.fit.arguments(0)))

    def accuracy(self, test: Data) -> float:
        import qjax

        self.fit.run("Training")
        model: Any = qjax.zoo.traced("fashion-cnn", self.fit.params)
        if self.training:
            model = qjax.lower(self.training.finish(model, *self.fit.quantizers, self.calibration))
        return qjax.evaluate(model, test)


def torch_network(bits: tuple[int, int] | None, observed_steps: int) -> Any:
    """Each layer rounds what it reads. Activation scales follow statistics for some steps, and then learn."""
    import torch
    from brevitas import nn as qnn
    from brevitas import quant
    from torch import nn
    from torch.nn.functional import pad, relu

    def quantizers(edge: bool) -> dict[str, Any]:
        weights, activations = (8, 8) if edge or not bits else bits
        reads = quant.Uint8ActPerTensorFloat.let(bit_width=activations, collect_stats_steps=observed_steps)
        if weights == 1:
            own = quant.SignedBinaryWeightPerTensorConst.let(scaling_impl_type="parameter", scaling_init=0.1)
        elif weights < 8:
            own = quant.Int8WeightPerChannelFloatMSE.let(
                bit_width=weights, scaling_impl_type="parameter_from_stats"
            )
        else:
            own = quant.Int8WeightPerChannelFloat
        return {"input_quant": reads, "weight_quant": own}

    def product(plain: Any, quantized: Any, *sizes: int, edge: bool = False, **options: Any) -> nn.Module:
        layer = quantized(*sizes, **options, **quantizers(edge)) if bits else plain(*sizes, **options)
        nn.init.kaiming_normal_(layer.weight)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
        return layer

    def conv(inputs: int, outputs: int, window: int, **options: Any) -> nn.Module:
        layer = product(nn.Conv2d, qnn.QuantConv2d, inputs, outputs, window, bias=False, **options)
        return nn.Sequential(layer, nn.BatchNorm2d(outputs))

    class Network(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.stem, self.down = conv(1, 32, 4, stride=2, padding=1, edge=True), conv(32, 48, 3, stride=2)
            self.residual, self.depthwise = conv(48, 48, 3, padding=1), conv(48, 48, 3, padding=1, groups=48)
            self.pointwise, self.mix = conv(48, 48, 1), conv(96, 64, 3, stride=2)
            self.head = product(nn.Linear, qnn.QuantLinear, 3 * 3 * 64, 10, edge=True)

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            x = relu(self.down(pad(relu(self.stem(x)), (0, 1, 0, 1))))
            x = relu(x + self.residual(x))
            branch = relu(self.pointwise(relu(self.depthwise(x))))
            return self.head(relu(self.mix(torch.cat([x, branch], 1))).flatten(1))

    return Network()


class Brevitas:
    def __init__(
        self, row: str, seed: int, train: Data, epochs: float, device: str = "cpu", observed_steps: int = 300
    ) -> None:
        import torch

        torch.manual_seed(seed)
        self.seed, self.device = seed, device
        self.network = torch_network(ROWS[row], observed_steps).to(device)
        self.x, self.labels = self._tensors(train)
        self.steps = max(round(epochs * (len(self.x) // BATCH)), 1)
        self.optimizer = torch.optim.Adam(self.network.parameters(), RATE)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, self._rate)

    def _tensors(self, data: Data) -> tuple[Any, Any]:
        import torch

        x, labels = (torch.tensor(data[name], device=self.device) for name in ("x", "label"))
        return x.reshape(-1, 1, 28, 28), labels

    def _rate(self, step: int) -> float:
        warm = int(self.steps * WARM_UP)
        return (
            step / warm if step < warm else (1 + math.cos(math.pi * (step - warm) / (self.steps - warm))) / 2
        )

    def _batches(self) -> Iterator[np.ndarray]:
        """In qjax's order."""
        for epoch in count():
            order = np.random.default_rng([self.seed, epoch]).permutation(len(self.x))
            yield from order[: len(order) // BATCH * BATCH].reshape(-1, BATCH)

    def _step(self, rows: np.ndarray) -> None:
        from torch.nn.functional import cross_entropy

        self.optimizer.zero_grad()
        cross_entropy(self.network(self.x[rows]), self.labels[rows]).backward()
        self.optimizer.step()
        self.schedule.step()

    def stepper(self) -> Callable[[], Any]:
        return partial(self._step, next(self._batches()))

    def accuracy(self, test: Data) -> float:
        import torch

        for rows in islice(self._batches(), self.steps):
            self._step(rows)
        x, labels = self._tensors(test)
        with torch.no_grad():
            classes = torch.cat([self.network.eval()(part).argmax(1) for part in x.split(500)])
        return (classes == labels).double().mean().item()


def step_seconds(libraries: list[str], train: Data, rounds: int = 30) -> dict[str, np.ndarray]:
    """On the CPU, in turn, by "LIBRARY ROW". Brevitas is timed after its slower first steps."""
    from timing import time_in_turn

    makers = {"qjax": Qjax, "brevitas": partial(Brevitas, observed_steps=1)}
    steps = {
        f"{name} {row}": makers[name](row, 0, train, 100).stepper() for name in libraries for row in ROWS
    }
    for step in steps.values():
        step()
    return time_in_turn(steps, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--epochs", type=float, default=3)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--only", choices=("brevitas", "qjax"))
    parser.add_argument("--device", default="cpu", help="for Brevitas's accuracy runs, such as cuda")
    parser.add_argument("--rounds", type=int, default=30, help="of timing; 0 leaves it out")
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--json", type=Path, default=Path("runs/brevitas.json"))
    options = parser.parse_args()
    libraries = [options.only] if options.only else ["brevitas", "qjax"]
    makers = {"qjax": Qjax, "brevitas": partial(Brevitas, device=options.device)}
    train, test = read(options.data, "train"), read(options.data, "t10k")

    runs = json.loads(options.json.read_text()) if options.json.exists() else []
    options.json.parent.mkdir(parents=True, exist_ok=True)
    for seed, row, library in (
        (s, r, name) for s in options.seeds for r in options.rows for name in libraries
    ):
        run = {"library": library, "row": row, "epochs": options.epochs, "seed": seed}
        if not any(run.items() <= other.items() for other in runs):
            runs.append(run | {"accuracy": makers[library](row, seed, train, options.epochs).accuracy(test)})
            options.json.write_text(json.dumps(runs, indent=1))
            print(f"{library} {row}, seed {seed}: {runs[-1]['accuracy']:.2%}", flush=True)

    scores = defaultdict(list)
    for run in (run for run in runs if run["epochs"] == options.epochs):
        scores[run["row"], run["library"]].append(run["accuracy"])
    for (row, library), own in sorted(scores.items()):
        error = f" ± {np.std(own, ddof=1) / math.sqrt(len(own)):.2%} (standard error)" if own[1:] else ""
        print(f"{library} {row}: mean {np.mean(own):.2%}{error} of {', '.join(f'{x:.2%}' for x in own)}")

    if options.rounds:
        from timing import median_with_spread

        seconds = step_seconds(libraries, train, options.rounds)
        for name, own in seconds.items():
            ratio = median_with_spread(own / seconds[f"{name.split()[0]} float"], "×")
            print(f"{name}: {np.median(own) * 1e3:.1f} ms a step, {ratio} its float step")


if __name__ == "__main__":
    main()
