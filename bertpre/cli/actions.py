"""What each command does. Those that need TensorFlow load it after the cheap checks."""

import contextlib
import json
import logging
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from bertpre import storage
from bertpre.cli import output
from bertpre.cli.commands import Arguments
from bertpre.cli.process import load_tensorflow
from bertpre.config import Config, CorpusConfig, DeviceConfig, FinetuneConfig, ReadingConfig
from bertpre.config.hardware import Hardware
from bertpre.config.schema import Settings, settings_of
from bertpre.errors import UserError
from bertpre.plan import Plan
from bertpre.plan.finetuning import plan_finetuning
from bertpre.plan.pretraining import plan_pretraining
from bertpre.plan.settings import examples_config, over_config_file
from bertpre.predict import Model
from bertpre.pretrained import open_model
from bertpre.read.columns import NAMES
from bertpre.read.corpus import describe_corpus
from bertpre.read.files import find_files, split_at_commas
from bertpre.read.sources import Source
from bertpre.read.tables import Table
from bertpre.run import Run
from bertpre.run.metrics import counted

log = logging.getLogger(__name__)

_NOT_NUMPY = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".txt", ".parquet", ".xlsx", ".npz")


def _asked(arguments: Arguments, kind: type[Settings]) -> dict[str, Any]:
    typed = {name: value for name, value in arguments.given.items() if name in kind.settings()}
    path = arguments.given.get("config")
    return over_config_file(kind, Path(path).expanduser(), typed) if path else typed


def _section(arguments: Arguments, kind: Any) -> Any:
    return kind(**{k: v for k, v in arguments.given.items() if k in settings_of(kind)})


def _plan(arguments: Arguments, reads_text: bool = True, trains: bool = True) -> Plan[Config]:
    run = Run(arguments("output_dir"))
    return plan_pretraining(run, _asked(arguments, Config), reads_text, trains, arguments.started)


def _data_plan(arguments: Arguments) -> Plan[Config]:
    plan = _plan(arguments, trains=False)
    if plan.is_unsized:
        plan.choose_auto_sizes(Hardware())
    return plan


def _is_dry_run(arguments: Arguments, plan: Plan[Any]) -> bool:
    load_tensorflow(arguments("verbose"))
    if arguments("dry_run"):
        from bertpre import finetuning, stage
        from bertpre.pretraining import data
        from bertpre.report.verdict import repeats_warning
        from bertpre.train.devices import Devices

        devices = Devices.planned(plan.asked.devices)
        stage.settle(plan, devices)
        if isinstance(plan.asked, Config):
            forecast = data.forecast(plan, stage.with_time_gone(plan, devices, devices.hardware()))
            devices.keep(forecast.resolved.replicas)
        else:
            forecast = finetuning.forecast(plan, devices)
        forecast.warn_if_short()
        if warning := repeats_warning(forecast.planned_tokens / forecast.corpus_tokens):
            log.warning("%s", warning)
        print(output.forecast(forecast, str(devices)))
    return bool(arguments("dry_run"))


def pretrain(arguments: Arguments) -> None:
    plan = _plan(arguments)
    if not arguments("dry_run"):
        from bertpre.pretraining import data

        load_tensorflow(arguments("verbose"), data.early_preparation(plan))
    if _is_dry_run(arguments, plan):
        return
    from bertpre.pretraining import run as pretraining
    from bertpre.report import samples_of

    result = pretraining.pretrain(plan)
    if result.export_dir:
        print(output.pretrained(result, samples_of(plan.run).filled[::2]))


def train(arguments: Arguments) -> None:
    plan = _plan(arguments, reads_text=False)
    if _is_dry_run(arguments, plan):
        return
    from bertpre.pretraining import run as pretraining

    print(output.trained(pretraining.train(plan)))
    if not plan.run.has_current_export():
        print(output.not_exported(plan.run))


def vocab(arguments: Arguments) -> None:
    from bertpre.pretraining import data

    plan = _data_plan(arguments)
    print(f"{len(data.make_vocabulary(plan)):,} tokens in {plan.run.vocab}")


def prepare(arguments: Arguments) -> None:
    from bertpre.pretraining import data

    plan = _data_plan(arguments)
    print(f"{len(data.prepare(plan).train.tokens):,} training tokens in {plan.run.data}")


def export(arguments: Arguments) -> None:
    run, asked = Run(arguments("output_dir")), _asked(arguments, Config)
    asked.pop("device", None)
    if asked and arguments("format") != "tfrecord":
        raise UserError(f"--{next(iter(asked))} applies only to --format=tfrecord.")
    if arguments("quantize") and arguments("format") != "onnx":
        raise UserError("--quantize applies only to --format=onnx.")
    _start_tensorflow(arguments)
    from bertpre.export import export_examples, export_model

    if arguments("format") == "tfrecord":
        config = examples_config(run, asked, masked_lm_prob=0.15)
        print(export_examples(run, config, arguments("export_dir")))
    else:
        which, destination = arguments("checkpoint"), arguments("export_dir")
        print(export_model(run, arguments("format"), which, destination, arguments("quantize")))


def report(arguments: Arguments) -> None:
    from bertpre.report import write_report

    names = [x for given in arguments("output_dir") for x in split_at_commas(given)]
    runs = [Run(name) for name in names]
    name = arguments("output_file")
    claim = storage.claimed(Path(name).expanduser(), "output_file") if name else None
    with claim or contextlib.nullcontext():
        path = write_report(runs, name)
    for run in runs:
        print(f"{run}: {output.verdict(run)}")
    print(f"The report is {path}")


