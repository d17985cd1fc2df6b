"""What each command does. Those that need TensorFlow load it after the cheap checks."""

import json
import logging
import sys
from pathlib import Path
from typing import Any

from bertpre.cli import printing, streams
from bertpre.cli.flags import Arguments
from bertpre.cli.process import load_tensorflow
from bertpre.config import Config, CorpusConfig, FinetuneConfig, ReadingConfig
from bertpre.config.config import Sections
from bertpre.config.hardware import Hardware
from bertpre.config.resolved import Pretraining
from bertpre.config.setting import settings_of
from bertpre.corpus.files import find_files, split_at_commas
from bertpre.corpus.summary import describe
from bertpre.errors import UserError
from bertpre.export import table
from bertpre.pipeline import data, inspection, sizing, vocabulary
from bertpre.pipeline.plan import (
    Plan,
    over_config_file,
    plan_examples,
    plan_finetuning,
    plan_pretraining,
)
from bertpre.pretrained.reading import open_model
from bertpre.run.folder import Run
from bertpre.tasks import inputs, task_of

log = logging.getLogger(__name__)

_NOT_NUMPY = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".txt", ".parquet", ".xlsx", ".npz")


def _asked(arguments: Arguments, kind: type[Sections]) -> dict[str, Any]:
    typed = {name: value for name, value in arguments.given.items() if name in kind.settings()}
    path = arguments.given.get("config")
    return over_config_file(kind, Path(path).expanduser(), typed) if path else typed


def _section(arguments: Arguments, kind: Any) -> Any:
    return kind(**{k: v for k, v in arguments.given.items() if k in settings_of(kind)})


def _plan(arguments: Arguments, reads_text: bool = True, trains: bool = True) -> Plan[Pretraining]:
    run = Run(arguments("output_dir"))
    return plan_pretraining(run, _asked(arguments, Config), reads_text, trains)


def _data_plan(arguments: Arguments) -> Plan[Pretraining]:
    plan = _plan(arguments, trains=False)
    if sizing.is_undecided(plan):
        sizing.choose(plan, Hardware())
    return plan


def _is_dry_run(arguments: Arguments, plan: Plan[Pretraining]) -> bool:
    load_tensorflow(arguments("verbose"))
    if arguments("dry_run"):
        from bertpre.pipeline.training import settle
        from bertpre.training.devices import Devices

        devices = Devices.planned(plan.asked.devices)
        settle(plan, devices)
        forecast = inspection.forecast(plan, devices.hardware())
        devices.keep(forecast.config.training.replicas)
        print(printing.forecast(forecast, str(devices)))
    return bool(arguments("dry_run"))


def pretrain(arguments: Arguments) -> None:
    plan = _plan(arguments)
    if _is_dry_run(arguments, plan):
        return
    from bertpre.pipeline import pretraining, reporting

    result = pretraining.pretrain(plan)
    if result.export_dir:
        print(printing.pretrained(result, reporting.samples_of(plan.run).filled[::2]))


def train(arguments: Arguments) -> None:
    plan = _plan(arguments, reads_text=False)
    if _is_dry_run(arguments, plan):
        return
    from bertpre.pipeline import pretraining

    print(printing.trained(pretraining.train(plan)))


def vocab(arguments: Arguments) -> None:
    plan = _data_plan(arguments)
    print(f"{len(vocabulary.vocab(plan)):,} tokens in {plan.run.vocab}")


def prepare(arguments: Arguments) -> None:
    plan = _data_plan(arguments)
    print(f"{len(data.prepare(plan).train.tokens):,} training tokens in {plan.run.data}")


def export(arguments: Arguments) -> None:
    run, asked = Run(arguments("output_dir")), _asked(arguments, Config)
    if asked and arguments("format") != "tfrecord":
        raise UserError(f"--{next(iter(asked))} applies only to --format=tfrecord.")
    if arguments("quantize") and arguments("format") != "onnx":
        raise UserError("--quantize applies only to --format=onnx.")
    load_tensorflow(arguments("verbose"))
    from bertpre.pipeline import exporting

    if arguments("format") == "tfrecord":
        plan = plan_examples(run, asked, masked_lm_prob=0.15)
        print(exporting.export_examples(plan, arguments("export_dir")))
    else:
        which, destination = arguments("checkpoint"), arguments("export_dir")
        print(exporting.export(run, arguments("format"), which, destination, arguments("quantize")))


def report(arguments: Arguments) -> None:
    from bertpre.pipeline import reporting

    names = [x for given in arguments("output_dir") for x in split_at_commas(given)]
    runs = [Run(name) for name in names]
    path = reporting.report(runs, arguments("output_file"))
    for run in runs:
        print(f"{run}: {printing.verdict(run)}")
    print(f"The report is {path}")


