"""`Annotations` as a column of a packed dataset, with one cell per image."""

import json
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rgbd_ssl.data.annotations import IMAGE_DTYPE, OBJECT_DTYPE, AnnotatedDataset, Annotations
from rgbd_ssl.data.decoders.omni3d import translate_field_errors

IMAGE_FIELDS = ("id", "size", "intrinsics")
OBJECT_FIELDS = tuple(name for name in OBJECT_DTYPE.names or () if name != "image")


def _create_features(dtype: np.dtype, names: tuple[str, ...]) -> dict[str, Any]:
    scalars = {name: datasets.Value(dtype[name].base.name) for name in names}
    return {name: datasets.List(scalar) if dtype[name].shape else scalar for name, scalar in scalars.items()}


ANNOTATIONS_FEATURE = {
    **_create_features(IMAGE_DTYPE, IMAGE_FIELDS),
    "dataset": datasets.Value("string"),
    "objects": datasets.List(_create_features(OBJECT_DTYPE, OBJECT_FIELDS)),
}


def encode_annotations(annotations: Annotations, index: int) -> dict[str, Any]:
    """The cell of image `index`. Matrices are flattened row by row."""
    image = annotations.images[index]
    objects = annotations.objects[annotations.get_object_rows(index)]
    return _encode_record(image, IMAGE_FIELDS) | {
        "dataset": json.dumps(annotations.datasets[image["dataset"]]._asdict()),
        "objects": [_encode_record(record, OBJECT_FIELDS) for record in objects],
    }


def _encode_record(record: np.void, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: (record[name].ravel() if record[name].ndim else record[name]).tolist() for name in names}


def decode_annotations(column: pa.ChunkedArray, source: str) -> Annotations:
    """The inverse of `encode_annotations`, for a `column` with at least one cell. A null cell has no objects."""
    is_valid = column.is_valid().to_numpy()
    if column.null_count:
        column = column.take(np.where(is_valid, np.arange(len(column)), is_valid.argmax()))
    with translate_field_errors(f"The annotations column of {source}", "as rgbd-ssl pack wrote it"):
        images = _decode_records(column, IMAGE_DTYPE, IMAGE_FIELDS)
        descriptions = pc.struct_field(column, "dataset")
        unique_descriptions = pc.unique(descriptions)
        images["dataset"] = pc.index_in(descriptions, unique_descriptions).to_numpy()
        cells = pc.struct_field(column, "objects")
        objects = _decode_records(pc.list_flatten(cells), OBJECT_DTYPE, OBJECT_FIELDS)
        objects["image"] = np.arange(len(images)).repeat(pc.list_value_length(cells).to_numpy())
        objects = objects[is_valid[objects["image"]]]
        # Layouts without image ids index each split from 0, so concatenated splits are reindexed.
        if len(np.unique(images["id"])) < len(images):
            images["id"] = np.arange(len(images))
        return Annotations(list(map(_decode_dataset, unique_descriptions.to_pylist())), images, objects)


def _decode_dataset(description: str) -> AnnotatedDataset:
    fields = json.loads(description)
    return AnnotatedDataset(
        fields["name"], {int(category_id): name for category_id, name in fields["categories"].items()}
    )


def _decode_records(structs: pa.ChunkedArray, dtype: np.dtype, names: tuple[str, ...]) -> np.ndarray:
    records = np.zeros(len(structs), dtype)
    for name in names:
        values = pc.struct_field(structs, name)
        shape = dtype[name].shape
        records[name] = (pc.list_flatten(values) if shape else values).to_numpy().reshape(len(records), *shape)
    return records
