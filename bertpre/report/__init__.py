"""The HTML report: on request, and beside a run as it trains. No TensorFlow.

The templates escape every value, so users' text stays text.
"""

import collections
import contextlib
import dataclasses
import functools
import logging
import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup, escape

from bertpre import __version__, storage
from bertpre.config import Config
from bertpre.dataset.batches import EVALUATION_MASKING
from bertpre.dataset.store import describe_store, open_store, store_warnings
from bertpre.errors import UserError
from bertpre.pretrained import model_of
from bertpre.report.charts import Drawn, charts_of, draw, overlays_of
from bertpre.report.history import History, read_history
from bertpre.report.samples import Samples, sample
from bertpre.report.verdict import judge, remarks
from bertpre.run import Run
from bertpre.run.metrics import counted, describe_metrics, scored_on
from bertpre.run.mixture import repeated_sources
from bertpre.vocab.files import read_tokenizer

log = logging.getLogger(__name__)


_MARK = '<meta name="generator" content="bertpre'  # tells our pages from a user's own files
_MOST_CLASSES = 40
# Browsers choose fonts and line breaks by language, and Han characters differ between them.
_SCRIPTS = {"ko": "[가-힣]", "ja": "[ぁ-ヿ]", "th": "[ก-๛]", "zh": "[一-鿿]"}
_CANDIDATE_SENTENCES = 60
_MOST_TIME_FRACTION = 0.015  # of a run's, for drawing
_SECONDS_TO_FIRST_DRAWING = 30
_MANY_RECORDS = 2000


class _CorpusFacts(NamedTuple):
    facts: list[str]
    warnings: list[str]


class _Classes(NamedTuple):
    """The commonest labels, in their own order."""

    metrics: dict[str, dict[str, Any]]
    confusion: list[list[Any]]  # [truth][prediction]; for multi-label, [label][truth][prediction]
    is_square: bool
    left_out: int


def _classes(run: History) -> _Classes | None:
    if not run.final.get("per_class"):
        return None
    metrics, matrix = list(run.final["per_class"].items()), run.final.get("confusion_matrix")
    by_support = sorted(range(len(metrics)), key=lambda i: -metrics[i][1]["support"])
    kept = sorted(by_support[:_MOST_CLASSES])
    is_square = not matrix or not isinstance(matrix[0][0], list)
    confusion = [[matrix[i][j] for j in kept] if is_square else matrix[i] for i in kept if matrix]
    return _Classes(dict(metrics[i] for i in kept), confusion, is_square, len(metrics) - len(kept))


