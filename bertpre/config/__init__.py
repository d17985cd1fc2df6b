"""Every setting of a run, declared once with its default and its help.

A default of None is worked out by `resolve`. Where it always is, the setting has its plain type.
"""

import codecs
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from bertpre.config.schema import Section, Settings, setting
from bertpre.errors import UserError

BUDGETS = ("num_train_steps", "num_train_epochs", "max_minutes")
# Each task's class in `bertpre.tasks`. Without --task, the first that claims the file is taken.
TASKS = {
    "question_answering": "answering.QuestionAnswering",
    "token_classification": "tagging.Tagging",
    "embedding": "search.Embedding",
    "multi_label": "classification.MultiLabel",
    "regression": "regression.Regression",
    "classification": "classification.Classification",
}


class Preset(NamedTuple):
    num_hidden_layers: int
    hidden_size: int
    num_attention_heads: int
    intermediate_size: int
    vocab_size: int
    max_seq_length: int = 128


PRESETS = {
    "toy": Preset(3, 100, 5, 100, vocab_size=780, max_seq_length=100),
    "tiny": Preset(2, 128, 2, 512, vocab_size=8192),
    "mini": Preset(4, 256, 4, 1024, vocab_size=16384),
    "small": Preset(4, 512, 8, 2048, vocab_size=32000),
    "medium": Preset(8, 512, 8, 2048, vocab_size=32000),
    "base": Preset(12, 768, 12, 3072, vocab_size=32000),
    "large": Preset(24, 1024, 16, 4096, vocab_size=32000),
}


class Budget(NamedTuple):
    """Whichever ends first counts. One that was not set is infinite."""

    steps: float
    epochs: float
    minutes: float

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        return cls(*(settings[name] or math.inf for name in BUDGETS))

    def last_step(self, steps_in_epoch: float) -> float:
        if math.isinf(self.epochs):
            return self.steps
        return min(self.steps, math.ceil(self.epochs * steps_in_epoch))

    def spent(self, step: int, seconds: float, steps_in_epoch: float) -> float:
        """As a fraction."""
        return max(step / self.last_step(steps_in_epoch), seconds / (60 * self.minutes))


@dataclasses.dataclass(frozen=True)
class ReadingConfig(Section):
    """How files are read"""

    input_format: str = setting(
        "auto",
        "The files' format. Compression is recognised by itself.",
        ["auto", "text", "wikiextractor", "jsonl", "json", "csv", "tsv", "parquet", "xlsx",
         "arrow", "fasttext", "fasta"],
    )  # fmt: skip
    encoding: str | None = setting(None, "The files' encoding, such as utf-8 or cp949.")
    text_column: str | None = setting(
        None, "The column or JSON field that holds the text. Several are comma-separated."
    )
    delimiter: str | None = setting(None, r"What separates a table's cells, such as ; or \t.")

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            name = self.encoding and codecs.lookup(self.encoding).name
            b"a".decode(name or "ascii", "replace")  # refuses codecs such as base64
        except LookupError:
            raise UserError(f"--encoding={self.encoding} is unknown. Try utf-8 or cp949.") from None
        object.__setattr__(self, "encoding", "utf-8" if name == "utf-8-sig" else name)
        if self.delimiter is not None and len(self.delimiter_character) != 1:
            raise UserError(f"--delimiter={self.delimiter} must be one character, or \\t.")

    @property
    def delimiter_character(self) -> str:
        """Empty if none is given."""
        return (self.delimiter or "").replace("\\t", "\t")


