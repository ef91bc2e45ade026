import importlib

import pytest
from helpers import ROOT
from rgbd_ssl.recipes.barlow import Settings

from rgbd_ssl.config.fields import list_settings
from rgbd_ssl.config.parsing import parse_settings
from rgbd_ssl.segmentation.settings import SegmentationSettings


@pytest.mark.parametrize("preset", sorted((ROOT / "recipes/presets").glob("*.yaml")), ids=lambda path: path.stem)
def test_preset_loads_by_path_and_by_name(preset):
    recipe = preset.stem.split("_")[0]
    settings_class = importlib.import_module(
        f"rgbd_ssl.recipes.{recipe if recipe in ('barlow', 'dino') else 'distill'}"
    ).Settings
    assert (
        parse_settings(settings_class, ["--config", str(preset)])
        == parse_settings(settings_class, [f"--config={preset.stem}"])
        != settings_class()
    )


def test_flags_override_preset():
    settings = parse_settings(Settings, ["--train.steps", "7", "--config", "barlow_paper", "--data.depth_unit", "5000"])
    assert (settings.anchor.weight, settings.encoder.depth_weight, settings.encoder.depth_encoding) == (0, 1, "inverse")
    assert (settings.barlow.width, settings.train.steps, settings.train.epochs) == (8192, 7, None)
    assert float(settings.data.depth_unit) == 5000


def test_flag_preserves_recipe_defaults_in_its_section():
    settings_class = importlib.import_module("rgbd_ssl.recipes.dino").Settings
    assert (
        parse_settings(settings_class, ["--views.size", "64"]).views.local_count
        == settings_class().views.local_count
        > 0
    )


