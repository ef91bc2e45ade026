"""Classification of a dataset's files by role, camera and frame, from their paths."""

import unicodedata
from collections import defaultdict
from typing import NamedTuple

from rgbd_ssl.data.decoders.arrays import ARRAY_SUFFIXES
from rgbd_ssl.data.readers.directory_index import DirectoryIndex, get_stem, join_path
from rgbd_ssl.data.readers.names import (
    AUXILIARY_WORDS,
    ROLE_WORDS,
    ParsedDirectory,
    ParsedName,
    Role,
    parse_directory,
    parse_name,
    parse_signs,
    parse_stem,
    split_words,
)

DEPTH_SUFFIXES = (*ARRAY_SUFFIXES, ".pfm")
AUXILIARY_ROLES = ("other", "labels")
_ZERO_DIGITS = str.maketrans("123456789", "000000000")

Directories = list[tuple[str, ParsedDirectory]]


class MediaFile(NamedTuple):
    path: str
    stem: str
    directory: ParsedDirectory
    name_role: Role | None
    """The role that the stem alone states."""
    role: Role
    key: str
    """Equal for the files of one frame."""
    priority: int
    """Of two files with one role and key, the higher is used."""


def is_jpeg(name: str) -> bool:
    return name.lower().endswith((".jpg", ".jpeg"))


def group_directories(tree: DirectoryIndex) -> list[Directories]:
    """The directories of each scene, such as `hall/rgb` and `hall/depth`."""
    directories = {
        path: ParsedDirectory(None, path, "") if _has_colour_and_depth(names) else parse_directory(path)
        for path, names in tree.media.items()
        if names
    }
    directories |= _find_auxiliary_named_scenes(directories)
    groups: defaultdict[str, Directories] = defaultdict(list)
    for path, directory in directories.items():
        groups[_normalise_unicode(directory.group)].append((path, directory))
    return list(groups.values())


def classify_files(tree: DirectoryIndex, directories: Directories) -> list[MediaFile]:
    """The files of one scene."""
    files = []
    parsed_stems: dict[str, ParsedName] = {}  # A frame's files often have the same stem.
    for path, directory in directories:
        file_names = tree.media[path]
        jpeg_stems = set()
        if directory.role is None:
            jpeg_stems = {_normalise_unicode(get_stem(name)) for name in file_names if is_jpeg(name)}
        for file_name in file_names:
            stem = get_stem(file_name)
            parsed_name = parsed_stems.get(stem)
            if parsed_name is None:
                parsed_name = parse_stem(stem)
                parsed_stems[stem] = parsed_name
            files.append(_classify_file(join_path(path, file_name), stem, directory, parsed_name, jpeg_stems))
    return _add_signs(_restore_frame_names(files))


