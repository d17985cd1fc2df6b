"""Answers "is it working?" from a run's curves. docs/report.md states the rules."""

import statistics
from typing import NamedTuple

from bertpre.config import BUDGETS
from bertpre.report import standing
from bertpre.report.distillation import judge_distillation
from bertpre.report.history import History
from bertpre.run.metrics import Record, format_metrics
from bertpre.tasks import Task

# In MLM loss.
_BEYOND_UNIGRAM, _STILL_FALLING = 0.3, 0.02
_SMALL_RISE, _LARGE_RISE, _HUGE_RISE = 0.05, 0.3, 1.0
# In a task's score, and as multiples of an earlier loss.
_BEYOND_CHANCE, _STILL_RISING, _SMALL_LOSS_RISE, _LARGE_LOSS_RISE = 0.03, 0.003, 1.1, 1.5
_UNLEARNED_FRACTION = 0.25  # of the first loss; below it, even a doubled loss is small
_RECENT_FRACTION = 0.3  # of the steps so far
_NSP_BEYOND_CHANCE = 0.55
_TOO_MANY_SKIPPED = 3  # in a row
_LET_IT_RUN = "Let it run. If it has stopped, the same command resumes."
_LET_IT_DECAY = "Let it finish: a falling learning rate usually brings a further gain."
_LOWER_RATE = (
    "Start again in a new --output_dir with a --learning_rate a third as large. In 16-bit "
    "precision, try --precision=float32 too."
)
_RESUME_LOWER = (
    "Run the same command with a --learning_rate a third as large, or with --precision=float32: "
    "it resumes from the last good checkpoint. If the loss stays high, use a new --output_dir."
)


class Verdict(NamedTuple):
    state: str  # a key of _HEADLINES
    reason: str
    advice: str

    @property
    def headline(self) -> str:
        return _HEADLINES[self.state]


_HEADLINES = {
    "early": "Too early to tell",
    "guessing": "Still at the baseline",
    "learning": "Learning",
    "level": "Levelled off",
    "overfitting": "Overfitting",
    "diverged": "Diverged",
    "behind": "Behind the baseline",
    "worse": "Worse than the starting model",
}


def judge(run: History) -> Verdict:
    loss = "loss" if run.is_finetuning else run.score_name
    skipped = run.train[-1].get("skipped_in_a_row", 0) if run.train else 0
    if skipped >= _TOO_MANY_SKIPPED or (run.heldout and run.heldout[-1][loss] is None):
        reason = f"By step {run.latest['step']:,}, the loss or its gradient was no longer finite."
        return Verdict("diverged", reason, _RESUME_LOWER)
    heldout = [record for record in run.heldout if record[loss] is not None]
    if not heldout or not heldout[-1]["step"]:
        reason = "The model has not been evaluated since it began to train."
        return Verdict("early", reason, _LET_IT_RUN)
    if run.distils:
        return Verdict(*judge_distillation(run, _larger_budget(run)))
    if run.task:
        return _with_results(run, _of_finetuning(run, run.task, heldout))
    return _of_a_rising_loss(run, heldout) or _of_pretraining(run, heldout)


def _larger_budget(run: History) -> str:
    flags = " and ".join(f"--{name}" for name in BUDGETS if getattr(run.config.training, name))
    return f"run the same command with a larger {flags}"


