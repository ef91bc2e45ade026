import base64
import io
import json
import pickle
import shutil

import numpy as np
import pytest
import torch
from helpers import create_colour, create_millimetres, save_array
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_mask

from rgbd_ssl import open_dataset
from rgbd_ssl.cli import main
from rgbd_ssl.data.classes import LabelSettings, collect_label_statistics, resolve_classes
from rgbd_ssl.data.converters.extraction import extract_images
from rgbd_ssl.data.decoders.exports import coco
from rgbd_ssl.data.decoders.exports.shapes import paste_mask
from rgbd_ssl.data.inspection import inspect_dataset
from rgbd_ssl.data.readers.label_exports import attach_label_exports
from rgbd_ssl.data.readers.recording import Recording, RecordingDataset

SIZE = (20, 40)
SQUARE = [[4, 2], [12, 2], [12, 10], [4, 10]]


def write_frames(root, count=3):
    for index in range(count):
        save_array(root / f"rgb/{index}.png", create_colour(10 * index, SIZE))
        save_array(root / f"depth/{index}.png", create_millimetres(size=SIZE))
    return root


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))


def create_mask(top, bottom, left, right):
    mask = np.zeros(SIZE, bool)
    mask[top:bottom, left:right] = True
    return mask


def get_mask(frames, index, class_name):
    return (frames[index].labels == frames.info.class_names.index(class_name)).numpy()


def list_labelled(frames):
    labelled = [index for index in range(len(frames)) if frames.has_labels(index)]
    assert labelled == [index for index, frame in enumerate(frames) if frame.labels is not None]
    return labelled


def create_labelme(class_name="cup", points=SQUARE, image="image.png", **fields):
    shapes = [{"label": class_name, "points": points, **fields}]
    return {"shapes": shapes, "imagePath": image, "imageHeight": SIZE[0], "imageWidth": SIZE[1]}


def create_coco(annotations, image="1.png"):
    return {
        "images": [
            {"id": image_id, "file_name": name, "height": SIZE[0], "width": SIZE[1]}
            for image_id, name in enumerate([image, "2.png"])
        ],
        "categories": [{"id": 9, "name": "plate"}, {"id": 5, "name": "cup"}],
        "annotations": [{"image_id": 0, "category_id": 5} | annotation for annotation in annotations],
    }


def encode_png(pixels):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "PNG")
    return base64.b64encode(stream.getvalue()).decode()


def test_coco_polygons_and_both_rle_forms_give_one_mask(tmp_path):
    expected = create_mask(2, 10, 4, 12)
    compressed = coco_mask.encode(np.asfortranarray(expected, np.uint8))["counts"].decode()
    run_lengths = [82, *[8, 12] * 7, 8, 570]
    write_frames(tmp_path)
    for segmentation in ([sum(SQUARE, [])], *({"size": SIZE, "counts": rle} for rle in (compressed, run_lengths))):
        annotations = [{"segmentation": segmentation}, {"segmentation": [], "bbox": [10, 0, 6, 4]}]
        write_file(tmp_path / "annotations/instances_default.json", create_coco(annotations))
        frames = open_dataset(tmp_path)
        assert frames.info.class_names == ["background", "cup", "plate"]
        assert np.array_equal(get_mask(frames, 1, "cup"), expected)
        assert np.array_equal(frames[1].labels == 255, create_mask(0, 4, 10, 16) & ~expected)
        assert (list_labelled(frames), frames.info.unused_files) == ([1], {})
    assert torch.equal(pickle.loads(pickle.dumps(frames))[1].labels, frames[1].labels)


@pytest.mark.parametrize(
    ("path", "content", "message"),
    [
        ("a.json", create_coco([{"segmentation": {"size": SIZE, "counts": [5, 5]}}]), "add up to 10"),
        ("a.json", create_coco([{"segmentation": [[0, 0, 1e9, 0, 5, 5]]}]), "coordinate is 1000000000"),
        ("a.json", create_coco([{"category_id": 77}]), "category_id 77"),
        ("labels/1.json", '{"shapes": [], "imagePath": ', "not valid JSON"),
        ("labels/1.txt", "0 .1 .1 .5 .1 .5 .5\n1 10 10 50 10 50 50", "line 2.*from 0 to 1"),
        ("a.xml", '<!DOCTYPE a [<!ENTITY b "c">]><annotations><box label="&b;"/></annotations>', "DOCTYPE"),
    ],
)
def test_a_malformed_export_is_named(tmp_path, path, content, message):
    write_file(write_frames(tmp_path) / path, content)
    with pytest.raises(ValueError, match=f"{path}.*{message}"):
        open_dataset(tmp_path)


