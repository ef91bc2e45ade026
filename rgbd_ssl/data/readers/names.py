"""Parsing of file, directory and column names into a role and a frame or camera key."""

import re
import unicodedata
from collections.abc import Collection
from functools import lru_cache
from typing import Literal, NamedTuple

Role = Literal["colour", "depth", "labels", "other"]

ROLE_WORDS: dict[Role, frozenset[str]] = {
    "other": frozenset({"normal", "normals", "confidence", "infrared", "hha", "vis", "viz", "instance"}),
    "depth": frozenset({"depth", "depths", "depthmap", "depthmaps", "disparity", "disparities"}),
    "labels": frozenset(
        {"label", "labels", "mask", "masks", "seg", "segmentation", "semantic"}
        | {"segmask", "segmasks", "segmap", "segmaps", "segmentations", "semseg"}
    ),
    "colour": frozenset({"rgb", "rgbs", "color", "colors", "colour", "colours"}),
}
IMAGE_WORDS = frozenset({"image", "images", "img", "imgs", "jpegimages"})
ALIGNED_WORDS = frozenset({"aligned", "registered"})
FILLER_WORDS = frozenset({"frame", "frames", "raw", "map", "maps", "gt", "to", "sync"}) | ALIGNED_WORDS
DERIVED_WORDS = frozenset({"filled", "filt", "filtered", "inpainted", "rect", "rectified", "undistorted"})
KEYWORDS = frozenset().union(*ROLE_WORDS.values(), IMAGE_WORDS, FILLER_WORDS)

AUXILIARY_WORDS = ROLE_WORDS["other"] | ROLE_WORDS["labels"]
"""These mark a file as neither colour nor depth, unless they are part of its frame's name: `face_mask_3`."""

# Unlike \w, this includes combining marks, such as the vowels of Hindi and Thai.
_WORD = re.compile(r"[0-9]+(?:\.[0-9]+)?|[a-z\x80-\U0010ffff]+")
_HYPHENATED_NUMBER = re.compile(r"([a-z]*)(-?)([0-9]+(?:\.[0-9]+)?)|[a-z]+")
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")
_VOC_DIRECTORY = re.compile(r"segmentation[ _]?(?:(object|class[ _]?visuali[sz]ation)|class)(?![a-z])")
_SPLIT_TIMESTAMP = re.compile(r"(?<![0-9.])([1-3][0-9]{9})[_-]([0-9]{6,9})(?![0-9])")
_COLOUR_AFFIX = re.compile(r"^(?:rgb|colou?r)[-_. ]|[-_. ](?:rgb|colou?r)$", re.IGNORECASE)


class ParsedName(NamedTuple):
    role: Role | None
    remainder: str
    """The words that are not keywords; equal for the files of one frame."""
    aligned: bool = False


class ParsedDirectory(NamedTuple):
    role: Role | None
    group: str
    """The path without the component that states the role."""
    remainder: str
    """The other words of that component, which identify the camera: "left" for `rgb_left`."""
    aligned: bool = False


