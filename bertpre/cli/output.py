"""Results as text for standard output, and predictions and vectors as files."""

import contextlib
import csv
import io
import json
import logging
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from bertpre import storage
from bertpre.config import Config
from bertpre.errors import UserError
from bertpre.predict import Guess
from bertpre.read.columns import Row
from bertpre.read.corpus import describe_corpus
from bertpre.run import Result, Run
from bertpre.run.metrics import ON_TRAINING_DATA, counted, duration, format_metrics, scored_on
from bertpre.run.mixture import describe_sources

if TYPE_CHECKING:
    from bertpre.report.samples import Filled
    from bertpre.report.verdict import Verdict
    from bertpre.run.forecast import Forecast

log = logging.getLogger(__name__)

STANDARD = "-"  # standard input or output, in place of a file
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
# Without a call, a link or a sum, `@name` or `- item` runs nothing.
_LIVE_FORMULA = re.compile(r"\s*(=|[+\-@]([\d.]+[+*]|.*(\w\(|\|)))", re.DOTALL)
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")
_DELIMITERS = {".csv": ",", ".tsv": "\t", ".jsonl": None, ".ndjson": None}


def _program() -> str:
    """How to call bertpre from the user's shell, where `make` leaves .venv inactive."""
    if shutil.which("bertpre"):
        return "bertpre"
    python = min(os.path.relpath(sys.executable), sys.executable, key=len)
    return f"{shlex.quote(python)} -m bertpre"


def as_json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)


def metrics_table(metrics: Mapping[str, Any]) -> str:
    shown = {
        k: f"{v:.4f}" if isinstance(v, float) else v for k, v in metrics.items() if v is not None
    }
    return "\n".join(f"{name:<22} {value}" for name, value in shown.items())


def scores(results: Mapping[str, Any]) -> str:
    """Of a fine-tuned model."""
    rows = counted(results["eval_rows"], "training row" if results.get(ON_TRAINING_DATA) else "row")
    lines = [f"{results['task']}, on {rows}, with 95% intervals"]
    for name, (low, high) in results["intervals"].items():
        lines.append(f"{name:<22} {results[name] or 0:.4f}  ({low:.4f} to {high:.4f})")
    if "calibration_error" in results:
        lines.append(metrics_table({"calibration_error": results["calibration_error"]}))
    if simple := results.get("baseline"):
        name, (low, high) = simple["metric"], simple["interval"]
        lines.append(
            f"{simple['name']} has {name} {simple[name]:.4f} on these rows. The model's lead is "
            f"{simple['difference']:+.4f} ({low:+.4f} to {high:+.4f})."
        )
    lines += ["", "The worst mistakes:"] if results["mistakes"] else []
    for row in results["mistakes"][:10]:
        sure = f" ({row['probability']:.0%})" if row.get("probability") else ""
        lines.append(f"  {row['where']}: {row['text'][:100]!r}")
        lines.append(f"    labelled {row['label']!r}; predicted {row['prediction']!r}{sure}")
    return "\n".join(lines)


def trained(result: Result) -> str:
    metrics = result.metrics
    if "distillation_loss" in metrics or metrics.get(ON_TRAINING_DATA):
        return f"{_judged(Run(result.output_dir)).reason}\n{_verdict_and_report(result)}"
    if metrics.get("mlm_loss") is None:
        return f"No held-out loss could be measured at step {result.step:,}."
    lines = [
        f"Held-out MLM loss {metrics['mlm_loss']:.2f} after {counted(result.step, 'step')}; the "
        f"unigram baseline is {metrics['frequency_loss']:.2f}.",
        f"MLM accuracy: {metrics['mlm_accuracy']:.1%}.",
    ]
    if metrics["nsp_accuracy"] is not None:
        lines[1] += f" NSP accuracy: {metrics['nsp_accuracy']:.1%}."
    return "\n".join([*lines, _verdict_and_report(result)])


def _judged(run: Run) -> "Verdict":
    from bertpre.report import judge, read_history  # slow to import, and `predict` needs neither

    return judge(read_history(run))


def verdict(run: Run) -> str:
    found = _judged(run)
    reason = f" {found.reason}" if "baseline" in run.current_results() else ""
    return f"{found.headline}.{reason} {found.advice}"


