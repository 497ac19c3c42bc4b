"""Neural-network quantization in JAX: simulation, integer model and exported file agree bit for bit."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qjax.errors import QjaxError as QjaxError
    from qjax.errors import QjaxWarning as QjaxWarning
    from qjax.formats.files import load as load
    from qjax.formats.files import save as save
    from qjax.formats.jaxpr import read_back as read_back
    from qjax.formats.jaxpr import trace as trace
    from qjax.formats.verify import verify as verify
    from qjax.graph.integer import IntegerModel as IntegerModel
    from qjax.graph.model import Model as Model
    from qjax.graph.sharding import data_parallel as data_parallel
    from qjax.graph.simulated import SimulatedModel as SimulatedModel
    from qjax.lab.compare import compare as compare
    from qjax.lab.diagnosis import diagnose as diagnose
    from qjax.lab.evaluation import evaluate as evaluate
    from qjax.lab.history import record_ranges as record_ranges
    from qjax.lab.report import Report as Report
    from qjax.lowering import lower as lower
    from qjax.pipeline import allocate as allocate
    from qjax.pipeline import quantize as quantize
    from qjax.recipe import Recipe as Recipe
    from qjax.schemes import QuantParams as QuantParams
    from qjax.schemes import Scheme as Scheme

__version__ = "0.1.0"

# Names load on first use, so that `qjax --help` does not wait for JAX.
_MODULE_OF = {
    "IntegerModel": "graph.integer",
    "Model": "graph.model",
    "QjaxError": "errors",
    "QjaxWarning": "errors",
    "QuantParams": "schemes",
    "Recipe": "recipe",
    "Scheme": "schemes",
    "SimulatedModel": "graph.simulated",
    "Report": "lab.report",
    "compare": "lab.compare",
    "data_parallel": "graph.sharding",
    "evaluate": "lab.evaluation",
    "diagnose": "lab.diagnosis",
    "load": "formats.files",
    "lower": "lowering",
    "allocate": "pipeline",
    "quantize": "pipeline",
    "read_back": "formats.jaxpr",
    "record_ranges": "lab.history",
    "save": "formats.files",
    "trace": "formats.jaxpr",
    "verify": "formats.verify",
}
_SUBMODULES = ("data", "methods", "nn", "ranges", "zoo")

__all__ = sorted([*_MODULE_OF, *_SUBMODULES])


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"qjax.{name}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'qjax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"qjax.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
