"""The robustness report: the tables and figures for `report.html.jinja`, a self-contained page without scripts."""

import base64
import io
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from rgbd_ssl.files import contains_words
from rgbd_ssl.scenes.sets import BASE_SET
from rgbd_ssl.segmentation.robustness.charts import draw_sweep_chart, get_model_colour
from rgbd_ssl.segmentation.robustness.clutter import CLUTTER_SWEEP, CONTROL_LEVEL
from rgbd_ssl.segmentation.robustness.examples import Example
from rgbd_ssl.segmentation.robustness.samples import CLEAN
from rgbd_ssl.segmentation.robustness.summary import ConditionSummary, ModelSummary, get_title, tabulate_summary

TEMPLATE_FILE = "report.html.jinja"
HELD_OUT_MARK = " †"
CSS_LINE_STYLES = {"both": "solid", "colour": "dashed", "depth": "dotted"}
TRAIN_TEST_SWEEPS = ("distance", "background")
MAX_CELL_OPACITY = 0.6
Rows = Mapping[str, Mapping[str, Any]]


class Cell(NamedTuple):
    text: str
    background: str | None = None
    """A CSS colour."""


class Table(NamedTuple):
    columns: list[str]
    rows: dict[str, list[Cell]]


class Figure(NamedTuple):
    caption: str
    data_url: str


class LegendEntry(NamedTuple):
    name: str
    line_style: str
    colour: str


def is_report(path: Path) -> bool:
    return contains_words(path, "<title>Robustness report</title>", "<h2>Fusion regret</h2>", "<h2>Worst examples</h2>")


def render_report(summary: dict[str, Any], examples: Mapping[str, Sequence[Example]]) -> str:
    """The HTML page of `summary`, the content of robustness.json. `examples` is keyed by model title."""
    sweeps = defaultdict(list)
    for condition in summary["conditions"][1:]:
        sweeps[condition["sweep"]].append(condition)
    models = summary["models"]
    models_by_title = {get_title(model): model for model in models}
    charted_models = [model for model in models if model["trained_on"] in ("", BASE_SET)] or models
    return _load_template().render(
        summary=summary,
        models=models_by_title,
        extra_tables={title: _create_table(rows) for title, rows in summary["tables"].items()},
        summary_table=_create_table(tabulate_summary(models)),
        regret_table=_tabulate_regret(summary["conditions"], models_by_title),
        score_table=_tabulate_scores(summary["conditions"], models_by_title),
        legend=[
            LegendEntry(model["name"], CSS_LINE_STYLES[model["inputs"]], get_model_colour(index))
            for index, model in enumerate(charted_models)
        ],
        charts=[_encode_chart(conditions, charted_models) for conditions in sweeps.values()],
        train_test_tables={
            sweep: _tabulate_train_test(sweeps[sweep], models) for sweep in TRAIN_TEST_SWEEPS if sweep in sweeps
        },
        class_tables=[
            (get_title(model), _tabulate_class_changes(model, sweeps, summary["classes"])) for model in models
        ],
        examples={title: list(map(_encode_example, model_examples)) for title, model_examples in examples.items()},
    )


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template(TEMPLATE_FILE)


def _create_table(rows: Rows, full_red_value: float | None = None) -> Table:
    """Omits empty columns. Floats are tinted red in proportion to `full_red_value`, or blue for the opposite sign."""
    all_columns = dict.fromkeys(column for row in rows.values() for column in row)
    columns = [column for column in all_columns if any(row.get(column) is not None for row in rows.values())]
    cells = {name: [_create_cell(row.get(column), full_red_value) for column in columns] for name, row in rows.items()}
    return Table(columns, cells)


def _create_cell(value: Any, full_red_value: float | None) -> Cell:
    if not isinstance(value, float):
        return Cell("" if value is None else str(value))
    fraction = value / full_red_value if full_red_value else 0
    rgb = "225 70 50" if fraction > 0 else "60 130 220"
    opacity = min(MAX_CELL_OPACITY, abs(fraction) * MAX_CELL_OPACITY)
    return Cell(f"{value:.1f}", f"rgb({rgb} / {opacity:.2f})")


def _format_score(score: dict[str, Any] | None) -> str | None:
    if score is None:
        return None
    mean = f"{score['mIoU']:.1f}"
    return mean if score["spread"] is None else f"{mean} ± {score['spread']:.1f}"


def _mark_held_out(label: str, condition: ConditionSummary) -> str:
    return label if condition["imitated"] else label + HELD_OUT_MARK


def _tabulate_regret(conditions: Sequence[ConditionSummary], models: Mapping[str, ModelSummary]) -> Table:
    rows = {}
    for condition in conditions:
        name = condition["name"]
        rows[_mark_held_out(name, condition)] = {title: model["regret"].get(name) for title, model in models.items()}
    return _create_table(rows, full_red_value=10)


def _tabulate_scores(conditions: Sequence[ConditionSummary], models: Mapping[str, ModelSummary]) -> Table:
    rows = {}
    for condition in conditions:
        name = condition["name"]
        row = {title: _format_score(model["scores"].get(name)) for title, model in models.items()}
        rows[_mark_held_out(name, condition)] = row
    return _create_table(rows)


def _tabulate_train_test(conditions: Sequence[ConditionSummary], models: Sequence[ModelSummary]) -> Table:
    """The mIoU of each model and training set (rows) on each scene set of one sweep (columns)."""
    base_level = conditions[0]["neutral"]
    names_by_level = {base_level: CLEAN} | {condition["level"]: condition["name"] for condition in conditions}
    rows = {}
    for model in sorted(models, key=lambda model: model["name"]):
        trained_on = base_level if model["trained_on"] == BASE_SET else model["trained_on"]
        if trained_on in ("", *names_by_level):
            title = get_title(model | {"trained_on": trained_on})
            rows[title] = {level: _format_score(model["scores"].get(name)) for level, name in names_by_level.items()}
    return _create_table(rows)


def _tabulate_class_changes(
    model: ModelSummary, sweeps: Mapping[str, Sequence[ConditionSummary]], class_names: Sequence[str]
) -> Table:
    """The change in each class's IoU (rows) at the worst level of each sweep (columns)."""
    scores = model["scores"]
    rows: list[dict[str, Any]] = [
        {"clean IoU": None if iou is None else f"{iou:.1f}"} for iou in scores[CLEAN]["per_class"]
    ]
    for sweep, conditions in sweeps.items():
        reference = f"{CLUTTER_SWEEP}: {CONTROL_LEVEL}" if sweep == CLUTTER_SWEEP else CLEAN
        names = [condition["name"] for condition in conditions]
        scored_names = [name for name in names if name in scores and name != reference]
        if not scored_names:
            continue
        worst = min(scored_names, key=lambda name: scores[name]["mIoU"])
        for row, iou, reference_iou in zip(
            rows, scores[worst]["per_class"], scores[reference]["per_class"], strict=True
        ):
            row[worst] = None if iou is None or reference_iou is None else iou - reference_iou
    return _create_table(dict(zip(class_names, rows, strict=True)), full_red_value=-30)


def _encode_chart(conditions: Sequence[ConditionSummary], models: Sequence[ModelSummary]) -> Figure:
    caption = _mark_held_out(conditions[0]["sweep"], conditions[0])
    return Figure(caption, _encode_data_url(draw_sweep_chart(conditions, models), "image/svg+xml"))


def _encode_example(example: Example) -> Figure:
    buffer = io.BytesIO()
    example.image.save(buffer, "JPEG", quality=85)
    return Figure(example.caption, _encode_data_url(buffer.getvalue(), "image/jpeg"))


def _encode_data_url(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