@dataclasses.dataclass(frozen=True)
class CorpusConfig(ReadingConfig):
    """Text"""

    input_file: tuple[str, ...] = setting(
        (), "Files, folders or globs of text; repeated or comma-separated.", may_change=True
    )
    input_weights: tuple[float, ...] = setting(
        (),
        "Each entry of --input_file's share of the training tokens, as in 0.7,0.3. Without them, "
        "all the text is read equally often.",
        at_least=0,
        may_change=True,
        of_numbers=True,
    )
    eval_file: tuple[str, ...] = setting(
        (), "Held-out text. Without it, some documents of the input are held out.", may_change=True
    )
    document_separator: str = setting(
        "auto", "What ends a document in plain text.", ["auto", "blank_line", "line", "file"]
    )
    line_layout: str = setting(
        "auto",
        "What a line of plain text is: a paragraph to split, one sentence, part of a "
        "hard-wrapped paragraph, or a sequence without words, such as DNA.",
        ["auto", "paragraph", "sentence", "wrapped", "sequence"],
    )
    language: str = setting("en", "The language code whose abbreviations the splitter knows.")
    keep_duplicates: bool = setting(False, "Keep documents that repeat an earlier one exactly.")
    probe_file: str | None = setting(
        None,
        "A labelled table. Evaluations then also score a linear model on the frozen encoder.",
        may_change=True,
    )
    num_workers: int | None = setting(
        None, "Processes that tokenize. By default, one a core.", at_least=1, may_change=True
    )

    @property
    def shares(self) -> tuple[float, ...]:
        """The weights, scaled to a sum of 1."""
        return tuple(weight / math.fsum(self.input_weights) for weight in self.input_weights)


@dataclasses.dataclass(frozen=True)
class VocabConfig(Section):
    """Vocabulary"""

    vocab_file: str | None = setting(
        None, "An existing SentencePiece model, in place of training one.", may_change=True
    )
    vocab_size: int = setting(
        None,
        "Tokens to learn. By default, the preset's. With --init_checkpoint, a size other than the "
        "model's gives it a new vocabulary.",
        above=0,
    )
    vocab_type: str = setting(
        "unigram",  # it predicts the same text better than BPE does, and takes longer to learn
        "SentencePiece's algorithm, or a token for each character, which sequences such as DNA "
        "get unless --vocab_size is given.",
        ["unigram", "bpe", "char"],
    )
    do_lower_case: bool = setting(False, "Lower-case the text. Accents are kept.")
    add_tokens: str | None = setting(
        None,
        "A file of terms, one a line, to add to --init_checkpoint's vocabulary.",
        may_change=True,
    )
    vocab_sample_characters: int | None = setting(
        None,
        "Text to learn the vocabulary from. By default, 600 characters a token.",
        at_least=1000,
    )


@dataclasses.dataclass(frozen=True)
class ExamplesConfig(Section):
    """Examples"""

    objective: str = setting(
        "mlm_nsp",
        "Masked LM with next-sentence prediction, with sentence-order prediction, or alone, as "
        "in a model without an NSP head. "
        "distillation, the default for a model with fewer layers than its --init_checkpoint, "
        "matches that model's hidden states.",
        ["mlm_nsp", "mlm_sop", "mlm", "distillation"],
    )
    max_seq_length: int = setting(
        None, "Tokens in a sequence. By default 128 (toy: 100).", at_least=8
    )
    masked_lm_prob: float = setting(
        None, "The fraction of tokens to predict. By default, the recipe's.", above=0, below=1
    )
    max_predictions_per_seq: int = setting(
        None, "The most tokens to predict in a sequence. By default, as many as needed.", at_least=1
    )
    do_whole_word_mask: bool = setting(False, "Mask all the tokens of a word together.")
    nsp_loss_weight: float = setting(
        None, "Of the NSP loss, beside the MLM loss. By default, the recipe's.", at_least=0
    )
    bow_loss_weight: float = setting(
        None,
        "Of the bag-of-words loss, which teaches what a document is about; 0 turns it off. By "
        "default, the recipe's where documents are longer than a sequence, and otherwise 0.",
        at_least=0,
    )
    softmax_samples: int = setting(
        None,
        "Tokens that stand for the vocabulary in a training step's softmax; 0 for all of it. By "
        "default, the recipe's. Evaluation always uses all of it.",
        at_least=0,
        may_change=True,
    )
    short_seq_prob: float = setting(
        0.1, "The probability that a pair gets a random, shorter length.", at_least=0, at_most=1
    )
    pack: bool = setting(
        True, "Fill each sequence with pairs. --nopack pads one pair of whole sentences instead."
    )

    @property
    def has_pairs(self) -> bool:
        return self.objective in ("mlm_nsp", "mlm_sop")


