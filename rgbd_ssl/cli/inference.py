"""Commands that run a model on a dataset, and score predictions."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rgbd_ssl.cli.options import (
    Commands,
    add_command,
    add_dataset_arguments,
    add_model_arguments,
    get_selection,
    parse_fraction,
    parse_non_negative_integer,
    parse_positive_integer,
    reject_options,
)
from rgbd_ssl.console import logger
from rgbd_ssl.errors import InputError

if TYPE_CHECKING:
    from rgbd_ssl.evaluation.prediction_media import MediaSettings
    from rgbd_ssl.segmentation import InferenceSettings

SCORES_VERSION = 1
DEFAULT_MIN_SCORE = 0.5
DEFAULT_VIDEO_FRAME_COUNT = 10_000
DEFAULT_POINT_CLOUD_COUNT = 20


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, run_embed)
    add_model_arguments(parser, "encoder")
    add_dataset_arguments(parser)
    parser.add_argument("output", type=Path, help="the .npz file to write")
    parser.add_argument(
        "--side", type=parse_positive_integer, default=0, help="the input's short side (12 patches, or 224 pixels)"
    )

    parser = add_command(commands, run_predict)
    _add_inference_arguments(parser)
    parser.add_argument("--depth", type=Path, help="the depth file, when the path is one colour image")
    parser.add_argument("--output", type=Path, default=Path("predictions"), help="the output directory (predictions)")
    parser.add_argument("--min-score", type=parse_fraction, help=f"the threshold for drawn boxes ({DEFAULT_MIN_SCORE})")
    parser.add_argument(
        "--pictures", type=parse_non_negative_integer, default=1000, help="visualise at most this many frames (1000)"
    )
    parser.add_argument(
        "--video-frames",
        type=parse_non_negative_integer,
        help=f"the most frames in all overlay videos together ({DEFAULT_VIDEO_FRAME_COUNT}; 0 with --pictures 0)",
    )
    parser.add_argument(
        "--point-clouds",
        type=parse_non_negative_integer,
        help=f"the most labelled PLY files, evenly spaced ({DEFAULT_POINT_CLOUD_COUNT}; 0 with --pictures 0)",
    )

    parser = add_command(commands, run_evaluate)
    _add_inference_arguments(parser)
    parser.add_argument("--output", type=Path, help="also write every score into this JSON file")
    parser.add_argument("--include-trained", action="store_true", help="also score the model's training frames")

    parser = add_command(commands, run_score)
    parser.add_argument("truth", nargs="+", help="the ground truth: Omni3D JSON files, or one dataset with 3D boxes")
    parser.add_argument("predictions", type=Path, help="a JSON file in Omni3D's format")
    parser.add_argument("--split", help="the ground truth's split")
    parser.add_argument("--output", type=Path, help="also write every score into this JSON file")


def _add_inference_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    add_dataset_arguments(parser)
    parser.add_argument("--scales", type=float, nargs="+", help="a segmenter's multi-scale inference factors (1)")
    parser.add_argument("--flip", action="store_true", help="a segmenter also runs on the horizontally flipped image")
    parser.add_argument("--sliding", action="store_true", help="a segmenter uses sliding-window inference")


def run_embed(options: Namespace) -> None:
    """Write one feature vector per frame into an .npz file."""
    from rgbd_ssl.data import open_dataset
    from rgbd_ssl.encoders import load_encoder
    from rgbd_ssl.evaluation.embedding import embed_dataset

    frames = open_dataset(options.path, options.split, options.depth_unit, **get_selection(options))
    embed_dataset(load_encoder(options.encoder), frames, options.output, options.inputs or "both", options.side)


def run_predict(options: Namespace) -> None:
    """Write a segmenter's masks or a detector's 3D boxes, with overlay images, videos and point clouds."""
    from rgbd_ssl.data.readers.prediction import open_for_prediction
    from rgbd_ssl.data.readers.registry import list_paths
    from rgbd_ssl.data.summary import describe_frames
    from rgbd_ssl.evaluation.prediction_directory import check_outside_dataset

    for path in list_paths(options.path):
        check_outside_dataset(options.output, str(path))
    model, inputs = _load_downstream_model(options)
    media = _create_media_settings(options)
    _check_prediction_options(options, model.kind, inputs, media)
    frames = open_for_prediction(
        options.path,
        options.depth,
        inputs,
        options.split,
        options.depth_unit,
        **get_selection(options),
    )
    if frames.info.layout == "files":
        reject_options(f"on {options.path}, which is not a dataset with splits", split=options.split)
        if inputs == "colour":
            reject_options("without a depth file", depth_unit=options.depth_unit)
        if inputs == "colour" and model.kind == "segmenter":
            reject_options("on a segmenter without a depth file", intrinsics=options.intrinsics)
    logger.info(f"Predicting on {describe_frames(frames, inputs)}")
    if model.kind == "detector":
        from rgbd_ssl.detection.inference import predict_boxes

        min_score = DEFAULT_MIN_SCORE if options.min_score is None else options.min_score
        predict_boxes(model, frames, options.output, inputs, min_score, options.pictures, media)
    else:
        from rgbd_ssl.segmentation.masks import predict_masks

        settings = _create_inference_settings(options)
        predict_masks(model, frames, options.output, inputs, settings, options.pictures, media)
    logger.info(f"Wrote {options.output}.")


def run_evaluate(options: Namespace) -> None:
    """Score a segmenter or a detector on labelled frames: by default the split val, or else test."""
    from rgbd_ssl.data.identity import exclude_trained_frames
    from rgbd_ssl.data.readers.registry import open_for_scoring
    from rgbd_ssl.data.split_names import is_training_split
    from rgbd_ssl.data.summary import describe_frames
    from rgbd_ssl.files import write_json
    from rgbd_ssl.outputs import DETECTION_SCORE_KEYS, SEGMENTATION_SCORE_KEYS, check_json_output

    if options.output:
        check_json_output(options.output, "scores", SCORES_VERSION, SEGMENTATION_SCORE_KEYS, DETECTION_SCORE_KEYS)
    model, inputs = _load_downstream_model(options)
    frames = open_for_scoring(options.path, options.split, options.depth_unit, **get_selection(options))
    include_trained = options.include_trained or is_training_split(options.split)
    if not include_trained:
        frames = exclude_trained_frames(frames, model.trained_frames, "--include-trained")
    logger.info(f"Scoring on {describe_frames(frames, inputs)}")
    if model.kind == "detector":
        from rgbd_ssl.detection import inference, report

        scores = inference.evaluate_detector(model, frames, inputs)
        tables = report.format_scores(scores)
    else:
        from rgbd_ssl.segmentation import evaluation

        scores = evaluation.evaluate(model, frames, inputs, _create_inference_settings(options))
        tables = evaluation.format_scores({inputs: scores})
    if options.output:
        write_json(options.output, {"format_version": SCORES_VERSION} | scores | {"include_trained": include_trained})
    qualifier = ", not excluding those that the model was trained on" if include_trained else ""
    logger.info(f"{tables}\n\nScored {scores['frame_count']} frames{qualifier}.")


def run_score(options: Namespace) -> None:
    """Score 3D detections by Omni3D's protocol."""
    from rgbd_ssl.detection.report import score_files

    logger.info(score_files(options.truth, options.split, options.predictions, options.output))


