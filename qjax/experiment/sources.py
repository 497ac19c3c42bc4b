"""Opens the model and the data that a config names."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from qjax import sharding, zoo
from qjax.data.classes import KnownClasses
from qjax.data.dataset import LABEL, Dataset, labelled_for
from qjax.errors import QjaxError, blaming
from qjax.experiment import fingerprint
from qjax.experiment.config import Config, Functions, Python, Zoo
from qjax.experiment.store import Store
from qjax.formats import load, save
from qjax.importers.jaxpr import trace
from qjax.importers.jaxpr.weights import weight_positions
from qjax.metrics.definitions import Metric, reads_classes
from qjax.readings.model import Model
from qjax.recipe import Recipe
from qjax.transform import Training
from qjax.zoo.networks import NETWORKS
from qjax.zoo.training import Trainable

# A network, and the way from its parameters to its model.
Untrained = tuple[Trainable, Callable[[Any], Model]]


class Sources(NamedTuple):
    """What recipes are tried on. With a `network`, the model is untrained and only has the right graph."""

    model: Model
    data: dict[str, Dataset]
    metric: Metric | None
    network: Untrained | None = None


def open_sources(config: Config) -> Sources:
    choice = config.model
    network: Untrained | None = None
    if isinstance(choice, Zoo | Functions):
        what = f"zoo model {choice.zoo!r}" if isinstance(choice, Zoo) else "model"
        if config.data.train is None:
            raise QjaxError(f"The {what} is trained on the spot. Give data.train.")
        if config.shapes or config.constants or config.state:
            raise QjaxError(f"The {what} is trained as it is, and takes no shapes, constants or state.")
    if isinstance(choice, Zoo):
        model = zoo.outline(choice.zoo)
        network = NETWORKS[choice.zoo].trainable, partial(zoo.traced, choice.zoo)
    elif isinstance(choice, Functions):
        model, network = _own_network(choice, config)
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
    return Sources(model, data, metric, network)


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


def _own_network(choice: Functions, config: Config) -> tuple[Model, Untrained]:
    """The training data says what the inputs are like."""
    assert config.data.train
    init, train, predict = (code.function() for code in choice.code)
    with blaming("data.train"):
        batch = config.data.train.open(known=KnownClasses(if_unclear="ignore")).take([0, 0])
    arrays = {name: array for name, array in batch.items() if name != LABEL}
    names = [name for name in list(inspect.signature(predict).parameters)[1:] if name in arrays]
    if not names and len(arrays) != 1:
        raise QjaxError(f"Name predict's arguments after the arrays of data.train: {', '.join(arrays)}.")
    examples = [np.asarray(jax.device_put(arrays[name])) for name in names or arrays]
    network = Trainable(lambda seed: init(jax.random.key(seed)), train, predict)

    def traced(params: Any) -> Model:
        return trace(predict, params, *examples).declare(config.output_kinds)

    model = traced(params := network.init(0))
    with blaming("model"):
        statistics = network.statistics(params, *examples)
    free = jax.tree.leaves(Training(model, Recipe(weights=None, activations=None)).trainable(params))
    for name, place in weight_positions(params).items():
        if not free[place] and name not in statistics:
            raise QjaxError(f"predict normalizes with {name!r}, but train returns no new value for it.")
    return model, (network, traced)


def _open_data(config: Config, model: Model) -> dict[str, Dataset]:
    """Every split is labelled alike, since one may lack a class that another has."""
    inputs, sources = model.graph, {use: source for use, source in config.data if source}
    model_file = config.model if isinstance(config.model, str) else None
    # An untrained model learns whatever numbers its data gives the classes.
    classifier = None if isinstance(config.model, Zoo | Functions) else model
    listed = tuple(filter(None, (source.listed_classes() for source in sources.values())))
    known, data = KnownClasses(classifier, listed, if_unclear="ignore"), {}
    for use, source in sources.items():
        with blaming(f"data.{use}"):
            data[use] = source.open(inputs, model_file, known)
    # A recipe that trains on labels says so itself if its data has none.
    needed = {
        "evaluation": isinstance(config.metric, Python) or reads_classes(config.metric),
        "train": classifier is None,
        "validation": True,
    }
    for use in sources:
        with blaming(f"data.{use}"):
            data[use] = labelled_for(data[use], classifier, *data.values(), needed=needed.get(use, False))
    return data
