"""Label file decoding, class resolution, and the round trip through predicted masks."""

from contextlib import suppress

import numpy as np
import pytest
import torch
from helpers import build_segmenter_flags, create_colour, create_millimetres, run_script, save_array
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import rgbd_ssl
from rgbd_ssl import cli
from rgbd_ssl.data.classes import IGNORED, LabelSettings, collect_label_statistics, resolve_classes
from rgbd_ssl.data.decoders.labels import read_classes
from rgbd_ssl.errors import InputError

SIZE = 20, 30
RED = (200, 0, 0)
BLUE = (0, 0, 128)
GREY = (90, 90, 90)
BLACK = (0, 0, 0)


def create_stripes(*values, dtype=np.uint8):
    return np.array(values, dtype)[np.arange(np.prod(SIZE)).reshape(SIZE) * len(values) // np.prod(SIZE)]


def create_dataset(root, maps, classes=None):
    for index, labels in enumerate(maps):
        save_array(root / "rgb" / f"{index}.png", create_colour(size=SIZE))
        save_array(root / "depth" / f"{index}.png", create_millimetres(size=SIZE))
        (root / "labels").mkdir(exist_ok=True)
        if labels is not None:
            image = labels if isinstance(labels, Image.Image) else Image.fromarray(labels)
            image.save(root / "labels" / f"{index}.png")
    if classes:
        (root / "classes.txt").write_text(classes)
    return rgbd_ssl.open_dataset(root)


def resolve_and_encode(frames, ignore=None):
    classes = resolve_classes(frames.info, [collect_label_statistics(frames)], LabelSettings(ignore))
    return classes, [classes.encode_labels(frame).unique_consecutive().tolist() for frame in frames]


@pytest.mark.parametrize(
    ("maps", "text", "ignore", "names", "indices"),
    [
        ([create_stripes(0, 1, 255)], "a\nb", None, ["a", "b"], [[0, 1, IGNORED]]),
        ([create_stripes(0, 1, 2)], "0 void\n1 a\n2 b", None, ["a", "b"], [[IGNORED, 0, 1]]),
        ([create_stripes(0, 255)], None, None, ["0", "255"], [[0, 1]]),
        ([create_stripes(0, 255)], "road\ncrack", None, ["road", "crack"], [[0, 1]]),
        ([create_stripes(0, 1, dtype=bool)], None, None, ["0", "1"], [[0, 1]]),
        ([create_stripes(10, 7, 30)], None, 7, ["10", "30"], [[0, IGNORED, 1]]),
        ([create_stripes(0, 9, 255)], None, "none", ["0", "9", "255"], [[0, 1, 2]]),
        ([create_stripes(0, 5), None], "0 a\n5 b", None, ["a", "b"], [[0, 1], [IGNORED]]),
        (
            [create_stripes(RED, BLUE), create_stripes(GREY, BLACK)],
            None,
            "0,0,0",
            ["0,0,128", "90,90,90", "200,0,0"],
            [[2, 0], [1, -1]],
        ),
        (
            [create_stripes(RED, BLUE), create_stripes(BLACK)],
            "0 0 0 void\n200,0,0,a\n0 0 128 b",
            None,
            ["a", "b"],
            [[0, 1], [IGNORED]],
        ),
        ([Image.fromarray(create_stripes(RED, BLUE)).quantize()], "0 0 128 b\n200 0 0 a", None, ["b", "a"], [[1, 0]]),
    ],
)
def test_label_values_map_to_class_indices(maps, text, ignore, names, indices, tmp_path):
    classes, actual = resolve_and_encode(create_dataset(tmp_path, maps, text), ignore)
    assert (classes.names, actual) == (names, indices)


def test_palette_image_decodes_to_palette_indices(tmp_path):
    image = Image.fromarray(create_stripes(2, 0, 1))
    image.putpalette([*RED, *BLUE, *GREY])
    assert resolve_and_encode(create_dataset(tmp_path, [image], "a\nb\nc"))[1] == [[2, 0, 1]]


@pytest.mark.parametrize("text", [None, "\n".join(f"thing{index}" for index in range(300))])
def test_255_is_one_of_300_classes(text, tmp_path):
    classes, actual = resolve_and_encode(create_dataset(tmp_path, [create_stripes(*range(300), dtype=np.uint16)], text))
    assert len(classes.names) == 300 and actual == [list(range(300))]


@pytest.mark.parametrize(
    ("maps", "text", "message"),
    [
        ([create_stripes(0, 1), create_stripes(0, 7)], "a\nb", "frame 1 hold 7"),
        ([create_stripes(0, 3, 5)], "0 a\n5 b", "frame 0 hold 3"),
        ([create_stripes(0, 1, 65535, dtype=np.uint16)], None, "--labels.ignore 65535"),
        ([create_stripes(RED, GREY)], "200 0 0 a\n0 0 128 b", "hold 90,90,90"),
        ([create_stripes(RED, BLUE)], "a\nb", "'R G B name'"),
        ([create_stripes(4)], None, "has 1 besides"),
        ([None], None, "no labels"),
    ],
)
def test_unexpected_label_is_rejected_before_training(maps, text, message, export, tmp_path):
    create_dataset(tmp_path / "data", maps, text)
    with pytest.raises(SystemExit, match=message):
        run_script("downstream.segmentation", build_segmenter_flags(tmp_path / "data", export, tmp_path / "run"))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "text", ['\ufeff1;"desk lamp";\r\n2;3D printer;\r\n;;\r\n', "# note\n1\tdesk lamp \n\n2.0, 3D printer"]
)
def test_class_list_accepts_spreadsheet_exports(text, tmp_path):
    (tmp_path / "classes.txt").write_bytes(text.encode())
    assert read_classes(tmp_path).names[1:] == ["desk lamp", "3D printer"]


