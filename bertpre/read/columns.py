"""Which column is which: their usual names, the cells under them, and the choice among them."""

import ast
import itertools
import json
import logging
import re
import statistics
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from bertpre.errors import UserError
from bertpre.read.content import SMILES, content_of
from bertpre.read.text import split_words

if TYPE_CHECKING:
    from bertpre.read.tables import Table

log = logging.getLogger(__name__)

Row = dict[str, Any]
NumberedRows = Iterator[tuple[int, Row]]  # by line, or by record in JSON, Parquet and Excel files

# What people call a column or a field that has each role, the likeliest first.
_NAMES = {
    "text": """text texts content contents body document doc article sentence paragraph passage
        review comment message abstract 본문 내용 문장 텍스트 本文 正文""",
    "label": """label labels gold_label target class category topic sentiment score rating y
        라벨 레이블 annotations.result.value.choices annotations.result.value.rating""",
    "id": "id qid guid doc_id query_id",
    "title": "title headline",
    # Tagging
    "words": "tokens token words word form chars char",
    "tags": """ner_tags ner_tag ne_tag ner tags tag labels label iob bio upos pos_tags pos_tag
        pos""",
    "sentence_id": "sentence# sentence_id sent_id sentence_idx sentence",
    "tagged_text": "text sentence content document data",
    "spans": "spans entities label labels annotations ents ner",
    "span_start": "start start_offset start_char begin",
    "span_end": "end end_offset end_char",
    "span_type": "label labels type entity_group entity tag",
    # Answering
    "question": "question query",
    "context": "context passage paragraph document text",
    "answers": "answers answer answer_text answers.text",
    "answer_start": "answer_start answers.answer_start start",
    # Search
    "anchor": "anchor query question sentence1 sentence_a text1 text_a question1 premise sent0",
    "positive": """positive pos sentence2 sentence_b text2 text_b question2 hypothesis sent1
        passage context document answer response text""",
    "negative": "negative neg hard_negative hard_neg negative1 sentence3",
    "score": "score similarity similarity_score label is_duplicate relatedness",
    "body": "text body content contents abstract",
    # These mark a header, but do not say which column is the text.
    "other": """id label labels word words term terms name names title query keyword keywords
        phrase token question answer input tweet smiles sequence category class""",
}
NAMES = {role: tuple(names.split()) for role, names in _NAMES.items()}

_PASSAGES = ("passage", "sentence", "document", "text", "context")
_PAIR_NAMES = [("premise", "hypothesis"), *itertools.product(("question", "query"), _PASSAGES)]
# What pandas, R, databases and spreadsheets write where there is no value.
MISSING = frozenset({"NA", "N/A", "#N/A", "n/a", "<NA>", "NaN", "nan", "NULL", "null", "\\N"})

SHORTEST_UNNAMED_TEXT = 12
_NOT_PROSE = re.compile(r"\w+://\S+|[!-~]*\d[!-~]*|[\W\d]*")  # addresses, ids, numbers
# In `array(['a' 'b'], dtype=object)`: a string, a space that stands for a comma, and the wrapping.
_NUMPY_PARTS = re.compile(
    r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|((?<=[\w.\])}'"])\s+(?=[-\w'"\[{(.]))"""
    r"|,\s*(?:dtype|shape)=(?:\([^()]*\)|[^(),]*)|\b(?:array|list|np\.\w+)(?=\()"
)
_LONGEST_LABEL = 25


class ClassName(str):
    """A class or a tag that its file holds as a number, with a list of the names."""

    number: int


class PlacedCell(str):
    """One that may hold a shortened list, which is refused only if it is read as a list."""

    where: str


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()


def _is_column(value: object) -> bool:
    """Whether this is a column as pandas writes it: an object keyed by row numbers."""
    return isinstance(value, dict) and all(map(str.isdigit, value))


def by_rows(numbered: list[tuple[int, Row]]) -> list[tuple[int, Row]]:
    """Transposes a table that is one object of columns, which is pandas' default JSON."""
    columns = numbered[0][1] if len(numbered) == 1 else {}
    if not columns or not all(map(_is_column, columns.values())):
        return numbered
    keys = dict.fromkeys(key for values in columns.values() for key in values)
    rows = ({name: values.get(key) for name, values in columns.items()} for key in keys)
    return list(enumerate(rows, 1))


