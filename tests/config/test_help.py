"""Each script's --help."""

import re

import pytest
from helpers import run_script

SCRIPTS = [f"recipes.{name}" for name in ("barlow", "dino", "distill", "mae")]
SCRIPTS += [f"downstream.{name}" for name in ("cube_rcnn", "probe", "search", "segmentation", "study")]


@pytest.mark.parametrize("script", SCRIPTS)
def test_every_settings_group_has_a_docstring(script, capsys):
    """Without one, a dataclass's signature becomes the group's heading."""
    with pytest.raises(SystemExit, match="0"):
        run_script(script, ["--help"])
    help_text = capsys.readouterr().out
    assert "--output" in help_text and re.findall(r"(?m)^\w+\(\w+: ", help_text) == []