@pytest.mark.parametrize(
    ("labels", "text"),
    [
        (create_stripes(RED, BLUE), None),
        (create_stripes(RED, BLUE), "0 0 128 b\n200 0 0 a"),
        (create_stripes(*range(1, 301), dtype=np.uint16), None),
        (create_stripes(0, 255), None),
    ],
)
def test_predicted_masks_round_trip(labels, text, export, tmp_path):
    frames = create_dataset(tmp_path / "data", [labels], text)
    run_script(
        "downstream.segmentation", build_segmenter_flags(tmp_path / "data", export, tmp_path / "run", "--train.steps=2")
    )
    cli.main(["predict", str(tmp_path / "run"), str(tmp_path / "data"), f"--output={tmp_path}/out"])
    (tmp_path / "out/masks/0.png").replace(tmp_path / "data/labels/0.png")
    segmenter = rgbd_ssl.load_segmenter(tmp_path / "run")
    frame = frames[0]
    expected = segmenter(frame.rgb[None], frame.depth[None]).argmax(1)[0]
    assert torch.eq(segmenter.classes.encode_labels(frame), expected).float().mean() > 0.99


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("name\nfloor\nwall", ["floor", "wall"]),
        ("Class names:\nfloor\nwall", ["floor", "wall"]),
        ("id,name\n0,floor", ["floor"]),
        ("R G B name\n1 2 3 floor\n4 5 6 wall", ["floor", "wall"]),
        ("no label\nwall", ["no label", "wall"]),
        ("__ignore__\n_background_\nwall", ["_background_", "wall"]),
        ("-1 __ignore__\n0 _background_\n1 wall", ["_background_", "wall"]),
        ("wall,2\nfloor,0", ["floor", "1", "wall"]),
        ("name id\nwall 1\nfloor 0", ["floor", "wall"]),
        ("floor 0\nwall 1", ["floor", "wall"]),
        ("floor\nzone 7\nzone 8", ["floor", "zone 7", "zone 8"]),
        ("floor\nwall 2\nchair", ["floor", "wall 2", "chair"]),
        ("0 floor\n1 wall 2", ["floor", "wall 2"]),
        ("# parts\nnut\n#8 screw\nbolt", ["nut", "#8 screw", "bolt"]),
        ("0 nut\n1 #8 screw\n#2 bolt", ["nut", "#8 screw"]),
        ("desk\xa0lamp\nku\u0308che", ["desk lamp", "küche"]),
    ],
)
def test_class_list_syntax_never_shifts_an_index(text, names, tmp_path):
    (tmp_path / "Classes.TXT").write_text(text)
    assert read_classes(tmp_path).names == names


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("wall 2\nfloor 1\nchair 5", "'wall 2' is either class 2 or the name of class 0"),
        ("0 floor\n1 wall\n1 chair", "index 1 to both 'wall' and 'chair'"),
        ("0 1 2 3 floor\n0 4 5 6 wall", "index 0 to both"),
        ("floor\n#wall\nchair", "'#wall' is either a class or a comment"),
        ("NYU classes\nfloor\nwall", "'NYU classes' is either"),
        ("0 floor\n1 wall\nchair", "'chair' is not 'index name'"),
        ("-1 plate\n0 floor", "index -1"),
    ],
)
def test_ambiguous_class_list_is_rejected(text, message, tmp_path):
    (tmp_path / "classes.txt").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_classes(tmp_path)