def inspect(arguments: Arguments) -> None:
    run = Run(arguments("output_dir") or "")
    named = arguments("input_file")
    if not arguments("output_dir") and len(named) == 1 and Run(named[0]).exists:
        run, named = Run(named[0]), ()
    corpus = _section(arguments, CorpusConfig)
    if not named:
        if not run.exists:
            raise UserError("Name text with --input_file, or a prepared run with --output_dir.")
        corpus = plan_examples(run, {}).config.corpus
    if arguments("dump"):
        for warning in inspection.inspect_text(corpus, sys.stdout.write)["warnings"]:
            log.warning("%s", warning)
        return
    if arguments("output_dir") or not named:
        if named:
            log.warning("This shows %s. To see --input_file, leave --output_dir out.", run)
        facts = inspection.inspect_run(plan_examples(run, {}))
    else:
        facts = inspection.inspect_text(corpus)
    print(printing.as_json(facts) if arguments("json") else printing.inspected(facts))


def evaluate(arguments: Arguments) -> None:
    find_files(arguments("input_file"))
    pretrained = open_model(arguments("model"))
    load_tensorflow(arguments("verbose"))
    from bertpre import inference

    if task := inference.scored_task(pretrained):
        if len(paths := arguments("input_file")) > 1:
            raise UserError(
                f"A model for {task.spec.task} is scored on one --input_file at a time."
            )
        results = inference.evaluate_labelled(
            pretrained, Path(paths[0]).expanduser(), _section(arguments, ReadingConfig),
            arguments("label_column") or "", arguments("max_seq_length"),
        )  # fmt: skip
        print(json.dumps(results) if arguments("json") else printing.evaluation(results))
        return
    corpus = _section(arguments, CorpusConfig)
    metrics = inference.evaluate(
        pretrained, corpus, arguments("max_seq_length"), arguments("eval_batch_size")
    )
    for line in describe(metrics.pop("corpus")):
        log.info("%s", line)
    print(json.dumps(metrics) if arguments("json") else printing.table(metrics))


def _load(arguments: Arguments, pretrained: Any = None) -> Any:
    pretrained = pretrained or open_model(arguments("model"))
    load_tensorflow(arguments("verbose"))
    from bertpre.inference import Model

    return Model(pretrained)


def fill_mask(arguments: Arguments) -> None:
    if not arguments.texts:
        raise UserError(f"Give a text, as in: bertpre fill_mask {arguments.command.example}")
    model = _load(arguments)
    filled = {text: model.fill_mask(text, arguments("top_k")) for text in arguments.texts}
    print(printing.guesses_as_json(filled) if arguments("json") else printing.guesses(filled))


def embed(arguments: Arguments) -> None:
    path = streams.output_path(arguments("output_file"), arguments("overwrite"))
    if path and path.suffix.lower() in _NOT_NUMPY:
        raise UserError(f"--output_file={path}: vectors are written for NumPy. End it in .npy.")
    with streams.input_file(arguments("input_file")) as name:
        found = inputs.from_file(name, _section(arguments, ReadingConfig), None)
        parts = _load(arguments)._embed_parts(found, arguments("pooling"), arguments("layer"))
        with streams.output_file(path) as file:
            if not path:
                return table.write_json_arrays(file, parts)
            size = table.write_npy(file, found.rows, parts)
    print(f"{found.rows:,} vectors of {size} numbers in {path}")


def finetune(arguments: Arguments) -> None:
    run = Run(arguments("output_dir"))
    plan = plan_finetuning(run, _asked(arguments, FinetuneConfig))
    load_tensorflow(arguments("verbose"))
    from bertpre.pipeline import finetuning

    result = finetuning.finetune(plan)
    if result.export_dir:
        print(printing.finetuned(result))


def predict(arguments: Arguments) -> None:
    path = streams.output_path(arguments("output_file"), arguments("overwrite"))
    suffix, pretrained = (
        table.table_suffix(path) if path else ".jsonl",
        open_model(arguments("model")),
    )
    if not (task := task_of(pretrained)):
        raise UserError(f"{pretrained.name} has no task head. Train one with `bertpre finetune`.")
    with streams.input_file(arguments("input_file"), task.spec.text_columns) as name:
        found = inputs.from_file(name, _section(arguments, ReadingConfig), task)
        parts = _load(arguments, pretrained)._predict_parts(found)
        with streams.output_file(path) as file:
            table.write_predictions(file, suffix, list(found.columns), parts)
    if path:
        print(f"{found.rows:,} predictions in {path}")
