"""Puts the pages together. The templates escape every value, so users' text stays text."""

import collections
import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup, escape

from bertpre import __version__
from bertpre.dataset.batches import EVALUATION_MASKING
from bertpre.report.drawing import Drawn
from bertpre.report.history import History
from bertpre.report.samples import Samples
from bertpre.report.verdict import judge, remarks
from bertpre.run.metrics import describe_metrics

MARK = '<meta name="generator" content="bertpre'  # tells our pages from a user's own files
_MOST_CLASSES = 40
# Browsers choose fonts and line breaks by language, and Han characters differ between them.
_SCRIPTS = {"ko": "[가-힣]", "ja": "[ぁ-ヿ]", "th": "[ก-๛]", "zh": "[一-鿿]"}


class Corpus(NamedTuple):
    facts: list[str]
    warnings: list[str]


class Classes(NamedTuple):
    """The commonest labels, in their own order."""

    metrics: dict[str, dict[str, Any]]
    confusion: list[list[Any]]  # [truth][prediction]; for multi-label, [label][truth][prediction]
    is_square: bool
    left_out: int


def _classes(run: History) -> Classes | None:
    if not run.final.get("per_class"):
        return None
    metrics, matrix = list(run.final["per_class"].items()), run.final.get("confusion_matrix")
    by_support = sorted(range(len(metrics)), key=lambda i: -metrics[i][1]["support"])
    kept = sorted(by_support[:_MOST_CLASSES])
    is_square = not matrix or not isinstance(matrix[0][0], list)
    confusion = [[matrix[i][j] for j in kept] if is_square else matrix[i] for i in kept if matrix]
    return Classes(dict(metrics[i] for i in kept), confusion, is_square, len(metrics) - len(kept))


def _settings(run: History) -> dict[str, dict[str, Any]]:
    """By section, without those that are not set."""
    sections = {name: vars(getattr(run.config, name)) for name in run.config.sections()}
    return {
        section: {name: value for name, value in values.items() if value not in (None, (), {})}
        for section, values in sections.items()
    }


def _differences(runs: Sequence[History]) -> dict[str, list[Any]]:
    values = [run.config.as_dict() for run in runs]
    rows = {name: [own[name] for own in values] for name in values[0]}
    return {name: row for name, row in rows.items() if any(x != row[0] for x in row)}


def _language(text: Any) -> str:
    return next((code for code, script in _SCRIPTS.items() if re.search(script, str(text))), "")


def _with_code(advice: str) -> Markup:
    """Sets off flags, and commands in backticks."""
    return Markup(re.sub(r"`(.*?)`|(--\w+(?:=\w+)?)", r"<code>\1\2</code>", str(escape(advice))))


def _setting(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name}={inner}" for name, inner in value.items())
    return ", ".join(value) if isinstance(value, tuple) else "" if value is None else str(value)


def _answer(value: Any) -> str:
    return (", ".join(value) if isinstance(value, list) else str(value)) or "none"


def _marked(sample: dict[str, Any]) -> list[tuple[str, str]]:
    """A tagged text in parts, each with its type or with none."""
    parts, done, text = [], 0, sample["text"]
    for entity in sample["entities"]:
        parts += [(text[done : entity["start"]], ""), (entity["text"], entity["type"])]
        done = entity["end"]
    return [*parts, (text[done:], "")]


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bertpre.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"version": __version__, "judge": judge}
    environment.globals["evaluation_masking"] = EVALUATION_MASKING
    environment.filters |= {
        "count": "{:,}".format,
        "percent": "{:.1%}".format,
        "duration": _duration,
        "describe_metrics": describe_metrics,
        "language": _language,
        "setting": _setting,
        "answer": _answer,
        "marked": _marked,
        "with_code": _with_code,
    }
    return environment


def run_page(run: History, charts: list[Drawn], corpus: Corpus, samples: Samples) -> str:
    template = _templates().get_template("run.html")
    return template.render(
        run=run,
        remarks=remarks(run) + corpus.warnings,
        charts=charts,
        corpus=corpus.facts,
        samples=samples,
        classes=_classes(run),
        settings=_settings(run),
    )


def comparison_page(runs: Sequence[History], charts: list[Drawn]) -> str:
    template = _templates().get_template("comparison.html")
    by_test = collections.defaultdict(list)
    for run in runs:
        if run.tested_on is not None:
            by_test[run.tested_on].append(run.name)
    groups = list(by_test.values())
    return template.render(runs=runs, charts=charts, differences=_differences(runs), groups=groups)
