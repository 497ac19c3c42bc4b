"""The public surface, which every release must keep, and its reference.

surface.txt has one promise on each line, under the version that first made it. Lines are only ever added:
`python -m tests.test_surface` adds those of new names. Once a version is out, its digest joins `RELEASED`.
"""

import dataclasses
import hashlib
import inspect
import re
from functools import reduce
from pathlib import Path

import pydantic
import typer
import yaml

import qjax
from qjax.cli.app import app
from qjax.data.audio import Framing
from qjax.data.named import NAMES as DATA_SETS
from qjax.data.preprocess import Preprocess
from qjax.data.source import Source
from qjax.experiment import config
from qjax.experiment.report import COLUMNS
from qjax.formats import writer
from qjax.graph.op import OPS
from qjax.methods.method import METHODS
from qjax.metrics import definitions
from qjax.metrics.detections import Decoding
from qjax.native import library
from qjax.ranges.task import PASSES
from qjax.recipe.presets import PRESETS
from qjax.schemes import scheme
from qjax.targets import TARGETS
from qjax.training.settings import ESTIMATORS, LOSSES, OPTIMIZERS
from qjax.zoo.networks import NETWORKS
from qjax.zoo.training import ZooTraining

SNAPSHOT = Path(__file__).with_name("surface.txt")
ROOT = SNAPSHOT.parents[1]

# The SHA-256 of each released version's lines.
RELEASED = {
    "0.1.0": "223d1c34f8a207c1beb1d5d4969a55a94aada8635ac18b13cb9970ce0e6645a7",
    "0.2.0": "cfabaed75d8b73a865d6fb9ce2bbbfbd3ceceee18a1d3606971e72794614ae91",
}

READING = "__call__ capture declare initial_state stream inputs outputs nodes node batch_axis"
MEMBERS = {
    qjax.Reading: READING,
    qjax.Model: f"{READING} params apply replace trainable specialize with_state",
    qjax.SimulatedModel: f"{READING} params qparams apply replace trainable",
    qjax.IntegerModel: f"{READING} weights qparams run_floats run_codes capture_codes float_ops "
    "float_reasons float_weights accumulator_bits nbytes",
    qjax.Adapted: "__call__ params base apply replace lower merge",
    qjax.NodeInfo: "name kind inputs output",
    qjax.Scheme: "__init__ parse params observe replace name dtype qmin qmax",
    qjax.QuantParams: "__init__ scheme scale zero_point range quantize dequantize fake_quantize",
    qjax.Target: "name weights activations",
    qjax.Training: "__init__ init wrap trainable check finish",
    qjax.TrainingState: "step",
    qjax.Rounded: "value scale zero_point scaled steps inside",
    qjax.Recipe: "preset replace overridden to_config",
    qjax.Report: "rows frame warnings model simulated integer plot read write_results write_html",
    qjax.data.Dataset: "__len__ __iter__ __getitem__ batches take",
    qjax.ranges.Task: "model source schemes activations weights data seed simulate",
    qjax.ranges.Batch: "inputs labels size",
    qjax.methods.Method: "extend rewrite refine",
    qjax.Verification: "runtime mismatches compared largest_difference first_difference float_nodes"
    " rounded with_options cautions",
    qjax.Diagnosis: "tensors layers widened warnings examples plot_errors plot_histograms",
    qjax.RangeHistory: "frame plot",
}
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
    "recipe.overrides": qjax.Override,
    "recipe.select": qjax.Select,
    "recipe.train": qjax.Train,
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
        yield f"command {name}"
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
        "environment variable": [library.SETTING],
        "bundled config": [file.stem for file in (ROOT / "configs").glob("*.yaml")],
        **{
            f"option to save {suffix}": list(inspect.signature(writer(Path("model" + suffix))).parameters)[2:]
            for suffix in (".safetensors", ".onnx", ".tflite", ".h", ".qonnx", ".gguf")
        },
    }
    return {
        *exported(qjax),
        *commands(),
        *(line for cls in MEMBERS for line in members(cls)),
        *(line for name, options in KEYS.items() for line in keys(name, options)),
        *(f"{kind} {name}" for kind, known in names.items() for name in known),
    }


def recorded():
    """By version, its lines as one text."""
    return dict(re.findall(r"^# (.+)\n((?:[^#].*\n)*)", SNAPSHOT.read_text(), re.MULTILINE))


def promised():
    return set("".join(recorded().values()).splitlines())


