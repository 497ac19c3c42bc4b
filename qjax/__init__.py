"""Neural-network quantization in JAX: simulation, integer model and exported file agree bit for bit."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qjax.adapters import Adapted as Adapted
    from qjax.adapters import lora as lora
    from qjax.diagnosis.history import RangeHistory as RangeHistory
    from qjax.diagnosis.history import record_ranges as record_ranges
    from qjax.diagnosis.result import Diagnosis as Diagnosis
    from qjax.diagnosis.result import diagnose as diagnose
    from qjax.errors import QjaxError as QjaxError
    from qjax.errors import QjaxWarning as QjaxWarning
    from qjax.experiment.compare import compare as compare
    from qjax.experiment.report import Report as Report
    from qjax.formats import load as load
    from qjax.formats import save as save
    from qjax.generation.generate import generate as generate
    from qjax.graph.target import Target as Target
    from qjax.importers.jaxpr import insert as insert
    from qjax.importers.jaxpr import read_back as read_back
    from qjax.importers.jaxpr import trace as trace
    from qjax.metrics.evaluation import evaluate as evaluate
    from qjax.pipeline import allocate as allocate
    from qjax.pipeline import quantize as quantize
    from qjax.readings.integer import IntegerModel as IntegerModel
    from qjax.readings.lowering import lower as lower
    from qjax.readings.model import Model as Model
    from qjax.readings.reading import NodeInfo as NodeInfo
    from qjax.readings.reading import Reading as Reading
    from qjax.readings.simulated import SimulatedModel as SimulatedModel
    from qjax.recipe import Override as Override
    from qjax.recipe import Recipe as Recipe
    from qjax.recipe import Select as Select
    from qjax.schemes import QuantParams as QuantParams
    from qjax.schemes import Scheme as Scheme
    from qjax.schemes.estimators import Rounded as Rounded
    from qjax.sharding import data_parallel as data_parallel
    from qjax.storage.vectors import save_vectors as save_vectors
    from qjax.targets import get_target as get_target
    from qjax.training.settings import Train as Train
    from qjax.transform import Training as Training
    from qjax.transform.quantizers import TrainingState as TrainingState
    from qjax.verification.verify import Verification as Verification
    from qjax.verification.verify import verify as verify

__version__ = "0.2.0"

# Names load on first use, so that `qjax --help` does not wait for JAX.
_MODULE_OF = {
    "Adapted": "adapters",
    "Diagnosis": "diagnosis.result",
    "IntegerModel": "readings.integer",
    "Model": "readings.model",
    "NodeInfo": "readings.reading",
    "Override": "recipe",
    "QjaxError": "errors",
    "QjaxWarning": "errors",
    "QuantParams": "schemes",
    "RangeHistory": "diagnosis.history",
    "Reading": "readings.reading",
    "Recipe": "recipe",
    "Report": "experiment.report",
    "Rounded": "schemes.estimators",
    "Scheme": "schemes",
    "Select": "recipe",
    "SimulatedModel": "readings.simulated",
    "Target": "graph.target",
    "Train": "training.settings",
    "Training": "transform",
    "TrainingState": "transform.quantizers",
    "Verification": "verification.verify",
    "allocate": "pipeline",
    "compare": "experiment.compare",
    "data_parallel": "sharding",
    "diagnose": "diagnosis.result",
    "evaluate": "metrics.evaluation",
    "generate": "generation.generate",
    "get_target": "targets",
    "insert": "importers.jaxpr",
    "load": "formats",
    "lora": "adapters",
    "lower": "readings.lowering",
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