@dataclasses.dataclass(frozen=True)
class ModelConfig(Section):
    """Model"""

    architecture: str | None = setting(
        None,
        "Of a new model; by default bert. modernbert has rotary positions and local attention, "
        "suits long texts, and has no NSP. An --init_checkpoint brings its own.",
        ["bert", "modernbert"],
    )
    preset: str | None = setting(
        None,
        "The model's size, and defaults that suit it. auto chooses by the budget, the text and the "
        "device's speed. By default auto, or tiny if a size, steps or epochs are given.",
        ["auto", *PRESETS],
    )
    recipe: str = setting(
        "fast",
        "Initial weights, optimizer, dropout and masking: ours, or the paper's.",
        ["fast", "classic"],
    )
    word_matching: bool = setting(
        True,
        "In the fast recipe, start with two heads that find the words A and B share. Without "
        "them a short run reaches a lower MLM loss, but NSP stays at chance.",
    )
    cooccurrence_init: bool = setting(
        True,
        "In the fast recipe, start the token embeddings and attention from co-occurrence counts.",
    )
    init_checkpoint: str | None = setting(
        None, "A model to start from, with its tokenizer: a run, an exported folder or a Hub name."
    )
    bert_config_file: str | None = setting(
        None,
        "A BERT config.json to take the sizes from, in place of the preset's.",
        may_change=True,
    )
    hidden_size: int | None = setting(None, "The size of each token's hidden state.", at_least=2)
    num_hidden_layers: int | None = setting(
        None, "Transformer layers. With --init_checkpoint, how many of its own to keep.", at_least=1
    )
    num_attention_heads: int | None = setting(None, "Attention heads in a layer.", at_least=1)
    intermediate_size: int | None = setting(None, "The feed-forward size.", at_least=1)
    max_position_embeddings: int | None = setting(
        None,
        "The longest sequence that the model can take. By default max_seq_length, or 8,192 in "
        "ModernBERT, which has no position table.",
        at_least=8,
    )
    type_vocab_size: int | None = setting(
        None, "The number of segments: 2, or none in ModernBERT.", at_least=0
    )
    hidden_act: str | None = setting(
        None, "The activation. By default gelu, the exact form.", ["gelu", "gelu_new", "relu"]
    )
    layer_norm_eps: float | None = setting(
        None, "The norms' epsilon: 1e-12, or 1e-5 in ModernBERT.", above=0
    )
    initializer_range: float | None = setting(
        None, "The standard deviation of random initial weights: 0.02.", above=0
    )
    hidden_dropout_prob: float | None = setting(
        None, "Dropout on hidden states. By default it follows the epochs.", at_least=0, below=1
    )
    attention_probs_dropout_prob: float | None = setting(
        None, "Dropout on attention weights. By default, the recipe's.", at_least=0, below=1
    )


@dataclasses.dataclass(frozen=True)
class OptimizerConfig(Section):
    """Optimizer"""

    optimizer: str = setting(
        None,
        "adamw, muon, adam, lamb, adamp, sgd, any Keras optimizer's name, or module:Class.",
    )
    optimizer_args: dict[str, Any] = setting({}, "Its arguments, as in beta_1=0.9,epsilon=1e-8.")
    learning_rate: float = setting(None, "The peak learning rate.", above=0, may_change=True)
    embedding_lr_multiplier: float = setting(
        None, "The embeddings' learning-rate multiplier. By default, the recipe's.", above=0
    )
    head_lr_multiplier: float = setting(
        None, "The same for the pooler and the head that reads it.", above=0
    )
    weight_decay: float = setting(0.01, "Not applied to norms and biases.", at_least=0)
    max_grad_norm: float = setting(1.0, "Clips the global gradient norm; 0 for none.", at_least=0)
    schedule: str = setting(
        None,
        "The learning rate after warm-up, fitted to the budget.",
        ["wsd", "linear", "cosine", "cosine_restarts", "exponential", "step", "manual",
         "constant", "plateau"],
        may_change=True,
    )  # fmt: skip
    schedule_args: dict[str, Any] = setting(
        {}, "Its arguments, as in decay_fraction=0.3.", may_change=True
    )
    num_warmup_steps: int = setting(
        None, "Steps over which the learning rate rises from zero.", at_least=0, may_change=True
    )


