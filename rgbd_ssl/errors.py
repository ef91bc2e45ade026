"""Errors that a user can fix, and how commands show them."""

import difflib
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType


class InputError(ValueError):
    """Input that cannot be read or is ambiguous. The message names the remedy."""


class UnreadableFileError(InputError):
    """One file is damaged or does not match its pair; the other frames of the dataset may be valid."""


class TrainingFailed(RuntimeError):
    """The run diverged, collapsed or lost a process. The message gives the diagnosis."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def suggest_choice(word: str, choices: Iterable[str]) -> str:
    """A sentence naming the closest choice, or an empty string."""
    matches = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def get_first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(f'This needs {module}. In the checkout, run: pip install ".[{extra}]"') from error


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Exit with the message and no traceback for errors that are not bugs in rgbd-ssl."""
    try:
        yield
    except (InputError, TrainingFailed, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
