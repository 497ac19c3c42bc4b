"""The YAML of configs: 1.2's numbers, in which 0100 is a hundred and 4:8 is text, and 1.1's yes and no."""

import re
from collections.abc import Callable
from typing import Any

import yaml

Key = tuple[str, ...]

_TAG = "tag:yaml.org,2002:"
_DIGITS = "[0-9][0-9_]*"
_NUMBERS = {
    "int": rf"[-+]?({_DIGITS}|0x[0-9a-fA-F_]+|0o[0-7_]+|0b[01_]+)",
    "float": rf"[-+]?(({_DIGITS}(\.[0-9_]*)?|\.{_DIGITS})([eE][-+]?[0-9]+)?|\.(inf|Inf|INF))|\.(nan|NaN|NAN)",
}


class Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, form) for tag, form in forms if tag.removeprefix(_TAG) in ("bool", "null", "merge")]
        for first, forms in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


class _Dumper(yaml.SafeDumper):
    """Quotes the text that either version of YAML would read as something else."""


def _integer(loader: Loader, node: yaml.ScalarNode) -> int:
    text = loader.construct_scalar(node).replace("_", "")
    return int(text, 10 if text.lstrip("+-").isdecimal() else 0)


Loader.add_constructor(f"{_TAG}int", _integer)
for _kind, _form in _NUMBERS.items():
    for _resolver in (Loader, _Dumper):
        _resolver.add_implicit_resolver(_TAG + _kind, re.compile(f"(?:{_form})$"), list("-+.0123456789"))


def load(text: bytes, is_text: Callable[[Key], bool]) -> Any:
    """Dicts and lists. Every key is the text that was typed, and so is a value where `is_text(its key)`."""
    loader = Loader(text)

    def build(node: yaml.Node, key: Key) -> Any:
        if isinstance(node, yaml.MappingNode) and node.tag == f"{_TAG}map":
            loader.flatten_mapping(node)
            mapping: dict[str, Any] = {}
            for name_node, item in node.value:
                name = loader.construct_scalar(name_node)
                mapping.pop(name, None)  # It replaces a merged entry in order too: later overrides win.
                mapping[name] = build(item, (*key, name))
            return mapping
        if isinstance(node, yaml.SequenceNode) and node.tag == f"{_TAG}seq":
            return [build(item, (*key, str(index))) for index, item in enumerate(node.value)]
        value = loader.construct_object(node, deep=True)
        return node.value if isinstance(value, int | float) and is_text(key) else value

    document = loader.get_single_node()
    return document and build(document, ())


def dump(tree: Any) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
