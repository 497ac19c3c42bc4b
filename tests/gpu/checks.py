"""The checks of `make gpu`: small networks are quantized and lowered on the GPU and on the CPU, and compared.

With --stand-in, a second CPU device plays the GPU. Nothing here needs pytest, a runtime or any data.
"""

import argparse
import sys

import jax
import numpy as np

import qjax
from qjax import devices, nn

CASES = {
    "generic": ("convolutional", {}, 25),
    "onnxruntime": ("convolutional", {"target": "onnxruntime"}, 25),
    "litert": ("convolutional", {"target": "litert"}, 25),
    "litert-16x8": ("convolutional", {"target": "litert", "activations": "int16"}, 25),
    "searched": ("convolutional", {"weights": "int4", "ranges": {"mse": {"weights": True}}}, 10),
    "trained": ("convolutional", {"weights": "int4", "train": {"steps": 5}}, 10),
    "attention": ("attention", {}, 20),
    "groups": ("attention", {"weights": "int6/group16"}, 20),
    "tokens": ("attention", {"activations": "int8/token"}, 25),
    "mxfp4": ("attention", {"weights": "mxfp4", "activations": None}, 10),
}  # the network, the recipe, and the decibels by which the signal must exceed the error

# The trials of the fast forms that these networks are too small for.
FAST_FORMS = {
    "a convolution in parts": ("convolution", (8, 16, 16, 256), (3, 3, 256, 64), (1, 1), 64),
    "a long convolution within its bound": ("convolution", (8, 16, 16, 256), (3, 3, 256, 64), (2, 2), 256),
    "a stem": ("convolution", (8, 38, 38, 3), (7, 7, 3, 64), (2, 2), 16),
    "weights by columns": ("columns",),
}


def convolutional(p, x):
    hidden = nn.relu(nn.conv({"weight": p["stem"]}, x, stride=2))
    gate = jax.nn.sigmoid(nn.conv({"weight": p["depthwise"]}, hidden, groups=16))
    hidden = nn.conv({"weight": p["block"]}, gate * hidden) + hidden
    return nn.flatten(nn.max_pool(hidden)) @ p["head"] + p["bias"][None]


def attention(p, x):
    normal = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
    weights = jax.nn.softmax((normal @ p["query"]) @ normal.swapaxes(1, 2) / 6)
    return jax.nn.gelu(x + weights @ (normal @ p["value"])) @ p["out"]


def network(name):
    """A float model and its inputs."""
    function, shape, weights = {
        "convolutional": (
            convolutional,
            (32, 8, 8, 3),
            {
                "stem": (3, 3, 3, 16),
                "depthwise": (3, 3, 1, 16),
                "block": (3, 3, 16, 16),
                "head": (64, 10),
                "bias": (10,),
            },
        ),
        "attention": (attention, (32, 8, 32), dict.fromkeys(("query", "value", "out"), (32, 32))),
    }[name]
    rng = np.random.default_rng(0)
    params = {
        key: rng.normal(0, np.prod(size[:-1]) ** -0.5, size).astype("f") for key, size in weights.items()
    }
    x = rng.normal(size=shape).astype("f")
    return qjax.trace(function, params, x), x


def decibels(outputs, reference):
    """The signal is what varies between examples, so that no constant output scores above 0."""
    error = np.square(np.asarray(outputs, np.float64) - np.asarray(reference)).mean()
    return 10 * np.log10(np.var(np.asarray(reference), axis=0).mean() / max(error, 1e-30))


def identical(ours, theirs):
    return all(map(np.array_equal, *jax.device_get([jax.tree.leaves(ours), jax.tree.leaves(theirs)])))


def failures(case, device, cpu):
    name, fields, least = CASES[case]
    with jax.default_device(cpu):
        model, x = network(name)
        floats = np.asarray(model(x))
    sims, integers, outputs = {}, {}, {}
    for place in (cpu, device):
        with jax.default_device(place):
            sims[place] = qjax.quantize(
                jax.device_put(model, place), qjax.Recipe(**{"ranges": "minmax"} | fields), x
            )
            integers[place] = qjax.lower(sims[place])
            result = integers[place](x)
            outputs[place] = np.asarray(result)
            if result.devices() != {place}:
                yield f"it did not run on {place}"
            if not identical(sims[place](x), result):
                yield f"on {place}, the integer model differs from the simulation"
        if not (found := decibels(outputs[place], floats)) >= least:
            yield f"on {place}, it is only {found:.1f} dB from float"
    # Float sums differ between devices in their last bits, and so do the ranges that are found from them.
    if not (found := decibels(outputs[device], outputs[cpu])) >= least:
        yield f"the two devices' own models are only {found:.1f} dB from each other"

    with jax.default_device(device):
        if not (found := decibels(jax.device_put(model, device)(x), floats)) >= 90:
            yield f"the float models are only {found:.1f} dB from each other"
        lowered = qjax.lower(jax.device_put(sims[cpu], device))
        if not identical(lowered, integers[cpu]):
            yield "one simulation, lowered on each device, gives different tensors"
        if not lowered.float_ops and not identical(lowered(x), outputs[cpu]):
            yield "one simulation, lowered on each device, gives different outputs"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--stand-in", action="store_true")
    options = parser.parse_args()
    if strangers := set(options.cases) - CASES.keys():
        parser.error(f"there is no case {strangers.pop()!r}")
    if options.stand_in:
        jax.config.update("jax_num_cpu_devices", 2)
        devices.accelerators = lambda: tuple(jax.devices("cpu")[1:])
    if not devices.accelerators():
        sys.exit("JAX finds no GPU. Install qjax with its extra `cuda`.")
    device, failed = devices.accelerators()[0], False
    devices.check_devices(device)
    print(f"ok      the primitives on {device} ({device.device_kind}), JAX {jax.__version__}", flush=True)
    for name, trial in FAST_FORMS.items():
        with jax.default_device(device):
            passes = devices.passes_trial(*trial)
        print(f"ok      {name}" if passes else f"SLOW    {name}: the plain form takes its place", flush=True)
    for case in options.cases or CASES:
        found = list(failures(case, device, jax.devices("cpu")[0]))
        print(f"FAILED  {case}: {'; '.join(found)}" if found else f"ok      {case}", flush=True)
        failed |= bool(found)
    sys.exit(failed)


if __name__ == "__main__":
    main()