def test_labelme_shapes_beside_the_images(tmp_path):
    write_frames(tmp_path, 4)
    write_file(tmp_path / "rgb/0.json", create_labelme("2", [[12, 10], [4, 2]], shape_type="rectangle"))
    patch = encode_png(np.eye(3, dtype=np.uint8))
    write_file(tmp_path / "rgb/1.json", create_labelme("1", [[5, 6], [7, 8]], shape_type="mask", mask=patch))
    write_file(tmp_path / "rgb/2.json", create_labelme("__ignore__"))
    frames = open_dataset(tmp_path)
    assert np.array_equal(get_mask(frames, 0, "class 2"), create_mask(2, 11, 4, 13))
    assert np.argwhere(get_mask(frames, 1, "class 1")).tolist() == [[6, 5], [7, 6], [8, 7]]
    assert np.array_equal(frames[2].labels == 255, create_mask(2, 11, 4, 13))
    statistics = collect_label_statistics(frames)
    assert statistics.labelled_indices == [0, 1, 2]
    assert resolve_classes(frames.info, [statistics], LabelSettings()).values == [0, 1, 2]
    assert "3 frames (LabelMe)" in inspect_dataset(frames, 1)


def test_splits_keep_their_own_yolo_labels_and_share_the_classes(tmp_path):
    for split in ("train", "valid"):
        write_frames(tmp_path / split)
    write_file(tmp_path / "train/labels/0.txt", "1 .1 .1 .3 .1 .3 .5 .1 .5\n")
    write_file(tmp_path / "train/labels/1.txt", "")
    write_file(tmp_path / "valid/labels/2.txt", "0 .1 .1 .3 .1 .3 .5 .1 .5\n")
    assert open_dataset(tmp_path, "val").info.class_names == ["background", "0", "1"]
    write_file(tmp_path / "data.yaml", "names:\n  0: no\n  1: cup\n")
    train, val = (open_dataset(tmp_path, split) for split in ("train", "val"))
    assert (list_labelled(train), list_labelled(val)) == ([0, 1], [2])
    assert train.info.class_names == val.info.class_names == ["background", "no", "cup"]
    assert np.array_equal(get_mask(train, 0, "cup"), create_mask(2, 11, 4, 13))
    assert (train[1].labels.max(), val.info.unused_files) == (0, {})


def encode_brush(mask):
    """One repeated run per row segment, with 16-bit lengths, after one literal pixel."""
    values = np.repeat(mask.ravel() * 255, 4)
    bits = f"{len(values):032b}{7:05b}" + "1111" * 4 + f"000{3:016b}" + "".join(f"{value:08b}" for value in values[:4])
    for run in np.split(values[4:], np.flatnonzero(np.diff(values[4:])) + 1):
        bits += f"100{len(run) - 1:016b}{run[0]:08b}"
    return np.packbits(list(map(int, bits))).tolist()


@pytest.mark.parametrize("is_minimal", [False, True])
def test_label_studio_polygons_and_brushes(tmp_path, is_minimal):
    brush = create_mask(12, 15, 20, 33)
    size = {"original_height": SIZE[0], "original_width": SIZE[1]}
    values = [
        {"points": [[10, 10], [30, 10], [30, 50], [10, 50]], "polygonlabels": ["cup"]},
        {"format": "rle", "rle": encode_brush(brush), "brushlabels": ["plate"]},
    ]
    data = {"image": "/data/upload/3/0a1b2c3d-1.png"}
    annotations = [{"result": [size | {"value": value} for value in values]}, {"result": [], "was_cancelled": True}]
    task = (
        data | {"tag": [size | value for value in values]} if is_minimal else {"data": data, "annotations": annotations}
    )
    write_file(write_frames(tmp_path) / "project-3.json", [task, {"data": {"image": "2.png"}, "annotations": []}])
    frames = open_dataset(tmp_path)
    assert list_labelled(frames) == [1]
    assert np.array_equal(get_mask(frames, 1, "cup"), create_mask(2, 10, 4, 12))
    assert np.array_equal(get_mask(frames, 1, "plate"), brush)


