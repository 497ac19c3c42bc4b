"""The public surface, which every release must keep. surface.txt has one promise on each line.

Lines are only ever added: `python -m tests.test_surface` adds those of new names.
"""

import dataclasses
import inspect
import re
from pathlib import Path

import pydantic
import typer

import qjax
from qjax.adapters import Adapted
from qjax.cli.app import app
from qjax.data.audio import Framing
from qjax.data.named import NAMES as DATA_SETS
from qjax.data.preprocess import Preprocess
from qjax.data.source import Source
from qjax.diagnosis.history import RangeHistory
from qjax.diagnosis.result import Diagnosis
from qjax.experiment import config
from qjax.experiment.report import COLUMNS
from qjax.formats import writer
from qjax.graph.op import OPS
from qjax.methods.method import METHODS
from qjax.metrics import definitions
from qjax.metrics.detections import Decoding
from qjax.ranges.task import PASSES
from qjax.readings.reading import Reading
from qjax.recipe.presets import PRESETS
from qjax.recipe.recipe import Override
from qjax.recipe.select import Select
from qjax.schemes import scheme
from qjax.targets import TARGETS
from qjax.training.settings import ESTIMATORS, LOSSES, OPTIMIZERS, Train
from qjax.verification.verify import Verification
from qjax.zoo.networks import NETWORKS
from qjax.zoo.training import ZooTraining

SNAPSHOT = Path(__file__).with_name("surface.txt")
ROOT = SNAPSHOT.parents[1]

READING = "__call__ capture declare initial_state stream inputs outputs nodes"
MEMBERS = {
    qjax.Model: f"{READING} params apply replace trainable specialize with_state",
    qjax.SimulatedModel: f"{READING} params qparams apply replace trainable",
    Adapted: "params base apply replace lower merge",
    qjax.IntegerModel: f"{READING} weights qparams run_codes capture_codes float_ops float_reasons "
    "float_weights accumulator_bits nbytes",
    qjax.Scheme: "__init__ parse params replace name dtype qmin qmax",
    qjax.QuantParams: "__init__ scheme scale zero_point range quantize dequantize fake_quantize",
    qjax.Training: "__init__ init wrap trainable check finish",
    qjax.Recipe: "preset replace to_config",
    qjax.Report: "rows frame warnings model simulated integer plot read write_results write_html",
    qjax.data.Dataset: "__len__ __iter__ __getitem__ batches take",
    qjax.ranges.Task: "model source schemes activations weights data seed simulate",
    qjax.methods.Method: "rewrite refine",
    Verification: "runtime mismatches compared largest_difference first_difference float_nodes"
    " rounded with_options cautions",
    Diagnosis: "tensors layers warnings examples plot_errors plot_histograms",
    RangeHistory: "frame plot",
}
ON_THEIR_OWN_PAGES = {Verification, Diagnosis, RangeHistory, Adapted}
KEYS = {
    "config": config.Config,
    "config.data": config.Data,
    "config.model(zoo)": config.Zoo,
    "config.model(zoo).train": ZooTraining,
    "config.model(python)": config.Python,
    "config.model(functions)": config.Functions,
    "config.from_scratch": config.Scratch,
    "source": Source,
    "source.preprocess": Preprocess,
    "source.audio": Framing,
    "metric(box-ap)": Decoding,
    "recipe.overrides": Override,
    "recipe.select": Select,
    "recipe.train": Train,
    **{f"estimator({name})": estimator for name, estimator in ESTIMATORS.items()},
}


def own(registry):
    """Other tests register passes and methods too."""
    return [name for name, value in registry.items() if value.__module__.startswith("qjax.")]


