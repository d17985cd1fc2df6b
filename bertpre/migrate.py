"""Brings what earlier releases stored up to date as it is read. No other module knows of them.

Each function changes a record of an earlier format version in place. Files stay as they are.
"""

import math
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

_RENAMED_SETTINGS = {
    "embedding_rate_share": "embedding_lr_multiplier",
    "head_rate_share": "head_lr_multiplier",
    "max_eval_rows": "max_eval_sequences",
}
_RENAMED_SCHEDULE_ARGUMENTS = {"final_share": "final_fraction", "decay_share": "decay_fraction"}
# What the first release did, which had no settings for these.
_FIRST_PRETRAINING = {"softmax_samples": 0, "cooccurrence_init": False, "bow_loss_weight": 0.0}
_FIRST_FINETUNING = dict.fromkeys(["windows", "baseline", "calibrate", "self_training"], False)
# The options with which each task reads its files and predicts as it then did.
_AS_IT_WAS_TRAINED: dict[str, dict[str, Any]] = {
    **{x: {"raw_labels": True} for x in ("classification", "multi_label", "regression")},
    "embedding": {"most_partners": 1},
    "token_classification": {"reads_last_column": True},
    "question_answering": {"max_answer_tokens": 30, "least_overlap": 0},
}


def _rename(values: dict[str, Any], names: Mapping[str, str]) -> None:
    for old in values.keys() & names.keys():
        values[names[old]] = values.pop(old)


def _settings(values: dict[str, Any]) -> None:
    _rename(values, _RENAMED_SETTINGS)
    _rename(values.get("schedule_args", {}), _RENAMED_SCHEDULE_ARGUMENTS)
    if values.get("init_checkpoint"):  # the default preset was stored, though it was not used
        values.pop("preset", None)


def config(document: dict[str, Any], version: int) -> None:
    """config.toml, whose settings are under their sections' headings or under none."""
    for values in [document, *(x for x in document.values() if isinstance(x, dict))]:
        _settings(values)
    document["derived"] = [_RENAMED_SETTINGS.get(x, x) for x in document.get("derived", [])]


def vocabulary(record: dict[str, Any], version: int) -> None:
    """Text was cleaned for a byte-level tokenizer too."""
    record["keeps_white_space"] = False


def store(record: dict[str, Any], version: int) -> None:
    """Warnings that depend on the objective were stored as text. They now follow from the facts."""
    facts = record["corpus"]
    facts["warnings"] = [x for x in facts["warnings"] if "--objective=" not in x]


def _task_head(head: dict[str, Any]) -> None:
    head["opens_with_space"] = head["task"] in ("token_classification", "question_answering")
    options = head.setdefault("options", {})
    options.update(_AS_IT_WAS_TRAINED[head["task"]])
    for side, cuts in options.get("trims", {}).items():  # they were stored under the token's text
        keys = (str(zlib.crc32(token.encode(errors="replace"))) for token in cuts)
        options["trims"][side] = dict(zip(keys, cuts.values(), strict=True))


def export(record: dict[str, Any], version: int) -> None:
    if record.get("task_head"):
        _task_head(record["task_head"])
        record["task_head"]["options"]["cleans_text"] = True  # its tokenizer.json does not say so


def checkpoint(record: dict[str, Any], version: int) -> None:
    made_from = record["made_from"]
    settings, shape = made_from["settings"], made_from["shape"]
    _settings(settings)
    shape.setdefault("family", "bert")
    is_finetuning = "task_head" in made_from
    for name, value in (_FIRST_FINETUNING if is_finetuning else _FIRST_PRETRAINING).items():
        settings.setdefault(name, value)

    if is_finetuning:
        _task_head(made_from["task_head"])
        made_from["has_early_split"] = True

    # Its dropout masks cannot be had again, so a run that began in version 1 goes on with ours.
    began_in_first = not made_from.pop("dropout_by_sequence", False)
    used_rows_only = made_from.pop("used_rows_only", False)
    if is_finetuning and began_in_first:
        record["more_token_rows"] = "file" if used_rows_only else "all"
        made_from["task_head"].setdefault("label_columns", settings["label_column"].split(","))
    record["predates_outcome"] = version == 1


def token_rows(more_token_rows: str, trained: Any, in_file: Any) -> Any:
    """Where the optimizer state of the `trained` tokens is, in a run that began in version 1.

    Such a run has state for "all" tokens, or for those of its whole training "file", uncut.
    """
    return trained if more_token_rows == "all" else in_file.searchsorted(trained)


def held_out(task: Any, rows: Any, most: int = 5000) -> np.ndarray:
    """[rows] True for a tenth of the task's own groups: the split of a run that began early."""
    first_copy: dict[Any, int] = {}
    groups = np.array([first_copy.setdefault(key, i) for i, key in enumerate(task.groups(rows))])
    order = np.random.default_rng(0).permutation(np.unique(groups))
    order = order[~np.isin(order, groups[task.never_held_out(rows.targets)])]
    return np.isin(groups, order[: min(most, math.ceil(0.1 * len(first_copy)))])


def first_stage(task: Any, train: Any, heldout: Any, asked: Any, has_eval_file: bool) -> Any:
    """The rows of such a run's first model. It left some out if a student could follow."""
    by_default = task.can_self_train and len(heldout) >= 30
    may_self_train = by_default if asked.self_training is None else asked.self_training
    if not (has_eval_file and may_self_train and asked.baseline and not asked.teacher):
        return train
    held = held_out(task, train, 500)
    return train if held.all() else train.take(np.flatnonzero(~held))


def lesson(record: dict[str, Any], version: int) -> None:
    """A student had no limit in steps or epochs, and at first no batch size of its own."""
    for name in ("batch_size", "num_train_steps", "num_train_epochs"):
        record.setdefault(name, None)
    record["rivals"] = []
