"""Opens the model and the data that a config names."""

from contextlib import suppress
from typing import NamedTuple

import jax

from qjax import sharding, zoo
from qjax.data.classes import KnownClasses
from qjax.data.dataset import Dataset, labelled_for
from qjax.errors import QjaxError, blaming
from qjax.experiment import fingerprint
from qjax.experiment.config import Config, Python, Zoo
from qjax.experiment.store import Store
from qjax.formats import load, save
from qjax.metrics.definitions import AGAINST_FLOAT, Metric
from qjax.readings.model import Model


class Sources(NamedTuple):
    """What recipes are tried on. A zoo model is not trained yet, and only has the right graph."""

    model: Model
    data: dict[str, Dataset]
    metric: Metric | None


def open_sources(config: Config) -> Sources:
    choice = config.model
    if isinstance(choice, Zoo):
        if config.data.train is None:
            raise QjaxError(f"The zoo model {choice.zoo!r} is trained on the spot. Give data.train.")
        if config.shapes or config.constants or config.state:
            raise QjaxError("A zoo model is trained as it is, and takes no shapes, constants or state.")
        model = zoo.outline(choice.zoo)
    elif isinstance(choice, Python):
        model = choice.function()()
    else:
        model = load(
            choice,
            as_float=config.as_float,
            signature=config.signature,
            shapes=config.shapes,
            constants=config.constants,
        )
    if not isinstance(choice, str) and (config.as_float or config.signature):
        raise QjaxError("as_float and signature say how to read a model's file, and this model has none.")
    if not isinstance(model, Model):
        again = " To quantize the file again, add as_float: true." * isinstance(choice, str)
        raise QjaxError(f"The config's model must be a float Model, but is {type(model).__name__}.{again}")
    if isinstance(choice, Python) and (config.shapes or config.constants):
        model = model.specialize(config.shapes, config.constants)
    model = model.with_state(config.state) if config.state else model
    model = model.declare(config.output_kinds)
    data = _open_data(config, model)
    metric = config.metric.function() if isinstance(config.metric, Python) else config.metric
    return Sources(model, data, metric)


def trained(choice: Zoo, sources: Sources, data_hash: str, store: Store | None) -> Model:
    """The zoo model, from the results folder if an earlier run left it there."""
    key = fingerprint.of_values(choice, data_hash, fingerprint.of_code("zoo"), repr(sources.model.graph))
    model = sources.model
    if store is not None:
        file = store.state / f"float-{key}.safetensors"
        with store.lock(file.stem):
            with suppress(QjaxError):  # missing or damaged
                model = load(file)
            if model is sources.model:
                with sharding.data_parallel(jax.local_devices()[:1]):
                    options = choice.train.changed_fields()
                    model = zoo.build(choice.zoo, sources.data["train"], seed=choice.seed, **options)
                save(model, file)
    return sources.model.replace(params=jax.device_put(sharding.from_first_process(model.params)))


def _open_data(config: Config, model: Model) -> dict[str, Dataset]:
    """Every split is labelled alike, since one may lack a class that another has."""
    inputs, sources = model.graph, {use: source for use, source in config.data if source}
    model_file = config.model if isinstance(config.model, str) else None
    # A zoo model learns whatever numbers its data gives the classes.
    classifier = None if isinstance(config.model, Zoo) else model
    listed = tuple(filter(None, (source.listed_classes() for source in sources.values())))
    known, data = KnownClasses(classifier, listed, if_unclear="ignore"), {}
    for use, source in sources.items():
        with blaming(f"data.{use}"):
            data[use] = source.open(inputs, model_file, known)
    # A recipe that trains on labels says so itself if its data has none.
    needed = {"evaluation": config.metric not in AGAINST_FLOAT, "train": classifier is None}
    for use in sources:
        with blaming(f"data.{use}"):
            data[use] = labelled_for(data[use], classifier, *data.values(), needed=needed.get(use, False))
    return data
