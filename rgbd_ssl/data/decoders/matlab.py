"""The classic MAT files that hold NYUv2's and SUN RGB-D's splits and class mapping."""

from pathlib import Path

import numpy as np

from rgbd_ssl.errors import InputError, get_first_line


def read_variable(path: Path, name: str) -> np.ndarray:
    from scipy.io import loadmat

    try:
        return np.atleast_1d(loadmat(path, variable_names=[name], squeeze_me=True)[name])
    except Exception as error:  # scipy raises many unrelated types for a damaged file.
        raise InputError(f"Cannot read {name} from {path} ({get_first_line(error)}). Download it again.") from error