def test_cvat_xml_for_images_and_video(tmp_path):
    polygon = 'points="4,2;12,2;12,10;4,10" z_order="1"'
    write_file(
        write_frames(tmp_path) / "annotations.xml",
        f"""<annotations><meta><task><labels><label><name>plate</name></label><label><name>cup</name></label></labels>
        <original_size><width>40</width><height>20</height></original_size></task></meta>
        <image name="0.png" width="40" height="20"><polygon label="cup" {polygon}/>
        <mask label="plate" rle="1, 2, 3" left="10" top="3" width="3" height="2" z_order="0"/>
        <box label="plate" xtl="20" ytl="8" xbr="30" ybr="12" rotation="90"/><points label="cup" points="1,1"/></image>
        <track label="cup"><polygon frame="1" outside="0" {polygon}/><polygon frame="2" outside="1" {polygon}/></track>
        </annotations>""",
    )
    frames = open_dataset(tmp_path)
    assert (list_labelled(frames), frames.info.class_names) == ([0, 1], ["background", "plate", "cup"])
    assert np.array_equal(get_mask(frames, 0, "plate"), create_mask(3, 4, 12, 13) | create_mask(5, 15, 23, 27))
    assert np.array_equal(get_mask(frames, 1, "cup"), create_mask(2, 10, 4, 12))
    assert "points" in frames.info.notes[0]


@pytest.mark.parametrize("directory", ["", "job_7"])
def test_voc_masks_with_a_label_map(tmp_path, directory):
    export = write_frames(tmp_path) / directory
    write_file(export / "labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\ntea cup:250,50,83::\n")
    mask = create_mask(2, 10, 4, 12)
    pixels = mask[..., None] * np.uint8([250, 50, 83])
    pixels[0, 0] = (224, 224, 192)
    for name in ("SegmentationClass", "SegmentationObject"):
        save_array(export / name / "0.png", pixels)
    save_array(export / "SegmentationClass/1.png", mask.astype(np.uint8))
    frames = open_dataset(tmp_path)
    assert (list_labelled(frames), frames[0].labels[0, 0]) == ([0, 1], 255)
    assert all(np.array_equal(get_mask(frames, index, "tea cup"), mask) for index in (0, 1))
    assert [path.split("/")[-2] for path in frames.info.unpaired] == ["SegmentationObject"]


def test_an_edit_changes_only_that_frames_fingerprint(tmp_path):
    def list_fingerprints():
        frames = open_dataset(tmp_path)
        return np.array([frames.get_fingerprint(index) for index in range(3)])

    for index in range(2):
        write_file(write_frames(tmp_path) / f"labels/{index}.json", create_labelme())
    before = list_fingerprints()
    write_file(tmp_path / "labels/1.json", create_labelme(points=SQUARE[:3]))
    assert (list_fingerprints() != before).tolist() == [False, True, False]
    write_file(tmp_path / "labels/1.json", create_labelme("bowl"))  # Takes the index of cup.
    assert (list_fingerprints() != before).tolist() == [True, False, False]


def test_a_conversion_is_accepted_and_a_contradiction_is_not(tmp_path):
    write_file(write_frames(tmp_path) / "labels/1.json", create_labelme())
    write_file(tmp_path / "labels/1.txt", "0 .1 .1 .3 .1 .3 .5 .1 .5")
    assert open_dataset(tmp_path).info.class_names == ["background", "cup"]
    write_file(tmp_path / "coco.json", create_coco([{"segmentation": [[20, 2, 30, 2, 30, 10]]}]))
    with pytest.raises(ValueError, match="1.json and .*coco.json give frame 1 different labels"):
        open_dataset(tmp_path)


def test_a_name_that_two_recordings_have_needs_a_directory(tmp_path):
    for scene in ("hall", "lab"):
        write_frames(tmp_path / scene)
    annotations = [{"segmentation": [sum(SQUARE, [])]}]
    write_file(tmp_path / "coco.json", create_coco(annotations, "lab/rgb/1.png"))
    assert list_labelled(open_dataset(tmp_path)) == [4]
    write_file(tmp_path / "coco.json", create_coco(annotations))
    with pytest.raises(ValueError, match="could be frame hall/1 or lab/1"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("path", "content", "message"),
    [
        ("labels/7.json", create_labelme(), "1 labelled images match no frame, such as '7' in labels/7.json"),
        ("labels/1.txt", "0 .5 .5 .2 .2", r"labels/1.txt \(YOLO\) has no polygons or masks"),
        ("panoptic.json", create_coco([{"segments_info": []}]), "panoptic format.*Export COCO instances"),
        ("export.zip", "", "1 .zip.*unpack it"),
    ],
)
def test_unusable_labels_are_explained(tmp_path, path, content, message):
    write_file(write_frames(tmp_path) / path, content)
    frames = open_dataset(tmp_path)
    assert sum(frames.info.unused_files.values()) == 1
    with pytest.raises(ValueError, match=f"has no labels.*{message}"):
        collect_label_statistics(frames)


class GreyRecording(Recording):
    """A long static shot, then two short ones."""

    def __len__(self):
        return 30

    def read_colour(self, index):
        return torch.full((3, *SIZE), {27: 120, 28: 120, 29: 250}.get(index, 10), dtype=torch.uint8)

    def read_stored_depth(self, index):
        return create_millimetres(size=SIZE)


