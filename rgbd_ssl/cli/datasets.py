"""Commands that inspect, convert and generate datasets."""

from argparse import Namespace
from pathlib import Path

from rgbd_ssl.cli.options import (
    Commands,
    add_command,
    add_dataset_arguments,
    add_size_argument,
    get_selection,
    parse_non_negative_integer,
    parse_positive_integer,
)
from rgbd_ssl.console import logger

DEPTH_MODEL = "depth-anything/Depth-Anything-V2-Metric-Indoor-Small-hf"


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, run_inspect)
    add_dataset_arguments(parser)
    parser.add_argument("--output", type=Path, default=Path("inspect.png"), help="the contact sheet (inspect.png)")
    parser.add_argument("--sample", type=parse_positive_integer, help="read only this many frames, evenly spaced")

    parser = add_command(commands, run_extract)
    add_dataset_arguments(parser)
    parser.add_argument("output", type=Path, help="a new or empty directory for the images")
    parser.add_argument("--count", type=parse_positive_integer, default=20, help="the number of images (20)")

    parser = add_command(commands, run_pack)
    add_dataset_arguments(parser)
    parser.add_argument("output", type=Path, help="the output directory")

    parser = add_command(commands, run_add_depth)
    parser.add_argument("directory", type=Path, help="a directory of colour images")
    parser.add_argument("--model", default=DEPTH_MODEL, help=f"a Depth Anything directory or Hub id ({DEPTH_MODEL})")

    parser = add_command(commands, run_omni3d_depth)
    parser.add_argument("directory", type=Path, help="the parent of Omni3D/, SUNRGBD/, hypersim/ and ARKitScenes/")
    parser.add_argument("--arkit", type=Path, help="Apple's 3dod download (DIRECTORY/3dod)")
    parser.add_argument("--hypersim", type=Path, help="the Hypersim scenes with depth files (DIRECTORY/hypersim)")

    parser = add_command(commands, run_scenes)
    parser.add_argument("output", type=Path, help="the output directory")
    parser.add_argument(
        "--count", type=parse_positive_integer, default=200, help="training frames (200); val has a quarter as many"
    )
    add_size_argument(parser, "the frames' size (400)", default=(400, 400))
    parser.add_argument("--seed", type=parse_non_negative_integer, default=0, help="the random seed (0)")
    parser.add_argument("--sets", action="store_true", help="write the robustness scene sets instead of rooms")


def run_inspect(options: Namespace) -> None:
    """Print a dataset's statistics and unused files, and draw a contact sheet."""
    from rgbd_ssl.data import open_dataset
    from rgbd_ssl.data.inspection import inspect_dataset
    from rgbd_ssl.visualisation.contact_sheet import check_sheet_output, draw_contact_sheet

    check_sheet_output(options.output)
    frames = open_dataset(options.path, options.split, options.depth_unit, **get_selection(options))
    logger.info(inspect_dataset(frames, options.sample))
    draw_contact_sheet(frames, options.output)
    logger.info(f"contact sheet: {options.output}")


def run_extract(options: Namespace) -> None:
    """Write diverse unlabelled frames as images for a labelling tool, named so that its export attaches to them."""
    from rgbd_ssl.data import open_dataset
    from rgbd_ssl.data.converters.extraction import extract_images

    frames = open_dataset(options.path, options.split, options.depth_unit, **get_selection(options))
    extract_images(frames, options.output, options.count)


def run_pack(options: Namespace) -> None:
    """Write a dataset as parquet files that datasets.load_dataset opens."""
    from rgbd_ssl.data.converters.packing import pack_dataset

    pack_dataset(options.path, options.output, options.split, options.depth_unit, **get_selection(options))


def run_add_depth(options: Namespace) -> None:
    """Add monocular depth estimates to a directory of colour images. Run it again to resume."""
    from rgbd_ssl.data.converters.depth_estimation import add_estimated_depth

    add_estimated_depth(options.directory, options.model)


def run_omni3d_depth(options: Namespace) -> None:
    """Add depth from the original downloads to Omni3D's indoor datasets. Run it again to resume."""
    from rgbd_ssl.data.converters.omni3d_depth import build_omni3d_depth

    output_directory = build_omni3d_depth(options.directory, options.arkit, options.hypersim)
    logger.info(f"Train on it with --data.path {output_directory}")


def run_scenes(options: Namespace) -> None:
    """Write generated rooms with labels and 3D boxes, or the robustness sets. Run it again to resume."""
    from rgbd_ssl.scenes.export import export_rooms, export_sets

    if options.sets:
        export_sets(options.output, options.count, tuple(options.size), options.seed)
        logger.info(f"Wrote a directory for each set into {options.output}.")
    else:
        export_rooms(options.output, options.count, tuple(options.size), options.seed)
        logger.info(f"Wrote {options.output}, with 3D boxes in {options.output / 'Omni3D'}.")
