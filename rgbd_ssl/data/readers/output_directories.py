"""Detection of the directories that rgbd-ssl wrote, whose images are neither frames nor labels."""

from collections.abc import Collection
from pathlib import Path

from rgbd_ssl.files import contains_words
from rgbd_ssl.outputs import MARKER_FILE

RUN_FILES = ("config.yaml", "state.safetensors")
MASKS_HEADING = "# Masks predicted by rgbd-ssl, format"


def is_output_directory(directory: Path, file_names: Collection[str]) -> bool:
    """`file_names` are the directory's files other than images, including hidden ones."""
    if MARKER_FILE in file_names or all(name in file_names for name in RUN_FILES):
        return True
    if "classes.txt" in file_names:
        return has_predicted_masks(directory)
    # Visualisations written by 0.4.0 and earlier have no marker file; the sibling predictions identify them.
    if directory.name not in ("overlays", "pictures"):
        return False
    detections = directory.with_name("predictions.json")
    has_detections = detections.is_file() and contains_words(detections, '"frame"', '"category_name"')
    return has_detections or has_predicted_masks(directory.with_name("masks"))


def has_predicted_masks(directory: Path) -> bool:
    path = directory / "classes.txt"
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(MASKS_HEADING)) == MASKS_HEADING.encode()
