import itertools
import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
import yaml
from helpers import create_inputs, create_tiny_encoder, create_tiny_segmenter
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from rgbd_ssl import load_encoder, load_segmenter
from rgbd_ssl.cli.models import load_model
from rgbd_ssl.config.files import read_settings_file
from rgbd_ssl.detection.config import DetectorConfig
from rgbd_ssl.detection.detector import Detector
from rgbd_ssl.errors import InputError
from rgbd_ssl.export.onnx import export_onnx
from rgbd_ssl.export.timm import export_timm
from rgbd_ssl.segmentation.segmenter import two_stage
from rgbd_ssl.serialisation import storage
from rgbd_ssl.training.state import collect_state, load_state, read_state_metadata, save_state

BEFORE_VERSION_4 = {"linear_init": False, "segmenter.gate": False, "unlabelled.teacher": None}
BEFORE_VERSION_4 |= {f"views.hazards.{name}": 0 for name in ("misregistration", "hue", "occlusion")}
BEFORE_VERSION_4 |= {"views.class_sampling": 0, "interpolation": 1}


def create_model(kind):
    if kind == "two_stage":
        return two_stage(create_model("segmenter"), create_tiny_segmenter(inputs="colour"))
    if kind == "detector":
        model = Detector(
            create_tiny_encoder(),
            DetectorConfig(side=48, width=8, hidden=8, head="cube", class_names=["cup"], category_ids=[1]),
        )
    else:
        model = create_tiny_encoder() if kind == "encoder" else create_tiny_segmenter()
    getattr(model, "encoder", model).config.depth_kind = "estimated"
    return model


def remove_newer_fields(fields, version):
    for section in filter(None, (fields.get(kind) for kind in ("segmenter", "detector"))):
        del section["depth_kind"], section["depth_unit"], section["depth_unit_source"]
        if version < 3:
            section.pop("adapter_rank", None)
        for stage in section.get("stages", ()):
            remove_newer_fields(stage, version)
    if encoder := fields.get("encoder", fields):
        del encoder["depth_unit"], encoder["depth_unit_source"]


def save_old_export(model, directory, version, has_placement=True):
    fields = json.loads((model.save_pretrained(directory) / "config.json").read_text())
    remove_newer_fields(fields, version)
    (directory / "config.json").write_text(json.dumps(fields | {"format_version": version}))
    prefix = "network." if model.kind == "detector" else ""
    weights = {name.removeprefix(prefix): tensor.contiguous() for name, tensor in model.state_dict().items()}
    weights = {name: tensor for name, tensor in weights.items() if has_placement or "placement" not in name}
    save_file(weights, directory / "model.safetensors", {"rgbd_ssl": json.dumps({"depth_weight": 0.1})})
    (directory / "README.md").write_text("---\nlibrary_name: rgbd-ssl\n---\n")
    return directory


@pytest.mark.parametrize(
    ("kind", "version"), [("encoder", 1), ("detector", 1), *itertools.product(("segmenter", "two_stage"), (1, 2, 3))]
)
def test_every_older_format_loads_and_can_be_saved_in_place(kind, version, tmp_path):
    model = create_model(kind)
    loaded = load_model(save_old_export(model, tmp_path, version, has_placement=version > 1))
    expected = {
        name: torch.zeros_like(tensor) if version == 1 and "placement" in name else tensor
        for name, tensor in model.state_dict().items()
    }
    torch.testing.assert_close(loaded.state_dict(), expected, rtol=0, atol=0)
    assert (loaded.config.depth_kind, loaded.config.depth_unit, loaded.trained_frames) == ("estimated", None, None)
    torch.testing.assert_close(load_model(loaded.save_pretrained(tmp_path)).state_dict(), expected, rtol=0, atol=0)


def test_stored_version_alone_selects_migrations(tmp_path):
    with pytest.raises(InputError, match="does not fit.*placement"):
        load_model(save_old_export(create_tiny_segmenter(), tmp_path / "weights", 2, has_placement=False))
    path = save_old_export(create_tiny_segmenter(), tmp_path / "config", 2) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 3}))
    with pytest.raises(InputError, match="lacks adapter_rank"):
        load_model(path.parent)


def test_older_config_must_match_its_weights(tmp_path):
    with pytest.raises(InputError, match="saved with depth_weight = 0.1"):
        load_model(save_old_export(create_tiny_encoder(depth_weight=1.0), tmp_path, 1))


JSON_VALUES = st.recursive(
    st.none() | st.integers(0, 5) | st.floats() | st.text(max_size=2),
    lambda values: (
        st.lists(values, max_size=2)
        | st.dictionaries(st.sampled_from(["encoder", "segmenter", "stages", "depth_kind", "inputs"]), values)
    ),
    max_leaves=6,
)


