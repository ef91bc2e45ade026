"""Loading an export of any kind, for the commands that take one."""

from rgbd_ssl.encoders import Encoder, load_encoder
from rgbd_ssl.errors import require
from rgbd_ssl.files import PathLike
from rgbd_ssl.modules.downstream import DownstreamModel
from rgbd_ssl.serialisation import storage


def load_model(source: PathLike) -> Encoder | DownstreamModel:
    directory = storage.locate_export(source)
    kind = storage.get_model_kind(storage.read_fields(directory / storage.CONFIG_FILE))
    if kind == "detector":
        from rgbd_ssl.detection import load_detector

        return load_detector(directory)
    if kind == "segmenter":
        from rgbd_ssl.segmentation import load_segmenter

        return load_segmenter(directory)
    return load_encoder(directory)


def resolve_inputs(model: Encoder | DownstreamModel, source: str, inputs: str | None) -> str:
    """`inputs`, or by default every modality that the model was trained on."""
    trained_inputs = model.config.inputs if isinstance(model, DownstreamModel) else "both"
    require(
        trained_inputs == "both" or inputs in (None, trained_inputs),
        f"{source} was trained on {trained_inputs} alone, got --inputs {inputs}. Leave out --inputs.",
    )
    return inputs or trained_inputs
