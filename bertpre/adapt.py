"""Fits a trained model to a new run: fewer layers, more or other tokens, a length, a head.

It also says before training how well that model suits the budget and the text.
"""

import dataclasses
import itertools
import json
import logging
import math
import re
from collections.abc import Collection, Sequence

import numpy as np
import tokenizers
from sentencepiece import sentencepiece_model_pb2 as schema

from bertpre.config import Budget, VocabConfig
from bertpre.config.hardware import Hardware, Workload
from bertpre.models.architecture import Architecture, Shapes, Weights
from bertpre.models.bert_init import classic_weights
from bertpre.pretrained import LAST_LAYER, PretrainedModel
from bertpre.progress import without_notices
from bertpre.read.tables import some_of
from bertpre.read.text import UNSPACED, clean
from bertpre.run.checkpoints import TaskSpec
from bertpre.run.metrics import counted, duration
from bertpre.vocab import SPACE, Tokenizer
from bertpre.vocab.spiece import SMALLEST_SIZE, SentencePieceTokenizer, train_vocabulary

log = logging.getLogger(__name__)


SAMPLED_TEXTS = 500
_FEWEST_STEPS, _MANY_MINUTES = 200, 120
# Of UTF-8, which compares across scripts. A vocabulary made for the text gives about 4.
_FEWEST_BYTES_PER_TOKEN, _MOST_UNKNOWN = 2.5, 0.02
_BETTER_SPLIT = 1.25  # times as many tokens
_USUAL_VOCABULARY, _LARGE_VOCABULARY = 16384, 100_000
# Other terms must not match inside longer words. Korean ones have particles attached.
_JOINS_ON = re.compile(f"[가-힣{UNSPACED}]")
# A token from inside a word is spelled after one of these letters, or the old tokenizer would take
# it for a word's start. They are of several scripts, so that one of them does not merge with it.
_ANCHORS = "qжωx7"


def cut(model: PretrainedModel, count: int, spreads: bool) -> PretrainedModel:
    """Keeps `count` layers: the first ones or, with `spreads`, some from the whole stack."""
    total, prefix = model.architecture.num_hidden_layers, model.architecture.layer_prefix
    if count == total:
        return model
    kept = model.architecture.spread_layers(count) if spreads else list(range(count))
    log.info("Keeping layers %s of the %d in %s.", ", ".join(map(str, kept)), total, model.name)
    weights: Weights = {}
    for name, array in model.weights.items():
        if not (match := re.fullmatch(rf"{re.escape(prefix)}(\d+)\.(.+)", name)):
            weights[name] = array
        elif int(match[1]) in kept:
            weights[f"{prefix}{kept.index(int(match[1]))}.{match[2]}"] = array
    shallow = dataclasses.replace(model.architecture, num_hidden_layers=count)
    return dataclasses.replace(model, architecture=shallow, read_weights=weights.copy)


def continued_weights(
    start: PretrainedModel,
    model: Architecture,
    shapes: Shapes,
    tokenizer: Tokenizer,
    seed: int,
    unread: Collection[str] = (),
    head: Weights | None = None,
) -> Weights:
    """What `start` has, fitted to the model's tables, and a task's `head`. The rest is new.

    `unread` are weights that the model holds only for transformers' sake.
    """
    own = model.encoder_shapes() | model.pooler_shapes() | model.pretraining_shapes()
    kept = {name: start.weights[name] for name in shapes if name in own and name in start.weights}
    _fit_tables(kept, start, model, tokenizer)
    kept |= head or {}
    missing = start.missing(kept, shapes)
    if named := [name for name in missing if name not in unread and name not in start.weights]:
        log.info("Not in %s, so freshly initialised: %s", start.name, start.layers_of(named))
    fresh = {name: shapes[name] for name in missing}
    return kept | classic_weights(fresh, model.initializer_range, seed)


