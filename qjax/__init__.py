"""Neural-network quantization in JAX: simulation, integer model and exported file agree bit for bit."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qjax.adapters import lora as lora
    from qjax.diagnosis.history import record_ranges as record_ranges
    from qjax.diagnosis.result import diagnose as diagnose
    from qjax.errors import QjaxError as QjaxError
    from qjax.errors import QjaxWarning as QjaxWarning
    from qjax.experiment.compare import compare as compare
    from qjax.experiment.report import Report as Report
    from qjax.formats import load as load
    from qjax.formats import save as save
    from qjax.generation.generate import generate as generate
    from qjax.importers.jaxpr import read_back as read_back
    from qjax.importers.jaxpr import trace as trace
    from qjax.metrics.evaluation import evaluate as evaluate
    from qjax.pipeline import allocate as allocate
    from qjax.pipeline import quantize as quantize
    from qjax.readings.integer import IntegerModel as IntegerModel
    from qjax.readings.lowering import lower as lower
    from qjax.readings.model import Model as Model
    from qjax.readings.simulated import SimulatedModel as SimulatedModel
    from qjax.recipe import Recipe as Recipe
    from qjax.schemes import QuantParams as QuantParams
    from qjax.schemes import Scheme as Scheme
    from qjax.sharding import data_parallel as data_parallel
    from qjax.storage.vectors import save_vectors as save_vectors
    from qjax.transform import Training as Training
    from qjax.verification.verify import verify as verify

__version__ = "0.1.0"

# Names load on first use, so that `qjax --help` does not wait for JAX.
_MODULE_OF = {
    "IntegerModel": "readings.integer",
    "Model": "readings.model",
    "QjaxError": "errors",
    "QjaxWarning": "errors",
    "QuantParams": "schemes",
    "Recipe": "recipe",
    "Scheme": "schemes",
    "Training": "transform",
    "SimulatedModel": "readings.simulated",
    "Report": "experiment.report",
    "compare": "experiment.compare",
    "data_parallel": "sharding",
    "evaluate": "metrics.evaluation",
    "diagnose": "diagnosis.result",
    "generate": "generation.generate",
    "load": "formats",
    "lora": "adapters",
    "lower": "readings.lowering",
    "allocate": "pipeline",
    "quantize": "pipeline",
    "read_back": "importers.jaxpr",
    "record_ranges": "diagnosis.history",
    "save": "formats",
    "save_vectors": "storage.vectors",
    "trace": "importers.jaxpr",
    "verify": "verification.verify",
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