def test_no_released_promise_is_edited():
    digests = {version: hashlib.sha256(recorded()[version].encode()).hexdigest() for version in RELEASED}
    assert digests == RELEASED


def test_nothing_promised_is_gone():
    assert sorted(promised() - surface()) == []


def test_nothing_is_public_by_accident():
    assert sorted(surface() - promised()) == []


def section(value, title):
    """The names that a section of a docstring describes. Attributes may be those of a base class."""
    bases = [base for base in getattr(value, "__mro__", ()) if base.__module__.startswith("qjax.")]
    texts = (inspect.getdoc(own) or "" for own in bases or [value])
    bodies = (body for text in texts for body in re.findall(rf"^{title}:\n((?:    .+\n?)+)", text, re.M))
    return {name for body in bodies for name in re.findall(r"^    \**(\w+): \S", body, re.M)}


def gaps_in_docstring(value):
    text = inspect.getdoc(value) or ""
    if not text:
        yield "a docstring"
    if inspect.isroutine(value) and not hasattr(value, "attrname"):
        signature = inspect.signature(value)
        yield from (signature.parameters.keys() - {"self"}) ^ section(value, "Args")
        gives = signature.return_annotation is not None and "Iterator[None]" not in str(signature)
        if gives and not re.search("^(Returns|Yields):", text, re.M):
            yield "its result"
    elif is_record(value):
        yield from getattr(value, "model_fields", vars(qjax.Scheme())).keys() ^ section(value, "Attributes")
    elif "__init__" in MEMBERS.get(value, ""):
        yield from inspect.signature(value).parameters.keys() ^ section(value, "Args")


def gaps_in_reference(text):
    """What is public but not shown and described in full, and what is shown but not public."""
    blocks = re.findall(r"^::: (\S+)\n((?:    .+\n)*)", text, re.M)
    shown = {
        name: yaml.safe_load(body or "options: {}")["options"].get("members", []) for name, body in blocks
    }
    modules = (qjax, *filter(inspect.ismodule, (getattr(qjax, name) for name in qjax.__all__)))
    public = {f"{module.__name__}.{name}" for module in modules for name in module.__all__}
    public -= {module.__name__ for module in modules}
    yield from public ^ shown.keys()
    for name in public & shown.keys():
        value = reduce(getattr, name.split(".")[1:], qjax)
        yield from (f"{name}: {gap}" for gap in gaps_in_docstring(value))
        wanted = set(MEMBERS.get(value, "").split())
        if qjax.Reading in getattr(value, "__bases__", ()):
            wanted -= set(READING.split())  # these are shown once, for all readings
        wanted -= {"__init__", "__len__", "__iter__", "__getitem__"}  # the class's own docstring has these
        fields = set() if is_record(value) else section(value, "Attributes")
        yield from (f"{name}.{member}" for member in wanted ^ {*shown[name], *fields})
        for member in shown[name]:
            yield from (f"{name}.{member}: {gap}" for gap in gaps_in_docstring(getattr(value, member)))


def is_record(value):
    return value is qjax.Scheme or isinstance(value, type(pydantic.BaseModel))


def test_the_reference_describes_every_public_name_and_no_other(monkeypatch):
    pages = [ROOT / "docs" / "api.md", *(ROOT / "docs" / "api").glob("*.md")]
    text = "".join(page.read_text() for page in pages)
    assert sorted(gaps_in_reference(text)) == []

    damaged = text.replace("::: qjax.lower\n", "::: qjax.lower_all\n").replace(
        ", range]", ", tree_unflatten]"
    )
    monkeypatch.setattr(qjax.verify, "__doc__", qjax.verify.__doc__.replace(" data:", " database:"))
    assert set(gaps_in_reference(damaged)) >= {
        *("qjax.lower", "qjax.lower_all", "qjax.verify: data", "qjax.verify: database"),
        *("qjax.QuantParams.range", "qjax.QuantParams.tree_unflatten"),
    }


if __name__ == "__main__":
    versions, new = recorded(), surface() - promised()
    assert not new or qjax.__version__ not in RELEASED, "Raise qjax.__version__ first."
    lines = sorted([*versions.get(qjax.__version__, "").splitlines(), *new])
    versions[qjax.__version__] = "".join(f"{line}\n" for line in lines)
    SNAPSHOT.write_text("".join(f"# {version}\n{text}" for version, text in versions.items()))