def _load_downstream_model(options: Namespace) -> tuple[Any, str]:
    """The segmenter or detector on the default device, and the modalities to pass to it."""
    from rgbd_ssl.cli.models import load_model, resolve_inputs
    from rgbd_ssl.devices.memory import tune_allocator
    from rgbd_ssl.devices.selection import get_default_device
    from rgbd_ssl.modules.downstream import DownstreamModel

    tune_allocator()
    model = load_model(options.model).to(get_default_device())
    if not isinstance(model, DownstreamModel):
        raise InputError(f"{options.model} is an encoder. Fine-tune it first, or use rgbd-ssl embed.")
    if model.kind == "detector":
        reject_options("on a detector", scales=options.scales, flip=options.flip, sliding=options.sliding)
    return model, resolve_inputs(model, options.model, options.inputs)


def _create_media_settings(options: Namespace) -> "MediaSettings":
    """`--pictures 0` disables every visualisation that is not requested explicitly."""
    from rgbd_ssl.evaluation.prediction_media import MediaSettings

    def resolve_count(count: int | None, default: int) -> int:
        return (default if options.pictures else 0) if count is None else count

    return MediaSettings(
        resolve_count(options.video_frames, DEFAULT_VIDEO_FRAME_COUNT),
        resolve_count(options.point_clouds, DEFAULT_POINT_CLOUD_COUNT),
    )


def _check_prediction_options(options: Namespace, model_kind: str, inputs: str, media: "MediaSettings") -> None:
    from rgbd_ssl.data.decoders.arrays import IMAGE_SUFFIXES

    if model_kind == "segmenter":
        reject_options("on a segmenter", min_score=options.min_score)
    if not options.pictures and not media.entry_names:
        reject_options("with --pictures 0, since it only selects the boxes to draw", min_score=options.min_score)
    if inputs == "colour":
        reject_options("when the input is colour alone", depth=options.depth)
    # Point clouds use the intrinsics whatever the model's inputs, but one colour image has no depth for them.
    has_point_clouds = media.point_cloud_count and not str(options.path).lower().endswith(IMAGE_SUFFIXES)
    if inputs == "colour" and model_kind == "segmenter" and not has_point_clouds:
        reject_options("on a segmenter whose input is colour alone", intrinsics=options.intrinsics)


def _create_inference_settings(options: Namespace) -> "InferenceSettings":
    from rgbd_ssl.segmentation import InferenceSettings

    scales = {} if options.scales is None else {"scales": options.scales}
    return InferenceSettings(**scales, flip=options.flip, sliding=options.sliding)