def fitting_head(
    start: PretrainedModel,
    theirs: TaskSpec | None,
    ours: TaskSpec,
    names: Collection[str],
    target_scale: tuple[float, float],
) -> Weights:
    """The weights of these `names` with which our task predicts as `start` does in its own.

    It is empty, and says so, where the trained head does not fit.
    """
    if not theirs or theirs.task == "embedding":  # which has no weights of its own
        return {}
    rows = _label_rows(theirs, ours, is_published=not start.task)
    if rows is None or theirs.head != ours.head or not start.weights.keys() >= set(names):
        trained, wanted = (
            f"{x.task} with a {x.head} head" + f" ({some_of(x.labels)})" * bool(x.labels)
            for x in (theirs, ours)
        )
        log.warning(
            "The trained head of %s is replaced: it is for %s, and this run is for %s.",
            start.name, trained, wanted,
        )  # fmt: skip
        return {}
    log.info("Training goes on from the trained head of %s.", start.name)
    head, (mean, deviation) = {name: start.weights[name] for name in names}, target_scale
    for name in filter(LAST_LAYER.fullmatch, names):  # it has any temperature in it already
        own = np.stack([sign * head[name][index] for index, sign in rows])
        head[name] = ((own - mean * name.endswith("bias")) / deviation).astype(np.float32)
    return head


def _label_rows(
    theirs: TaskSpec, ours: TaskSpec, is_published: bool
) -> list[tuple[int, float]] | None:
    """For each of our labels, their output and its factor. None unless they have them all."""
    if theirs.task == ours.task == "regression":
        return [(0, 1.0)]
    is_yes_or_no = (ours.task, ours.labels) == ("classification", ["0", "1"])
    if is_published and theirs.task == "regression" and is_yes_or_no:
        return [(0, -0.5), (0, 0.5)]  # the softmax of these is the sigmoid of a reranker's score
    numbers = [str(index) for index in range(len(theirs.labels))]
    for known, wanted in [
        (theirs.labels, ours.labels),
        ([x.casefold() for x in theirs.labels], [x.casefold() for x in ours.labels]),
        (numbers if is_published and len(numbers) == len(ours.labels) else [], ours.labels),
    ]:
        index_of = {label: index for index, label in enumerate(known)}
        if theirs.task == ours.task and len(index_of.keys() & set(wanted)) == len(wanted):
            return [(index_of[label], 1.0) for label in wanted]
    return None


def _fit_tables(
    weights: Weights, start: PretrainedModel, model: Architecture, tokenizer: Tokenizer
) -> None:
    known = len(start.tokenizer)
    kept = known if extends(tokenizer, start.tokenizer) else 0
    if kept and start.architecture.vocab_size > known:
        log.info(
            "Leaving out %d embeddings that no token uses.", start.architecture.vocab_size - known
        )
    spelled = [
        ids or [start.tokenizer.special.unk] for ids in spellings(start.tokenizer, tokenizer)[kept:]
    ]
    for name in weights.keys() & {model.token_table, model.output_bias}:
        added = [weights[name][ids].mean(axis=0, keepdims=True) for ids in spelled]
        weights[name] = np.concatenate([weights[name][:kept], *added])
    rows, name = model.max_position_embeddings, model.position_table or ""
    if (table := weights.get(name)) is not None and len(table) != rows:
        log.info("Resizing the position table from %d rows to %d.", len(table), rows)
        # Copies keep what the model knows of near neighbours (Beltagy et al. 2020).
        weights[name] = np.resize(table[: start.max_length], (rows, table.shape[1]))


