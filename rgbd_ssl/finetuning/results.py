"""A fine-tuning run's `results.json`."""

from pathlib import Path
from typing import Any

from rgbd_ssl.console import logger
from rgbd_ssl.files import write_json
from rgbd_ssl.training.run_directory import RESULTS_FILE
from rgbd_ssl.training.validation import Partition

RESULTS_VERSION = 1


def write_results(run_directory: Path, partition: Partition, scores: dict[str, Any], collapse: str = "") -> None:
    """`collapse` describes a collapse of the encoder's features, and is logged again below the scores."""
    results = {"format_version": RESULTS_VERSION, "frames": partition.description, "scores": scores}
    if collapse:
        logger.warning(collapse)
        results["warning"] = collapse
    write_json(run_directory / RESULTS_FILE, results)