def arguments(name, function):
    """A call keeps working while each argument keeps its name and place, and none is newly required."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    required = [p.name for p in parameters if p.default is p.empty and "VAR" not in p.kind.name]
    yield f"{name} requires ({', '.join(required)})"
    for place, p in enumerate(parameters):
        where = f"at {place}" if p.kind is p.POSITIONAL_OR_KEYWORD else p.kind.description
        default = "" if p.default is p.empty else f" = {p.default!r}"
        if default or p.name not in required or p.kind is p.KEYWORD_ONLY:
            yield f"{name} takes {p.name}{default}, {where}"


def members(cls):
    held = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    held += [*inspect.get_annotations(cls), *inspect.signature(cls).parameters]
    for member in MEMBERS.get(cls, "").split():
        if member in held or hasattr(cls, member):
            yield (name := f"{cls.__name__}.{member}")
        if inspect.isroutine(value := getattr(cls, member, None)) and not hasattr(value, "attrname"):
            yield from arguments(name, value)


def keys(name, options):
    return (f"{name} key {key}{' required' * f.is_required()}" for key, f in options.model_fields.items())


def exported(module):
    for attribute in module.__all__:
        value = getattr(module, attribute)
        yield (name := f"{module.__name__}.{attribute}")
        if inspect.ismodule(value):
            yield from exported(value)
        elif not inspect.isclass(value):
            yield from arguments(name, value)
        elif issubclass(value, pydantic.BaseModel):
            yield from keys(name, value)


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        for parameter in command.params:
            for flag in (*parameter.opts, *parameter.secondary_opts):
                yield f"command {name} {flag}{' required' * parameter.required}"


def surface():
    names = {
        "preset": PRESETS,
        "range pass": own(PASSES),
        "method": own(METHODS),
        "target": TARGETS,
        "op kind": own(OPS),
        "scheme": scheme._NAMED,
        "scheme suffix": scheme._MODIFIERS,
        "estimator": ESTIMATORS,
        "optimizer": OPTIMIZERS,
        "loss": LOSSES,
        "metric": definitions.NAMES,
        "column": COLUMNS,
        "data set": DATA_SETS,
        "zoo model": NETWORKS,
        "bundled config": [file.stem for file in (ROOT / "configs").glob("*.yaml")],
        **{
            f"option to save {suffix}": list(inspect.signature(writer(Path("model" + suffix))).parameters)[2:]
            for suffix in (".safetensors", ".onnx", ".tflite", ".h", ".qonnx")
        },
    }
    return {
        *exported(qjax),
        *commands(),
        *(line for cls in MEMBERS for line in members(cls)),
        *(line for name, options in KEYS.items() for line in keys(name, options)),
        *(f"{kind} {name}" for kind, known in names.items() for name in known),
    }


def promised():
    return set(SNAPSHOT.read_text().splitlines())


def test_nothing_promised_is_gone():
    assert sorted(promised() - surface()) == []


def test_nothing_is_public_by_accident():
    assert sorted(surface() - promised()) == []


def names_in(text):
    """The whole names that are set as code. Those of a call's arguments do not count."""
    spans = (re.sub(r"\(.*\)", "", span) for span in re.findall(r"`([^`]+)`", text))
    return {name for span in spans for name in re.findall(r"\w+", span)}


def unlisted(page):
    """The public names that the page lacks. A member must stand in the row of its class."""
    modules = (qjax, qjax.data, qjax.methods, qjax.ranges)
    missing = {name for module in modules for name in module.__all__} - names_in(page)
    rows = re.findall(r"^\| (.+?) \| (.+)$", page, re.MULTILINE)
    for cls in MEMBERS.keys() - ON_THEIR_OWN_PAGES:
        own = (
            text
            for head, text in rows
            if cls.__name__ in names_in(head) or (head == "every reading" and issubclass(cls, Reading))
        )
        lacking = set(MEMBERS[cls].split()) - names_in(" ".join(own))
        missing |= {f"{cls.__name__}.{name}" for name in lacking if not name.startswith("_")}
    return missing


def test_the_manual_lists_every_public_name():
    page = (ROOT / "docs" / "api.md").read_text()
    assert unlisted(page) == set()
    # Each of these is still there as a part of another name, or as a member of another class.
    damaged = (
        page.replace("`lower(", "`lower_all(").replace("`range`, ", "").replace("`preset`, `replace`", "")
    )
    assert unlisted(damaged) == {"lower", "QuantParams.range", "Recipe.preset", "Recipe.replace"}


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(promised() | surface())))
