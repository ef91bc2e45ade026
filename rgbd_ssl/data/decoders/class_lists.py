"""The parsers of `classes.txt`, and of the `labelmap.txt` of CVAT's and Datumaro's VOC exports."""

import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

from rgbd_ssl.errors import require
from rgbd_ssl.files import read_text

LABELME_IGNORE = "__ignore__"

_INTEGER = r"([0-9]{1,9})(?:\.0*)?[\s,;:=|)]+"
_INDEX_FIRST = re.compile(rf"(-?){_INTEGER}(.+)")
_COLOUR_FIRST = re.compile(rf"(?:{_INTEGER})?{_INTEGER * 3}(.+)")
_INDEX_LAST = re.compile(r"(.*[^\s,;:=|])([\s,;:=|]+)(-?[0-9]{1,9})(?:\.0*)?")
_LABEL_MAP_LINE = re.compile(r"(.+?):(?:\s*([0-9]{1,9})\s*,\s*([0-9]{1,9})\s*,\s*([0-9]{1,9})\s*(?::.*)?|:[^:]*:[^:]*)")
_COMMENT = re.compile(r"#(?:[\s#!=*-]|$)")
_SIZE_PREFIX = re.compile(r"#[0-9]{1,2}\b")
"""As in "#8 screw"."""
_INDEX_HEADINGS = frozenset({"id", "ids", "idx", "index", "value", "number"})
_PLURAL_HEADINGS = frozenset({"classes", "categories", "labels", "names"})
_NAME_HEADINGS = _PLURAL_HEADINGS | {"class", "classname", "category", "name"}
_HEADINGS = _INDEX_HEADINGS | _NAME_HEADINGS | {"label", "pixel", "list", "of", "rgb", "color", "colour", "description"}


class ClassEntry(NamedTuple):
    value: int
    """The class index in the label files."""
    name: str
    colour: tuple[int, ...] = ()


def normalise_class_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).split())


def parse_class_list(path: Path) -> list[ClassEntry]:
    """Each line is "name", "index name", "name,index", "R G B name" or "index R G B name"."""
    text = re.sub('["\0\u200b\ufeff]', "", read_text(path))
    lines = [line.strip().rstrip(",;").strip() for line in text.splitlines()]
    lines = [line for line in lines if line and not _COMMENT.match(line)]
    headings = _parse_header(lines[0]) if lines else []
    lines = lines[1:] if headings else lines
    entries = _parse_indexed_lines([line for line in lines if line[0] != "#"], path)
    entries = entries or _parse_trailing_indices(lines, headings, path) or _parse_names(lines, path)
    return [entry._replace(name=normalise_class_name(entry.name)) for entry in entries]


def parse_label_map(path: Path) -> list[ClassEntry]:
    """Each line is "name:R,G,B:parts:actions". Empty for other files of that name, such as TensorFlow's."""
    lines = [line.strip() for line in read_text(path).splitlines() if line.strip()[:1] not in ("", "#")]
    classes = [
        (normalise_class_name(match[1]), tuple(map(int, match.group(2, 3, 4))) if match[2] else ())
        for match in _match_lines(_LABEL_MAP_LINE, lines, path, "name:R,G,B::")
    ]
    if classes and not any(name == "background" or colour == (0, 0, 0) for name, colour in classes):
        classes.insert(0, ("background", (0, 0, 0) if classes[0][1] else ()))
    return [ClassEntry(index, name, colour) for index, (name, colour) in enumerate(classes)]


def _split_words(line: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", line).lower())


def _parse_header(line: str) -> list[str]:
    """The words of `line` if it is a header, and otherwise []."""
    words = re.sub(r"\b(r g b|red green blue)\b", "rgb", " ".join(_split_words(line))).split()
    is_header = _HEADINGS.issuperset(words) and (len(words) > 1 or _NAME_HEADINGS.issuperset(words))
    return words if is_header else []


def _match_lines(pattern: re.Pattern[str], lines: list[str], path: Path, syntax: str) -> list[re.Match[str]]:
    """A match for every line, or [] if at most half of the lines match."""
    matches = list(filter(None, map(pattern.fullmatch, lines)))
    if len(matches) <= len(lines) / 2:
        return []
    mismatch = next((line for line in lines if not pattern.fullmatch(line)), "")
    require(not mismatch, f"{path}: {mismatch[:80]!r} is not '{syntax}' like the other lines. Correct or remove it.")
    return matches


def _parse_indexed_lines(lines: list[str], path: Path) -> list[ClassEntry]:
    if matches := _match_lines(_COLOUR_FIRST, lines, path, "R G B name"):
        return [
            ClassEntry(int(match[1] or index), match[5], tuple(map(int, match.group(2, 3, 4))))
            for index, match in enumerate(matches)
        ]
    matches = _match_lines(_INDEX_FIRST, lines, path, "index name")
    return [ClassEntry(int(match[1] + match[2]), match[3]) for match in matches]


def _parse_trailing_indices(lines: list[str], headings: list[str], path: Path) -> list[ClassEntry]:
    """The entries if the lines are "name index". Empty if their numbers are part of the names, as in "zone 2"."""
    matches = {
        line_index: match
        for line_index, line in enumerate(lines)
        if (match := _INDEX_LAST.fullmatch(line)) and not _INDEX_LAST.fullmatch(match[1])
    }
    if len(matches) <= len(lines) / 2:
        return []
    entries = [ClassEntry(int(match[3]), match[1]) for match in matches.values()]
    has_delimiters = all(match[2].strip(" \xa0") for match in matches.values())
    is_complete = len(entries) == len(lines)
    if is_complete and (has_delimiters or not _INDEX_HEADINGS.isdisjoint(headings)):
        return entries
    if len({entry.name for entry in entries}) < len(entries):
        return []
    for line_index, entry in zip(matches, entries, strict=True):
        require(
            entry.value == line_index,
            f"{path}: {lines[line_index][:80]!r} is either class {entry.value} or the name of class {line_index}. "
            "Start each line with its index.",
        )
    return entries if is_complete else []


def _parse_names(lines: list[str], path: Path) -> list[ClassEntry]:
    """Without indices, every line that is wrongly kept or skipped shifts the classes after it."""
    for line_index, line in enumerate(lines):
        is_comment_like = line[0] == "#" and not _SIZE_PREFIX.match(line)
        require(
            not (is_comment_like or (line_index == 0 and _is_title_like(line))),
            f"{path}: {line[:80]!r} is either a class or a comment. Start each class with its index, "
            "and each comment with '# '.",
        )
    # LabelMe's indices start at -1, which it writes to PNG files as 255.
    if lines[:1] == [LABELME_IGNORE]:
        lines = lines[1:]
    return [ClassEntry(index, line) for index, line in enumerate(lines)]


def _is_title_like(line: str) -> bool:
    words = _split_words(line)
    is_heading = words in (["label"], ["id"], ["index"]) or not _PLURAL_HEADINGS.isdisjoint(words)
    return is_heading or (line.endswith(":") and not line.endswith("::"))