def _training_loss(run: History, name: str, step: int) -> float:
    """The mean of the few records nearest to a step, since one alone is noisy."""
    known = [record for record in run.train if record[name] is not None]
    nearest = sorted(known, key=lambda record: abs(record["step"] - step))
    few = nearest[: min(5, max(1, len(known) // 4))]
    return statistics.fmean(record[name] for record in few) if few else float("nan")


def _before_recent(heldout: list[Record]) -> list[Record]:
    """Progress counts from the best of these, so that a bump in a flat curve is none."""
    limit = (1 - _RECENT_FRACTION) * heldout[-1]["step"]
    return [heldout[0], *(record for record in heldout if record["step"] <= limit)]


def _stopped_for_no_gain(run: History) -> bool:
    """A callback may also stop a run that has met a target, at its best step."""
    return run.stopped_early and run.best_step < run.heldout[-1]["step"]


def _of_a_rising_loss(run: History, heldout: list[Record]) -> Verdict | None:
    last, lowest = heldout[-1], min(heldout, key=lambda record: record["mlm_loss"])
    loss, baseline = last["mlm_loss"], last["frequency_loss"]
    if (rise := loss - lowest["mlm_loss"]) <= _SMALL_RISE:
        return None
    then, now = (_training_loss(run, "mlm_loss", x["step"]) for x in (lowest, last))
    risen = (
        f"The held-out loss has risen from {lowest['mlm_loss']:.2f} at step {lowest['step']:,} to "
        f"{loss:.2f}, and the training loss is {now:.2f}"
    )
    if not lowest["step"]:  # which has no training record of its own
        then = max(then, lowest["mlm_loss"])
    if now < min(then - _SMALL_RISE, loss, baseline):
        return _overfitting(risen, last["epoch"], has_best=bool(lowest["step"]))
    uses_context = loss < baseline - _BEYOND_UNIGRAM
    if run.done < 1 and uses_context and rise < _HUGE_RISE:
        usual = "That is usual while the learning rate is high on a model that was trained before."
        return Verdict("early", f"{risen}. {usual}", _LET_IT_DECAY)
    if rise > _LARGE_RISE or (uses_context and not lowest["step"]):
        return Verdict("diverged", f"{risen}.", _LOWER_RATE)
    return None


def _overfitting(risen: str, epochs: float, has_best: bool) -> Verdict:
    best = "Give `bertpre export` --checkpoint=best to take the best step. " if has_best else ""
    if epochs <= 1:
        return Verdict(
            "overfitting",
            f"{risen}. No text has been seen twice, so the held-out text is of another kind.",
            f"{best}If that kind matters, add some of it to the training text. If not, start a new "
            "--output_dir whose --eval_file is like the training text.",
        )
    return Verdict(
        "overfitting",
        f"{risen}: after {epochs:.1f} passes, the model fits its own text at the cost of other "
        "text.",
        f"{best}For a better model, start a new --output_dir with more text, fewer epochs or a "
        "higher --hidden_dropout_prob.",
    )


def _of_pretraining(run: History, heldout: list[Record]) -> Verdict:
    last, earlier = heldout[-1], min(_before_recent(heldout), key=lambda x: x["mlm_loss"])
    loss, baseline = last["mlm_loss"], last["frequency_loss"]
    beside = f"The held-out loss is {loss:.2f}; the unigram baseline is {baseline:.2f}."
    if loss > baseline - _BEYOND_UNIGRAM:
        patience = (
            "The classic recipe stays here for millions of tokens; --recipe=fast does not."
            if run.config.as_dict()["recipe"] == "classic"
            else "A healthy run leaves this level within a few hundred steps."
        )
        longer = _larger_budget(run) if run.done >= 1 else "let it run"
        return Verdict(
            "guessing",
            f"{beside} After {last['step']:,} steps, the model makes little use of context.",
            f"{patience} If this one is shorter, {longer}. If not, check the text with "
            "`bertpre inspect`, and start again with more of it or a lower --learning_rate.",
        )
    fall = earlier["mlm_loss"] - loss
    if fall < _STILL_FALLING or _stopped_for_no_gain(run):
        finished = (
            "More steps will bring little. Fine-tune it; a better result needs more text or a "
            "larger model."
        )
        return Verdict(
            "level",
            f"{beside} It has stopped falling.",
            finished if run.done >= 1 else _LET_IT_DECAY,
        )
    finished = f"It is ready to fine-tune. For a better model, {_larger_budget(run)}."
    return Verdict(
        "learning",
        f"{beside} It has fallen by {fall:.2f} since step {earlier['step']:,}.",
        finished if run.done >= 1 else _LET_IT_RUN,
    )


def _of_finetuning(run: History, task: Task, heldout: list[Record]) -> Verdict:
    def score(record: Record) -> float:
        return float(record[run.score_name] or 0)

    def shown(value: float) -> str:
        return format_metrics({run.score_name: value})

    first, last, best = heldout[0], heldout[-1], run.best
    baseline = task.constant_score(heldout[-1], run.score_name)
    lowest = min(heldout, key=lambda record: record["loss"])
    then, now = (_training_loss(run, "loss", x["step"]) for x in (lowest, last))
    reached = f"Held out, it has {shown(score(best))} at its best step, {best['step']:,}" + (
        f"; the {run.baseline_name} has {shown(baseline)}." if baseline else "."
    )
    too_high = max(_LARGE_LOSS_RISE * min(then, first["loss"]), _UNLEARNED_FRACTION * first["loss"])
    if now > too_high and last["loss"] > _LARGE_LOSS_RISE * lowest["loss"]:
        reason = f"The held-out loss has risen from {lowest['loss']:.2f} to {last['loss']:.2f}."
        return Verdict("diverged", f"{reason} The training loss has risen too.", _LOWER_RATE)
    if run.results.get("self_training", {}).get("exported") == "student":
        sides = shown(score(run.results)), shown(score(best))
        reason = "Held out, the student has {}, and the first model {}.".format(*sides)
        if task.gain(score(run.results), baseline) >= _BEYOND_CHANCE:
            return Verdict("level", reason, "It is ready for `bertpre predict`.")
    if task.gain(score(best), baseline) < _BEYOND_CHANCE or score(best) <= 0:
        check = "Let it run. If it stays here, check" if run.done < 1 else "Check"
        return Verdict(
            "guessing",
            reached,
            f"{check} that the text and label columns are the right ones. Then, in a new "
            "--output_dir, try another --learning_rate or more --num_train_epochs.",
        )
    if last["loss"] > _SMALL_LOSS_RISE * lowest["loss"] and (
        score(last) < score(best) - _STILL_RISING
    ):
        return Verdict(
            "overfitting",
            f"{reached} Since then it has fallen to {shown(score(last))}.",
            "The best step is the one exported, so nothing is lost. More labelled rows would help "
            "most; fewer --num_train_epochs would save time.",
        )
    earlier = max(_before_recent(heldout), key=score)
    if score(last) < score(earlier) + _STILL_RISING or _stopped_for_no_gain(run):
        finished = (
            "More epochs will bring little. Use it; a better score needs more labelled rows or a "
            "better pretrained model."
        )
        reason = f"{reached} It has stopped gaining."
        return Verdict("level", reason, finished if run.done >= 1 else _LET_IT_DECAY)
    finished = f"It is ready for `bertpre predict`. For a little more, {_larger_budget(run)}."
    reason = f"{reached} It has gained since step {earlier['step']:,}."
    return Verdict("learning", reason, finished if run.done >= 1 else _LET_IT_RUN)


def _with_results(run: History, verdict: Verdict) -> Verdict:
    """A finished run stands against the model that it started from, and against its baseline."""
    name, results = run.score_name, run.results
    before = results.get("starting_model", {}).get(name)
    if before is not None and verdict.state != "diverged":
        sides = [format_metrics({name: x}) for x in (results[name], before)]
        reason = "Held out, it has {}; the starting model has {}.".format(*sides)
        if results[name] < before:
            advice = "Keep the starting model, or start again with a third of the --learning_rate."
            verdict = Verdict("worse", reason, advice)
        else:
            verdict = Verdict(
                verdict.state, reason, "It is ready for `bertpre embed --pooling=model`."
            )
    if not (found := standing.against_baseline(run)):
        return verdict
    reason = f"{verdict.reason} {found.reason}"
    if found.side == "ahead" or verdict.state in ("diverged", "guessing", "worse"):
        return verdict._replace(reason=reason)
    return Verdict("behind" if found.side == "behind" else verdict.state, reason, found.advice)


def remarks(run: History) -> list[str]:
    """What is worth knowing beside the verdict."""
    found = list(run.results.get("warnings", []))
    if without := run.results.get("overlap", {}).get("without"):
        found.append(f"Without the held-out rows that are trained on: {format_metrics(without)}.")
    if skipped := (run.train[-1]["skipped_steps"] if run.train else 0):
        found.append(f"Steps skipped because their gradients were not finite: {skipped:,}.")
    last = run.heldout[-1] if run.heldout else {}
    if last.get("step") and (last.get("nsp_accuracy") or 1) < _NSP_BEYOND_CHANCE:
        found.append(
            f"NSP accuracy is still near chance ({last['nsp_accuracy']:.0%}). NSP is often "
            "learned later than masked tokens."
        )
    return found