def _verdict_and_report(result: Result) -> str:
    run = Run(result.output_dir)
    curves = f"\nThe curves are in {run.report}." if run.report.exists() else ""
    sources = result.metrics.get("by_source", [])
    names = Config.read_settings(run.config)["input_file"] if sources else ()
    return "\n".join([*describe_sources(names, sources), verdict(run) + curves])


def not_exported(run: Run) -> str:
    flag = shlex.quote(f"--output_dir={run.path}")
    return f"This training is not exported yet. To export it, run:\n  {_program()} export {flag}"


def pretrained(result: Result, examples: list["Filled"]) -> str:
    lines = [trained(result), ""]
    texts = [example.before + example.mask + example.after for example in examples]
    for text, example in zip(texts, examples, strict=True):
        best = ", ".join(f"{piece} {probability:.0%}" for piece, probability in example.guesses)
        lines += [f"  {text}", f"    was {example.truth}; predicted {best}", ""]
    text = texts[0] if texts else "Your text with a [MASK]."
    flag = shlex.quote(f"--model={result.output_dir}")
    command = f"fill_mask {flag} {shlex.quote(text)}"
    if "distillation_loss" in result.metrics:
        command = f"finetune {flag} --train_file=labelled.csv --output_dir=finetuned"
    lines += [
        f"The model is in {result.export_dir}, ready for transformers. Next, try:",
        f"  {_program()} {command}",
    ]
    return "\n".join(lines)


def finetuned(result: Result) -> str:
    model = shlex.quote(f"--model={result.output_dir}")
    example = f"predict {model} --input_file=new.csv --output_file=labelled.csv"
    if result.metrics["task"] == "embedding":
        example = f"embed {model} --input_file=texts.txt --output_file=texts.npy"
    rows, which = scored_on(result.metrics).capitalize(), f"at the best step ({result.step:,})"
    if result.metrics.get("exported") == "frozen":
        rows = "Cross-validated" if "cross_validation" in result.metrics else rows
        which = "with the encoder frozen"
    return (
        f"{rows}, {which}: {format_metrics(result.metrics)}\n"
        f"{_verdict_and_report(result)}\n"
        f"The metrics are in {result.output_dir / 'results.json'}, and the model in "
        f"{result.export_dir}. Next, try:\n"
        f"  {_program()} {example}"
    )


def guesses(filled: Mapping[str, list[list[Guess]]]) -> str:
    lines = []
    for text, masks in filled.items():
        lines.append(text)
        for number, best in enumerate(masks, 1):
            if len(masks) > 1:
                lines.append(f" mask {number}:")
            shown = (f"  {guess.probability:6.4f}  {guess.piece}" for guess in best)
            lines += [line.replace("\n", "\\n") for line in shown]  # a token may be a line break
    return "\n".join(lines)


def guesses_as_json(filled: Mapping[str, list[list[Guess]]]) -> str:
    found = [
        {"text": text, "masks": [[guess._asdict() for guess in best] for best in masks]}
        for text, masks in filled.items()
    ]
    return as_json(found)


def inspected(facts: dict[str, Any]) -> str:
    lines = describe_corpus(facts)
    for name in ("sentences_per_document", "characters_per_sentence"):
        sizes = ", ".join(f"{kind} {value:,}" for kind, value in facts[name].items())
        lines.append(f"{name.replace('_', ' ')}: {sizes}")
    if "examples" in facts:
        of_run = list(facts)[list(facts).index("vocab_size") : -1]
        lines += ["", metrics_table({name: facts[name] for name in of_run})]
        for example in facts["examples"]:
            lines += ["", example["text"], f"  targets: {' '.join(example['targets'])}"]
            if example["label"]:
                lines.append(f"  label: {example['label']}")
    return "\n".join(lines + [f"warning: {warning}" for warning in facts["warnings"]])