def test_file_with_bom_and_crlf_loads(tmp_path):
    text = "\ufeffoptimiser:\r\n  lr: 1e-4\r\ndata:\r\n  path: C:\\frames\\new\r\n"
    text += "  split: 2024\r\nviews:\r\ntrain.steps: 3\r\n"
    (tmp_path / "a.yaml").write_bytes(text.encode())
    settings = parse_settings(Settings, ["--config", str(tmp_path / "a.yaml")])
    assert (settings.optimiser.lr, settings.data.path, settings.data.split) == (1e-4, "C:\\frames\\new", "2024")
    assert settings.train.steps == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--train.stpes 3", "Did you mean train.steps"),
        ("--batch-size 3", "Did you mean train.batch_size"),
        ("--optimizer.rl 3", "Did you mean optimiser.lr"),
        ("--train.steps", "--train.steps needs a value"),
        ("--train.steps --seed 1", "--train.steps needs a value"),
        ("--views.area 0.1 0.5", "got '0.5'"),
        ("--seed -1", "seed must be .*, got -1"),
        ("--optimiser.lr -1e-3", "optimiser.lr must be 0 or more, got -0.001"),
        ("--views.colour.blur [0,1.5,0]", r"views.colour.blur must be in \[0, 1\], got \(0.0, 1.5, 0.0\)"),
        ("--barlow.width 0", "barlow.width must be above 0, got 0"),
        ("--train.steps many", "train.steps"),
        ("--train.steps 0", "above 0"),
        ("--train.steps 1 --train.epochs 1", "not several"),
        ("--encoder.fusion erly", "early"),
        ("--dropout.both 0.9", "add up to 1"),
        ("--config barlow_papr", "Did you mean barlow_paper"),
    ],
)
def test_invalid_flags_are_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        parse_settings(Settings, arguments.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("views:\n  szie: 3", "Did you mean views.size"),
        ("views:\n\tsize: 3", "line 2"),
        ("train: {steps: 3}\ntrain: {batch_size: 2}", "train twice"),
        ("optimizer: {lr: 1}\noptimiser: {clip: 2}", "optimiser twice"),
        ("views: {color: {hue: 0}, colour: {grey: 0}}", "colour twice"),
        ("train: {batch-size: 2, batch_size: 4}", "batch_size twice"),
        ("optimizer.lr: 1\noptimiser.lr: 2", "optimiser.lr twice"),
        ("optimizer.lr: 1\noptimiser: {lr: 2}", "optimiser.lr twice"),
        ("seed: !!python/object/apply:print [1]", "not valid YAML"),
        ("a: &x [1]\nb: *x", "aliases"),
        ("format_version: 99", "Upgrade"),
        pytest.param("a: " + "[" * 40_000, "nests values over 16", id="nested"),
        ("- 1", "name: value"),
    ],
)
def test_invalid_files_are_rejected(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(ValueError, match=f"a.yaml.*{message}"):
        parse_settings(Settings, ["--config", str(tmp_path / "a.yaml")])


@pytest.mark.parametrize(
    ("arguments", "name", "expected"),
    [
        (["--train.steps", "3"], "train.steps", 3),
        (["--train.steps=3"], "train.steps", 3),
        (["--train.steps=3", "--train.steps", "4"], "train.steps", 4),
        (["--train.compile", "true"], "train.compile", True),
        (["--data.cache=False"], "data.cache", False),
        (["--optimiser.clip", "null"], "optimiser.clip", None),
        (["--optimiser.lr", "1e-4"], "optimiser.lr", 1e-4),
        (["--optimiser.poly_power", "-1"], "optimiser.poly_power", -1),
        (["--optimiser.poly_power", "-0.5"], "optimiser.poly_power", -0.5),
        (["--optimiser.poly_power=-1e-3"], "optimiser.poly_power", -1e-3),
        (["--views.area", "[0.2, 0.4]"], "views.area", (0.2, 0.4)),
        (["--data.path", "color-frames/a=b c"], "data.path", "color-frames/a=b c"),
        (["--data.path=--color=a"], "data.path", "--color=a"),
        (["--data.split", "2024"], "data.split", "2024"),
        (["--encoder.timm_options", "{depth: 6}"], "encoder.timm_options", {"depth": 6}),
        (["--encoder.timm_options.depth", "6"], "encoder.timm_options", {"depth": 6}),
        (
            ["--encoder.timm_options.depths=[1,2]", "--encoder.timm_options.embed_dim", "8"],
            "encoder.timm_options",
            {"depths": [1, 2], "embed_dim": 8},
        ),
        (["--config", "barlow_paper", "--config", "barlow_published"], "train.batch_size", 2048),
        (["--config=barlow_paper", "--train.steps=2"], "train.epochs", None),
    ],
)
def test_flag_syntax(arguments, name, expected):
    assert list_settings(parse_settings(Settings, arguments))[name].value == expected


@pytest.mark.parametrize("arguments", [["--help"], ["-h"], ["--seed", "1", "--help"]])
def test_help_shows_field_docstrings(arguments, capsys):
    with pytest.raises(SystemExit) as exit_info:
        parse_settings(Settings, arguments)
    output = " ".join(capsys.readouterr().out.split())
    assert exit_info.value.code == 0
    assert "--optimiser.lr" in output and "Peak learning rate" in output and "at 60% and 80%" in output


@pytest.mark.parametrize(
    ("arguments", "canonical_arguments"),
    [
        ("--optimizer.lr 3", "--optimiser.lr 3"),
        ("--optimizer.weight-decay=0.5", "--optimiser.weight_decay=0.5"),
        ("--train.batch-size 3", "--train.batch_size 3"),
        ("--views.color.gray 0.5", "--views.colour.grey 0.5"),
        ("--dropout.color-only 0.35 --dropout.depth-only 0.1", "--dropout.colour_only 0.35 --dropout.depth_only 0.1"),
        ("--inputs color", "--inputs colour"),
        ("--encoder.dropout-placement before-embedding", "--encoder.dropout_placement before_embedding"),
        ("--encoder.timm-options.embed-dim 8", "--encoder.timm_options.embed_dim 8"),
        ("--config seg-plain", "--config seg_plain"),
        ("--views.size 64", "--views.size [64,64]"),
    ],
)
def test_alternative_flag_equals_canonical_flag(arguments, canonical_arguments):
    actual = parse_settings(SegmentationSettings, arguments.split())
    assert actual == parse_settings(SegmentationSettings, canonical_arguments.split()) != SegmentationSettings()


def test_file_keys_and_choices_are_normalised_but_free_text_is_not(tmp_path):
    path = tmp_path / "color-run.yaml"
    path.write_text(
        "optimizer: {weight-decay: 0.5}\nviews: {color: {gray: 0.5}, size: 64}\ntrain.batch-size: 3\n"
        "inputs: color\ndata: {path: color-frames}\n"
    )
    canonical_arguments = ["--optimiser.weight_decay=0.5", "--views.colour.grey=0.5", "--views.size=[64,64]"]
    canonical_arguments += ["--train.batch_size=3", "--inputs=colour", "--data.path=color-frames"]
    actual = parse_settings(SegmentationSettings, ["--config", str(path)])
    assert actual == parse_settings(SegmentationSettings, canonical_arguments)
    assert (actual.data.path, actual.views.size) == ("color-frames", (64, 64))
