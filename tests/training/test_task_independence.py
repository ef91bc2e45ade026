"""The training loop is shared by all tasks, so it refers to none. `test_layering.py` checks the imports."""

import re

import pytest
from helpers import ROOT

TASK_NAME_PATTERN = re.compile(
    r"segment(er|ation)|detect(or|ion)|barlow|\b(dino|mae|anchor|adapter|probe|search)\.[a-z]", re.IGNORECASE
)


@pytest.mark.parametrize("package", ["training", "config"])
def test_shared_package_names_no_task_or_task_option(package):
    paths = sorted((ROOT / "rgbd_ssl" / package).glob("*.py"))
    matches = [(path.name, match[0]) for path in paths for match in TASK_NAME_PATTERN.finditer(path.read_text())]
    assert paths and matches == []