def _normalise_unicode(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _has_colour_and_depth(names: list[str]) -> bool:
    """Whether the file names state both roles. The directory's name then identifies a scene, not a role."""
    text = "/".join(names).lower()
    if "depth" not in text or not ("rgb" in text or "colo" in text):
        return False
    return {"colour", "depth"} <= {parse_name(get_stem(name)).role for name in _get_templates(names)}


def _get_templates(names: list[str]) -> set[str]:
    """The distinct names with every digit replaced by 0: a small set with the same roles and signs as `names`."""
    return set("/".join(names).translate(_ZERO_DIGITS).split("/"))


def _find_auxiliary_named_scenes(directories: dict[str, ParsedDirectory]) -> dict[str, ParsedDirectory]:
    """Given both `rgb/normal` and `depth/normal`, "normal" is the name of a scene and not a role."""
    paths = [
        path
        for path, directory in directories.items()
        if directory.role in AUXILIARY_ROLES and {"vis", "viz"}.isdisjoint(split_words(path))
    ]
    candidates = [(path, parse_directory(path, [role])) for role in ("labels", "colour", "depth") for path in paths]
    roles: defaultdict[str, set[Role | None]] = defaultdict(set)
    for _, directory in candidates:
        if not directory.remainder:
            roles[directory.group].add(directory.role)
    return {
        path: directory
        for path, directory in candidates
        if directory.role and {"colour", "depth"} <= roles[directory.group]
        if parse_directory(directory.group).role in AUXILIARY_ROLES
    }


def _get_role(name: ParsedName, directory: ParsedDirectory, path: str) -> Role | None:
    if name.role is None or directory.role == "other":
        return directory.role
    # Depth and labels are often saved under their colour file's name, and a JPEG is neither.
    if directory.role and not directory.remainder and (directory.role != "colour" or is_jpeg(path)):
        return directory.role if name.role != "other" or directory.role == "colour" else "other"
    return name.role


def _classify_file(
    path: str, stem: str, directory: ParsedDirectory, name: ParsedName, jpeg_stems: set[str]
) -> MediaFile:
    role = _get_role(name, directory, path)
    if role is None:
        is_beside_jpeg = not is_jpeg(path) and _normalise_unicode(stem) in jpeg_stems
        role = "depth" if is_beside_jpeg or path.lower().endswith(DEPTH_SUFFIXES) else "colour"
        priority = -1
    elif role == "labels":
        priority = int("label" in path.lower())
    else:
        priority = int(name.aligned or directory.aligned)
    return MediaFile(path, stem, directory, name.role, role, name.remainder, priority)


def _restore_frame_names(files: list[MediaFile]) -> list[MediaFile]:
    """Reclassify the files of frames such as `normal_2`, which both a colour and a depth file are named after."""
    if not any(file.name_role in AUXILIARY_ROLES and file.directory.role != "labels" for file in files):
        return files
    ambiguous_files = [
        file for file in files if file.name_role and not AUXILIARY_WORDS.isdisjoint(split_words(file.stem))
    ]
    colour_frame_keys = {file.key for file in files if file.role == "colour" and file.name_role not in AUXILIARY_ROLES}
    jpeg_stems = {_normalise_unicode(file.stem) for file in ambiguous_files if is_jpeg(file.path)}
    literal_files = {}
    for file in ambiguous_files:
        name = parse_name(file.stem, AUXILIARY_WORDS)
        # Beside frame `1`, `1_vis` is that frame's visualisation, and so is `vis_1` in a directory of mixed roles.
        is_derived = file.key in colour_frame_keys and (
            file.directory.role is None or name.remainder.startswith(f"{file.key} ")
        )
        if not is_derived:
            literal_files[file.path] = _classify_file(file.path, file.stem, file.directory, name, jpeg_stems)
    colour_keys = {file.key for file in literal_files.values() if _is_stated_colour(file)}
    frame_keys = colour_keys & {file.key for file in literal_files.values() if file.role == "depth"}
    restored = {}
    for path, file in literal_files.items():
        if file.key in frame_keys and (file.role != "colour" or _is_stated_colour(file)):
            restored[path] = file
        elif label_key := _find_label_key(file.key, frame_keys):
            restored[path] = file._replace(role="labels", key=label_key)
    return [restored.get(file.path, file) for file in files]


def _is_stated_colour(file: MediaFile) -> bool:
    return file.role == "colour" and (file.priority >= 0 or is_jpeg(file.path))


def _find_label_key(key: str, frame_keys: set[str]) -> str | None:
    """The frame that `key` is the label of: "normal 2" for "normal 2 mask"."""
    words = key.split()
    for index, word in enumerate(words):
        remainder = " ".join(words[:index] + words[index + 1 :])
        if word in ROLE_WORDS["labels"] and remainder in frame_keys:
            return remainder
    return None


def _add_signs(files: list[MediaFile]) -> list[MediaFile]:
    """A hyphen is a minus sign, and part of the key, if only some colour or some depth files have it: `yaw-10`."""
    stems_by_role = ([file.stem for file in files if file.role == role] for role in ("colour", "depth"))
    if all(len(set(map(parse_signs, _get_templates(stems)))) == 1 for stems in stems_by_role):
        return files
    return [file._replace(key=f"{file.key} {parse_signs(file.stem)}".rstrip()) for file in files]
