"""Range checks for `__post_init__`. Each error names the dotted setting and its value."""

from collections.abc import Callable, Iterable
from typing import Any

from rgbd_ssl.errors import require


def check_fractions(settings: Any, section: str, names: Iterable[str]) -> None:
    _check_fields(settings, section, names, lambda value: 0 <= value <= 1, "in [0, 1]")


def check_positive(settings: Any, section: str, names: Iterable[str]) -> None:
    _check_fields(settings, section, names, lambda value: value > 0, "above 0")


def check_non_negative(settings: Any, section: str, names: Iterable[str]) -> None:
    _check_fields(settings, section, names, lambda value: value >= 0, "0 or more")


def _check_fields(
    settings: Any, section: str, names: Iterable[str], is_valid: Callable[[float], bool], requirement: str
) -> None:
    """A sequence is checked element by element. None and strings, such as "auto", are unset and pass."""
    for name in names:
        value = getattr(settings, name)
        if value is not None and not isinstance(value, str):
            elements = value if isinstance(value, tuple | list) else (value,)
            require(all(map(is_valid, elements)), f"{section}.{name} must be {requirement}, got {value}.")
