"""What a model is trained to do. Each name in `config.sections.TASKS` is a module here.

Those modules load TensorFlow only when they are asked for a head or a loss.
"""

import importlib

from bertpre.config.sections import TASKS
from bertpre.dataset.table import Table
from bertpre.errors import UserError
from bertpre.pretrained.families import architectures
from bertpre.pretrained.handle import PretrainedModel
from bertpre.run.manifests import TaskSpec
from bertpre.tasks.base import Task


def task_class(name: str) -> type[Task]:
    if name not in TASKS:
        raise UserError(f"This bertpre does not know the task {name!r}. Upgrade bertpre.")
    return importlib.import_module(f"{__name__}.{name}").TASK


def guess_task(table: Table, label_columns: list[str]) -> str:
    return next(name for name in TASKS if task_class(name).suits(table, label_columns))


def task_of(model: PretrainedModel) -> Task | None:
    """What a fine-tuned model predicts, whether bertpre trained it or transformers."""
    if model.task:
        return task_class(model.task.task)(model.task)
    stated = model.config_json
    names = stated.get("id2label") or {}
    count = len(names) or len(model.weights.get("head.classifier.bias", ()))
    labels = [names.get(str(i), f"LABEL_{i}") for i in range(count)]
    usual = "regression" if len(labels) == 1 else "single_label_classification"
    for name in TASKS:
        kind = task_class(name)
        is_its_class = architectures(kind.huggingface_class) & {
            *(stated.get("architectures") or [])
        }
        if is_its_class and kind.problem_type in (None, stated.get("problem_type") or usual):
            return kind(TaskSpec(name, labels))
    return None
