"""Settings dataclasses from YAML files and dotted flags."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml
from jsonargparse import ArgumentError, ArgumentParser, set_parsing_settings

from rgbd_ssl.config.fields import Setting, list_settings
from rgbd_ssl.config.files import find_settings_file, read_settings_file
from rgbd_ssl.config.spelling import normalise_name
from rgbd_ssl.errors import InputError, require, suggest_choice

MAX_ERROR_LENGTH = 400

type Assignments = list[tuple[str, str]]
"""Dotted names and their values as command-line text."""


def parse_settings[Settings](kind: type[Settings], arguments: Sequence[str] | None = None) -> Settings:
    """The defaults of the dataclass `kind`, then each `--config` in order, then the flags."""
    arguments = sys.argv[1:] if arguments is None else arguments
    set_parsing_settings(docstring_parse_attribute_docstrings=True)
    parser = ArgumentParser(description=kind.__doc__, exit_on_error=False, usage="%(prog)s [--setting VALUE ...]")
    parser.add_argument("--config", metavar="FILE", help="A YAML file of settings, or a preset's name.")
    parser.add_class_arguments(kind, as_group=False)
    if "--help" in arguments or "-h" in arguments:
        parser.parse_args(["--help"])
    known_settings = list_settings(kind())
    flags = _split_flags(arguments, known_settings)
    values = parser.get_defaults()
    for path in [find_settings_file(value) for name, value in flags if name == "config"]:
        values = _apply_assignments(
            parser, _read_assignments(path, known_settings), values, known_settings, f"{path}: "
        )
    values = _apply_assignments(parser, [flag for flag in flags if flag[0] != "config"], values, known_settings, "")
    values.pop("config", None)
    try:
        return kind(**parser.instantiate(values))
    except ValueError as error:
        raise InputError(str(error)) from error


def _split_flags(arguments: Iterable[str], known_settings: Mapping[str, Setting]) -> Assignments:
    assignments: Assignments = []
    remaining = iter(arguments)
    values: list[str] = []
    for argument in remaining:
        if values and not argument.startswith("-"):
            values.append(argument)
            assignments[-1] = (assignments[-1][0], json.dumps(values, ensure_ascii=False))
            continue
        require(argument.startswith("--"), f"Expected --setting VALUE, got {argument!r}. Write a list as '[1,2]'.")
        flag, equals, value = argument.partition("=")
        name = normalise_name(flag[2:])
        if name != "config":
            _check_known(name, known_settings, "")
        if not equals:
            value = next(remaining, "--")
            require(not value.startswith("--"), f"{flag} needs a value.")
        assignments.append((name, value))
        values = [value] if name in known_settings and known_settings[name].field.metadata.get("multiple") else []
    return assignments


def _read_assignments(path: Path, known_settings: Mapping[str, Setting]) -> Assignments:
    sections = {name.rpartition(".")[0] for name in known_settings}
    assignments = []
    for name, value in read_settings_file(path, known_settings).items():
        if name not in sections or value is not None:
            _check_known(name, known_settings, f"{path}: ")
            assignments.append((name, _format_value(value)))
    return assignments


def _format_value(value: Any) -> str:
    if isinstance(value, str):
        return value
    return yaml.safe_dump(value, default_flow_style=True).removesuffix("...\n").strip()


def _apply_assignments(
    parser: ArgumentParser, assignments: Assignments, values: Any, known_settings: Mapping[str, Setting], source: str
) -> Any:
    flags = []
    for name, value in assignments:
        if name in known_settings:
            field = known_settings[name].field
            for excluded in field.metadata.get("excludes", ()) if value != "null" else ():
                values[name.removesuffix(field.name) + excluded] = None
            if field.metadata.get("square") and value.strip().isdecimal():
                value = f"[{value},{value}]"
            if normalise_name(value) in _list_choices(field.type):
                value = normalise_name(value)
        flags.append(f"--{name}={value}")
    try:
        return parser.parse_args(flags, namespace=values)
    except ArgumentError as error:
        raise InputError(source + " ".join(str(error).split())[:MAX_ERROR_LENGTH]) from error


def _check_known(name: str, known_settings: Mapping[str, Setting], source: str) -> None:
    parent, _, leaf = name.rpartition(".")
    if name in known_settings or (parent in known_settings and _is_dictionary(known_settings[parent])):
        return
    related_names = [
        candidate
        for candidate in known_settings
        if candidate.rpartition(".")[2] == leaf or candidate.startswith(f"{name}.")
    ]
    hint = suggest_choice(name, related_names or known_settings)
    if related_names and not hint:
        hint = f" Did you mean {related_names[0]}?"
    raise InputError(f"{source}There is no setting {name}.{hint or ' --help lists them.'}")


def _is_dictionary(setting: Setting) -> bool:
    return dict in map(get_origin, (setting.field.type, *get_args(setting.field.type)))


def _list_choices(annotation: Any) -> list[Any]:
    """The values of a `Literal`, also inside a union such as `Literal[...] | None`."""
    literals = (member for member in (annotation, *get_args(annotation)) if get_origin(member) is Literal)
    return [choice for literal in literals for choice in get_args(literal)]
