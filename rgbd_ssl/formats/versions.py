"""The version that this release writes for each format; it reads every earlier one."""

from rgbd_ssl.errors import InputError, require
from rgbd_ssl.files import PathLike

MODEL_VERSIONS = {"encoder": 2, "detector": 3, "segmenter": 7}
SETTINGS_VERSION = 6
STATE_VERSION = 3
TRAINED_FRAMES_VERSION = 1

FIRST_VERSIONS_WITH_DIGESTS = {"encoder": 2, "detector": 2, "segmenter": 4}
"""From these versions on, the weights record their config's digest and the model card records its own."""


def parse_version(value: object, newest: int, path: PathLike) -> int:
    """`value` as an int in [1, newest], for the formats whose version selects migrations."""
    check_format_version(value, newest, path)
    require(value in range(1, newest + 1), f"{path} has format_version {value!r}, which is not an integer.")
    return int(value)  # type: ignore[call-overload]


def check_format_version(version: object, newest: int, path: PathLike) -> None:
    """Reject the file at `path` if its stored `version` is missing or above `newest`."""
    if not isinstance(version, int | float) or version < 1:
        raise InputError(f"{path} was not written by rgbd-ssl: it has no format version.")
    if version > newest:
        raise InputError(f"{path} has format {version}; this release reads up to {newest}. Upgrade rgbd-ssl.")
