"""From a YAML file and `key.path=value` overrides to plain dicts and lists."""

import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from qjax.errors import QjaxError, unknown
from qjax.files import checked_file

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 10_000  # with aliases expanded

_PACKAGE = Path(__file__).parents[1]
# A wheel holds the configs inside the package, and a checkout beside it.
_BUNDLED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def find_config(source: str | Path) -> Path:
    """The file of that name or, failing that, the bundled config."""
    path = Path(source).expanduser()
    if not path.is_file() and len(path.parts) == 1 and path.suffix not in (".yaml", ".yml"):
        bundled = {file.stem: file for file in sorted(_BUNDLED.glob("*.yaml"))}
        if path.name not in bundled:
            raise unknown("config file or bundled config", path.name, bundled)
        return bundled[path.name]
    return checked_file(path, "config")


def read_tree(file: Path) -> dict[str, Any]:
    if file.stat().st_size > MAX_BYTES:
        raise QjaxError(f"{file} is larger than the limit of {MAX_BYTES:,} bytes. Is it a config?")
    tree = _parse(file.read_bytes(), str(file))
    if not isinstance(tree, dict) or not tree:
        raise QjaxError(f"{file} must hold a mapping with the keys model, data and recipes.")
    return tree


def parse_override(text: str) -> tuple[str, Any]:
    """The key and the value, which is read as YAML."""
    key, equals, value = text.partition("=")
    if not equals or not all(key.strip().split(".")) or key.count(".") > MAX_DEPTH:
        raise QjaxError(f"An override is key.path=value, as in seeds=[0,1], but got {text!r:.80}.")
    document = f"value:\n  {value}".encode(errors="replace")
    return key.strip(), _parse(document, f"the override {key}")["value"]


def set_key(tree: Any, key: str, value: Any) -> tuple[str, ...]:
    """Replaces the value at a dotted key, and returns the parts. An existing key may hold dots itself."""
    parts = key.split(".")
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


def _parse(text: bytes, where: str) -> Any:
    try:
        _check_structure(text)
        return _with_text_keys(
            OmegaConf.to_container(OmegaConf.load(io.BytesIO(text), max_yaml_expanded_nodes=MAX_VALUES))
        )
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = f"{error.context or ''} {error.problem}".strip().split(" See ")[0].rstrip(".")
        if "cannot start any token" in problem:
            problem += ". Indent with spaces, not tabs, and quote text that starts with @, % or `"
        raise QjaxError(f"Cannot read {where}{line}: {problem}.") from None
    except yaml.reader.ReaderError as error:
        raise QjaxError(f"Cannot read {where}: {error.reason}. Save it as UTF-8 text.") from None
    except RecursionError:
        raise QjaxError(f"Cannot read {where}: its aliases nest too deeply.") from None
    except (OmegaConfBaseException, OSError, ValueError) as error:
        raise QjaxError(f"Cannot read {where}: {str(error).splitlines()[0]}") from None


def _check_structure(text: bytes) -> None:
    """Goes by the parser's events, since building a deep document overflows the stack of the C loader."""
    # For each open collection: whether each next item is a key, and the keys so far.
    stack: list[tuple[Iterator[bool], set[str]]] = []
    for count, event in enumerate(yaml.parse(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))):
        problem = f"it has more than {MAX_VALUES:,} values" if count > 2 * MAX_VALUES else None
        is_key = isinstance(event, yaml.NodeEvent) and stack and next(stack[-1][0])
        if is_key and isinstance(event, yaml.ScalarEvent) and event.value != "<<":
            problem = f"duplicate key {event.value!r}" if event.value in stack[-1][1] else problem
            stack[-1][1].add(event.value)
        elif isinstance(event, yaml.CollectionStartEvent):
            stack.append((itertools.cycle([isinstance(event, yaml.MappingStartEvent), False]), set()))
            problem = f"it nests deeper than {MAX_DEPTH} levels" if len(stack) > MAX_DEPTH else problem
        elif isinstance(event, yaml.CollectionEndEvent):
            stack.pop()
        if problem:
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)


def _with_text_keys(value: Any) -> Any:
    if isinstance(value, dict):
        if flags := [key for key in value if isinstance(key, bool)]:
            raise ValueError(f"YAML reads a key such as on, off, yes or no as {flags[0]}. Put it in quotes.")
        return {str(key): _with_text_keys(item) for key, item in value.items()}
    return [_with_text_keys(item) for item in value] if isinstance(value, list) else value
