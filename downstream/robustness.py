"""Measure the robustness of segmenters to colour and depth corruptions, missing modalities and scene changes.

python downstream/robustness.py --data.path LABELLED --model rgbd=RUN --model colour=RUN --model depth=RUN
"""

import argparse
import sys
from pathlib import Path

from rgbd_ssl.cli.options import StorePaths, add_selection_arguments, get_selection
from rgbd_ssl.config.spelling import normalise_flags
from rgbd_ssl.console import format_table, logger
from rgbd_ssl.data.split_names import is_training_split
from rgbd_ssl.data.summary import describe_frames
from rgbd_ssl.devices.threads import configure_threads
from rgbd_ssl.errors import exit_on_user_error
from rgbd_ssl.segmentation.robustness import SweepSettings, measure_robustness
from rgbd_ssl.segmentation.robustness.candidates import load_candidates
from rgbd_ssl.segmentation.robustness.run import REPORT_FILE, RESULTS_FILE, open_test_frames
from rgbd_ssl.segmentation.robustness.summary import tabulate_summary


def parse_options() -> argparse.Namespace:
    """There is no --config: --model can import code, which reading a settings file must never do."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--model",
        action="extend",
        nargs="+",
        required=True,
        metavar="[NAME[@SET]=]SOURCE",
        help="a segmenter's directory or Hub id, or FILE.py:FUNCTION. Models with the same name are repeats. "
        "SET is the scene set that it was trained on",
    )
    for modality in ("colour", "depth"):
        parser.add_argument(
            f"--{modality}-only",
            action="append",
            default=[],
            metavar="NAME",
            help=f"a function that reads only {modality}",
        )
    parser.add_argument(
        "--data.path",
        dest="path",
        nargs="+",
        action=StorePaths,
        help="labelled frames or scene sets; by default generated scenes",
    )
    parser.add_argument("--data.split", dest="split", help="by default val, or else test, or else every frame")
    parser.add_argument(
        "--data.depth_unit", dest="depth_unit", help="mm, cm, m, sun, relative, or stored units per metre"
    )
    add_selection_arguments(parser, "data.")
    parser.add_argument("--labels.ignore", dest="ignore", help="the ignored label value, if all models are functions")
    parser.add_argument(
        "--output", type=Path, default=Path("checkpoints/robustness"), help="the output directory (%(default)s)"
    )
    parser.add_argument(
        "--frames", type=int, default=SweepSettings.frames, help="the maximum number of frames to score (%(default)s)"
    )
    parser.add_argument("--sweeps", nargs="+", default=(), metavar="NAME", help="the sweeps to run; by default all")
    parser.add_argument("--extremes", action="store_true", help="run only each sweep's outermost levels")
    parser.add_argument("--side", type=int, default=0, help="downscale the frames to this short side in pixels")
    parser.add_argument("--bf16", action="store_true", help="run the models under bfloat16 autocast")
    parser.add_argument("--include-trained", action="store_true", help="also score the segmenters' training frames")
    return parser.parse_args(normalise_flags(sys.argv[1:]))


@exit_on_user_error()
def main() -> None:
    options = parse_options()
    configure_threads()
    frames, scene_sets = open_test_frames(options.path, options.split, options.depth_unit, **get_selection(options))
    candidates = load_candidates(options.model, options.colour_only, options.depth_only)
    settings = SweepSettings(
        frames=options.frames,
        sweeps=options.sweeps,
        extremes=options.extremes,
        side=options.side,
        ignore=options.ignore,
        bf16=options.bf16,
        include_trained=options.include_trained or is_training_split(options.split),
    )
    names = ", ".join(dict.fromkeys(candidate.name for candidate in candidates))
    inputs = "colour" if all(candidate.inputs == "colour" for candidate in candidates) else "both"
    logger.info(f"Testing {names} on {describe_frames(frames, inputs)}")
    summary = measure_robustness(candidates, frames, options.output, settings, scene_sets)
    logger.info(format_table(tabulate_summary(summary["models"])))
    if not any(model["baselines"] for model in summary["models"]):
        logger.info(
            "\nFor the regret, add an RGB-D model's baselines, trained with --inputs colour and --inputs depth."
        )
    logger.info(f"\nReport: {options.output / REPORT_FILE}\nEvery score: {options.output / RESULTS_FILE}")


if __name__ == "__main__":
    main()
