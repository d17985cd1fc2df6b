import pytest
import tokenizers

from bertpre.config import VocabConfig
from bertpre.vocab import Tokenizer
from bertpre.vocab.spiece import SentencePieceTokenizer, train_vocabulary
from tests.helpers import ENGLISH, KOREAN

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
PUBLISHED = {
    "wordpiece": tokenizers.BertWordPieceTokenizer,
    "byte level": tokenizers.ByteLevelBPETokenizer,
    "metaspace": tokenizers.SentencePieceBPETokenizer,
}


@pytest.fixture(scope="session", params=["unigram", "bpe", *PUBLISHED])
def any_tokenizer(request):
    """Ours, and each kind that published models have."""
    lines = (ENGLISH + KOREAN).splitlines()
    if request.param not in PUBLISHED:
        config = VocabConfig(vocab_size=900, vocab_type=request.param)
        return SentencePieceTokenizer(train_vocabulary(lines, config, 1), False)
    engine = PUBLISHED[request.param](
        **{"unk_token": "[UNK]"} if request.param == "metaspace" else {}
    )
    engine.train_from_iterator(lines, 700, special_tokens=SPECIAL, show_progress=False)
    if request.param == "byte level":  # as ModernBERT has them
        engine.normalizer = tokenizers.normalizers.NFC()
        engine.add_tokens(["    ", "   ", "  "])
    return Tokenizer(engine.to_str(), SPECIAL)