def open_recording(path):
    path.touch()
    frames = RecordingDataset(path, "test", [GreyRecording(path.stem, [path], "mm")], None, None)
    return attach_label_exports(frames, path)


@pytest.mark.parametrize("directory", ["round one", "labels"])
def test_extracted_images_attach_to_their_recording(tmp_path, directory):
    paths = extract_images(open_recording(tmp_path / "take 1.bag"), tmp_path / directory, 3)
    assert [np.array(Image.open(path))[0, 0, 0] for path in paths] == [10, 120, 250]
    assert list_labelled(open_recording(tmp_path / "take 1.bag")) == []
    for path in paths[1:]:
        write_file(path.with_suffix(".json"), create_labelme(image=path.name))
    assert list_labelled(open_recording(tmp_path / "take 2.bag")) == []
    frames = open_recording(tmp_path / "take 1.bag")
    assert list_labelled(frames) == [27, 29]
    assert len(frames.select_labelled()) == 2
    assert [path.name for path in extract_images(frames, tmp_path / "next", 1)] == ["take_1__000000.png"]


def test_bare_frame_numbers_attach_only_where_they_are_unambiguous(tmp_path):
    write_file(tmp_path / "holiday/000003.json", create_labelme())
    save_array(tmp_path / "masks/000005.png", create_mask(2, 10, 4, 12).astype(np.uint8))
    assert list_labelled(open_recording(tmp_path / "a.bag")) == [5]
    assert list_labelled(open_recording(tmp_path / "b.bag")) == []
    (tmp_path / "masks").rename(tmp_path / "b_masks")
    assert [list_labelled(open_recording(tmp_path / name)) for name in ("a.bag", "b.bag")] == [[], [5]]


def test_extract_never_overwrites_and_its_names_attach_to_a_directory(tmp_path):
    for scene in ("hall", "lab"):
        write_frames(tmp_path / scene, 2)
    main(["extract", str(tmp_path), str(tmp_path / "round"), "--count", "9"])
    assert len(list((tmp_path / "round").iterdir())) == 4
    save_array(tmp_path / "round/other__0.png", np.zeros((*SIZE, 3), np.uint8))
    assert open_dataset(tmp_path).info.unpaired == ["round/other__0.png"]
    write_file(tmp_path / "round/lab__0.json", create_labelme())
    assert list_labelled(open_dataset(tmp_path)) == [2]
    for name, message in (("round", "not an empty directory"), ("hall/images", "would be paired")):
        with pytest.raises(SystemExit, match=message):
            main(["extract", str(tmp_path), str(tmp_path / name)])


@given(st.integers(0, 1000), st.sampled_from([0, 0.01, 0.5, 0.99, 1]))
def test_compressed_rle_inverts_pycocotools(tmp_path_factory, seed, density):
    expected = np.random.default_rng(seed).random(SIZE) < density
    counts = coco_mask.encode(np.asfortranarray(expected, np.uint8))["counts"].decode()
    path = tmp_path_factory.getbasetemp() / "rle/coco.json"
    write_file(
        path, create_coco([{"segmentation": {"size": SIZE, "counts": text}} for text in (counts, counts + "ooo1")])
    )
    valid, malformed = coco.parse_export(path).images[0].shapes
    assert np.array_equal(valid.draw(SIZE, *valid.arguments), expected)
    with pytest.raises(ValueError, match="run lengths"):
        malformed.draw(SIZE, *malformed.arguments)


@given(st.integers(-30, 50), st.integers(-30, 30), st.integers(1, 50), st.integers(1, 30))
def test_a_patch_is_cropped_as_pillow_crops_it(left, top, width, height):
    patch = np.random.default_rng(0).random((height, width)) < 0.5
    expected = Image.new("1", SIZE[::-1])
    expected.paste(Image.fromarray(patch), (left, top))
    assert np.array_equal(paste_mask(SIZE, patch, left, top), expected)


@pytest.mark.parametrize(("name", "tolerance"), [("coco_rle_cvat", 0), ("labelme_json", 8), ("yolo_polygons", 60)])
def test_real_exports_have_their_pixel_counts(shared, tmp_path, name, tolerance):
    expected = json.loads((shared / "captures/expected.json").read_text())[name]["expected"]["pixel_counts"]
    shutil.copytree(shared / "captures" / name, tmp_path / name)
    frames = open_dataset(tmp_path / name)
    counts = frames[0].labels.flatten().bincount(minlength=len(frames.info.class_names)).tolist()
    actual = dict(zip(frames.info.class_names, counts, strict=True))
    actual["_background_"] = counts[0]
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=tolerance)
