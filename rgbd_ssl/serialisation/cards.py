"""Model cards. They are rendered from a config's stored fields alone, so they never contain a local path."""

import re
from collections.abc import Mapping
from typing import Any

from huggingface_hub import ModelCardData

from rgbd_ssl.serialisation.markdown import escape_markdown, format_markdown_table

type ConfigFields = Mapping[str, Any]

FEATURES_IMAGE_FILE = "features.png"
HUB_LICENCE_PATTERN = re.compile(r"apache-2\.0|mit|bsd-3-clause|cc-by(-nc)?(-sa)?-4\.0")
"""Identifiers that the Hub accepts; any other licence is declared as "other"."""
ALL_INPUTS_DESCRIPTION = "colour, depth or both"
DEPTH_KIND_DESCRIPTIONS = {
    "metric": "It was trained on measured, metric depth.",
    "estimated": "It was trained on depth estimated from colour, in metres.",
    "relative": "It was trained on relative depth: scale each frame's depth to a median of 2.5.",
    None: "Its depth path is untrained.",
}
UNIT_SOURCE_DESCRIPTIONS = {
    "stated": "which the dataset states",
    "specified": "which was specified for training",
    "verified": "which was assumed, then verified against 3D boxes",
    "assumed": "which was assumed",
}


def render_encoder_card(config: ConfigFields, source: str, with_image: bool) -> str:
    """`config` holds the fields of an `EncoderConfig`. The snippet loads `source`."""
    usage = "features = encoder.forward_features(rgb, depth)  # either may be None"
    lines = [
        _render_front_matter("encoder", "image-feature-extraction", config),
        *_render_summary("encoder", config, ALL_INPUTS_DESCRIPTION),
        *_render_usage("encoder", source, usage, _describe_training_depth(config)),
        f"- Without `intrinsics=`, it assumes {config['field_of_view_deg']:.0f}° across the longer side.\n",
    ]
    results = config["results"]
    if results.get("after"):
        lines += _render_results(results.get("summary", ""), tabulate_encoder_results(results))
    if "verdict" in results:
        lines.append(f"{escape_markdown(describe_verdict(results))}\n")
    if with_image:
        lines.append(f"![Principal components of the final map, before and after]({FEATURES_IMAGE_FILE})\n")
    return "\n".join(lines)


def tabulate_encoder_results(results: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """A row for each metric of a pretraining run: before, after, the sample count and the chance level."""
    before = results.get("before", {})
    context = results.get("context", {})
    return {
        name: {"before": before.get(name), "after": after, **context.get(name, {})}
        for name, after in results["after"].items()
    }


def describe_verdict(results: dict[str, Any]) -> str:
    return f"Verdict: {results['verdict']['outcome']}. {results['verdict']['text']}"


def render_downstream_card(
    kind: str, pipeline_tag: str, usage: str, config: ConfigFields, encoder_config: ConfigFields | None, source: str
) -> str:
    """`config` holds the fields of a `DownstreamConfig`. The snippet loads `source`, then runs the code `usage`."""
    inputs = config["inputs"]
    inputs_description = ALL_INPUTS_DESCRIPTION if inputs == "both" else f"{inputs} alone"
    depth_description = "" if inputs == "colour" else _describe_training_depth(config)
    lines = [
        _render_front_matter(kind, pipeline_tag, encoder_config),
        *_render_summary(kind, encoder_config, inputs_description),
        *_render_usage(kind, source, usage, depth_description),
        "\n## Classes\n",
        ", ".join(map(escape_markdown, config["class_names"])) + "\n",
    ]
    if results := config["results"]:
        lines += _render_results(results["summary"], results["table"])
    return "\n".join(lines)


def _render_front_matter(kind: str, pipeline_tag: str, encoder_config: ConfigFields | None) -> str:
    metadata = ModelCardData(license="other", library_name="rgbd-ssl", pipeline_tag=pipeline_tag)
    metadata.tags = ["rgb-d", "depth", "self-supervised"] if kind == "encoder" else ["rgb-d", "depth"]
    if encoder_config:
        metadata.base_model = encoder_config["base_model"] or None
        if HUB_LICENCE_PATTERN.fullmatch(encoder_config["licence"]):
            metadata.license = encoder_config["licence"]
    return f"---\n{metadata.to_yaml()}\n---\n"


def _render_summary(kind: str, encoder_config: ConfigFields | None, inputs_description: str) -> list[str]:
    if encoder_config is None:
        return [f"# RGB-D {kind}\n", f"It takes {inputs_description}.\n"]
    origin = "random weights"
    if encoder_config["base_model"]:
        licence = escape_markdown(encoder_config["licence"])
        origin = f"{escape_markdown(encoder_config['base_model'])}, whose licence ({licence}) carries over"
    return [
        f"# RGB-D {kind} on {escape_markdown(encoder_config['name'])}\n",
        f"It takes {inputs_description}. It started from {origin}.\n",
    ]


def _render_usage(kind: str, source: str, usage: str, depth_description: str) -> list[str]:
    source_literal = repr(source).replace("`", r"\x60")  # A backtick could end the code block.
    return [
        "```python\nimport torch\n\nimport rgbd_ssl\n",
        f"{kind} = rgbd_ssl.load_{kind}({source_literal})",
        "rgb, depth = torch.rand(1, 3, 168, 224), 1 + torch.rand(1, 1, 168, 224)",
        f"{usage}\n```\n",
        "## Inputs\n",
        "- Colour: RGB, uint8 or float in [0, 1], not normalised.",
        f"- Depth: float metres along the optical axis, 0 where unmeasured.{depth_description}",
    ]


def _render_results(summary: str, rows: dict[str, dict[str, Any]]) -> list[str]:
    return ["## Results\n", f"{escape_markdown(summary)}\n", *format_markdown_table(rows), ""]


def _describe_training_depth(config: ConfigFields) -> str:
    """`config` holds the fields of an encoder's, a segmenter's or a detector's config."""
    if config["depth_kind"] is None and "class_names" in config:
        return ""  # Unknown, not untrained: comparison models of older formats did not record it.
    text = f" {DEPTH_KIND_DESCRIPTIONS.get(config['depth_kind'], '')}"
    if config["depth_unit"] and config["depth_kind"] != "relative":
        origin = UNIT_SOURCE_DESCRIPTIONS.get(config["depth_unit_source"], "of unknown origin")
        text += f" Its training depth files were read in the unit {escape_markdown(config['depth_unit'])}, {origin}."
    return text