@dataclasses.dataclass(frozen=True)
class TrainingConfig(Section):
    """Training"""

    num_train_steps: int | None = setting(None, "A budget in steps.", at_least=1, may_change=True)
    num_train_epochs: float | None = setting(
        None, "A budget in passes over the text.", above=0, may_change=True
    )
    max_minutes: float | None = setting(
        None, "A budget in minutes, from the command's start to its end. Of several budgets, the "
        "first to end counts.", above=0, may_change=True,
    )  # fmt: skip
    train_batch_size: int = setting(
        None, "Sequences in one update, over all devices and micro-batches.", at_least=1
    )
    eval_batch_size: int = setting(
        None, "The most sequences evaluated at once. By default, as many as hold 4,096 tokens on a "
        "CPU, or 16,384 on a GPU.", at_least=1, may_change=True,
    )  # fmt: skip
    max_eval_sequences: int = setting(
        None, "The most held-out sequences that an evaluation in pretraining reads. By default "
        "1,024 up to length 128, and as many tokens at a greater length; fewer if --max_minutes "
        "is short.", at_least=1, may_change=True,
    )  # fmt: skip
    random_seed: int = setting(12345, "Seeds everything.", at_least=0, below=2**31)
    eval_steps: int | None = setting(
        None, "Steps between evaluations. By default at tenths of the budget, at least 50 apart, "
        "and fewer in a short run.", at_least=1, may_change=True,
    )  # fmt: skip
    log_steps: int = setting(20, "Steps between training records.", at_least=1, may_change=True)
    save_checkpoints_steps: int | None = setting(
        None, "Steps between checkpoints. By default: at evaluations, and every ten minutes.",
        at_least=1, may_change=True,
    )  # fmt: skip
    keep_checkpoint_max: int = setting(
        3, "Recent checkpoints to keep, beside the best.", at_least=2, may_change=True
    )
    callbacks: tuple[str, ...] = setting(
        (), "early_stopping, or your own module:Class; arguments as in early_stopping(patience=2).",
        may_change=True,
    )  # fmt: skip
    report_to: tuple[str, ...] = setting(
        ("tensorboard",), "Where to log the settings and the metrics: tensorboard, wandb, mlflow "
        "or none.", may_change=True,
    )  # fmt: skip

    @property
    def budget(self) -> Budget:
        return Budget.of(vars(self))


@dataclasses.dataclass(frozen=True)
class DeviceConfig(Section):
    """Devices"""

    device: str = setting(
        "auto",
        "auto takes as many GPUs as the model can keep busy, and gpu takes all.",
        ["auto", "cpu", "gpu"],
        may_change=True,
    )
    precision: str = setting(
        "auto",
        "Of the matrix products. auto: bfloat16 on a GPU that has it, float16 on an older one, "
        "and float32 on a CPU, unless it has bfloat16 and the hidden size is 256 or more.",
        ["auto", "float32", "bfloat16", "float16"],
        may_change=True,
    )
    attention: str = setting(
        "auto",
        "auto uses cuDNN's fused attention on a GPU, where it applies and passes the check before "
        "the first step. fused stops where it does not.",
        ["auto", "fused", "plain"],
        may_change=True,
    )
    gradient_accumulation_steps: int | None = setting(
        None,
        "Micro-batches on each device. More save memory, and do not change the update. By default, "
        "the fewest that fit a GPU's memory or a CPU's cache. A batch of short texts takes fewer.",
        at_least=1,
        may_change=True,
    )
    recompute_activations: bool = setting(
        False, "Save memory by running each layer again in the backward pass.", may_change=True
    )