def inspect(arguments: Arguments) -> None:
    from bertpre.pretraining import data

    run = Run(arguments("output_dir") or "")
    named = arguments("input_file")
    if not arguments("output_dir") and len(named) == 1 and Run(named[0]).exists:
        run, named = Run(named[0]), ()
    corpus = _section(arguments, CorpusConfig)
    if not named:
        if not run.exists:
            raise UserError("Name text with --input_file, or a prepared run with --output_dir.")
        corpus = examples_config(run, {}).corpus
    if arguments("dump"):
        for warning in data.inspect_text(corpus, sys.stdout.write)["warnings"]:
            log.warning("%s", warning)
        return
    if arguments("output_dir") or not named:
        if named:
            log.warning("This shows %s. To see --input_file, leave --output_dir out.", run)
        facts = data.inspect_run(run, examples_config(run, {}))
    else:
        facts = data.inspect_text(corpus)
    print(output.as_json(facts) if arguments("json") else output.inspected(facts))


def evaluate(arguments: Arguments) -> None:
    find_files(arguments("input_file"))
    model, batch_size = _load(arguments), arguments("eval_batch_size")
    if model._is_scored_on_labels:
        if len(paths := arguments("input_file")) > 1:
            raise UserError("A fine-tuned model is scored on one --input_file at a time.")
        table = Table.open(paths[0], _section(arguments, ReadingConfig), "input_file")
        results = model._score_table(table, arguments("label_column"), batch_size)
        print(json.dumps(results) if arguments("json") else output.scores(results))
        return
    corpus = _section(arguments, CorpusConfig)
    metrics, facts = model._score_corpus(corpus, batch_size)
    for line in describe_corpus(facts):
        log.info("%s", line)
    print(json.dumps(metrics) if arguments("json") else output.metrics_table(metrics))


def _start_tensorflow(arguments: Arguments) -> None:
    """For a command that does not train. With --device=cpu, no GPU is touched."""
    load_tensorflow(arguments("verbose"))
    from bertpre.train.devices import inference_device

    inference_device(arguments("device"))


def _load(arguments: Arguments) -> Model:
    return Model(
        open_model(arguments("model")),
        lambda: _start_tensorflow(arguments),
        _section(arguments, DeviceConfig),
        arguments("max_seq_length"),
    )


@contextlib.contextmanager
def _input_table(arguments: Arguments, text_columns: Sequence[str] = ()) -> Iterator[Table]:
    """Its results must line up with it, so empty rows stay, and plain text has a row a line."""
    name, reading = arguments("input_file"), _section(arguments, ReadingConfig)
    if name != output.STANDARD:
        yield Table.open(name, reading, "input_file", keeps_empty_rows=True)
        return
    with tempfile.TemporaryDirectory() as folder:  # it is read more than once
        with (path := Path(folder, "stdin")).open("wb") as file:
            shutil.copyfileobj(sys.stdin.buffer, file)
        source = Source(path, reading, keeps_empty_rows=True, name="standard input")
        header_names = [*NAMES["text"], *(x for x in text_columns if not x.isdecimal())]
        yield Table.of_source(source, "input_file", header_names)  # it has no suffix to go by


def fill_mask(arguments: Arguments) -> None:
    if not arguments.texts:
        raise UserError(f"Give a text, as in: bertpre fill_mask {arguments.command.example}")
    model = _load(arguments)
    filled = {text: model.fill_mask(text, arguments("top_k")) for text in arguments.texts}
    print(output.guesses_as_json(filled) if arguments("json") else output.guesses(filled))


def _output_path(arguments: Arguments) -> contextlib.AbstractContextManager[Path | None]:
    return output.output_path(arguments("output_file"), arguments("overwrite"))


def embed(arguments: Arguments) -> None:
    if Path(name := arguments("output_file")).suffix.lower() in _NOT_NUMPY:
        raise UserError(f"--output_file={name}: vectors are written for NumPy. End it in .npy.")
    with _output_path(arguments) as path, _input_table(arguments) as table:
        rows, _, table = table.survey()
        model = _load(arguments)
        found = model._untasked_parts(table)
        parts = model._embed_parts(found, rows, arguments("pooling"), arguments("layer"))
        with output.output_file(path) as file:
            if not path:
                return output.write_json_arrays(file, parts)
            size = output.write_npy(file, rows, parts)
    print(f"{counted(rows, 'vector')} of {size} numbers in {path}")


def finetune(arguments: Arguments) -> None:
    run = Run(arguments("output_dir"))
    plan = plan_finetuning(run, _asked(arguments, FinetuneConfig), arguments.started)
    if _is_dry_run(arguments, plan):
        return
    from bertpre import finetuning

    result = finetuning.finetune(plan)
    if result.export_dir:
        print(output.finetuned(result))


def predict(arguments: Arguments) -> None:
    with _output_path(arguments) as path:
        suffix, model = output.table_suffix(path) if path else ".jsonl", _load(arguments)
        with _input_table(arguments, model._task.spec.text_columns) as table:
            rows, columns, table = model._task.as_inputs(table).survey()
            parts = model._predict_parts(model._task_parts(table), rows)
            header = table.source.header if table.source else None
            with output.output_file(path) as file:
                output.write_predictions(file, suffix, columns, parts, header)
    if path:
        print(f"{counted(rows, 'prediction')} in {path}")
