"""From a YAML file and `key.path=value` overrides to plain dicts and lists."""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from qjax.errors import QjaxError, unknown
from qjax.experiment import yaml_text
from qjax.files import as_path, checked_file
from qjax.limits import MAX_CONFIG_BYTES, MAX_CONFIG_DEPTH, MAX_CONFIG_VALUES

_PACKAGE = Path(__file__).parents[1]
# A wheel holds the configs inside the package, and a checkout beside it.
_BUNDLED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
# The keys whose values are names, even those that look like 007, 1.10 or no.
_NAMES = re.compile(
    r"model|(model|metric)\.folder"
    r"|data\.\w+(\.(path|labels|classes|folder|tokenizer|arrays|columns|preprocess\.input)(\..*)?)?"
)


def find_config(source: str | Path) -> Path:
    """The file of that name or, failing that, the bundled config."""
    path = as_path(source, "config")
    if not path.is_file() and len(path.parts) == 1 and path.suffix not in (".yaml", ".yml"):
        bundled = {file.stem: file for file in sorted(_BUNDLED.glob("*.yaml"))}
        if path.name not in bundled:
            raise unknown("config file or bundled config", path.name, bundled)
        return bundled[path.name]
    return checked_file(path, "config")


def read_tree(file: Path) -> dict[str, Any]:
    if file.stat().st_size > MAX_CONFIG_BYTES:
        raise QjaxError(f"{file} is larger than the limit of {MAX_CONFIG_BYTES:,} bytes. Is it a config?")
    tree = _parse(file.read_bytes(), str(file), ".".join)
    if not isinstance(tree, dict) or not tree:
        raise QjaxError(f"{file} must hold a mapping with the keys model, data and recipes.")
    return tree


def parse_override(text: str) -> tuple[str, Any]:
    """The key and the value, which is read as YAML."""
    key, equals, value = text.partition("=")
    if not equals or not all(key.strip().split(".")):
        raise QjaxError(f"An override is key.path=value, as in seeds=[0,1], but got {text!r:.80}.")
    document = f"value:\n  {value}".encode(errors="replace")
    key = key.strip()
    return key, _parse(document, f"the override {key}", lambda parts: ".".join((key, *parts[1:])))["value"]


def set_key(tree: Any, key: str, value: Any) -> tuple[str, ...]:
    """Replaces the value at a dotted key, and returns the parts. An existing key may hold dots itself."""
    parts = key.split(".")
    if len(parts) > MAX_CONFIG_DEPTH:
        raise QjaxError(f"The key {key!r:.60} nests deeper than {MAX_CONFIG_DEPTH} levels.")
    slot: Any
    if isinstance(tree, list):
        if not parts[0].isdecimal() or int(parts[0]) >= len(tree):
            raise QjaxError(f"{parts[0]!r} is no position in the list {tree!r:.60}. Give the whole list.")
        used, slot = 1, int(parts[0])
    else:
        used = next((n for n in range(len(parts), 1, -1) if ".".join(parts[:n]) in tree), 1)
        slot = ".".join(parts[:used])
        tree.setdefault(slot, None)
    if used == len(parts):
        tree[slot] = value
        return (str(slot),)
    if not isinstance(tree[slot], dict | list):
        # A name stands for `{name: {}}`, so `ranges: learned` can take `ranges.learned.steps`.
        tree[slot] = {tree[slot]: {}} if isinstance(tree[slot], str) else {}
    return (str(slot), *set_key(tree[slot], ".".join(parts[used:]), value))


def _parse(text: bytes, where: str, dotted: Callable[[yaml_text.Key], str]) -> Any:
    """`dotted` gives the config's key for a place in this text."""
    try:
        _check_structure(text)
        return yaml_text.load(text, lambda key: bool(_NAMES.fullmatch(dotted(key))))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = f"{error.context or ''} {error.problem}".strip().rstrip(".")
        if "cannot start any token" in problem:
            problem += ". Indent with spaces, not tabs, and quote text that starts with @, % or `"
        raise QjaxError(f"Cannot read {where}{line}: {problem}.") from None
    except yaml.reader.ReaderError as error:
        raise QjaxError(f"Cannot read {where}: {error.reason}. Save it as UTF-8 text.") from None
    except (LookupError, AttributeError):
        raise QjaxError(f"Cannot read {where}: a value does not suit its !!tag. Remove the tag.") from None
    except ValueError as error:
        raise QjaxError(f"Cannot read {where}: {str(error).splitlines()[0]}") from None


@dataclass
class _Extent:
    """The size of a value once its aliases are expanded."""

    values: int = 1
    characters: int = 0
    depth: int = 0

    def include(self, item: "_Extent") -> None:
        self.values += item.values
        self.characters += item.characters
        self.depth = max(self.depth, item.depth + 1)

    def excess(self, levels_above: int) -> str | None:
        if self.depth + levels_above > MAX_CONFIG_DEPTH:
            return f"it nests deeper than {MAX_CONFIG_DEPTH} levels"
        for count, limit, unit in (
            (self.values, MAX_CONFIG_VALUES, "values"),
            (self.characters, MAX_CONFIG_BYTES, "characters"),
        ):
            if count > limit:
                return f"it has more than {limit:,} {unit}, with any aliases expanded"
        return None


class _Collection(NamedTuple):
    anchor: str | None
    extent: _Extent
    is_key: Iterator[bool]  # of each next item
    keys: set[str]


def _check_structure(text: bytes) -> None:
    """Goes by the parser's events, since building a deep document overflows the stack of the C loader."""
    stack = [_Collection(None, _Extent(0), itertools.repeat(False), set())]
    anchors: dict[str | None, _Extent] = {}
    for event in yaml.parse(text, Loader=yaml_text.Loader):
        problem, parent = None, stack[-1]
        is_key = isinstance(event, yaml.NodeEvent) and next(parent.is_key)
        if isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = _Extent(1, len(event.value))
            parent.extent.include(anchors[event.anchor])
            if is_key and event.value != "<<":
                problem = f"duplicate key {event.value!r}" if event.value in parent.keys else None
                parent.keys.add(event.value)
        elif isinstance(event, yaml.AliasEvent):
            if any(event.anchor == collection.anchor for collection in stack):
                problem = f"the alias *{event.anchor} is inside the value that it stands for"
            parent.extent.include(anchors.get(event.anchor, _Extent()))
        elif isinstance(event, yaml.CollectionStartEvent):
            keys = itertools.cycle([isinstance(event, yaml.MappingStartEvent), False])
            stack.append(_Collection(event.anchor, _Extent(depth=1), keys, set()))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchors[parent.anchor] = stack.pop().extent
            stack[-1].extent.include(parent.extent)
        # The first entry is the document, which is no level of its own.
        if problem := problem or stack[-1].extent.excess(levels_above=len(stack) - 2):
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
