"""From the names of classes, as folders or as a table's labels, to the indices that a model gives them."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import jax

from qjax.batching.rows import example_axis
from qjax.errors import QjaxError, unknown, warn
from qjax.importers.hub.labels import ClassNames, labels_of
from qjax.readings.reading import Reading, compute

_ADVICE = "List all of the model's classes in order with the option `classes`."


@dataclass(frozen=True)
class KnownClasses:
    """What is known of the classes from outside a data set.

    Attributes:
        model: the one that the labels are for.
        listed: the option `classes` of the other splits.
        folders: the class folders of each other split.
        if_unclear: what to do when class folders cannot be numbered. Unless refused, they give no labels.
    """

    model: Reading | None = None
    listed: tuple[ClassNames, ...] = ()
    folders: tuple[frozenset[str], ...] = ()
    if_unclear: Literal["refuse", "warn", "ignore"] = "refuse"

    @property
    def lists(self) -> list[ClassNames]:
        """The names by index that the user or the model gave, the user's first."""
        own = {} if self.model is None else labels_of(self.model.graph)
        return [names for names in (*self.listed, own) if names]

    def count(self) -> int | None:
        """How many classes the model tells apart, if it gives a row of scores. A lone score tells two."""
        if (model := self.model) is None:
            return None
        inputs = {spec.name: jax.ShapeDtypeStruct(spec.example, spec.dtype) for spec in model.graph.inputs}
        output = compute.eval_shape(model, inputs, model.graph.results)[0]
        batch = example_axis(model, model.graph.results[0])
        sizes = [size for axis, size in enumerate(output.shape) if size != 1 and axis != batch]
        return None if output.dtype.kind != "f" or len(sizes) > 1 else max(sizes, default=2)


def folded(name: str) -> str:
    """Names of columns and of classes match whatever their case, outer spaces and way of writing accents."""
    return unicodedata.normalize("NFC", name.strip().casefold())


def as_number(text: str) -> float:
    """NaN for what is no finite number."""
    try:
        number = float(text)
    except ValueError:
        return math.nan
    return number if math.isfinite(number) and "_" not in text else math.nan


def matches(labels: Collection[str], names: ClassNames) -> dict[str, list[int]]:
    """The indices that each label names: as it is written, or else in another spelling, as 2.0 is of 2."""

    def meaning(name: str) -> str | float:
        return folded(name).replace("_", " ") if math.isnan(number := as_number(name)) else number

    exact, loose = defaultdict(list), defaultdict(list)
    for index, name in names.items():
        exact[name].append(index)
        loose[meaning(name)].append(index)
    return {label: exact[label.strip()] or loose[meaning(label)] for label in labels}


def by_name(
    labels: Collection[str], own: ClassNames | None, known: Sequence[ClassNames], origin: object
) -> dict[str, int] | None:
    """Each label's index in `own`, the option `classes`, or else in the first list that names them all."""
    lists = known if own is None else [own]
    found = [matches(labels, names) for names in lists]
    for indices in found:
        if all(indices.values()):
            if repeated := [label for label in labels if len(indices[label]) > 1]:
                raise QjaxError(
                    f"The class {repeated[0]!r} of {origin} is listed more than once, so it has no one "
                    "index. Give the option `classes` with a different name for each."
                )
            return {label: index for label, (index,) in indices.items()}
    numbers = {as_number(label) for label in labels}
    for names in known if own is None and 0 in numbers else ():
        if numbers <= names.keys() and not matches(["0"], names)["0"]:
            return None  # No class is called 0, so these are indices.
    # Were the numbers taken for indices, one label would mean another class in data that lacks the stray.
    for indices in found if not any(math.isnan(as_number(label)) for label in labels) else ():
        if named := [label for label in labels if indices[label] and as_number(label) not in indices[label]]:
            stray = next(label for label in labels if not indices[label])
            raise QjaxError(
                f"In {origin}, {named[0]} is the name of class {indices[named[0]][0]}, but no class is "
                f"called {stray}. Give the option `classes` with the labels as they are written there, in "
                "the model's order: [0, 1, 2] if they are indices."
            )
    return None


def number_folders(
    origin: object, folders: Sequence[str], empty: Sequence[str], own: ClassNames | None, known: KnownClasses
) -> dict[str, int] | None:
    """The index of each class folder that has images. None for a lone folder that is no class."""
    lists = known.lists if own is None else [own]
    if (index := by_name(folders, own, known.lists, origin)) is not None:
        return index
    related = [names for names in known.folders if names & {*folders}]
    if all(name.isdecimal() for name in folders):
        _check_indices(origin, {*folders}.union(*related) if own is None else folders, own, known)
        return {name: int(name) for name in folders}
    if len(folders) == 1 and own is None and not related:
        return None  # A wrapper such as images/: calling everything class 0 would fake an accuracy.
    # ImageNet's models give their classes English names, in the order of WordNet's ids.
    if lists and not (own is None and all(re.fullmatch(r"n\d{8}", name) for name in folders)):
        stray = next(name for name, indices in matches(folders, lists[0]).items() if not indices)
        problem = unknown(f"class folder in {origin}:", stray, lists[0].values())
        advice = "Rename it, or list the folders in the model's order as `classes`."
        if own is not None or known.listed or not _may_be_sorted(folders, lists[0]):
            raise QjaxError(f"{problem} {advice}")
        if known.if_unclear != "ignore":
            warn(
                f"{problem} The folders are numbered in sorted order, which may not be the model's. {advice}"
            )
    classes = _all_classes(origin, {*folders}, empty, related, known.count())
    return {name: index for index, name in enumerate(sorted(classes))}


def _may_be_sorted(folders: Sequence[str], names: ClassNames) -> bool:
    """Whether there is a folder for each class, and none that has a class's name sorts to another place."""
    found = matches(sorted(folders), names).values()
    return len(found) == len(names) and all(not named or place in named for place, named in enumerate(found))


def _check_indices(
    origin: object, folders: Collection[str], own: ClassNames | None, known: KnownClasses
) -> None:
    numbers = {int(name) for name in folders if name.isdecimal()}
    if own is not None and (strays := numbers - own.keys()):
        raise unknown(f"class folder in {origin}:", str(min(strays)), own.values())
    if own is None and min(numbers) == 1 and max(numbers) == known.count():
        raise QjaxError(
            f"The class folders of {origin} count from 1 to {max(numbers)}, but the model's classes count "
            f"from 0. {_ADVICE}"
        )


def _all_classes(
    origin: object, folders: set[str], empty: Sequence[str], related: list[frozenset[str]], count: int | None
) -> set[str]:
    """The names of the `count` classes, of which this data set may lack some."""
    everywhere = folders.union(*related)
    if count is None:
        if unplaced := [name for name in empty if name not in everywhere]:
            raise QjaxError(
                f"In {origin}, {unplaced[0]} holds no images, so it is unclear whether it counts in "
                "numbering the classes. Remove it, or list the classes in order with the option `classes`."
            )
        return everywhere
    for names in (folders, everywhere, everywhere.union(empty)):
        if len(names) == count:
            if rivals := [other - names for other in related if len(other) == count and other != names]:
                raise QjaxError(
                    f"{origin} has other class folders than another split, which has {min(rivals[0])!r}. "
                    f"{_ADVICE}"
                )
            return names
    raise QjaxError(
        f"{origin} has {len(folders)} class folders and the model has {count} classes, so their sorted order "
        f"does not tell which is which. {_ADVICE}"
    )
