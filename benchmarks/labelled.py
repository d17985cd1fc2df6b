"""A labelled table that is read as `bertpre finetune` reads it."""

from pathlib import Path
from typing import NamedTuple

from bertpre.config import ReadingConfig
from bertpre.read.columns import choose_label_columns, choose_text_columns
from bertpre.read.tables import Table


class Labelled(NamedTuple):
    texts: list[str]
    labels: list[str]


def open_table(path: str | Path) -> Table:
    return Table.open(path, ReadingConfig(), "train_file")


def read_labelled(path: str) -> Labelled:
    """For single texts with one label each."""
    table = open_table(path)
    label_columns = choose_label_columns(table, "")
    (text_column,) = choose_text_columns(table, label_columns)
    return Labelled(table.texts(text_column), list(map(str, table.column(label_columns[0]))))
