"""`Plan`: what the user asks for now, joined with what the run holds, before any long work."""

import dataclasses
import functools
import logging
import math
from typing import Any, Generic, cast

import loky

from bertpre import storage
from bertpre.config import Config
from bertpre.config.hardware import BFLOAT16_HIDDEN_SIZE, Hardware
from bertpre.config.recipes import choose_sizes
from bertpre.config.resolve import C, DataSize, Facts, replaces_vocabulary, with_length, with_sizes
from bertpre.dataset.sizes import BYTES_PER_TOKEN, estimated_size, size_of
from bertpre.dataset.store import Store, open_store
from bertpre.pretrained import PretrainedModel
from bertpre.run import Run
from bertpre.run.timer import Timer, now
from bertpre.tasks.probe import ProbeFile
from bertpre.vocab.files import vocabulary_settings

log = logging.getLogger(__name__)

_LETTERS_LIKE_A_TOKEN = 16  # in what they teach: context gains 0.1 nats on DNA, and 2 or 3 on prose
# On one core, roughly. A vocabulary is learned from 600 characters of text for each of its tokens.
_TOKENS_A_SECOND, _VOCABULARY_TOKENS_A_SECOND = 1e6, 600


@dataclasses.dataclass
class Plan(Generic[C]):
    run: Run
    asked: C  # now or earlier
    start: PretrainedModel | None = None
    started: float = dataclasses.field(default_factory=now)  # when the command did
    probe_file: ProbeFile | None = None

    def __post_init__(self) -> None:
        self.trained = self.run.manifest  # as the command found it
        self.resumes = self.trained is not None  # so most of its settings are fixed
        _ = self.config  # which refuses what cannot work
        minutes = self.asked.training.budget.minutes
        self.timer = Timer(minutes, self.started, self.run.seconds_waited)

    def facts(self, hardware: Hardware) -> Facts:
        return Facts(self.start, self.trained.model if self.trained else None, hardware)

    @property
    def config(self) -> C:
        """Filled in as far as it can be before the data and the devices are known."""
        if isinstance(self.asked, Config):
            return cast(C, with_sizes(self.asked, self.facts(Hardware())))
        assert self.start, "fine-tuning starts from a model, or from its own checkpoint"
        return with_length(self.asked, self.start, self.resumes)

    @functools.cached_property
    def text_size(self) -> DataSize:
        """Of a pretraining run: that of the token store or, before there is one, an estimate."""
        config = cast(Config, self.config)
        if store := self.store():
            return size_of(store, config.corpus.shares)
        return estimated_size(config.corpus, config.vocab)

    def store(self) -> Store | None:
        """Unchecked. None if the run has none yet, or one that the weights will replace."""
        assert isinstance(self.asked, Config)
        if not self.run.has_store:
            return None
        store, weights = open_store(self.run.data, check=()), self.asked.corpus.input_weights
        return store if len(weights) in (0, len(store.spans("train"))) else None

    @property
    def learns_vocabulary(self) -> bool:
        """Of a pretraining run: whether its vocabulary comes from its own text."""
        config = cast(Config, self.config)
        if self.start:
            return replaces_vocabulary(config.vocab.vocab_size, self.start)
        if config.model.init_checkpoint:  # the run resumes, and does not open that model
            return "vocab_size" in vocabulary_settings(self.run.vocab)
        return not config.vocab.vocab_file

    @property
    def is_unsized(self) -> bool:
        """Whether `--preset=auto` has yet to choose."""
        values = self.config.as_dict()
        return values.get("preset") == "auto" and not (self.resumes or values["bert_config_file"])

    @property
    def wants_bfloat16(self) -> bool:
        """On a CPU. A run that resumes keeps its precision."""
        if self.trained:
            return self.trained.precision == "bfloat16"
        model = vars(self.start.architecture) if self.start else self.config.as_dict()
        return model["hidden_size"] >= BFLOAT16_HIDDEN_SIZE

    def save(self) -> None:
        storage.write_file(self.run.config, self.config.to_toml())

    def preparing_seconds(self) -> float:
        """An estimate, for the vocabulary and the token store that a run still lacks."""
        if not isinstance(self.asked, Config) or self.run.has_store:
            return 0.0
        config, tokens = cast(Config, self.config), self.text_size.tokens
        cores = min(config.corpus.num_workers or loky.cpu_count(), 8)  # one process reads for all
        seconds = tokens / (cores * _TOKENS_A_SECOND)
        size = config.vocab.vocab_size
        if not self.run.vocab.exists() and self.learns_vocabulary:
            seconds += min(size, tokens * BYTES_PER_TOKEN / 600) / _VOCABULARY_TOKENS_A_SECOND
        return seconds

    def choose_auto_sizes(self: "Plan[Any]", hardware: Hardware) -> None:
        """For a plan that `is_unsized`."""
        values, tokens = self.asked.as_dict(), self.text_size.tokens
        has_letters = values["vocab_type"] == "char"
        worth = 1 / _LETTERS_LIKE_A_TOKEN if has_letters else 1
        slower = hardware._replace(flops_per_second=worth * hardware.flops_per_second)
        sizes = choose_sizes(values, math.ceil(worth * tokens), slower)
        if has_letters and sizes.keys() >= {"hidden_size", "num_attention_heads"}:
            # Each head starts on one neighbour, and a motif is wider than three letters.
            sizes["num_attention_heads"] = max(4, sizes["num_attention_heads"])
        self.asked = self.asked.with_derived(sizes | {"preset": "auto"})
        model = self.config.model
        log.info(
            "--preset=auto, for about %s tokens of text at %s GFLOP/s: %d layers, a hidden size "
            "of %d and a vocabulary of %s.",
            f"{tokens:,}", f"{hardware.flops_per_second / 1e9:,.0f}", model.num_hidden_layers,
            model.hidden_size, f"{self.config.vocab.vocab_size:,}",
        )  # fmt: skip