def _objects_in(value: object) -> list[Row]:
    items = value if isinstance(value, list) else [value]
    return [x for x in items if isinstance(x, dict) and not _is_column(x)]


def cell(row: Row, column: str) -> Any:
    """The value, or None. Case is ignored, and `a.b` reaches into nested objects."""
    if column in row:
        return row[column]
    for name, value in row.items():
        if _key(name) == _key(column):
            return value
        if _key(column).startswith(f"{_key(name)}.") and (inner := _objects_in(value)):
            found = [cell(one, column[len(name) + 1 :]) for one in inner]
            return found[0] if isinstance(value, dict) else found
    return None


def text_of(value: object) -> str:
    """A list of strings is a list of lines."""
    if isinstance(value, list | dict):
        items = value if isinstance(value, list) else value.values()
        return "\n".join(text_of(item) for item in items if isinstance(item, str | list))
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return "" if value is None or value != value else str(value)


def column_names(rows: Sequence[Row]) -> list[str]:
    names: dict[str, str] = {}
    for row in rows:
        for name, value in row.items():
            inner = column_names(_objects_in(value))
            for full in [f"{name}.{rest}" for rest in inner] or [name]:
                names.setdefault(_key(full), full)
    return list(names.values())


def plain_name(name: str) -> str:
    """`Sentence 1`, `sentence_1` and `sentence-1` are one name."""
    return re.sub(r"[\s_-]", "", _key(name))


def find_name(names: Iterable[str], usual: Sequence[str]) -> str | None:
    """The first of the `usual` names that is among `names`, as it is spelled there."""
    spelled = {plain_name(name): name for name in names}
    return next((spelled[x] for x in map(plain_name, usual) if x in spelled), None)


def field(record: object, *usual: str) -> Any:
    """The value under the first of the `usual` names, or None."""
    if not isinstance(record, dict):
        return None
    if usual[0] in record:
        return record[usual[0]]
    name = find_name(map(str, record), usual)
    return None if name is None else record.get(name)


def nested(value: Any) -> Any:
    """A CSV cell holds a list or an object as JSON, or as Python or NumPy prints it."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    with warnings.catch_warnings(action="ignore"):  # Python warns of odd escapes
        for parse in (json.loads, _printed):
            try:
                return parse(value)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value


def _printed(text: str) -> Any:
    found = ast.literal_eval(_NUMPY_PARTS.sub(lambda x: "," if x[2] else x[1] or "", text).strip())
    if isinstance(found, list) and found[3:-3] == [...]:
        what = f"{text.where}: the list" if isinstance(text, PlacedCell) else "The list"
        raise UserError(
            f"{what} {text[:60]!r} has lost its middle, as a long one does in `to_csv`. "
            "Save the table with `to_json` or `to_parquet`."
        )
    return found


def whole_number(value: object) -> int | None:
    """12 from 12, 12.0 and "12"."""
    match = re.fullmatch(r"(-?[0-9]{1,15})([.,]0*)?", str(value).strip())
    return int(match[1]) if match else None


def prose_lengths(rows: Sequence[Row]) -> dict[str, float]:
    """The mean length of each column that holds words."""
    lengths = {}
    for name in column_names(rows):
        texts = [text_of(cell(row, name)).strip() for row in rows]
        if content_of(texts) != SMILES:  # whose digits would make it look like an id
            texts = ["" if _NOT_PROSE.fullmatch(text[:200]) else text for text in texts]
        if mean := statistics.fmean(map(len, texts)):
            lengths[name] = mean
    return lengths


def mean_words(rows: Sequence[Row], column: str) -> float:
    """Of a column's cells. Two characters of a script without spaces count as a word."""
    texts = [text_of(cell(row, column))[:200] for row in rows]
    words = (x[a:b] for x in texts if not _NOT_PROSE.fullmatch(x) for a, b in split_words(x))
    return sum(min(len(word), 2) / 2 for word in words if word[0].isalpha()) / len(rows)


def find_column(table_name: str, names: Sequence[str], wanted: str, flag: str) -> str:
    """The column that a flag names, as the table spells it."""
    if found := (wanted if wanted in names else find_name(names, [wanted])):
        return found
    raise UserError(
        f"{table_name} has no column {wanted!r}. Set --{flag} to one of: {', '.join(names)}."
    )


def columns_by_role(names: Sequence[str], needed: Sequence[str], *optional: str) -> list[str]:
    """A column for each role, by its usual names. None at all, if a needed one is missing."""
    found = [find_name(names, NAMES[role]) for role in (*needed, *optional)]
    return [name for name in found if name] if all(found[: len(needed)]) else []


