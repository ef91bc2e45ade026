"""Uploading a model to the Hugging Face Hub."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import CommitOperationAdd, HfApi

from rgbd_ssl.errors import InputError, get_first_line, require
from rgbd_ssl.serialisation.cards import FEATURES_IMAGE_FILE
from rgbd_ssl.serialisation.trained_frames import TRAINED_FRAMES_FILE


def push_model(
    save_export: Callable[[Path, str], Path],
    repo_id: str,
    private: bool = True,
    token: str | None = None,
    image_path: Path | None = None,
) -> str:
    """Upload a fresh export in one commit, so that no other file in the user's directory is uploaded.

    `save_export(directory, repo_id)` writes the export. `image_path` is uploaded as `features.png`.
    """
    api = HfApi(token=token)
    try:
        repo = api.create_repo(repo_id, private=private, exist_ok=True)
        # An existing repository keeps its visibility regardless of `private`.
        is_private = api.repo_info(repo.repo_id).private
        require(
            is_private or not private,
            f"{repo.repo_id} exists and is public. Choose another name, or pass --public (private=False).",
        )
        require(
            private or not is_private,
            f"{repo.repo_id} exists and is private, and an upload does not change that. Make it public in its "
            "settings on the Hub first, or leave out --public (private=False).",
        )
        with tempfile.TemporaryDirectory() as temporary_directory:
            if image_path:
                shutil.copyfile(image_path, Path(temporary_directory, FEATURES_IMAGE_FILE))
            directory = save_export(Path(temporary_directory), repo.repo_id)
            (directory / TRAINED_FRAMES_FILE).unlink(missing_ok=True)  # It identifies the user's frames.
            operations = [CommitOperationAdd(path.name, path) for path in sorted(directory.iterdir())]
            api.create_commit(repo.repo_id, operations, commit_message="Upload an RGB-D model")
    except InputError:
        raise
    except Exception as error:  # Network and Hub errors have no common base class.
        raise InputError(f"Cannot upload to {repo_id}: {get_first_line(error)} Check `hf auth login`.") from error
    return str(repo)
