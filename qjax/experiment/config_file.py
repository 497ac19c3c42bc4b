"""From a YAML file and `key.path=value` overrides to plain dicts and lists.

Numbers are YAML 1.2's, in which 0100 is a hundred and 4:8 is text. Yes and no are booleans, as in 1.1.
"""

import itertools
import re
from pathlib import Path
from typing import Any

import yaml

from qjax.errors import QjaxError, unknown
from qjax.files import as_path, checked_file
from qjax.limits import MAX_CONFIG_BYTES, MAX_CONFIG_DEPTH, MAX_CONFIG_VALUES

_PACKAGE = Path(__file__).parents[1]
# A wheel holds the configs inside the package, and a checkout beside it.
_BUNDLED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
# The keys whose values are names, even those that look like 007, 1.10 or no.
_NAMES = re.compile(
    r"model|(model|metric)\.folder|metric\.box-ap\.(boxes|scores|classes|count)"
    r"|data\.\w+(\.(path|labels|classes|folder|tokenizer|arrays|columns|preprocess\.input)(\..*)?)?"
)

_TAG = "tag:yaml.org,2002:"
_DIGITS = "[0-9][0-9_]*"
_NUMBERS = {
    "int": rf"[-+]?({_DIGITS}|0x[0-9a-fA-F_]+|0o[0-7_]+|0b[01_]+)",
    "float": rf"[-+]?(({_DIGITS}(\.[0-9_]*)?|\.{_DIGITS})([eE][-+]?[0-9]+)?|\.(inf|Inf|INF))|\.(nan|NaN|NAN)",
}


class _Loader(yaml.composer.Composer, yaml.CSafeLoader):
    """It composes in Python, since a deep document would overflow the stack in C."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, form) for tag, form in forms if tag.removeprefix(_TAG) in ("bool", "null", "merge")]
        for first, forms in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, text: bytes) -> None:
        yaml.CSafeLoader.__init__(self, text)
        yaml.composer.Composer.__init__(self)
        self._composed = itertools.count(1)

    def compose_node(self, parent: Any, index: Any) -> Any:
        _check_limit(next(self._composed), MAX_CONFIG_VALUES, "values")  # A long file is not read to its end.
        return super().compose_node(parent, index)


class _Dumper(yaml.SafeDumper):
    """Quotes the text that either version of YAML would read as something else."""


def _integer(loader: _Loader, node: yaml.ScalarNode) -> int:
    text = loader.construct_scalar(node).replace("_", "")
    return int(text, 10 if text.lstrip("+-").isdecimal() else 0)


_Loader.add_constructor(f"{_TAG}int", _integer)
for _kind, _form in _NUMBERS.items():
    for _resolver in (_Loader, _Dumper):
        _resolver.add_implicit_resolver(_TAG + _kind, re.compile(f"(?:{_form})$"), list("-+.0123456789"))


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
    tree = _parse(file.read_bytes(), str(file))
    if not isinstance(tree, dict) or not tree:
        raise QjaxError(f"{file} must hold a mapping with the keys model, data and recipes.")
    return tree


def header_of(file: Path) -> str:
    """The comment at the top, which by custom says where the config's files come from."""
    lines = file.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    return "\n".join(itertools.takewhile(lambda line: line.startswith("#"), lines))


def parse_override(text: str) -> tuple[str, Any]:
    """The key and the value, which is read as YAML."""
    key, equals, value = text.partition("=")
    if not equals or not all(key.strip().split(".")):
        raise QjaxError(f"An override is key.path=value, as in seeds=[0,1], but got {text!r:.80}.")
    key = key.strip()
    document = f"value:\n  {value}".encode(errors="replace")
    return key, _parse(document, f"the override {key}", key)["value"]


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


def dump(tree: Any) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _parse(text: bytes, where: str, override: str = "") -> Any:
    """Every key is the text that was typed. An `override` is the config's key for the one value here."""

    def build(node: yaml.Node, key: str) -> Any:
        if isinstance(node, yaml.MappingNode) and node.tag == f"{_TAG}map":
            loader.flatten_mapping(node)
            mapping: dict[str, Any] = {}
            for name_node, item in node.value:
                name = loader.construct_scalar(name_node)
                mapping.pop(name, None)  # It replaces a merged entry in order too: later overrides win.
                mapping[name] = build(item, f"{key}.{name}" if key else override or name)
            return mapping
        if isinstance(node, yaml.SequenceNode) and node.tag == f"{_TAG}seq":
            return [build(item, f"{key}.{index}") for index, item in enumerate(node.value)]
        value = loader.construct_object(node, deep=True)
        return node.value if isinstance(value, int | float) and _NAMES.fullmatch(key) else value

    try:
        loader = _Loader(text)
        document = loader.get_single_node()
        return document and build(_checked(document), "")
    except RecursionError:
        raise QjaxError(f"Cannot read {where}: it nests deeper than {MAX_CONFIG_DEPTH} levels.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = f"{error.context or ''} {error.problem}".strip().rstrip(".")
        if "cannot start any token" in problem:
            problem += ". Indent with spaces, not tabs, and quote text that starts with @, % or `"
        elif "\N{NO-BREAK SPACE}".encode() in text:
            problem += ". It has no-break spaces, as text from a web page may. Replace them by plain ones"
        raise QjaxError(f"Cannot read {where}{line}: {problem}.") from None
    except yaml.reader.ReaderError as error:
        raise QjaxError(f"Cannot read {where}: {error.reason}. Save it as UTF-8 text.") from None
    except (LookupError, AttributeError):
        raise QjaxError(f"Cannot read {where}: a value does not suit its !!tag. Remove the tag.") from None
    except ValueError as error:
        raise QjaxError(f"Cannot read {where}: {str(error).splitlines()[0]}") from None


def _checked(document: yaml.Node) -> yaml.Node:
    """Refuses duplicate keys, and what is past the limits. An alias counts wherever it stands."""
    nodes, characters = [(document, 1)], 0
    for node, depth in nodes:  # The list grows as it is read.
        is_scalar, is_mapping = node.id == "scalar", node.id == "mapping"
        items = [] if is_scalar else [*itertools.chain(*node.value)] if is_mapping else node.value
        characters += len(node.value) * is_scalar
        nodes += [(item, depth + 1) for item in items]
        _check_limit(depth - is_scalar, MAX_CONFIG_DEPTH, "levels of nesting")
        _check_limit(len(nodes), MAX_CONFIG_VALUES, "values")
        _check_limit(characters, MAX_CONFIG_BYTES, "characters")
        first: dict[str, int] = {}
        for place, key in enumerate(items[::2] if is_mapping else ()):
            if key.id == "scalar" and key.value != "<<" and first.setdefault(key.value, place) != place:
                raise yaml.MarkedYAMLError(None, None, f"duplicate key {key.value!r}", key.start_mark)
    return document


def _check_limit(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise ValueError(f"it has more than {limit:,} {unit}, with any aliases expanded.")
