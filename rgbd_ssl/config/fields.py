"""Field metadata of settings dataclasses, and access to nested settings by dotted name."""

from collections.abc import Collection, Mapping
from dataclasses import Field, fields, is_dataclass, replace
from typing import Any, NamedTuple

RESUMABLE = {"resumable": True}
"""The field may change when a run resumes, because it does not change what the run learns."""
NEVER_RESOLVED = {"never_resolved": True}
"""The field's None stays None in a saved run, so a run that predates the field had None."""
MULTIPLE = {"multiple": True}
"""The field's flag takes one value, or several that become a list."""
SQUARE = {"square": True}
"""The field is a (height, width) for which one number means a square."""


def exclude_fields(*names: str) -> dict[str, tuple[str, ...]]:
    """Metadata: setting this field unsets the values that an earlier source gave its siblings `names`."""
    return {"excludes": names}


class Setting(NamedTuple):
    field: Field[Any]
    value: Any


def list_settings(settings: Any, prefix: str = "") -> dict[str, Setting]:
    """The leaves of a nested dataclass instance, by dotted name."""
    leaves: dict[str, Setting] = {}
    for field in fields(settings):
        value = getattr(settings, field.name)
        name = prefix + field.name
        leaves |= list_settings(value, f"{name}.") if is_dataclass(value) else {name: Setting(field, value)}
    return leaves


def flatten_values(nested: Mapping[Any, Any], leaf_names: Collection[str], prefix: str = "") -> dict[str, Any]:
    """Values by dotted name. A dictionary under one of `leaf_names` stays one value."""
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        name = f"{prefix}{key}"
        is_section = isinstance(value, dict) and name not in leaf_names
        flat |= flatten_values(value, leaf_names, f"{name}.") if is_section else {name: value}
    return flat


def replace_values(settings: Any, values: Mapping[str, Any], prefix: str = "") -> Any:
    """A copy of a nested dataclass instance with `values`, which are keyed by dotted name."""
    changes = {}
    for field in fields(settings):
        value = getattr(settings, field.name)
        name = prefix + field.name
        changes[field.name] = (
            replace_values(value, values, f"{name}.") if is_dataclass(value) else values.get(name, value)
        )
    return replace(settings, **changes)
