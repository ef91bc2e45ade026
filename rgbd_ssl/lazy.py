"""Lazy package attributes, so that importing one module never imports its siblings' libraries."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any


def create_lazy_getattr(package: str, names_by_module: Mapping[str, Sequence[str]]) -> Callable[[str], Any]:
    """A module-level `__getattr__` that imports each name, or module, from the submodule of `package` that has it.

    A module name with a leading dot is relative to the parent of `package`.
    """

    def get_attribute(name: str) -> Any:
        for module, names in names_by_module.items():
            if name in names:
                return getattr(import_module(f".{module}", package), name)
        if name in names_by_module:
            return import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return get_attribute
