"""The report stage: on request, and beside a run as it trains. No TensorFlow."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from bertpre import storage
from bertpre.dataset.store import describe_store, open_store, store_warnings
from bertpre.errors import UserError
from bertpre.model.initialization import OUTPUT_BIAS
from bertpre.pretrained.reading import model_of
from bertpre.report import curves, page
from bertpre.report.drawing import Drawn, draw
from bertpre.report.history import read_history
from bertpre.report.samples import Samples, sample
from bertpre.run.folder import Run
from bertpre.vocab.files import read_tokenizer

log = logging.getLogger(__name__)

_CANDIDATE_SENTENCES = 60
_MOST_TIME_FRACTION = 0.015  # of a run's, for drawing
_SECONDS_TO_FIRST_DRAWING = 30
_MANY_RECORDS = 2000


def samples_of(run: Run) -> Samples:
    if not run.data.exists() or not (run.checkpoints.steps() or run.has_current_export()):
        return Samples([], [])
    if OUTPUT_BIAS not in (model := model_of(run)).weights:  # distilled, with no head to fill masks
        return Samples([], [])
    heldout = open_store(run.data, check=("heldout",)).heldout
    return sample(model, heldout.spread_sentences(_CANDIDATE_SENTENCES))


def _corpus_of(run: Run, objective: str) -> page.Corpus:
    if not run.data.exists():
        return page.Corpus([], [])
    store = open_store(run.data, check=())
    objective = "mlm" if objective == "distillation" else objective  # neither has pairs
    warnings = store_warnings(store, read_tokenizer(run.vocab), objective)
    return page.Corpus(describe_store(store), warnings)


def _write(path: Path, html: str) -> None:
    if path.is_dir():
        raise UserError(f"{path} is a folder. Name a file with --output_file.")
    if path.exists() and page.MARK.encode() not in path.read_bytes():
        log.warning("%s is not a report, so it is kept as %s.", path, storage.set_aside(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    storage.write_file(path, html.encode(errors="backslashreplace"))  # file names may be any bytes


class _Reporter:
    """Writes one run's page, as often as it is asked to."""

    def __init__(self, run: Run, path: Path) -> None:
        self._run, self._path = run, path
        self._corpus: page.Corpus | None = None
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
        self._corpus = self._corpus or _corpus_of(
            self._run, history.config.as_dict().get("objective", "")
        )
        if draws:
            charts = [draw(chart) for chart in curves.charts_of(history)]
            self._pictures = charts, samples_of(self._run)
            self._next_drawing = started + (time.monotonic() - started) / _MOST_TIME_FRACTION
        charts, samples = self._pictures
        _write(self._path, page.run_page(history, charts, self._corpus, samples))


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
        report([run])


def report(runs: Sequence[Run], destination: str | None = None) -> Path:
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
    charts = [draw(chart) for chart in curves.overlays_of(histories)]
    _write(path, page.comparison_page(histories, charts))
    return path
