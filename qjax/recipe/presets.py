"""Named recipes. A preset is data: the fields of a `Recipe`."""

from collections.abc import Mapping
from typing import Any

from qjax.errors import unknown

PRESETS: dict[str, dict[str, Any]] = {
    "w8a8": {},
    "w8a16": {"activations": "int16", "ranges": "minmax"},
}


def preset_fields(name: str, changes: Mapping[str, Any]) -> dict[str, Any]:
    if name not in PRESETS:
        raise unknown("preset", name, PRESETS)
    return {**PRESETS[name], **changes}
