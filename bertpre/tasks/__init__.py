"""What a model is trained to do. Each name in `config.sections.TASKS` is a module here.

Those modules load TensorFlow only when they are asked for a head or a loss.
"""

import importlib
from pathlib import Path
from typing import cast

from bertpre.config import ReadingConfig
from bertpre.config.resolved import TaskSettings
from bertpre.config.sections import TASKS
from bertpre.dataset.fields import field, first_rows, nested, open_source
from bertpre.dataset.labelled import Labelled
from bertpre.dataset.spans import are_entity_tags
from bertpre.dataset.table import Table, choose_label_columns, read_table
from bertpre.dataset.tagged import has_a_word_on_each_line
from bertpre.errors import UserError
from bertpre.pretrained.families import architectures
from bertpre.pretrained.handle import PretrainedModel
from bertpre.run.manifests import TaskSpec
from bertpre.tasks.base import Task
from bertpre.tasks.table import TableTask


def task_class(name: str) -> type[Task]:
    if name not in TASKS:
        raise UserError(f"This bertpre does not know the task {name!r}. Upgrade bertpre.")
    return importlib.import_module(f"{__name__}.{name}").TASK


def guess_task(table: Table, label_columns: list[str]) -> str:
    kinds = ((name, task_class(name)) for name in TASKS)
    return next(k for k, v in kinds if issubclass(v, TableTask) and v.suits(table, label_columns))


def claimed_task(path: Path, reading: ReadingConfig, label_column: str) -> str:
    """Empty for a plain table. One label for each row makes it so, whatever else it holds."""
    name = next((name for name in TASKS if task_class(name).claims(path, reading)), "")
    if not name or not path.is_file() or has_a_word_on_each_line(path, reading):
        return name
    rows = first_rows(open_source(path, reading, "train_file"))
    labels = [nested(field(row, label_column or "label")) for row in rows]
    are_single = labels and all(isinstance(x, str | int | float) for x in labels)
    return "" if are_single and not are_entity_tags(" ".join(map(str, labels)).split()) else name


def read_training_file(
    path: Path, reading: ReadingConfig, asked: TaskSettings, start: PretrainedModel
) -> tuple[Task, Labelled]:
    """Without --task, the file's form decides, and for a plain table its labels do."""
    if name := asked.task or claimed_task(path, reading, asked.label_column):
        return task_class(name).from_file(path, reading, asked._replace(task=name), start)
    table = read_table(str(path), reading, "train_file")
    name = guess_task(table, choose_label_columns(table, asked.label_column))
    return cast(type[TableTask], task_class(name)).from_table(table, asked, name)


def task_of(model: PretrainedModel) -> Task | None:
    """What a fine-tuned model predicts, whether bertpre trained it or another library."""
    if model.task:
        return task_class(model.task.task)(model.task)
    stated = model.config_json
    classes = set(stated.get("architectures") or [])
    for name in TASKS:
        kind = task_class(name)
        if kind.couples_examples or not architectures(kind.huggingface_class) & classes:
            continue
        names = stated.get("id2label") or {}
        count = len(names) or len(model.weights.get("head.classifier.bias", ()))
        usual = "regression" if count == 1 else "single_label_classification"
        if kind.problem_type in (None, stated.get("problem_type") or usual):
            labels = [names.get(str(i), f"LABEL_{i}") for i in range(count)]
            return kind(TaskSpec(name, labels, text_columns=list(kind.input_columns)))
    return (
        embedding_task(model) if model.sentence_options.get("pooling", "other") != "other" else None
    )


def embedding_task(model: PretrainedModel) -> Task:
    """With the pooling that the model was trained with."""
    if model.sentence_options.get("pooling", "other") == "other":
        raise UserError(
            f"{model.name} states no pooling that bertpre has. Use --pooling=mean or cls."
        )
    return task_class("embedding")(TaskSpec("embedding", [], options=dict(model.sentence_options)))