@given(st.sampled_from(storage.KINDS), st.integers(1, 4) | JSON_VALUES, JSON_VALUES, JSON_VALUES)
def test_malformed_config_raises_input_error(tmp_path_factory, kind, version, encoder, section):
    directory = tmp_path_factory.mktemp("malformed")
    fields = {"architecture": f"rgbd_{kind}", "format_version": version, "encoder": encoder, kind: section}
    (directory / "config.json").write_text(json.dumps(fields))
    with pytest.raises(InputError):
        load_model(directory)


def test_only_version_1_of_a_state_may_lack_the_placement_weight(tmp_path):
    path = tmp_path / "state.safetensors"
    model = create_tiny_segmenter()
    optimiser = torch.optim.AdamW(model.parameters())
    save_state(path, collect_state(model, optimiser), {"step": 3, "frames": "a"})
    assert read_state_metadata(path) == {"format_version": 3, "step": 3, "frames": "a"}
    with pytest.raises(InputError, match="added or removed"):
        load_state(path, model, optimiser, "b")
    complete = {name: tensor.clone() for name, tensor in load_file(path).items()}
    incomplete = {name: tensor for name, tensor in complete.items() if "placement" not in name}
    for tensors in (incomplete, complete):
        save_file(tensors, path, {"rgbd_ssl": '{"format_version": 1}'})
        load_state(path, model, optimiser)
        assert model.network.placement.weight.any() == (tensors is complete)
    save_file(incomplete, path, {"rgbd_ssl": '{"format_version": 2}'})
    with pytest.raises(InputError, match="damaged"):
        load_state(path, model, optimiser)


def test_version_1_state_renames_the_loss_ema(tmp_path):
    path = tmp_path / "state.safetensors"
    task = torch.nn.Linear(1, 1)
    task.register_buffer("loss_ema", torch.tensor(0.0))
    tensors = {"model/weight": torch.ones(1, 1), "model/bias": torch.ones(1), "model/usual_loss": torch.tensor(2.5)}
    save_file(tensors, path, {"rgbd_ssl": '{"format_version": 1}'})
    load_state(path, task, torch.optim.AdamW(task.parameters()))
    assert task.loss_ema == 2.5