def forecast(plan: "Forecast", devices: str) -> str:
    """Valid TOML, with the plan in comments."""
    resolved, about = plan.resolved, "about " if plan.is_estimate else ""
    training, student = plan.training_seconds, ""
    if plan.student_seconds:
        student = f"# self-training may add: about {duration(plan.student_seconds)}\n"
    sources = "".join(f"# {' '.join(x.splitlines())}\n" for x in plan.announce_sources())
    return (
        f"{resolved.config.to_toml()}\n"
        f"# devices: {devices}\n"
        f"# micro-batches on each device: {resolved.micro_batches}\n"
        f"# architecture: {resolved.model.title}\n"
        f"# parameters: {resolved.model.parameters:,}\n"
        f"# tokens in the text: {about}{plan.corpus_tokens:,}\n"
        f"# tokens planned: about {plan.planned_tokens:,.0f}\n"
        f"# planned: about {counted(plan.planned_tokens / plan.corpus_tokens, 'epoch')}\n"
        f"{sources}"
        f"# time: about {duration(training + plan.other_seconds)}, of which "
        f"{duration(training)} for training\n{student}"
        f"# memory on each device: about {plan.memory_bytes / 1e9:.1f} GB"
    )


@contextlib.contextmanager
def output_path(name: str, overwrite: bool) -> Iterator[Path | None]:
    """None for standard output. Within the block, no other command may write that file."""
    if name == STANDARD:
        yield None
        return
    with storage.claimed(path := Path(name).expanduser(), "output_file"):
        if path.is_dir() or (path.exists() and not overwrite):
            raise UserError(
                f"--output_file={path} exists. Choose another name, or add --overwrite."
            )
        yield path


def output_file(path: Path | None) -> contextlib.AbstractContextManager[BinaryIO]:
    """A file appears whole or not at all."""
    return storage.new_file(path) if path else contextlib.nullcontext(sys.stdout.buffer)


def write_predictions(
    file: BinaryIO,
    suffix: str,
    columns: list[str],
    parts: Iterable[tuple[list[Row], list[Row]]],
    own_header: Mapping[str, str] | None = None,
) -> None:
    """Each part is rows of the input, which has these `columns`, and what to add to each.

    An input in CSV or TSV has its `own_header`, with each name as it was spelled. Its cells were
    a spreadsheet's already, and stay as they are unless they would run as a formula.
    """
    delimiter, names = _DELIMITERS[suffix], dict[str, str]()
    own = set(() if own_header is None else columns)
    for rows, added in parts:
        header = []
        if not names:
            names = _free_names(list(added[0]), columns)
            columns = [*columns, *names.values()]
            header = [dict(zip(columns, columns, strict=True)) | dict(own_header or {})]
        joined = [x | {names[k]: v for k, v in y.items()} for x, y in zip(rows, added, strict=True)]
        text = io.StringIO()
        if delimiter:
            csv.DictWriter(text, columns, delimiter=delimiter).writerows(
                {k: _cell(v, _LIVE_FORMULA if k in own else _FORMULA) for k, v in row.items()}
                for row in header + joined
            )
        else:
            text.writelines(json.dumps(x, ensure_ascii=False, default=str) + "\n" for x in joined)
        file.write(text.getvalue().encode(errors="replace"))
        file.flush()


def _free_names(ours: list[str], taken: list[str]) -> dict[str, str]:
    """The input's own columns are never replaced: ours take a suffix instead."""
    suffix = ""
    while any(name + suffix in taken for name in ours):
        suffix += "_new"
    if suffix:
        log.warning("The input has such columns already, so the new ones end in %s.", suffix)
    return {name: name + suffix for name in ours}


def _cell(value: Any, formula: re.Pattern[str]) -> str:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, float):
        return str(value)
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False, default=str)
    text = "" if value is None else str(value)
    return f"'{text}" if formula.match(text) and not _NUMBER.fullmatch(text) else text


def table_suffix(path: Path) -> str:
    if path.suffix.lower() not in _DELIMITERS:
        raise UserError(f"--output_file={path} must end in .csv, .tsv or .jsonl.")
    return path.suffix.lower()


def write_npy(file: BinaryIO, rows: int, parts: Iterable[np.ndarray]) -> int:
    """Parts [some rows, size] as one array. Returns the size."""
    size = 0
    for part in parts:
        if not size:
            size = part.shape[1]
            header = np.lib.format.header_data_from_array_1_0(part) | {"shape": (rows, size)}
            np.lib.format.write_array_header_1_0(file, header)
        file.write(part.tobytes())
    return size


def write_json_arrays(file: BinaryIO, parts: Iterable[np.ndarray]) -> None:
    """A vector on each line, with the digits that float32 needs."""
    for part in parts:
        np.savetxt(file, part, "[" + ", ".join(["%.9g"] * part.shape[1]) + "]")
        file.flush()
