"""A token store in words: what it holds, and what looks wrong."""

from bertpre.corpus.summary import describe
from bertpre.dataset.store import Store
from bertpre.vocab.tokenizer import Tokenizer


def describe_store(store: Store) -> list[str]:
    train, heldout, pieces = len(store.train.tokens), len(store.heldout.tokens), len(store.counts)
    dropped = store.record.get("heldout_dropped", {})
    return [
        *describe(store.record["corpus"]),
        f"{train:,} tokens to train on, {heldout:,} held out, {pieces:,} pieces",
        *(f"  left out of --eval_file: {reason}: {count:,}" for reason, count in dropped.items()),
    ]


def store_warnings(store: Store, tokenizer: Tokenizer) -> list[str]:
    warnings = list(store.record["corpus"]["warnings"])
    if not len(store.heldout.tokens):
        warnings.append(
            "The text is too short to hold any out, so the held-out figures are measured on the "
            "training text. Add text, or name an --eval_file."
        )
    elif store.record["heldout_by"] == "end":
        warnings.append("No whole document could be spared, so the end of the text is held out.")
    elif store.record["heldout_by"] == "document" and len(store.heldout.tokens) > 0.2 * len(
        store.train.tokens
    ):
        warnings.append(
            "The documents are few, so much text is held out. Name a small --eval_file."
        )
    shares = store.counts / store.counts.sum()
    if (unknown := shares[tokenizer.special.unk]) > 0.005:
        warnings.append(f"{unknown:.1%} of the tokens are unknown to the vocabulary. Use another.")
    if (in_bytes := shares[tokenizer.is_byte].sum()) > 0.15:
        warnings.append(
            f"{in_bytes:.0%} of the tokens are single bytes. A larger vocabulary, or one made for "
            "this language, would learn faster."
        )
    return warnings