def has_columns(table: "Table", columns: Sequence[str]) -> bool:
    return bool(columns) and all(find_name(table.names, [name]) for name in columns)


def choose_label_columns(table: "Table", given: str, trained_on: Sequence[str] = ()) -> list[str]:
    """--label_column, or those that the model was `trained_on`, or the one that looks so."""
    if given or has_columns(table, trained_on):
        return table.find(given.split(",") if given else trained_on, "label_column")
    known = [name for name in table.names if _key(name) in NAMES["label"]]
    plain = [name for name in known if _key(name) in ("label", "labels")]
    if not known and not trained_on and len(table.names) > 1:
        known = [name for name in table.names if _holds_labels(table.head, name)]
    if len(plain or known) == 1:
        return plain or known
    raise UserError(
        f"{table.name}: it is not clear which column holds the labels. Set --label_column "
        f"to one of: {', '.join(table.names)}. With no labels, `finetune` takes --task=embedding."
    )


def _holds_labels(rows: Sequence[Row], column: str) -> bool:
    """Short values that repeat, or measurements. Ids and texts are neither."""
    values = [x for row in rows if (x := text_of(cell(row, column)).strip())]
    if sum(bool(re.fullmatch(r"-?\d+\.\d+", x)) for x in values) > 0.5 * len(rows):
        return True
    return 0 < 2 * len(set(values)) <= len(values) and max(map(len, values)) <= _LONGEST_LABEL


def choose_corpus_columns(table: "Table", besides: Sequence[str] = ()) -> list[str]:
    """--text_column, or the one column that is clearly the text."""
    if given := table.config.text_column:
        is_one = has_columns(table, [given])  # though its name has a comma
        return table.find([given] if is_one else given.split(","), "text_column")

    lengths = {k: v for k, v in prose_lengths(table.head).items() if k not in besides}
    ranked = sorted(lengths, key=lambda name: -lengths[name])
    named = [name for name in ranked if _key(name).rpartition(".")[2] in NAMES["text"]]
    # Without a known name, only something longer than a label passes for the text.
    is_alone = len(table.head[0].keys() - set(besides)) == 1
    unnamed = [name for name in ranked if lengths[name] >= SHORTEST_UNNAMED_TEXT or is_alone]
    for candidates, rivals in [(named, named[1:]), (unnamed, ranked[1:])]:
        if not candidates or 2 * lengths[candidates[0]] < lengths[ranked[0]]:
            continue
        length = lengths[candidates[0]]
        # The text must be twice as long as a short rival, and 8 times as long as other prose.
        if all(length >= (2 if lengths[rival] < 25 else 8) * lengths[rival] for rival in rivals):
            return candidates[:1]
    others = ", ".join(name for name in table.names if name not in besides)
    raise UserError(
        f"{table.name}: it is not clear which column holds the text. Name one or more with "
        f"--text_column; the columns are: {others}."
    )


def choose_text_columns(
    table: "Table", labels: list[str], trained_on: Sequence[str] = ()
) -> list[str]:
    """One column, or the two of a pair. Columns named as those `trained_on` are taken first."""
    if trained_on and not table.config.text_column:
        if all(map(str.isdecimal, trained_on)):
            if columns := _numbered_text_columns(table, trained_on):
                _announce(table, columns)
                return columns
        elif has_columns(table, trained_on):
            return table.find(trained_on, "text_column")
    columns = _guess_text_columns(table, labels)
    if trained_on and len(columns) != len(trained_on):
        raise UserError(
            f"The model reads {' and '.join(trained_on)}. Name as many columns of "
            f"{table.name} with --text_column."
        )
    if not trained_on and not table.config.text_column:
        _ask_about_other_texts(table, columns, labels)
    if not labels and (len(table.names) > 1 or _key(columns[0]) not in (*NAMES["text"], "1")):
        _announce(table, columns)
    return columns