@given(st.text("01 ,;:-.#\nab", max_size=30))
def test_any_class_list_parses_or_raises_an_input_error(tmp_path_factory, text):
    root = tmp_path_factory.mktemp("classes")
    (root / "classes.txt").write_text(text)
    with suppress(InputError):
        assert all(read_classes(root).names)


@pytest.mark.parametrize(
    ("labels", "text", "names", "indices"),
    [
        (create_stripes(0, 1, 2, 3), "unlabelled\na\nvoid\nb", ["a", "b"], [IGNORED, 0, IGNORED, 1]),
        (create_stripes(0, 1, 255, 2), "0 unlabelled\n1 a\n2 b\n255 void", ["a", "b"], [IGNORED, 0, IGNORED, 1]),
        (
            create_stripes(BLACK, RED, GREY, BLUE),
            "0 0 0 void\n200 0 0 a\n90 90 90 unlabelled\n0 0 128 b",
            ["a", "b"],
            [IGNORED, 0, IGNORED, 1],
        ),
        (create_stripes(0, 255, 1), "__ignore__\n_background_\na", ["_background_", "a"], [0, IGNORED, 1]),
        (create_stripes(0, 128, 255), None, ["0", "128", "255"], [0, 1, 2]),
        (create_stripes(0, 127, 255), "a\nb\nc", ["a", "b", "c"], [0, 1, 2]),
        (create_stripes(0, 85, 170, 255), None, ["0", "85", "170", "255"], [0, 1, 2, 3]),
        (create_stripes(0, 128, 255), "0 a\n128 b\n255 void", ["a", "b"], [0, 1, IGNORED]),
        (create_stripes(0, 7, 255), None, ["0", "7"], [0, 1, IGNORED]),
    ],
)
def test_only_unlabelled_values_are_ignored(labels, text, names, indices, tmp_path):
    classes, actual = resolve_and_encode(create_dataset(tmp_path, [labels], text))
    assert (classes.names, actual) == (names, [indices])


def test_unevenly_spaced_grey_levels_require_ignore_setting(tmp_path):
    frames = create_dataset(tmp_path, [create_stripes(0, 76, 150, 255)])
    with pytest.raises(ValueError, match="255 is either a class or unlabelled"):
        resolve_and_encode(frames)
    assert resolve_and_encode(frames, "none")[1] == [[0, 1, 2, 3]]


def create_disc_mask(background, foreground, radius=21):
    rows, columns = np.mgrid[:96, :128]
    return np.array([background, foreground], np.uint8)[(np.hypot(rows - 37, columns - 41) < radius).astype(int)]


def open_compressed_mask(root, labels, suffix="jpg", **options):
    save_array(root / "rgb/0.png", create_colour(size=labels.shape[:2]))
    save_array(root / "depth/0.png", create_millimetres(size=labels.shape[:2]))
    save_array(root / f"masks/0.{suffix}", labels, **options)
    return rgbd_ssl.open_dataset(root)


@given(st.integers(50, 100), st.integers(2, 60), st.sampled_from([(0, 255), (BLACK, (255, 255, 255))]))
def test_binary_jpeg_masks_are_two_classes(tmp_path_factory, quality, radius, levels):
    frames = open_compressed_mask(tmp_path_factory.mktemp("jpeg"), create_disc_mask(*levels, radius), quality=quality)
    classes, _ = resolve_and_encode(frames)
    assert classes.values == [0, 255]
    assert np.array_equal(classes.encode_labels(frames[0]), create_disc_mask(0, 1, radius))


@pytest.mark.parametrize(
    ("labels", "suffix"),
    [
        (create_disc_mask(0, 1), "jpg"),
        (create_disc_mask(0, 128) | create_disc_mask(0, 255, radius=15), "jpg"),
        (create_disc_mask(BLACK, (255, 0, 0)), "jpg"),
        (create_disc_mask(0, 3), "webp"),
    ],
)
def test_non_binary_lossy_masks_fail_only_segmentation(labels, suffix, tmp_path):
    frames = open_compressed_mask(tmp_path, labels, suffix)
    assert frames[0].depth.max() == 1.5
    with pytest.raises(ValueError, match="frame 0 has lossy compression"):
        resolve_and_encode(frames)


def test_lossless_webp_keeps_its_indices(tmp_path):
    frames = open_compressed_mask(tmp_path, create_disc_mask(0, 3), "webp", lossless=True)
    assert np.array_equal(frames[0].labels, create_disc_mask(0, 3))
