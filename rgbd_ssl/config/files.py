"""Settings as YAML files."""

from collections.abc import Collection
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from rgbd_ssl.config.fields import flatten_values
from rgbd_ssl.config.spelling import normalise_name
from rgbd_ssl.errors import InputError, get_first_line, require, suggest_choice
from rgbd_ssl.files import read_text
from rgbd_ssl.formats.migrations import migrate_settings
from rgbd_ssl.formats.versions import SETTINGS_VERSION, parse_version

MAX_FILE_CHARACTERS = 100_000
MAX_NESTING = 16
PRESET_PACKAGES = ("rgbd_ssl.recipes", "rgbd_ssl.downstream")


def find_settings_file(name: str) -> Path:
    """The file at the path `name`, or else the preset of that name."""
    if Path(name).is_file():
        return Path(name)
    directories = (Path(str(files(package) / "presets")) for package in PRESET_PACKAGES)
    presets = {path.stem: path for directory in directories for path in directory.glob("*.yaml")}
    preset = normalise_name(name)
    require(preset in presets, f"--config {name} is no file and no preset.{suggest_choice(Path(name).stem, presets)}")
    return presets[preset]


def read_settings_file(path: Path, leaf_names: Collection[str]) -> dict[str, Any]:
    """Values by normalised dotted name, migrated to the current version. `leaf_names` are the known settings."""
    text = read_text(path)
    require(
        len(text) <= MAX_FILE_CHARACTERS,
        f"{path} has {len(text)} characters, and a settings file may have {MAX_FILE_CHARACTERS}.",
    )
    try:
        _check_events(text, path)
        _check_unique_keys(yaml.compose(text, yaml.SafeLoader), path, set())
        nested = yaml.safe_load(text) or {}
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = f"line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else get_first_line(error)
        raise InputError(f"{path} is not valid YAML: {problem}.") from error
    require(isinstance(nested, dict), f"{path} must hold 'name: value' lines, got a {type(nested).__name__}.")
    nested = _normalise_keys(nested)
    version = parse_version(nested.pop("format_version", SETTINGS_VERSION), SETTINGS_VERSION, path)
    return migrate_settings(flatten_values(nested, leaf_names), version)


def serialise_settings(settings: Any, excluded_sections: Collection[str] = ()) -> str:
    values = {name: value for name, value in asdict(settings).items() if name not in excluded_sections}
    return yaml.safe_dump({"format_version": SETTINGS_VERSION} | values, sort_keys=False, allow_unicode=True)


def _normalise_keys(nested: dict[Any, Any]) -> dict[str, Any]:
    return {
        normalise_name(str(key)): _normalise_keys(value) if isinstance(value, dict) else value
        for key, value in nested.items()
    }


def _check_events(text: str, path: Path) -> None:
    """Stops at the first violation: the parser's time grows with the square of the nesting."""
    nesting = 0
    for event in yaml.parse(text):
        require(not isinstance(event, yaml.AliasEvent), f"{path} uses YAML aliases. Write the values out.")
        nesting += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        require(nesting <= MAX_NESTING, f"{path} nests values over {MAX_NESTING} deep. Write 'name: value' lines.")


def _check_unique_keys(node: yaml.Node | None, path: Path, seen_names: set[str], prefix: str = "") -> None:
    """The last of two equal keys would silently win, whether they differ in spelling or in nesting (a.b, a: {b})."""
    if not isinstance(node, yaml.MappingNode):
        return
    for key, value in node.value:
        name = prefix + normalise_name(str(key.value))
        require(name not in seen_names, f"{path} sets {name} twice. Merge the two.")
        seen_names.add(name)
        _check_unique_keys(value, path, seen_names, f"{name}.")
