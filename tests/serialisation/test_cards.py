from dataclasses import asdict

import pytest
import yaml
from huggingface_hub import ModelCard

from rgbd_ssl.encoders import EncoderConfig
from rgbd_ssl.modules.downstream import DownstreamConfig
from rgbd_ssl.serialisation.cards import render_downstream_card, render_encoder_card


def test_encoder_card_states_its_base_model_and_escapes_markup():
    results = {"summary": "<img src=x>\n# [a](b)", "after": {"a|b": 1.0}}
    config = EncoderConfig(base_model="timm/some.model", licence="cc-by-nc-4.0", results=results)
    _, front_matter, body = render_encoder_card(asdict(config), "it's ```", with_image=False).split("---\n", 2)
    expected = {"license": "cc-by-nc-4.0", "base_model": "timm/some.model"}
    assert expected.items() <= yaml.safe_load(front_matter).items()
    assert "metres" in body
    assert body.count("```") == 2
    assert not any(markup in body for markup in ("<img", "[a]", "a|b"))


@pytest.mark.parametrize("text", ["a\n---\nlicense: mit\n<b>", "{{ 1 + 1 }}", "true", "größe: [1]"])
def test_front_matter_preserves_text_values(text):
    config = EncoderConfig(base_model=text, licence=text)
    card = ModelCard(render_encoder_card(asdict(config), "encoder", with_image=False))
    assert card.data.to_dict() == {
        "base_model": text,
        "library_name": "rgbd-ssl",
        "license": "other",
        "pipeline_tag": "image-feature-extraction",
        "tags": ["rgb-d", "depth", "self-supervised"],
    }
    assert "<b>" not in card.text


def test_downstream_card_without_an_encoder_escapes_class_names():
    config = DownstreamConfig(class_names=["<script>", "[cup](x)"])
    card = ModelCard(render_downstream_card("segmenter", "image-segmentation", "", asdict(config), None, "segmenter"))
    assert (card.data.license, card.data.base_model, card.data.tags) == ("other", None, ["rgb-d", "depth"])
    assert "&#60;script&#62;, &#91;cup&#93;&#40;x&#41;" in card.text