@dataclasses.dataclass(frozen=True)
class TaskConfig(Section):
    """Task"""

    model: str | None = setting(None, "A run, an exported folder, or a Hub NAME[@REVISION].")
    train_file: str | None = setting(
        None, "The labelled examples: a table, tagged text, questions or pairs.", may_change=True
    )
    eval_file: str | None = setting(
        None,
        "A held-out file. Without it, a tenth of the training rows is held out.",
        may_change=True,
    )
    label_column: str | None = setting(
        None, "The column of labels. Several columns of 0 and 1 make a multi-label task."
    )
    task: str | None = setting(None, "By default, what the file and its labels suggest.", TASKS)
    loss: str | None = setting(
        None, "cross_entropy, binary_cross_entropy, mse or l1. By default, the task's usual."
    )
    class_weights: str | None = setting(None, "balanced, or weights as in spam=3,ham=1.")
    head: str = setting(
        "linear", "The model's own classifier, or a CNN over the token states.", ["linear", "cnn"]
    )
    num_hidden_layers: int | None = setting(
        None, "Keep only so many of the model's layers, to train and predict faster.", at_least=1
    )
    max_seq_length: int = setting(
        None,
        "Longer texts are cut and counted, or with --windows read in windows of this length. "
        "Without it, a text is read whole up to the model's length, and in windows beyond it.",
        at_least=8,
    )
    hidden_dropout_prob: float = setting(
        0.1, "Dropout on hidden states. ModernBERT's default is 0.", at_least=0, below=1
    )
    attention_probs_dropout_prob: float = setting(
        0.1, "Dropout on attention weights. ModernBERT's default is 0.", at_least=0, below=1
    )
    windows: bool = setting(
        None,
        "Read a long text in windows, and pool their scores. By default, unless "
        "--max_seq_length is given.",
    )
    freeze_encoder: bool = setting(
        False,
        "Fit only a linear model on the encoder's hidden states, and leave its weights alone.",
    )
    lexical_start: bool | None = setting(
        None,
        "For embedding, start from weights that give TF-IDF's vectors. By default, for a "
        "model that bertpre pretrained from scratch on under 100M tokens.",
    )
    baseline: bool = setting(True, "Also train a simple model, such as TF-IDF, to compare with.")
    calibrate: bool = setting(
        True, "Fit a temperature, and each label's threshold, on the held-out rows."
    )
    self_training: bool | None = setting(
        None,
        "Have the model and the baseline label more text, and train a fresh copy on it. By "
        "default, with --unlabeled_file or where the baseline is close or ahead.",
    )
    unlabeled_file: tuple[str, ...] = setting(
        (),
        "Text for self-training, in any corpus format. Without it, crops of the training rows.",
        may_change=True,
    )
    teacher: str | None = setting(
        None,
        "A fine-tuned model with the same labels, to label that text instead.",
        may_change=True,
    )


@dataclasses.dataclass(frozen=True, init=False)
class Config(Settings):
    """The settings of a pretraining run. One that is None is worked out when the run starts.

    >>> config = Config(input_file="news/", preset="mini", max_minutes=30)
    >>> config.model.preset
    'mini'
    """

    corpus: CorpusConfig
    vocab: VocabConfig
    examples: ExamplesConfig
    model: ModelConfig
    optimization: OptimizerConfig
    training: TrainingConfig
    devices: DeviceConfig


@dataclasses.dataclass(frozen=True, init=False)
class FinetuneConfig(Settings):
    """The settings of a fine-tuning run."""

    finetuning: TaskConfig
    reading: ReadingConfig
    optimization: OptimizerConfig
    training: TrainingConfig
    devices: DeviceConfig
