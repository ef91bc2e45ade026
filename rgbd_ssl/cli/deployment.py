"""Commands that upload and convert exported models."""

from argparse import Namespace
from pathlib import Path

from rgbd_ssl.cli.options import (
    Commands,
    add_command,
    add_model_arguments,
    add_size_argument,
    parse_positive_integer,
    reject_options,
)
from rgbd_ssl.console import logger
from rgbd_ssl.errors import require


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, run_push)
    parser.add_argument("directory", type=Path, help="an export's directory, or its run directory")
    parser.add_argument("repo", help="owner/name")
    parser.add_argument("--public", action="store_true", help="the repository is private without this")
    parser.add_argument("--with-picture", action="store_true", help="also upload features.png, which shows your frames")

    parser = add_command(commands, run_export)
    add_model_arguments(parser)
    formats = parser.add_mutually_exclusive_group(required=True)
    formats.add_argument(
        "--onnx",
        type=Path,
        nargs="?",
        const=True,
        metavar="FILE",
        help="the ONNX file (encoder.onnx, segmenter.onnx or detector.onnx)",
    )
    formats.add_argument("--timm", type=Path, metavar="DIRECTORY", help="the timm checkpoint's directory")
    add_size_argument(parser, "the size of the ONNX input", default=None)
    parser.add_argument("--intrinsics", action="store_true", help="make the intrinsics an ONNX input")
    parser.add_argument("--dynamic", action="store_true", help="let the ONNX graph take any height and width")
    parser.add_argument("--fp16", action="store_true", help="run the encoder in float16 inside the ONNX graph")
    parser.add_argument("--opset", type=parse_positive_integer, help="the ONNX opset, from 18 to 23 (20)")


def run_push(options: Namespace) -> None:
    """Upload a model's weights, config and card to the Hugging Face Hub."""
    from rgbd_ssl.cli.models import load_model
    from rgbd_ssl.encoders import Encoder
    from rgbd_ssl.serialisation.cards import FEATURES_IMAGE_FILE
    from rgbd_ssl.serialisation.storage import locate_export

    directory = locate_export(options.directory)
    model = load_model(directory)
    if isinstance(model, Encoder) and options.with_picture:
        image_path = directory / FEATURES_IMAGE_FILE
        require(image_path.is_file(), f"{directory} has no {FEATURES_IMAGE_FILE}. Leave out --with-picture.")
        url = model.push_to_hub(options.repo, private=not options.public, image_path=image_path)
    else:
        reject_options(f"on a {model.kind}", with_picture=options.with_picture)
        url = model.push_to_hub(options.repo, private=not options.public)
    logger.info(url)


def run_export(options: Namespace) -> None:
    """Export a model to ONNX, or an encoder's colour path as a plain timm checkpoint."""
    if options.timm:
        _write_timm_checkpoint(options)
    else:
        _write_onnx_graph(options)


def _write_timm_checkpoint(options: Namespace) -> None:
    from rgbd_ssl.encoders import load_encoder
    from rgbd_ssl.export.timm import export_timm

    inputs = None if options.inputs == "colour" else options.inputs
    reject_options("with --timm", inputs=inputs, size=options.size, intrinsics=options.intrinsics)
    reject_options("with --timm", dynamic=options.dynamic, fp16=options.fp16, opset=options.opset)
    export_timm(load_encoder(options.model), options.timm)
    logger.info(f"timm.create_model({f'local-dir:{options.timm}'!r}, pretrained=True)")


def _write_onnx_graph(options: Namespace) -> None:
    from rgbd_ssl.cli.models import load_model, resolve_inputs
    from rgbd_ssl.export.onnx import DEFAULT_OPSET, export_onnx
    from rgbd_ssl.export.onnx_output import check_onnx_output

    model = load_model(options.model)
    path = options.onnx if isinstance(options.onnx, Path) else Path(f"{model.kind}.onnx")
    inputs = resolve_inputs(model, options.model, options.inputs)
    check_onnx_output(path)
    logger.info(f"Tracing the {model.kind} and checking it in onnxruntime.")
    opset = options.opset or DEFAULT_OPSET
    height, width = export_onnx(
        model, path, inputs, options.size, options.intrinsics, dynamic=options.dynamic, fp16=options.fp16, opset=opset
    )
    size_description = "any height and width" if options.dynamic else f"height {height} and width {width}"
    logger.info(f"Wrote {path} in opset {opset} for inputs of {size_description}; it matches torch.")