def _ask_about_other_texts(table: "Table", columns: list[str], labels: list[str]) -> None:
    for name in table.names:
        fewest = 2 if name.isdecimal() else 3  # without a header, nothing marks a short query
        is_beside = name.rpartition(".")[0] == columns[0].rpartition(".")[0]
        if is_beside and name not in columns + labels and mean_words(table.head, name) >= fewest:
            is_half_of_a_pair = find_name([name], NAMES["anchor"] + NAMES["positive"])
            # A new model learns from what it is given, but a trained one may need the pair.
            if table.flag == "train_file" and _key(columns[0]) == "text" and not is_half_of_a_pair:
                log.info("The column %r is not read. --text_column can add it.", name)
                continue
            pair = [x for x in table.names if x in (name, columns[0])]
            raise UserError(
                f"{table.name}: the columns {pair[0]!r} and {pair[1]!r} both hold text. Say what "
                f"the model reads, as in --text_column={','.join(columns)} or "
                f"--text_column={','.join(pair)}."
            )


def _announce(table: "Table", columns: list[str]) -> None:
    first = next(filter(None, (text_of(cell(row, columns[0])) for row in table.head)), "")
    names = [f"column {x}" if x.isdecimal() else f"the column headed {x!r}" for x in columns]
    log.info(
        "The text is in %s, which begins %r. --text_column chooses another.",
        " and ".join(names), first[:40],
    )  # fmt: skip


def _numbered_text_columns(table: "Table", trained_on: Sequence[str]) -> list[str]:
    """A column's number says little about another file, which may have ids or lack the labels.

    So it is kept only where it holds text here too. Returns nothing if it takes a fresh guess.
    """
    lengths = prose_lengths(table.head)
    longest = sorted(lengths, key=lambda name: -lengths[name])[: len(trained_on)]
    prose = [name for name in lengths if lengths[name] >= SHORTEST_UNNAMED_TEXT]
    if set(longest) == set(trained_on):
        return list(trained_on)
    if set(trained_on) <= set(prose):
        log.warning(
            "%s: the model was trained on column %s, which is used, but column %s has longer "
            "text. If that is the one, name it with --text_column.",
            table.name, " and ".join(trained_on),
            next(name for name in longest if name not in trained_on),
        )  # fmt: skip
        return list(trained_on)
    if len(prose) == len(trained_on) == 2:
        return prose if int(trained_on[0]) < int(trained_on[1]) else prose[::-1]
    return []


def _guess_text_columns(table: "Table", labels: list[str]) -> list[str]:
    if not table.config.text_column:
        lengths = {k: v for k, v in prose_lengths(table.head).items() if k not in labels}
        names = {name.lower(): name for name in sorted(lengths, key=lambda x: -lengths[x])}
        longest = next(iter(names), "")
        stem = re.sub(r"[12]$|(?<=[_ ])[ab]$", "", longest)
        for pair in [(f"{stem}1", f"{stem}2"), (f"{stem}a", f"{stem}b"), *_PAIR_NAMES]:
            if longest in pair and names.keys() >= set(pair):
                return [names[name] for name in pair]
        if labels and len(others := [x for x in table.names if x not in labels]) == 1:
            return others  # even if it has no words, as SMILES has none
    columns = choose_corpus_columns(table, labels)
    if both := [name for name in columns if name in labels and table.config.text_column]:
        raise UserError(
            f"{table.name}: the column {both[0]!r} holds the labels, so the model cannot "
            "read it as text too. Take it out of --text_column, or name another --label_column."
        )
    if len(columns) > 2:
        raise UserError("--text_column takes one column, or the two of a pair.")
    return columns


def label_cell(row: Row, column: str) -> Any:
    """None if annotators have skipped or rejected the row, or have not agreed on it."""
    if "_task_hash" in row and row.get("answer") in ("reject", "ignore"):  # Prodigy
        return None
    if column.startswith("annotations.result."):  # Label Studio
        done = [x for x in _objects_in(row.get("annotations")) if not x.get("was_cancelled")]
        given = [
            [x for value in cell(one, column.partition(".")[2]) or [] for x in as_list(value)]
            for one in [x for x in done if x.get("ground_truth")] or done
        ]
        answers = {tuple(sorted(map(str, x))) for x in given if x}
        return list(answers.pop()) if len(answers) == 1 else None
    value = cell(row, column)
    if "Comments" in row and value == []:  # doccano
        return None
    return field(nested(value), "choices") or value  # as in Label Studio's short exports


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def single_labels(table: "Table", label_column: str) -> list[str]:
    """Of the first rows, if each has one. Then its texts are labelled, whatever else it holds."""
    labels = [nested(field(row, label_column or "label")) for row in table.peek]
    return list(map(str, labels)) if all(isinstance(x, str | int | float) for x in labels) else []
