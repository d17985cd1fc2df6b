"""Results as text for standard output."""

import json
import os
import shlex
import shutil
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from bertpre.corpus.summary import describe
from bertpre.pipeline.inspection import Forecast
from bertpre.report.history import read_history
from bertpre.report.verdict import judge
from bertpre.run.folder import Result, Run
from bertpre.run.metrics import format_metrics

if TYPE_CHECKING:
    from bertpre.inference import Guess
    from bertpre.report.samples import Filled


def _program() -> str:
    """How to call bertpre from the user's shell, where `make` leaves .venv inactive."""
    if shutil.which("bertpre"):
        return "bertpre"
    python = min(os.path.relpath(sys.executable), sys.executable, key=len)
    return f"{shlex.quote(python)} -m bertpre"


def as_json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)


def table(metrics: Mapping[str, Any]) -> str:
    shown = {
        k: f"{v:.4f}" if isinstance(v, float) else v for k, v in metrics.items() if v is not None
    }
    return "\n".join(f"{name:<22} {value}" for name, value in shown.items())


def evaluation(results: Mapping[str, Any]) -> str:
    """Of a fine-tuned model."""
    lines = [f"{results['task']}, on {results['eval_rows']:,} rows, with 95% intervals"]
    for name, (low, high) in results["intervals"].items():
        lines.append(f"{name:<22} {results[name] or 0:.4f}  ({low:.4f} to {high:.4f})")
    if "calibration_error" in results:
        lines.append(table({"calibration_error": results["calibration_error"]}))
    if without := results.get("overlap", {}).get("without"):
        lines += ["", "Without the rows that it was fine-tuned on:", table(without)]
    lines += ["", "The worst mistakes:"] if results["mistakes"] else []
    for row in results["mistakes"][:10]:
        sure = f" ({row['probability']:.0%})" if row.get("probability") else ""
        lines.append(f"  {row['where']}: {row['text'][:100]!r}")
        lines.append(f"    labelled {row['label']!r}; predicted {row['prediction']!r}{sure}")
    return "\n".join(lines)


def trained(result: Result) -> str:
    metrics = result.metrics
    if "distillation_loss" in metrics:
        return (
            f"{judge(read_history(Run(result.output_dir))).reason}\n{_verdict_and_report(result)}"
        )
    if metrics.get("mlm_loss") is None:
        return f"No held-out loss could be measured at step {result.step:,}."
    lines = [
        f"Held-out MLM loss {metrics['mlm_loss']:.2f} after {result.step:,} steps; the unigram "
        f"baseline is {metrics['frequency_loss']:.2f}.",
        f"MLM accuracy: {metrics['mlm_accuracy']:.1%}.",
    ]
    if metrics["nsp_accuracy"] is not None:
        lines[1] += f" NSP accuracy: {metrics['nsp_accuracy']:.1%}."
    return "\n".join([*lines, _verdict_and_report(result)])


def verdict(run: Run) -> str:
    found = judge(read_history(run))
    reason = f" {found.reason}" if "baseline" in run.current_results() else ""
    return f"{found.headline}.{reason} {found.advice}"


def _verdict_and_report(result: Result) -> str:
    run = Run(result.output_dir)
    curves = f"\nThe curves are in {run.report}." if run.report.exists() else ""
    return verdict(run) + curves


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
        example = f"embed {model} --pooling=model --input_file=texts.txt --output_file=texts.npy"
    return (
        f"Held out, at the best step ({result.step:,}): {format_metrics(result.metrics)}\n"
        f"{_verdict_and_report(result)}\n"
        f"The metrics are in {result.output_dir / 'results.json'}, and the model in "
        f"{result.export_dir}. Next, try:\n"
        f"  {_program()} {example}"
    )


def guesses(filled: Mapping[str, list[list["Guess"]]]) -> str:
    lines = []
    for text, masks in filled.items():
        lines.append(text)
        for number, best in enumerate(masks, 1):
            if len(masks) > 1:
                lines.append(f" mask {number}:")
            lines += [f"  {guess.probability:6.4f}  {guess.piece}" for guess in best]
    return "\n".join(lines)


def guesses_as_json(filled: Mapping[str, list[list["Guess"]]]) -> str:
    return as_json(
        [
            {"text": text, "masks": [[guess._asdict() for guess in best] for best in masks]}
            for text, masks in filled.items()
        ]
    )


def inspected(facts: dict[str, Any]) -> str:
    lines = describe(facts)
    for name in ("sentences_per_document", "characters_per_sentence"):
        sizes = ", ".join(f"{kind} {value:,}" for kind, value in facts[name].items())
        lines.append(f"{name.replace('_', ' ')}: {sizes}")
    if "examples" in facts:
        of_run = list(facts)[list(facts).index("vocab_size") : -1]
        lines += ["", table({name: facts[name] for name in of_run})]
        for example in facts["examples"]:
            lines += ["", example["text"], f"  targets: {' '.join(example['targets'])}"]
            if example["label"]:
                lines.append(f"  label: {example['label']}")
    return "\n".join(lines + [f"warning: {warning}" for warning in facts["warnings"]])


def forecast(plan: Forecast, devices: str) -> str:
    """Valid TOML, with the plan in comments."""
    config, about = plan.config, "about " if plan.is_estimate else ""
    return (
        f"{config.settings.to_toml()}\n"
        f"# devices: {devices}\n"
        f"# micro-batches on each device: {config.training.gradient_accumulation_steps}\n"
        f"# parameters: {config.model.parameters:,}\n"
        f"# tokens in the text: {about}{plan.corpus_tokens:,}\n"
        f"# tokens planned: about {plan.planned_tokens:,.0f}\n"
        f"# epochs planned: about {plan.planned_tokens / plan.corpus_tokens:.3g}\n"
        f"# memory on each device: about {plan.memory_bytes / 1e9:.1f} GB"
    )