@pytest.mark.parametrize(
    ("version", "stored", "expected"),
    [
        (
            1,
            {"views.hazards.light": 0.5},
            {"views.hazards.light": 0.5, "adapter.rank": 0, "unlabelled.fraction": 0} | BEFORE_VERSION_4,
        ),
        (1, {"views.size": 32}, {"views.size": 32}),
        (2, {"views.hazards.light": 0.5}, {"views.hazards.light": 0.5, "unlabelled.fraction": 0} | BEFORE_VERSION_4),
        (
            2,
            {"encoder.name": "owner/name", "encoder.fusion": "early", "encoder.depth_weight": 0.5},
            {"encoder.name": "owner/name", "encoder.depth_weight": 0.5},
        ),
        (2, {"encoder.name": "dla34", "encoder.fusion": "early"}, {"encoder.name": "dla34", "encoder.fusion": "early"}),
        (2, {"inputs": "depth", "dropout.both": 0.5}, {"inputs": "depth", "eval.held_out": 0.0}),
        (2, {"inputs": "both", "search.trials": 2}, {"inputs": "both", "search.trials": 2}),
        (
            2,
            {"segmenter.model": "segformer_b0", "encoder.name": "dla34", "optimiser.layer_decay": 0.9},
            {"segmenter.model": "segformer_b0", "optimiser.head_lr": None},
        ),
        (3, {"inputs": "depth", "dropout.both": 0.5}, {"inputs": "depth", "dropout.both": 0.5}),
    ],
)
def test_settings_file_is_migrated_by_its_version(version, stored, expected, tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(yaml.safe_dump({"format_version": version} | stored))
    assert read_settings_file(path, stored.keys()) == expected


def test_trained_frames_round_trip_and_a_stale_file_is_removed(tmp_path):
    first = create_tiny_segmenter()
    second = create_tiny_segmenter()
    encoder = create_tiny_encoder()
    first.trained_frames = torch.tensor([[1, -(2**63)]])
    second.trained_frames = torch.tensor([[3, 4]])
    encoder.trained_frames = torch.tensor([[5, 6]])
    loaded = load_model(two_stage(first, second).save_pretrained(tmp_path / "stages"))
    assert loaded.trained_frames.tolist() == [[1, -(2**63)], [3, 4]]
    assert load_encoder(encoder.save_pretrained(tmp_path / "encoder")).trained_frames.tolist() == [[5, 6]]
    assert load_encoder(create_tiny_encoder().save_pretrained(tmp_path / "encoder")).trained_frames is None


def record_snapshots(monkeypatch, directory, snapshot_root):
    """Copies of `directory` as a kill before each rename or deletion would leave it."""
    snapshots = []
    for name in ("replace", "unlink"):

        def record_snapshot(*arguments, operation=getattr(Path, name), **options):  # noqa: B008
            snapshots.append(shutil.copytree(directory, snapshot_root / str(len(snapshots))))
            return operation(*arguments, **options)

        monkeypatch.setattr(Path, name, record_snapshot)
    return snapshots


def test_interrupted_save_leaves_a_complete_export_or_none(tmp_path, monkeypatch):
    models = [create_tiny_segmenter(), create_tiny_segmenter()]
    models[1].config.class_names.reverse()
    for index, model in enumerate(models):
        model.trained_frames = torch.full((1, 2), index)
    directory = models[0].save_pretrained(tmp_path / "export")
    with monkeypatch.context() as patch:
        snapshots = record_snapshots(patch, directory, tmp_path)
        models[1].save_pretrained(directory)
    loaded_indices = set()
    for snapshot in (*snapshots, directory):
        if (snapshot / "model.safetensors").exists():
            loaded = load_segmenter(snapshot)
            index = int(loaded.trained_frames[0, 0])
            loaded_indices.add(index)
            assert loaded.config.class_names == models[index].config.class_names
            assert torch.equal(loaded.network.placement.weight, models[index].network.placement.weight)
        else:
            with pytest.raises(InputError, match="missing"):
                load_segmenter(snapshot)
            models[1].save_pretrained(snapshot)
    assert loaded_indices == {0, 1}


def test_failed_save_leaves_the_old_export(tmp_path, monkeypatch):
    model = create_tiny_segmenter()
    expected = {path: path.read_bytes() for path in model.save_pretrained(tmp_path).iterdir()}
    model.config.class_names.reverse()

    def raise_disk_full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(storage, "write_tensors", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        model.save_pretrained(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == expected


def test_config_digest_covers_class_names_but_not_formatting(tmp_path):
    path = create_tiny_segmenter().save_pretrained(tmp_path) / "config.json"
    fields = json.loads(path.read_text())
    path.write_text(json.dumps(fields, sort_keys=True))
    load_segmenter(tmp_path)
    fields["segmenter"]["class_names"].reverse()
    path.write_text(json.dumps(fields))
    with pytest.raises(InputError, match="not saved with this config"):
        load_segmenter(tmp_path)


def test_interrupted_timm_export_can_be_repeated(tmp_path, monkeypatch):
    encoder = create_tiny_encoder()
    with monkeypatch.context() as patch:
        snapshots = record_snapshots(patch, tmp_path / "export", tmp_path)
        export_timm(encoder, tmp_path / "export")
    for snapshot in snapshots:
        assert not (snapshot / "model.safetensors").exists()
        export_timm(encoder, snapshot)
    assert timm.create_model(f"local-dir:{snapshots[-1]}", pretrained=True)(create_inputs()[0]).shape == (2, 32)


def test_edited_model_card_is_not_overwritten(tmp_path):
    encoder = create_tiny_encoder()
    path = encoder.save_pretrained(tmp_path) / "README.md"
    for text in (path.read_text() + "My notes", "My notes"):
        path.write_text(text)
        with pytest.raises(InputError, match="not the generated model card"):
            encoder.save_pretrained(tmp_path)
        assert path.read_text() == text


def test_unrelated_onnx_file_is_not_overwritten(tmp_path):
    import onnx

    path = tmp_path / "model.onnx"
    for content in (b"notes", onnx.ModelProto(producer_name="pytorch").SerializeToString()):
        path.write_bytes(content)
        with pytest.raises(InputError, match="an ONNX export"):
            export_onnx(create_tiny_encoder(), path)
        assert path.read_bytes() == content


def test_uninitialised_timm_buffer_is_rejected(tmp_path, monkeypatch):
    create_tiny_encoder("swin").save_pretrained(tmp_path)
    encoder = create_tiny_encoder("swin")
    for module in encoder.backbone.modules():
        module.init_non_persistent_buffers = None
    monkeypatch.setattr("rgbd_ssl.encoders.loading.create_empty_encoder", lambda *_: encoder)
    with pytest.raises(InputError, match="relative_position_index uninitialised"):
        load_encoder(tmp_path)


@pytest.mark.parametrize("kind", ["encoder", "segmenter"])
def test_model_card_states_an_assumed_depth_unit(kind, tmp_path):
    model = create_model(kind)
    vars(model.config).update(depth_kind="metric", depth_unit="mm", depth_unit_source="assumed")
    assert "unit mm, which was assumed." in (model.save_pretrained(tmp_path) / "README.md").read_text()
