"""The table of commands, with the flags that each takes."""

import dataclasses
from typing import Any, NamedTuple

from bertpre.config import (
    CorpusConfig,
    DeviceConfig,
    ExamplesConfig,
    ModelConfig,
    OptimizerConfig,
    ReadingConfig,
    TaskConfig,
    TrainingConfig,
    VocabConfig,
)
from bertpre.config.schema import Section, Setting, setting, settings_of

# What `--help` shows of a command with many flags. `--helpfull` shows them all.
COMMON_FLAGS = """input_file output_dir preset max_minutes num_train_steps num_train_epochs
    architecture init_checkpoint vocab_size do_lower_case text_column encoding language eval_file
    objective max_seq_length train_batch_size learning_rate device config dry_run
    model train_file label_column task unlabeled_file teacher json dump
    output_file overwrite pooling layer""".split()  # noqa: SIM905
Groups = dict[str, list[Setting]]
_LOOP = (OptimizerConfig, TrainingConfig, DeviceConfig)


@dataclasses.dataclass(frozen=True)
class _Options(Section):
    """Flags that steer a command, and are no part of a run's config."""

    output_dir: str | None = setting(None, "The run's folder.")
    config: str | None = setting(None, "A TOML file of settings. Flags override it.")
    dry_run: bool = setting(
        False, "Print the resolved config, the plan and its time. URLs are downloaded."
    )
    json: bool = setting(False, "Print the result as JSON.")
    dump: bool = setting(False, "Print the text as read: a sentence a line.")
    format: str = setting(
        "huggingface",
        "What to write. tfrecord is the run's examples, for Google's run_pretraining.py.",
        ["huggingface", "keras", "saved_model", "onnx", "tfrecord"],
    )
    checkpoint: str | None = setting(
        None, "best, last or a step. By default last; after fine-tuning or early stopping, best."
    )
    export_dir: str | None = setting(None, "By default RUN/export, or RUN/export_FORMAT.")
    quantize: bool = setting(
        False,
        "For onnx: add an int8 model, and report its size, speed and held-out score.",
    )
    top_k: int = setting(5, "How many tokens to show for each mask.", at_least=1)
    input_file: str | None = setting(
        None, "A table or one text a line, as a file or a URL; - is standard input."
    )
    output_file: str | None = setting(
        None, "Where to write the result; - is standard output, as JSON Lines."
    )
    overwrite: bool = setting(False, "Replace --output_file if it exists.")
    pooling: str | None = setting(
        None,
        "The mean over tokens, the state of [CLS], or the model's own pooling, normalization and "
        "length. By default model for an embedding model, and otherwise mean.",
        ["mean", "cls", "model"],
    )
    layer: int = setting(-1, "0 is the embeddings, 1 the first layer, and -1 the last.")
    device: str = setting(
        "auto",
        "auto takes a GPU if there is one, unless the job is too short to repay its start.",
        ["auto", "cpu", "gpu"],
    )
    precision: str = setting(
        "auto",
        "Of the matrix products. auto: bfloat16 on a GPU that has it, float16 on an older one, "
        "and float32 on a CPU.",
        ["auto", "float32", "bfloat16", "float16"],
    )
    max_seq_length: int | None = setting(
        None, "The most tokens that are read at once. By default, the model's length.", at_least=8
    )
    verbose: bool = setting(False, "Show TensorFlow's own messages, and tracebacks.")


@dataclasses.dataclass(frozen=True)
class _ReportOptions(Section):
    output_dir: tuple[str, ...] = setting((), "A run's folder; repeated or comma-separated.")
    output_file: str | None = setting(
        None, "By default RUN/report.html; for several runs, comparison.html in the first."
    )


class Command(NamedTuple):
    summary: str
    example: str
    groups: Groups  # of flags, by heading
    required: tuple[str, ...] = ()
    takes_texts: bool = False

    @property
    def flags(self) -> dict[str, Setting]:
        return {flag.name: flag for group in self.groups.values() for flag in group}


class Arguments(NamedTuple):
    command: Command
    given: dict[str, Any]  # the flags that were typed
    texts: list[str]
    started: float | None = None  # by `time.monotonic`

    def __call__(self, name: str) -> Any:
        return self.given.get(name, self.command.flags[name].default)


def _some(section: type, names: str) -> list[Setting]:
    return [settings_of(section)[name] for name in names.split()]


def _options(names: str) -> list[Setting]:
    return _some(_Options, f"{names} verbose")


