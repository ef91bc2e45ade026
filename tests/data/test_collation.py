import pickle
from dataclasses import replace
from functools import partial

import pytest
import torch
from helpers import create_tiny_encoder
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from rgbd_ssl import Frame, collate_frames, open_dataset
from rgbd_ssl.errors import InputError
from rgbd_ssl.geometry.cameras import compute_field_of_view_deg
from rgbd_ssl.scenes import SceneFrames


def create_frame(height, width, has_labels=True, has_intrinsics=True):
    return Frame(
        f"{height}x{width}",
        torch.randint(1, 256, (3, height, width), dtype=torch.uint8),
        1 + torch.rand(1, height, width),
        intrinsics=torch.tensor([[20.0, 0, 3], [0, 30, 4], [0, 0, 1]]) if has_intrinsics else None,
        labels=torch.randint(5, (height, width), dtype=torch.uint8) if has_labels else None,
    )


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9), st.booleans(), st.booleans()), min_size=1, max_size=4))
def test_padding_keeps_every_frame_and_adds_only_holes_and_ignored_labels(arguments):
    frames = [create_frame(*frame_arguments) for frame_arguments in arguments]
    batch = collate_frames(frames, ignore_label=-100, field_of_view_deg=80)
    assert (batch.labels is None) == all(frame.labels is None for frame in frames)
    for index, frame in enumerate(frames):
        height, width = batch.sizes[index].tolist()
        assert torch.equal(batch.rgb[index, :, :height, :width], frame.rgb)
        assert torch.equal(batch.depth[index, :, :height, :width], frame.depth)
        assert batch.depth[index].count_nonzero() == batch.rgb[index, 0].count_nonzero() == height * width
        assert batch.has_intrinsics[index] == (frame.intrinsics is not None)
        if frame.intrinsics is None:
            assert compute_field_of_view_deg(batch.intrinsics[index], height, width) == pytest.approx(80)
        else:
            assert torch.equal(batch.intrinsics[index], frame.intrinsics)
        if batch.labels is not None:
            expected = [] if frame.labels is None else frame.labels.flatten().tolist()
            assert batch.labels[index][batch.labels[index] != -100].tolist() == expected


def test_resizing_keeps_the_rays_of_the_image_corners():
    frames = [create_frame(6, 8), create_frame(9, 5, has_intrinsics=False)]
    batch = collate_frames(frames, size=(12, 20))
    assert batch.rgb.shape == (2, 3, 12, 20) and batch.labels.shape == (2, 12, 20) and batch.depth.all()

    def compute_corner_rays(intrinsics, height, width):
        return torch.linalg.solve(intrinsics, torch.tensor([[-0.5, width - 0.5], [-0.5, height - 0.5], [1, 1]]))

    for frame, intrinsics in zip(frames, batch.intrinsics, strict=True):
        expected = compute_corner_rays(frame.resolve_intrinsics(), *frame.size)
        torch.testing.assert_close(compute_corner_rays(intrinsics, 12, 20), expected)


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
def test_workers_load_the_batches_of_the_main_process(dataset):
    # Workers that are not forked receive both by pickle.
    frames, collate = pickle.loads(pickle.dumps((open_dataset(dataset, "val"), partial(collate_frames))))
    expected = list(DataLoader(frames, 2, collate_fn=collate))
    actual = list(DataLoader(frames, 2, collate_fn=collate, num_workers=2, multiprocessing_context="fork"))
    assert [batch.ids for batch in actual] == [["0020", "0021"], ["0022", "0023"]]
    torch.testing.assert_close([batch[:4] for batch in actual], [batch[:4] for batch in expected])
    assert create_tiny_encoder()(*actual[0][:3]).shape == (2, 32)


def test_to_moves_the_boxes_too():
    frame = SceneFrames(1, (24, 32))[0]
    batch = collate_frames([frame, replace(frame, boxes=None)]).to("meta")
    assert batch.rgb.is_meta and batch.sizes.is_meta and batch.boxes[0].centres.is_meta and batch.boxes[1] is None


@pytest.mark.parametrize(
    ("frames", "size", "message"),
    [([], None, "empty"), ([{}], None, "got dict"), *(([create_frame(2, 2)], size, "size") for size in (8, (0, 4)))],
)
def test_invalid_arguments_are_rejected(frames, size, message):
    with pytest.raises(InputError, match=message):
        collate_frames(frames, size)
