"""Labelled examples as they were read, for any task, and which of them are held out."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

Columns = Sequence[Sequence[str]]  # the texts, or the first and the second texts of pairs


@dataclasses.dataclass(frozen=True)
class Labelled:
    texts: Columns
    targets: np.ndarray  # [examples, ...] numbers, or an object for each example
    places: Sequence[str]  # each example's file and line
    shared: Any = None  # what belongs to all the examples, such as the documents to search

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, indexes: np.ndarray) -> Self:
        return dataclasses.replace(
            self,
            texts=[[column[i] for i in indexes] for column in self.texts],
            targets=self.targets[indexes],
            places=[self.places[i] for i in indexes],
        )

    def text_keys(self) -> list[str]:
        """Equal for examples whose texts differ only in case and spaces."""
        return ["\t".join(map(text_key, row)) for row in zip(*self.texts, strict=True)]

    def are_in(self, other: "Labelled") -> np.ndarray:
        """[examples] True for one whose text `other` has too."""
        theirs = set(other.text_keys())
        return np.array([key in theirs for key in self.text_keys()])


def text_key(text: str) -> str:
    return " ".join(text.casefold().split())


def objects(items: Sequence[Any]) -> np.ndarray:
    """[items] NumPy would unpack those that are tuples or lists."""
    return np.fromiter(items, object, len(items))


def choose_heldout(keys: Sequence[Any], kept: np.ndarray, fraction: float, most: int) -> np.ndarray:
    """[examples] True for those held out, whatever the seed. Equal keys stay on one side."""
    first_copy: dict[Any, int] = {}
    groups = np.array([first_copy.setdefault(key, index) for index, key in enumerate(keys)])
    order = np.random.default_rng(0).permutation(np.unique(groups))
    order = order[~np.isin(order, groups[kept])]
    return np.isin(groups, order[: min(most, int(np.ceil(fraction * len(first_copy))))])
