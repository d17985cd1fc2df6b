"""A labelled table for the peers, read as `bertpre finetune` reads it."""

import argparse
from typing import NamedTuple

from bertpre.config import ReadingConfig


class Labelled(NamedTuple):
    texts: list[str]
    labels: list[str]


def read_labelled(path: str) -> Labelled:
    """For single texts with one label each."""
    rows = table.read_table(path, ReadingConfig(), "train_file")
    label_columns = table.choose_label_columns(rows, "")
    (texts,) = rows.texts(table.choose_text_columns(rows, label_columns))
    return Labelled(texts, [str(label) for label in rows.column(label_columns[0])])


def task_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--train_file", required=True)
    parser.add_argument("--eval_file", required=True)
    return parser
