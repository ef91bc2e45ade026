"""Segmentation networks: the pyramid head on an encoder, and the comparison models."""

from rgbd_ssl.encoders import Encoder
from rgbd_ssl.errors import InputError
from rgbd_ssl.segmentation.config import PYRAMID_MODEL, SegmenterConfig
from rgbd_ssl.segmentation.networks.cmx import Cmx
from rgbd_ssl.segmentation.networks.dformer import DFormer
from rgbd_ssl.segmentation.networks.hidanet import HiDANet
from rgbd_ssl.segmentation.networks.network import Network
from rgbd_ssl.segmentation.networks.pyramid_head import PyramidHead
from rgbd_ssl.segmentation.networks.segformer import SegFormer
from rgbd_ssl.segmentation.networks.token_fusion import TokenFusion

COMPARISON_MODELS = {"segformer": SegFormer, "cmx": Cmx, "tokenfusion": TokenFusion, "dformer": DFormer}


def create_network(encoder: Encoder | None, config: SegmenterConfig) -> Network:
    if config.model == "hidanet":
        return HiDANet(config)
    if config.model != PYRAMID_MODEL:
        family, size = config.model.split("_")
        return COMPARISON_MODELS[family](config, size)
    if encoder is None:
        raise InputError(f"model {PYRAMID_MODEL} needs an encoder, got None.")
    return PyramidHead(encoder, config)