def split_words(text: str) -> list[str]:
    """The lower-case words and numbers of `text`, equal for its NFC and NFD forms."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text)
        text = "".join(
            " " if unicodedata.category(character)[0] in "PZ" and character != "." else character for character in text
        )
    text = _CAMEL_CASE_BOUNDARY.sub(" ", text).lower()
    if "segmentation" in text:
        text = _VOC_DIRECTORY.sub(lambda match: "instance" if match[1] else "segmentation", text)
    return _WORD.findall(_SPLIT_TIMESTAMP.sub(_join_timestamp, text))


def _join_timestamp(match: re.Match[str]) -> str:
    """Seconds and a fraction as one number. Six digits are microseconds, and more are nanoseconds, padded or not."""
    seconds, fraction = match.groups()
    return f"{seconds}.{fraction if len(fraction) == 6 else fraction.zfill(9)}"


def is_disparity_name(path: str) -> bool:
    return "disparit" in path.lower() and "depth" not in path.lower()


def parse_name(text: str, literal_words: frozenset[str] = frozenset()) -> ParsedName:
    """`literal_words` state no role, and are kept in `remainder`."""
    if text.isdigit():
        return ParsedName(None, text.lstrip("0") or "0")
    words = split_words(text)
    remainder = " ".join([word.lstrip("0") or "0" for word in words if word not in KEYWORDS or word in literal_words])
    if literal_words:
        words = [word for word in words if word not in literal_words]
    for role, role_words in ROLE_WORDS.items():
        if not role_words.isdisjoint(words):
            return ParsedName(role, remainder, not ALIGNED_WORDS.isdisjoint(words))
    return ParsedName(None, remainder)


_parse_prefix = lru_cache(maxsize=256)(parse_name)


def parse_stem(stem: str) -> ParsedName:
    """Equal to `parse_name`, but parses the prefix of a numbered series, such as `frame_000001`, only once."""
    prefix = stem.rstrip("0123456789")
    if not prefix or prefix == stem or prefix[-1] == "." or not prefix.isascii() or prefix[-11:-1].isdigit():
        return parse_name(stem)
    role, remainder, aligned = _parse_prefix(prefix)
    digits = stem[len(prefix) :].lstrip("0") or "0"
    return ParsedName(role, f"{remainder} {digits}" if remainder else digits, aligned)


def parse_signs(text: str) -> str:
    """The indices of the numbers in `text` that may be negative: "-0" for `yaw-10`, and "" for `frame-10`."""
    if "-" not in text:
        return ""
    number_matches = [
        match for match in _HYPHENATED_NUMBER.findall(_CAMEL_CASE_BOUNDARY.sub(" ", text).lower()) if match[2]
    ]
    return "".join(
        [f"-{index}" for index, (word, sign, _) in enumerate(number_matches) if sign and word not in KEYWORDS]
    )


def match_camera(camera: str, colour_cameras: Collection[str], candidates: Collection[str]) -> str:
    """The `remainder` of the depth or labels that belong to the colour whose `remainder` is `camera`.

    `rgb_left` matches `depth_left`. With one candidate each, `rgb` also matches `depth_filled`, and `rgb_left`
    matches `depth`, also beside `rgb_right`, as stereo depth is the left camera's. The result is not in the
    `candidates` if none matches.
    """
    if len(colour_cameras) == len(candidates) == 1:
        (candidate,) = candidates
        shorter, longer = sorted((camera.split(), candidate.split()), key=len)
        if not shorter or (longer[: len(shorter)] == shorter and DERIVED_WORDS.issuperset(longer[len(shorter) :])):
            return candidate
    is_stereo = sorted(colour_cameras) == ["left", "right"] and list(candidates) == [""]
    return "" if is_stereo and camera == "left" else camera


def parse_heading(text: str) -> ParsedName:
    """As `parse_name`, for a directory or a column, where "images" alone means colour."""
    name = parse_name(text)
    if name.role is None and not IMAGE_WORDS.isdisjoint(split_words(text.lower())):
        return ParsedName("colour", name.remainder)
    return name


def parse_directory(directory: str, roles: Collection[Role] = tuple(ROLE_WORDS)) -> ParsedDirectory:
    """Use the innermost path component that states one of `roles`. An unqualified one takes precedence."""
    parts = directory.split("/") if directory else []
    parsed_parts = [(index, parse_heading(part)) for index, part in enumerate(parts)]
    candidates = [(not name.remainder, index, name) for index, name in parsed_parts if name.role in roles]
    if not candidates:
        return ParsedDirectory(None, directory, "")
    _, index, name = max(candidates)
    return ParsedDirectory(name.role, "/".join(parts[:index] + parts[index + 1 :]), name.remainder, name.aligned)


def strip_colour_affix(stem: str) -> str:
    return _COLOUR_AFFIX.sub("", stem) or stem
