import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers import TINY, create_inputs, create_tiny_encoder

from rgbd_ssl import create_encoder
from rgbd_ssl.cli import main
from rgbd_ssl.detection import DetectorConfig
from rgbd_ssl.detection.detector import Detector
from rgbd_ssl.errors import InputError
from rgbd_ssl.export import export_onnx
from rgbd_ssl.export.onnx_output import check_onnx_output
from rgbd_ssl.segmentation import SegmenterConfig
from rgbd_ssl.segmentation.segmenter import Segmenter


def test_dynamic_float16_segmenter_matches_torch_at_other_sizes(tmp_path):
    name, timm_options = TINY["vit"]
    encoder = create_encoder(name, False, timm_options=timm_options | {"depth": 1})
    config = SegmenterConfig(side=40, width=8, inputs="colour", class_names=["cup", "wall"], label_values=[0, 1])
    segmenter = Segmenter(encoder, config).eval()
    path = tmp_path / "segmenter.onnx"
    directory = segmenter.save_pretrained(tmp_path / "segmenter")
    main(["export", str(directory), "--onnx", str(path), "--dynamic", "--fp16", "--opset", "18"])
    check_onnx_output(path)
    model = onnx.load(path)
    onnx.checker.check_model(model)
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 18)]
    data_types = {weight.name: weight.data_type for weight in model.graph.initializer}
    assert data_types["model.encoder.backbone.model.patch_embed.proj.weight"] == onnx.TensorProto.FLOAT16
    session = onnxruntime.InferenceSession(path)
    assert [(node.name, node.shape) for node in session.get_inputs()] == [("rgb", ["batch", 3, "height", "width"])]
    for shape in ((1, 40, 56), (2, 90, 33), (1, 9, 200)):
        rgb, _ = create_inputs(*shape)
        expected = segmenter(rgb).detach().numpy()
        (actual,) = session.run(None, {"rgb": rgb.numpy()})
        assert actual.dtype == np.float32 and np.linalg.norm(actual - expected) < 5e-3 * np.linalg.norm(expected)


def test_unsupported_options_are_rejected_before_tracing(export, tmp_path):
    path = tmp_path / "model.onnx"
    detector_config = DetectorConfig(side=48, width=8, hidden=8, class_names=["cup"], category_ids=[1])
    with pytest.raises(InputError, match="Leave out --dynamic"):
        export_onnx(Detector(create_tiny_encoder(), detector_config), path, dynamic=True)
    with pytest.raises(InputError, match="opset must be from 18 to 23, got 11"):
        export_onnx(create_tiny_encoder(), path, opset=11)
    overflowing_encoder = create_tiny_encoder()
    torch.nn.init.constant_(overflowing_encoder.backbone.model.blocks[0].mlp.fc2.bias, 1e5)
    with pytest.raises(InputError, match=r"blocks\.0\.mlp\.fc2 gives values up to 1e\+05"):
        export_onnx(overflowing_encoder, path, fp16=True)
    with pytest.raises(SystemExit, match="--fp16 has no effect with --timm"):
        main(["export", str(export), "--timm", str(tmp_path / "timm"), "--fp16"])
    assert list(tmp_path.iterdir()) == []