def warn_if_too_large(
    name: str, step: Workload, budget: Budget, steps_in_epoch: float, hardware: Hardware
) -> None:
    """Too large means few steps in the minutes given, hours of training, or a minute a step."""
    model, speed = step.model, hardware.steps_per_minute(step)
    wanted = budget.last_step(steps_in_epoch)
    possible = hardware.training_minutes(budget.minutes, step) * speed
    if possible < min(wanted, _FEWEST_STEPS, 3 * steps_in_epoch):
        problem = (
            f"is large for --max_minutes={budget.minutes:g}, which allows about "
            f"{counted(math.ceil(possible), 'step')} here "
            f"({counted(possible / steps_in_epoch, 'epoch')})"
        )
        fixes = ["give it more minutes"]
    elif math.isinf(budget.minutes) and wanted / speed > _MANY_MINUTES:
        problem = f"needs about {wanted / speed / 60:,.0f} hours here for {wanted:,.0f} steps"
        fixes = ["set --max_minutes"]
    elif speed < 1:
        problem = (
            f"needs about {duration(60 / speed)} here for each step of "
            f"{counted(step.batch_size, 'sequence')}"
        )
        fixes = ["give a smaller --train_batch_size"]
    else:
        return
    if model.num_hidden_layers > 4:
        fewer = max(3, model.num_hidden_layers // 3)
        fixes.append(f"keep fewer layers with --num_hidden_layers={fewer}")
    if model.vocab_size > _LARGE_VOCABULARY:
        fixes.append(
            f"shrink its token table with `bertpre pretrain --vocab_size={_USUAL_VOCABULARY}`"
        )
    log.warning(
        "%s %s. You can %s, or start from a smaller model.", name, problem, ", ".join(fixes)
    )


def warn_if_split_badly(
    start: PretrainedModel, texts: Sequence[str], is_finetuning: bool = False
) -> None:
    ids = start.tokenizer.encode_texts(texts).ids
    if not len(ids):
        return
    bytes_per_token = sum(len(text.encode(errors="replace")) + 1 for text in texts) / len(ids)
    if (unknown := (ids == start.tokenizer.special.unk).mean()) > _MOST_UNKNOWN:
        problem = f"{unknown:.0%} of the tokens are unknown to it"
        fix = "Start from a model that knows this language, such as a multilingual one."
    elif bytes_per_token < _FEWEST_BYTES_PER_TOKEN and _has_better_split(start.tokenizer, texts):
        problem = (
            f"{_tokens_per_word(start.tokenizer, texts):.1f} tokens a word and "
            f"{bytes_per_token:.1f} bytes a token"
        )
        flags = f"--vocab_size={_USUAL_VOCABULARY}"
        if is_finetuning:
            flags = f"`bertpre pretrain --init_checkpoint={start.name} {flags}` first"
        fix = f"Learn a vocabulary for it with {flags}, or start from a model of this language."
    else:
        return
    log.warning("%s splits this text badly: %s. %s", start.name, problem, fix)


def _has_better_split(tokenizer: Tokenizer, texts: Sequence[str]) -> bool:
    """Whether a vocabulary that is learned from half of the texts splits the others far better.

    Some texts, such as chemical formulas, have short tokens in any vocabulary.
    """
    texts = [line for text in texts if (line := clean(text)[0][:1000])]
    if len(texts) < 2:
        return False
    size = min(max(len(tokenizer), SMALLEST_SIZE), _USUAL_VOCABULARY)
    with without_notices():
        model = train_vocabulary(texts[::2], VocabConfig(vocab_size=size), seed=0)
    learned = SentencePieceTokenizer(model, lower_case=False)
    now, possible = (len(x.encode_texts(texts[1::2]).ids) for x in (tokenizer, learned))
    return now > _BETTER_SPLIT * possible


def announce_change(
    start: PretrainedModel, model: Architecture, tokenizer: Tokenizer, texts: Sequence[str]
) -> None:
    """What a cut or a new vocabulary changes. The speed is that of the layers' arithmetic."""
    before, after = (_tokens_per_word(x, texts) for x in (start.tokenizer, tokenizer))
    speedup = before * start.architecture.num_hidden_layers / (after * model.num_hidden_layers)
    old = start.architecture
    log.info(
        "From %s to this model: %d to %d layers, %s to %s tokens in the vocabulary, %s to %s "
        "parameters in the encoder, and %.2f to %.2f tokens a word. It should read this text "
        "about %.1f times as fast.",
        start.name, old.num_hidden_layers, model.num_hidden_layers, f"{len(start.tokenizer):,}",
        f"{len(tokenizer):,}", f"{old.encoder_parameters:,}", f"{model.encoder_parameters:,}",
        before, after, speedup,
    )  # fmt: skip


def _tokens_per_word(tokenizer: Tokenizer, texts: Sequence[str]) -> float:
    words = sum(len(text.split()) for text in texts)
    return max(1, len(tokenizer.encode_texts(texts).ids)) / max(1, words)


def add_terms(tokenizer: Tokenizer, terms: Sequence[str]) -> Tokenizer:
    distinct = list(dict.fromkeys(terms))
    new = [term for term in distinct if not _is_one_piece(tokenizer, term)]
    if isinstance(tokenizer, SentencePieceTokenizer):
        extended: Tokenizer = _with_pieces(tokenizer, new)
    else:
        engine = tokenizers.Tokenizer.from_str(_without_gaps(tokenizer))
        lstrip = tokenizer.is_byte_level  # or the space before a term would be a token too
        engine.add_tokens(
            [
                tokenizers.AddedToken(x, single_word=not _JOINS_ON.search(x), lstrip=lstrip)
                for x in new
            ]
        )
        extended = Tokenizer(engine.to_str(), [tokenizer.tokens[i] for i in tokenizer.special])
    log.info("Added %d terms; %d were single tokens already.", len(new), len(distinct) - len(new))
    if split := [term for term in new if not _is_one_piece(extended, term)]:
        log.warning("%d terms still take several tokens, such as %r.", len(split), split[0])
    return extended


def _without_gaps(tokenizer: Tokenizer) -> str:
    """tokenizer.json with a reserved token for each id that has none.

    A line that repeats in vocab.txt leaves such a gap. tokenizers numbers new tokens from the
    count of the old ones, so the first would take the id of the last word.
    """
    spec = json.loads(tokenizer.spec)
    vocab = spec["model"]["vocab"]
    if isinstance(vocab, dict):  # a unigram model has a list, which has no gaps
        taken = set(vocab.values())
        names = (name for n in itertools.count() if (name := f"[unused{n}]") not in vocab)
        for gap in sorted(set(range(max(taken))) - taken):
            vocab[next(names)] = gap
    return json.dumps(spec)


def _is_one_piece(tokenizer: Tokenizer, term: str) -> bool:
    ids = tokenizer.encode_corpus([f" {term}"]).ids
    return len(ids) == 1 and ids[0] != tokenizer.special.unk


def _with_pieces(tokenizer: SentencePieceTokenizer, terms: list[str]) -> SentencePieceTokenizer:
    """Real pieces, so that SentencePiece and tokenizer.json go on agreeing."""
    proto = schema.ModelProto.FromString(tokenizer.model)
    scores = {piece.piece: piece.score for piece in proto.pieces}
    lowest = min(scores.values())

    def add(piece: str, score: float) -> None:
        if piece not in scores:
            scores[piece] = proto.pieces.add(piece=piece, score=score).score

    for term in terms:
        whole = tokenizer.normalize(f" {term}").replace(" ", SPACE)
        for character in whole:  # one that was spelled in bytes could join nothing
            add(character, lowest)
        if proto.trainer_spec.model_type == schema.TrainerSpec.UNIGRAM:
            add(whole, lowest / 2)  # as likely as a common word, which beats two pieces or more
            continue
        # BPE reaches a piece only by merging two others, so each step is a piece too.
        so_far = SentencePieceTokenizer(proto.SerializeToString(), tokenizer.lower_case)
        parts = [so_far.tokens[i] for i in so_far.encode_corpus([f" {term}"]).ids]
        for count in range(2, len(parts) + 1):
            add("".join(parts[:count]), lowest := lowest - 1)
    return SentencePieceTokenizer(proto.SerializeToString(), tokenizer.lower_case)


def extends(new: Tokenizer, old: Tokenizer) -> bool:
    """Whether every old id keeps its token. An id that had none may have gained one."""
    pairs = zip(old.tokens, new.tokens, strict=False)
    return len(new) >= len(old) and all(before in ("", after) for before, after in pairs)


def spellings(old: Tokenizer, new: Tokenizer) -> list[list[int]]:
    """For each new id, the old ids that spell it. There may be none: WordPiece has no space."""
    if extends(new, old):
        space = " " * old.is_byte_level  # which an added term takes in
        terms = [space + piece.replace(SPACE, " ") for piece in new.tokens[len(old) :]]
        added = [old.encode_corpus([x]).ids.tolist() or [old.special.unk] for x in terms]
        return [[index] for index in range(len(old))] + added
    texts = [token.replace(SPACE, " ") for token in new.tokens]
    is_text = new.is_ordinary.copy()
    for index in np.flatnonzero(new.is_byte).tolist():  # as `<0x41>`; past ASCII, no character
        byte = int(new.tokens[index][3:5], 16)
        texts[index], is_text[index] = chr(byte), byte < 0x80
    found = _encode(old, texts)
    inner = [at for at in np.flatnonzero(is_text).tolist() if not texts[at].startswith(" ")]
    for anchor in _ANCHORS:
        (first,) = _encode(old, [f" {anchor}"])
        rows, left = _encode(old, [f" {anchor}{texts[index]}" for index in inner]), []
        for index, ids in zip(inner, rows, strict=True):
            if ids[: len(first)] == first and old.special.unk not in ids:
                found[index] = ids[len(first) :]
            else:
                left.append(index)
        inner = left
    for index in np.flatnonzero(~is_text).tolist():
        found[index] = [old.special.unk]
    for index, old_index in zip(new.special, old.special, strict=True):
        found[index] = [old_index]
    return found


def _encode(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    return [row.tolist() for row in tokenizer.encode_corpus(texts).rows()]