def _settings(run: History) -> dict[str, dict[str, Any]]:
    """By section, without those that are not set or that the run has no use for."""
    sections = {name: vars(getattr(run.config, name)) for name in run.config.sections()}
    has_pairs = isinstance(run.config, Config) and run.config.examples.has_pairs
    unused = () if has_pairs else ("nsp_loss_weight", "word_matching")
    return {
        section: {k: v for k, v in values.items() if v not in (None, (), {}) and k not in unused}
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
    if isinstance(value, tuple):
        return ", ".join(map(str, value))
    return "" if value is None else str(value)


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
        "counted": counted,
        "scored_on": scored_on,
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


def _run_page(run: History, charts: list[Drawn], corpus: _CorpusFacts, samples: Samples) -> str:
    template = _templates().get_template("run.html")
    repeated = repeated_sources(list(run.sources), list(run.sources.values()), run.latest["epoch"])
    return template.render(
        run=run,
        remarks=remarks(run) + repeated + corpus.warnings,
        charts=charts,
        corpus=corpus.facts,
        samples=samples,
        classes=_classes(run),
        settings=_settings(run),
    )


def _comparison_page(runs: Sequence[History], charts: list[Drawn]) -> str:
    template = _templates().get_template("comparison.html")
    by_test = collections.defaultdict(list)
    for run in runs:
        if run.tested_on is not None:
            by_test[run.tested_on].append(run.name)
    groups = list(by_test.values())
    return template.render(runs=runs, charts=charts, differences=_differences(runs), groups=groups)


def summary(run: History, report: Path) -> str:
    """The verdict and the main curves, as a piece of HTML for a notebook's cell."""
    # The curves of the step itself, such as the learning rate, are left to the report.
    charts = [draw(chart) for chart in charts_of(run) if not chart.from_zero]
    template = _templates().get_template("summary.html")
    return template.render(run=run, remarks=remarks(run), charts=charts, report=report)


def samples_of(run: Run) -> Samples:
    if not run.data.exists() or not (run.checkpoints.steps() or run.has_current_export()):
        return Samples([], [])
    if not (model := model_of(run)).has_mlm_head:  # as it may not, once distilled
        return Samples([], [])
    heldout = open_store(run.data, check=("heldout",)).heldout
    return sample(model, heldout.spread_sentences(_CANDIDATE_SENTENCES))


def _corpus_of(run: Run, objective: str) -> _CorpusFacts:
    if not run.data.exists():
        return _CorpusFacts([], [])
    store = open_store(run.data, check=())
    warnings = store_warnings(store, read_tokenizer(run.vocab), objective)
    return _CorpusFacts(describe_store(store), warnings)


def _write(path: Path, html: str) -> None:
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a file with --output_file.")
    if path.exists() and _MARK.encode() not in path.read_bytes():
        log.warning("%s is not a report, so it is kept as %s.", path, storage.set_aside(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    storage.write_file(path, html.encode(errors="backslashreplace"))  # file names may be any bytes


class _Reporter:
    """Writes one run's page, as often as it is asked to."""

    def __init__(self, run: Run, path: Path) -> None:
        self._run, self._path = run, path
        self._corpus: _CorpusFacts | None = None
        self._pictures: tuple[list[Drawn], Samples] = ([], Samples([], []))
        self._next_drawing = 0.0 if path.exists() else time.monotonic() + _SECONDS_TO_FIRST_DRAWING
        self._is_long = False  # so that even reading the records takes a while

    def write(self, draws: bool) -> None:
        """Without `draws`, the last pictures stay until drawing them again is cheap enough."""
        started = time.monotonic()
        draws |= started >= self._next_drawing
        if self._is_long and not draws:
            return
        history = read_history(self._run)
        self._is_long = len(history.train) + len(history.heldout) > _MANY_RECORDS
        objective = history.config.as_dict().get("objective", "")
        self._corpus = self._corpus or _corpus_of(self._run, objective)
        if draws:
            charts = [draw(chart) for chart in charts_of(history)]
            self._pictures = charts, samples_of(self._run)
            self._next_drawing = started + (time.monotonic() - started) / _MOST_TIME_FRACTION
        charts, samples = self._pictures
        _write(self._path, _run_page(history, charts, self._corpus, samples))


@contextlib.contextmanager
def kept_up_to_date(run: Run, is_chief: bool) -> Iterator[Callable[[], None]]:
    """Yields what refreshes the run's page, and writes it in full however the block ends."""
    reporter = _Reporter(run, run.report)

    def refresh(draws: bool = False) -> None:
        try:
            if is_chief:
                reporter.write(draws)
        except Exception as error:  # no page is worth a run; `bertpre report` shows the fault
            log.warning("%s could not be written: %s", run.report, error)

    try:
        yield refresh
    finally:
        refresh(draws=True)


def write_if_stale(run: Run) -> None:
    paths = (run.report, run.metrics, run.outcome_file)
    written, *changed = (x.stat().st_mtime if x.exists() else 0 for x in paths)
    if written < max(changed):
        write_report([run])


def write_report(runs: Sequence[Run], destination: str | None = None) -> Path:
    """The `report` command. It takes no lock, so it works on a run that is training."""
    if not runs:
        raise UserError("Name a run with --output_dir.")
    usual = runs[0].report if len(runs) == 1 else runs[0].path / "comparison.html"
    path = Path(destination).expanduser() if destination else usual
    if len(runs) == 1:
        _Reporter(runs[0], path).write(draws=True)
        return path
    histories = [read_history(run) for run in runs]
    if len({history.score_name for history in histories}) > 1:
        raise UserError(
            "These runs have different kinds of task, so they share no curve. Compare pretraining "
            "runs, or fine-tuning runs of one kind."
        )
    if len({history.name for history in histories}) < len(runs):
        named = zip(histories, runs, strict=True)
        histories = [dataclasses.replace(history, name=str(run)) for history, run in named]
    charts = [draw(chart) for chart in overlays_of(histories)]
    _write(path, _comparison_page(histories, charts))
    return path
