"""Damages stored models under a memory cap: `python -m tests.formats.mutations SEED COUNT FILE...`.

Damage must give a `QjaxError` or the same model. An edit under a new checksum may describe another valid
model, and must give a `QjaxError` or a model that runs. Each case that does neither is printed.
"""

import faulthandler
import json
import random
import resource
import sys
import tempfile
from collections import Counter
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy

import qjax
from qjax.storage import model_file

SPARE_MEMORY = 2**31
SECONDS_PER_CASE = 60
VALUES = (None, True, -1, 0, 3, 2**31, 2**40, 2**70, 0.5, "", "x", [], [[]], [2**40], {}, {"float": "nan"})


def parts(file):
    """The description and the tensors."""
    return model_file._verified(Path(file))


def sealed(description, tensors):
    """The bytes of a file with a checksum that matches."""
    header = {"format": 1, "sha256": model_file._checksum(description, tensors), "model": description}
    return safetensors.numpy.save(tensors, {"qjax": json.dumps(header)})


def places(tree):
    """Each container in a JSON value, with each of its keys."""
    for key in list(tree) if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        yield tree, key
        yield from places(tree[key])


def edit_json(rng, tree):
    everywhere = list(places(tree))
    (parent, key), (other, other_key) = rng.choice(everywhere), rng.choice(everywhere)
    old, new = parent[key], json.loads(json.dumps(rng.choice([*VALUES, *[other[other_key]] * 4])))
    if rng.random() < 0.15:
        del parent[key]
        return f"without {key}: {old!s:.60}"
    parent[key] = new
    return f"{key}: {old!s:.60} -> {new!s:.60}"


def damaged(rng, file):
    content = bytearray(file.read_bytes())
    start, end = rng.randrange(len(content)), 8 + int.from_bytes(content[:8], "little")
    match kind := rng.choice(["cut", "flip", "zero", "insert", "length", "header", "data"]):
        case "cut":
            del content[start:]
        case "flip":
            content[start] ^= 1 << rng.randrange(8)
        case "zero":
            content[start : start + 16] = bytes(16)
        case "insert":
            content[start:start] = rng.randbytes(rng.randint(1, 8))
        case "length":
            content[rng.randrange(8)] = rng.randrange(256)
        case "data":
            content[rng.randrange(end - 1, len(content))] ^= 1 << rng.randrange(8)
        case "header":
            header = json.loads(content[8:end])
            kind = edit_json(rng, header)
            text = json.dumps(header).encode()
            content[:end] = len(text).to_bytes(8, "little") + text
    return f"{kind} at {start}", bytes(content)


def edited(rng, file):
    description, tensors = parts(file)
    if rng.random() < 0.7 or not tensors:
        return edit_json(rng, description), sealed(description, tensors)
    name = rng.choice(sorted(tensors))
    array = tensors.pop(name)
    changes = {
        "dropped": {},
        "renamed": {f"{name}2": array},
        "shorter": {name: array.ravel()[1:]},
        "longer": {name: np.stack([array, array])},
        "retyped": {name: array.astype(rng.choice(["float16", "float32", "int32", "uint8", "bool"]))},
    }
    change = rng.choice(sorted(changes))
    return f"{name} {change}", sealed(description, tensors | changes[change])


def outcome(file, original):
    """`original` is the content that the model must have, if there is one."""
    try:
        model = qjax.load(file)
    except qjax.QjaxError as error:
        assert file.name in str(error), error
        return "refused"
    if original is None:
        inputs = {spec.name: jax.ShapeDtypeStruct(spec.example, spec.dtype) for spec in model.graph.inputs}
        jax.eval_shape(lambda model, inputs: model.capture(inputs), model, inputs)
        return "runs"
    qjax.save(model, file, bit_order=parts(file)[0].get("bit_order", "little"))
    assert file.read_bytes() == original, "It is another model."
    return "same"


def main(seed, count, *files):
    np.seterr(all="ignore")
    jax.device_put(0)
    # XLA reserves far more address space than it uses, so the cap starts from what is mapped.
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + SPARE_MEMORY,) * 2)
    rng, counts = random.Random(seed), Counter()
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "changed.safetensors")
        for file in map(Path, files):
            qjax.save(qjax.load(file), copy, bit_order=parts(file)[0].get("bit_order", "little"))
            original = copy.read_bytes()
            for change in [damaged, damaged, edited] * int(count):
                what, content = change(rng, file)
                copy.write_bytes(content)
                faulthandler.dump_traceback_later(SECONDS_PER_CASE, exit=True)
                try:
                    counts[outcome(copy, original if change is damaged else None)] += 1
                except Exception as error:
                    counts["failed"] += 1
                    print(f"{file.name}, {what}: {error!r:.200}", flush=True)
    print(json.dumps(counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