def _whole(*kinds: type, without: str = "") -> Groups:
    return {
        str(section.__doc__): [
            x for x in settings_of(section).values() if x.name not in without.split()
        ]
        for section in kinds
    }


_MODEL = _some(TaskConfig, "model")
_RUNNING = _some(_Options, "max_seq_length device precision")
_SEED = _some(TrainingConfig, "random_seed")
_DATA_STAGE: Groups = {
    "Run": [*_options("output_dir config"), *_SEED],
    **_whole(CorpusConfig, VocabConfig),
    "Model": _some(ModelConfig, "architecture preset bert_config_file init_checkpoint"),
}

COMMANDS = {
    "pretrain": Command(
        "From raw text to an exported BERT. Run it again, and it resumes.",
        "--input_file=news/ --output_dir=save_model/news --preset=mini --max_minutes=60",
        {"Run": _options("output_dir config dry_run")}
        | _whole(CorpusConfig, VocabConfig, ExamplesConfig, ModelConfig, *_LOOP),
        ("output_dir",),
    ),
    "vocab": Command(
        "Learn a run's vocabulary.",
        "--input_file=news/ --output_dir=save_model/news --vocab_size=16000",
        _DATA_STAGE,
        ("output_dir",),
    ),
    "prepare": Command(
        "Tokenize a run's text into its token store.",
        "--input_file=news/ --output_dir=save_model/news",
        _DATA_STAGE,
        ("output_dir",),
    ),
    "train": Command(
        "Train on a run's token store, or resume.",
        "--output_dir=save_model/news --num_train_steps=10000",
        {"Run": _options("output_dir config dry_run"), "Text": _some(CorpusConfig, "input_weights")}
        | _whole(ExamplesConfig, ModelConfig, *_LOOP),
        ("output_dir",),
    ),
    "export": Command(
        "Write a run's model, or its examples, for other tools.",
        "--output_dir=save_model/news --format=keras --checkpoint=best",
        {
            "Export": _options("output_dir format checkpoint export_dir quantize device"),
            "Examples, for --format=tfrecord": [
                *_whole(ExamplesConfig, without="pack")["Examples"],
                *_SEED,
            ],
        },
        ("output_dir",),
    ),
    "report": Command(
        "Write a run's report.html, or one page that compares several runs.",
        "--output_dir=save_model/news",
        {"Report": [*settings_of(_ReportOptions).values(), *_options("")]},
        ("output_dir",),
    ),
    "inspect": Command(
        "Show how text will be read or, given a run, what it trains on.",
        "--input_file=news/ --dump",
        {"Output": _options("output_dir json dump")}
        | _whole(CorpusConfig, without="num_workers input_weights probe_file"),
    ),
    "evaluate": Command(
        "Score a fine-tuned model on a labelled file, or a pretrained one on a text.",
        "--model=save_model/news --input_file=heldout.txt --json",
        {
            "Evaluation": [
                *_MODEL,
                *_some(TaskConfig, "label_column"),
                *_RUNNING,
                *_some(TrainingConfig, "eval_batch_size"),
                *_options("json"),
            ]
        }
        | _whole(CorpusConfig, without="eval_file input_weights probe_file"),
        ("model", "input_file"),
    ),
    "fill_mask": Command(
        "Show the likeliest tokens for each [MASK].",
        '--model=save_model/news "The capital of Korea is [MASK]."',
        {"Model": [*_MODEL, *_RUNNING, *_options("top_k json")]},
        ("model",),
        takes_texts=True,
    ),
    "embed": Command(
        "Write one vector for each line or row.",
        "--model=save_model/news --input_file=titles.txt --output_file=titles.npy",
        {"Embedding": [*_MODEL, *_options("input_file output_file overwrite pooling layer")]}
        | {"Running": _RUNNING}
        | _whole(ReadingConfig),
        ("model", "input_file", "output_file"),
    ),
    "finetune": Command(
        "Train a model to classify, score, tag, answer or search.",
        "--model=save_model/news --train_file=topics.csv --output_dir=save_model/topics",
        {"Run": _options("output_dir config dry_run")}
        | _whole(TaskConfig, ReadingConfig, *_LOOP, without="max_eval_sequences"),
        ("output_dir",),
    ),
    "predict": Command(
        "Add a fine-tuned model's predictions to a table.",
        "--model=save_model/topics --input_file=new.csv --output_file=labelled.csv",
        {"Prediction": [*_MODEL, *_options("input_file output_file overwrite")]}
        | {"Running": _RUNNING}
        | _whole(ReadingConfig),
        ("model", "input_file", "output_file"),
    ),
}
