"""Finds the rows of a test file that a model was fine-tuned on, where its run is at hand."""

import copy
import logging
from pathlib import Path

import numpy as np

from bertpre.config import ReadingConfig
from bertpre.config.setting import settings_of
from bertpre.dataset.labelled import Labelled
from bertpre.errors import UserError
from bertpre.progress import without_notices
from bertpre.run.folder import Run
from bertpre.tasks import scoring
from bertpre.tasks.base import Metrics, Task

log = logging.getLogger(__name__)


def overlap_with_training(
    model: str, task: Task, predictions: np.ndarray, data: Labelled
) -> Metrics:
    """`model` names a run or its export. An export that was moved has no training file."""
    folder = Path(model).expanduser()
    run = Run(folder.parent if folder == Run(folder.parent).export else folder)
    path = run.table_copy("train_file")
    if not (path and path.is_file() and run.checkpoints.steps() and (manifest := run.manifest)):
        return {}
    names = settings_of(ReadingConfig)
    reading = ReadingConfig(**{k: v for k, v in manifest.settings.items() if k in names})
    label_column = manifest.settings.get("label_column") or ""
    try:
        with without_notices():
            train = copy.deepcopy(task).read(path, reading, "train_file", label_column)
    except UserError as error:
        log.warning("Rows that the model was fine-tuned on are not looked for: %s", error)
        return {}
    if found := scoring.overlap(task, predictions, data, train):
        log.warning(
            "%s of the %s rows are in the file that %s was fine-tuned on, the first at %s. They "
            "flatter the scores.", f"{found['overlap']['rows']:,}", f"{len(data):,}", run,
            data.places[int(data.are_in(train).argmax())],
        )  # fmt: skip
    return found
