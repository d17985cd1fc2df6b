"""How a finished fine-tuning run stands against its baseline, and what to try next."""

from typing import NamedTuple

from bertpre.report.history import History
from bertpre.run.metrics import format_metrics
from bertpre.tasks.table import TableTask


class Standing(NamedTuple):
    side: str  # ahead, level or behind
    reason: str
    advice: str


def against_baseline(run: History) -> Standing | None:
    if not (baseline := run.results.get("baseline")):
        return None
    name, metric, (low, high) = baseline["name"], baseline["metric"], baseline["interval"]
    side = "ahead" if low > 0 else "behind" if high < 0 else "level"
    lead = baseline["difference"]
    who = f"the model is {abs(100 * lead):.1f} points {'better' if lead > 0 else 'worse'}"
    where = "within" if side == "level" else "beyond"
    reason = (
        f"The baseline, {name}, has {format_metrics({metric: baseline[metric] or 0.0})}: "
        f"{who if lead else 'the two are equal'}, which is "
        f"{where} the noise of {run.results['eval_rows']:,} rows."
    )
    tries = ["pretrain for longer on text like the task's own", "start from a published model"]
    if isinstance(run.task, TableTask) and not run.config.as_dict()["unlabeled_file"]:
        flags = "" if "self_training" in run.results else " and --self_training"
        tries.insert(0, f"give more of such text as --unlabeled_file{flags}")
    choice = "The baseline is the better choice" if side == "behind" else "Either would serve"
    advice = f"{choice} for now. In a new run, {', '.join(tries[:-1])}, or {tries[-1]}."
    return Standing(side, reason, advice)
