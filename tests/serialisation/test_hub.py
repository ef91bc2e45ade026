import os
import shutil
import subprocess
import sys
import threading

import torch
from helpers import create_tiny_encoder, create_tiny_segmenter
from hub_server import Hub

from rgbd_ssl.detection.config import DetectorConfig
from rgbd_ssl.detection.detector import Detector

CLIENT_SCRIPT = r"""
import re, sys, pytest, timm, torch, transformers, rgbd_ssl, rgbd_ssl.timm_models, rgbd_ssl.transformers_models
from huggingface_hub import hf_hub_download
from rgbd_ssl.cli import main

directory = sys.argv[1]
x = torch.rand(1, 4, 24, 32)
encoder = rgbd_ssl.load_encoder(directory)
main(["push", directory, "me/private"])
main(["push", directory, "me/public", "--public", "--with-picture"])
encoder.push_to_hub("me/method")
with pytest.raises(ValueError, match="exists and is public"):
    encoder.push_to_hub("me/public")
with pytest.raises(SystemExit, match="exists and is private"):
    main(["push", directory, "me/private", "--public"])
with pytest.raises(ValueError, match="did not load from the Hub"):
    rgbd_ssl.load_encoder("me/missing")
expected = encoder(x[:, :3], x[:, 3:])
assert torch.equal(rgbd_ssl.load_encoder("me/private")(x[:, :3], x[:, 3:]), expected)
assert torch.equal(timm.create_model("hf-hub:me/method", pretrained=True).eval()(x), expected)
torch.testing.assert_close(transformers.AutoModel.from_pretrained("me/public")(x).pooler_output, expected)
exec(re.search(r"```python\n(.*?)```", open(hf_hub_download("me/private", "README.md")).read(), re.DOTALL)[1])
assert features.shape == (1, 32, 21, 28)

for kind, run_directory in zip(("segmenter", "detector"), sys.argv[2:]):
    main(["push", run_directory, f"me/{kind}"])
    exec(re.search(r"```python\n(.*?)```", open(hf_hub_download(f"me/{kind}", "README.md")).read(), re.DOTALL)[1])
    expected_model = getattr(rgbd_ssl, f"load_{kind}")(run_directory)
    torch.testing.assert_close(globals()[kind].state_dict(), expected_model.state_dict())
assert classes.shape == (1, 168, 224) and len(boxes) == len(scores) > 0
"""


def test_upload_and_download_with_the_real_client(export, tmp_path):
    directory = shutil.copytree(export, tmp_path / "encoder")
    for name in ("features.png", "notes.txt"):
        (directory / name).write_text("private")
    detector = Detector(
        create_tiny_encoder(), DetectorConfig(side=48, width=8, hidden=8, class_names=["cup"], category_ids=[1])
    )
    detector.trained_frames = torch.ones(1, 2, dtype=torch.int64)
    export_directories = (
        directory,
        create_tiny_segmenter().save_pretrained(tmp_path / "a"),
        detector.save_pretrained(tmp_path / "b"),
    )
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        # The client reads these on import, so it runs in a subprocess.
        client_variables = {
            "HF_ENDPOINT": hub.address,
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_ETAG_TIMEOUT": "60",  # The client's socket polling overflows on a very large inherited value.
            "HF_TOKEN": "test",
        }
        environment = os.environ | client_variables | {"HF_HOME": str(tmp_path), "NO_PROXY": "127.0.0.1"}
        command = [sys.executable, "-c", CLIENT_SCRIPT, *export_directories]
        subprocess.run(command, env=environment, check=True, cwd=tmp_path, timeout=200)
        hub.shutdown()
    assert [name for name, is_private in hub.private.items() if not is_private] == ["me/public"]
    assert len(hub.private) == 5
    assert (
        set(hub.files["me/private"]) == set(hub.files["me/method"]) == {"README.md", "config.json", "model.safetensors"}
    )
    assert set(hub.files["me/detector"]) == set(hub.files["me/private"])
    assert set(hub.files["me/public"]) - set(hub.files["me/private"]) == {"features.png"}
    for content in hub.files["me/private"].values():
        assert b"features.png" not in content and str(tmp_path.parent).encode() not in content
