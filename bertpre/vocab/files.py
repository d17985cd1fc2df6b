"""A tokenizer's files, in a run's vocab/ and in model folders, ours or published."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers.implementations import BertWordPieceTokenizer, ByteLevelBPETokenizer

from bertpre import migrate, storage
from bertpre.errors import UserError
from bertpre.vocab import SpecialIds, Tokenizer, cleaning_steps, new_engine
from bertpre.vocab.spiece import SentencePieceTokenizer

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
TOKENIZER_JSON, _CONFIG = "tokenizer.json", "tokenizer_config.json"
_SPIECE, _WORDS = "spiece.model", "vocab.txt"
_ADDED, _BPE_TOKENS, _BPE_MERGES = "added_tokens.json", "vocab.json", "merges.txt"
TOKENIZER_FILES = (_SPIECE, TOKENIZER_JSON, _CONFIG, _WORDS, _ADDED, _BPE_TOKENS, _BPE_MERGES)
# In `SpecialIds`' order. A published tokenizer_config.json often leaves them to the class.
_BERT_SPECIALS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
_ROBERTA_SPECIALS = ("<pad>", "<unk>", "<s>", "</s>", "<mask>")
_HARD_CASES = [
    "ㅋㅋ 10² ① möchte ΟΔΟΣ 😀",
    "\ufeff\x1b[1mtwo  spaces\tand a tab ",
    "\u1112\u1161\u11ab 梅雨。雨季",
]
_MOST_DIFFERING = 0.02


def write_tokenizer(
    folder: Path, tokenizer: Tokenizer, max_length: int | None = None, has_segments: bool = True
) -> None:
    """With `max_length`, it is an export."""
    config: dict[str, Any] = {
        # BertTokenizer would mean WordPiece, and without the names there are no segment ids.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "token_type_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        **{f"{role}_token": tokenizer.tokens[i] for role, i in tokenizer.special._asdict().items()},
    }
    if not has_segments:
        config["model_input_names"].remove("token_type_ids")
    if tokenizer.is_byte_level:  # or transformers would turn it off
        config["add_prefix_space"] = tokenizer.adds_prefix_space
    if max_length and tokenizer.specials_are_text:
        config["split_special_tokens"] = True
    if max_length:
        config["model_max_length"] = max_length
    (folder / _CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    spec = tokenizer.exported_spec() if max_length else tokenizer.spec
    (folder / TOKENIZER_JSON).write_text(spec, "utf-8")
    if isinstance(tokenizer, SentencePieceTokenizer):
        (folder / _SPIECE).write_bytes(tokenizer.model)


def read_tokenizer_config(folder: Path) -> dict[str, Any]:
    path = folder / _CONFIG
    return storage.read_json(path, "Restore it.") if path.exists() else {}


def _byte_level_engine(folder: Path) -> Any:
    """RoBERTa's, whose mask takes the space before it."""
    try:
        engine = ByteLevelBPETokenizer(str(folder / _BPE_TOKENS), str(folder / _BPE_MERGES))
        sep, cls = ((token, engine.get_vocab()[token]) for token in ("</s>", "<s>"))
        engine.post_processor = tokenizers.processors.RobertaProcessing(sep, cls, True, False)
    except Exception as error:  # tokenizers raises nothing narrower
        raise UserError(
            f"{folder}: {_BPE_TOKENS} and {_BPE_MERGES} are not RoBERTa's ({error}). Restore them."
        ) from None
    engine.add_special_tokens(
        [tokenizers.AddedToken(x, lstrip=x == "<mask>") for x in _ROBERTA_SPECIALS]
    )
    return engine


