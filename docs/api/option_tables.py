"""Gives each public record of settings one table of all its options, for the reference.

A docstring describes only the options that its own class adds, and no defaults. The classes know the rest.
"""

import dataclasses
import json
from typing import Any

import griffe

import qjax
from qjax.options import Options


class OptionTables(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        public = (
            getattr(module, name) for module in (qjax, qjax.methods, qjax.ranges) for name in module.__all__
        )
        records = [cls for cls in public if isinstance(cls, type) and issubclass(cls, Options | qjax.Scheme)]
        # All are read before any is changed, since some inherit from others.
        for cls, text in [(cls, _with_table(pkg, cls)) for cls in records]:
            own = _source(pkg, cls)
            own.docstring = griffe.Docstring(text, parent=own, parser="google")


def _source(package: griffe.Module, cls: type) -> griffe.Class:
    return package[f"{cls.__module__.removeprefix('qjax.')}.{cls.__name__}"]


def _with_table(package: griffe.Module, cls: Any) -> str:
    meanings = {
        option.name: " ".join(option.description.split()).replace("|", r"\|")
        for base in reversed(cls.__mro__)
        if base.__module__.startswith("qjax.")
        for section in _source(package, base).docstring.parse("google", warnings=False)
        if section.kind is griffe.DocstringSectionKind.attributes
        for option in section.value
    }
    text = _source(package, cls).docstring.value.partition("\n\nAttributes:")[0]
    if isinstance(name := getattr(cls, "name", None), str):
        text += f'\n\nIts name in a recipe is `"{name}"`.'
    fields = {f.name: f for f in dataclasses.fields(cls)} if cls is qjax.Scheme else cls.model_fields
    rows = [f"| `{name}` | `{_shown(field.default)}` | {meanings[name]} |" for name, field in fields.items()]
    return "\n".join([text, "", "| Option | Default | Meaning |", "|---|---|---|", *rows]) if rows else text


def _shown(default: Any) -> str:
    if isinstance(default, Options) and not default.changed_fields():
        default = getattr(default, "name", default)
    return json.dumps(default) if isinstance(default, str) else repr(default)
