"""The base of every record of settings: frozen, typed, and as good in a config as in Python."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import pydantic

from qjax.display import html_table
from qjax.errors import QjaxError, unknown


class Options(pydantic.BaseModel):
    """Takes keyword arguments only. A wrong key or value raises `QjaxError`, naming it."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True)

    def __init__(self, /, *unnamed: Any, **fields: Any) -> None:
        if unnamed:
            example = next(iter(type(self).model_fields), "option")
            raise QjaxError(f"{type(self).__name__} takes its fields by name, as in {example}=...")
        for key in fields:
            if key not in type(self).model_fields:
                raise unknown(f"{type(self).__name__} key", key, type(self).model_fields)
        try:
            super().__init__(**fields)
        except pydantic.ValidationError as error:
            raise QjaxError(explain(error)) from None

    def replace(self, **changes: Any) -> Self:
        """Changes some fields.

        Args:
            **changes: The new values, by field.

        Returns:
            A new record, checked as the first was.
        """
        return type(self)(**{**self.changed_fields(), **changes})

    def changed_fields(self) -> dict[str, Any]:
        """The fields that were given, in their order of declaration."""
        return {
            name: getattr(self, name) for name in type(self).model_fields if name in self.model_fields_set
        }

    def __repr_args__(self) -> Any:
        return self.changed_fields().items()

    def _repr_html_(self) -> str:
        rows = [
            (name, repr(value), "" if name in self.model_fields_set else "default") for name, value in self
        ]
        return html_table(type(self).__name__, ("field", "value", ""), sorted(rows, key=lambda row: row[2]))


def explain(error: pydantic.ValidationError) -> str:
    """One line for each problem, led by the path of its key."""
    lines = []
    for problem in error.errors():
        path = ".".join(str(part) for part in problem["loc"])
        cause = problem.get("ctx", {}).get("error")
        message = str(cause) if cause else problem["msg"]
        if not cause and problem["type"] != "missing":
            message += f", but got {problem['input']!r:.80}."
        lines.append(f"{path}: {message}" if path else message)
    return "\n".join(lines)


def choose(what: str, choice: Any, known: Mapping[str, Callable[..., Any]]) -> Any:
    """Builds one of `known` from `name` or `{name: {option: value}}`. Any other object stands for itself."""
    if isinstance(choice, type) and issubclass(choice, Options):
        raise QjaxError(f"Give the {what} as {choice.__name__}(), not as its class.")
    if isinstance(choice, str):
        choice = {choice: {}}
    if not isinstance(choice, Mapping):
        return choice
    if len(choice) != 1:
        raise QjaxError(
            f"Give one {what}, as a name or as {{name: {{option: value}}}}, not {dict(choice)!r}."
        )
    ((name, options),) = choice.items()
    if name not in known:
        raise unknown(what, name, known)
    if not isinstance(options or {}, Mapping):
        raise QjaxError(f"The options of {name!r} must be a mapping, such as {{{name}: {{option: value}}}}.")
    return known[name](**{str(key): value for key, value in (options or {}).items()})