def _spec_with_added_tokens(engine: Any, folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    """From the files of transformers' slow tokenizers, which list added tokens apart."""
    added = {x["content"]: int(i) for i, x in config.get("added_tokens_decoder", {}).items()}
    if (folder / _ADDED).exists():
        added |= storage.read_json(folder / _ADDED, "Restore it.")
    for token in sorted(added, key=added.__getitem__):
        if engine.token_to_id(token) is None:
            engine.add_tokens([token])
        if engine.token_to_id(token) != added[token]:
            raise UserError(
                f"{folder}: the added token {token!r} does not follow on from the vocabulary. "
                "Load the tokenizer in transformers, and save it again."
            )
    return dict(json.loads(engine.to_str()))


def _special_tokens(spec: dict[str, Any], config: dict[str, Any]) -> list[str]:
    added = {token["content"] for token in spec.get("added_tokens", [])}
    usual = _ROBERTA_SPECIALS if "<s>" in added and "[CLS]" not in added else _BERT_SPECIALS
    roles = zip(SpecialIds._fields, usual, strict=True)
    names = [config.get(f"{role}_token") or name for role, name in roles]
    return [name["content"] if isinstance(name, dict) else name for name in names]


def read_tokenizer(folder: Path, lower_case: bool = False) -> Tokenizer:
    """With `lower_case`, it lowers a text first, as sentence-transformers makes it do."""
    config = read_tokenizer_config(folder)
    if config.get("tokenizer_class", "").startswith("BertJapanese"):
        raise UserError(f"{folder} needs an outside word splitter, which bertpre does not run.")
    if (folder / TOKENIZER_JSON).exists():
        spec = storage.read_json(folder / TOKENIZER_JSON, "Restore it.")
    elif (folder / _WORDS).exists():
        spec = _spec_with_added_tokens(BertWordPieceTokenizer(str(folder / _WORDS)), folder, config)
    elif (folder / _BPE_TOKENS).exists():
        spec = _spec_with_added_tokens(_byte_level_engine(folder), folder, config)
    else:
        raise UserError(
            f"{folder} has no {TOKENIZER_JSON}, {_WORDS} or {_BPE_TOKENS}. Load the tokenizer in "
            "transformers, and save it beside the model."
        )
    stated = dict(spec)
    first, *own = (spec.get("normalizer") or {}).get("normalizers") or [None]
    if cleans := first in (cleaning_steps(False), cleaning_steps(True)):  # Python does that faster
        spec["normalizer"] = own[0] if own else None
    normalizer = spec.get("normalizer") or {}
    if normalizer.get("type") == "BertNormalizer":  # in transformers, the config has the last word
        for ours, theirs in [
            ("lowercase", "do_lower_case"),
            ("strip_accents", "strip_accents"),
            ("handle_chinese_chars", "tokenize_chinese_chars"),
        ]:
            normalizer[ours] = config.get(theirs, normalizer[ours])
    if lowers := lower_case and '{"type": "Lowercase"}' not in json.dumps(normalizer):
        steps = [{"type": "Lowercase"}, *([normalizer] if normalizer else [])]
        spec["normalizer"] = {"type": "Sequence", "normalizers": steps}
    splitter = spec.get("pre_tokenizer") or {}
    if splitter.get("type") == "ByteLevel" and "add_prefix_space" in config:
        splitter["add_prefix_space"] = bool(config["add_prefix_space"])
    tokenizer: Tokenizer | None = None
    try:
        if (folder / _SPIECE).exists() and not lowers:
            lower_case = {"type": "Lowercase"} in normalizer.get("normalizers", [])
            faster = SentencePieceTokenizer((folder / _SPIECE).read_bytes(), lower_case)
            same = json.loads(faster.exported_spec() if cleans else faster.spec) == stated
            tokenizer = faster if same else None
        if not tokenizer:
            special = _special_tokens(spec, config)
            tokenizer = Tokenizer(json.dumps(spec, ensure_ascii=False), special)
            tokenizer.cleans = cleans
    except Exception as error:  # tokenizers raises nothing narrower
        raise UserError(f"{folder} has no usable tokenizer ({error}). Restore its files.") from None
    tokenizer.specials_are_text = bool(config.get("split_special_tokens"))
    tokenizer.keeps_white_space &= not cleans
    if (folder / storage.RECORD).exists():  # a run's, which goes on as it began
        tokenizer.keeps_white_space &= _read_record(folder)["keeps_white_space"]
    return tokenizer


def check_same_ids(tokenizer: Tokenizer, spec: str, texts: Sequence[str]) -> None:
    """Checks that the tokenizer.json in `spec` gives the ids that the model is trained on.

    The same ids in another order are no fault: unigram breaks exact ties either way.
    """
    engine, texts = new_engine(spec, tokenizer.specials_are_text), [*_HARD_CASES, *texts]
    differing = [
        text
        for text in texts
        if sorted(engine.encode(text, add_special_tokens=False).ids)
        != sorted(tokenizer.encode_texts([text]).ids.tolist())
    ]
    if not differing:
        return
    message = (
        f"Hugging Face's tokenizer gives other ids than SentencePiece on {len(differing)} of "
        f"{len(texts)} texts, such as {differing[0][:60]!r}."
    )
    if len(differing) > max(len(_HARD_CASES), _MOST_DIFFERING * len(texts)):
        raise UserError(f"{message} Let bertpre train the vocabulary, without --vocab_file.")
    log.warning("%s", message)


def save_vocabulary(folder: Path, tokenizer: Tokenizer, made_from: dict[str, Any]) -> None:
    """A run's vocab/, with the hash of each file."""
    with storage.new_folder(folder) as building:
        write_tokenizer(building, tokenizer)
        facts = {"pieces": len(tokenizer), "keeps_white_space": tokenizer.keeps_white_space}
        storage.seal(building, FORMAT_VERSION, facts | {"made_from": made_from})


def _read_record(folder: Path) -> dict[str, Any]:
    fix = "Run `bertpre vocab` first; to bring your own vocabulary, give it --vocab_file."
    return storage.read_record(folder / storage.RECORD, FORMAT_VERSION, fix, migrate.vocabulary)


def read_vocabulary_record(folder: Path) -> dict[str, Any]:
    """Refuses files that are not those that the record, and so the later stages, were made with."""
    record = _read_record(folder)
    if changed := storage.first_changed(folder, record["files"]):
        raise UserError(
            f"{changed} is not the vocabulary that this run's token store and checkpoints are made "
            "with. Put the original back, or start a new --output_dir with --vocab_file."
        )
    return record


def vocabulary_settings(folder: Path) -> dict[str, Any]:
    """Those that a pretraining run's vocabulary was made with."""
    return read_vocabulary_record(folder)["made_from"]["settings"]


def vocabulary_hash(folder: Path) -> str:
    """What later stages record, to tell this vocabulary from any other."""
    return str(read_vocabulary_record(folder)["files"][TOKENIZER_JSON])
