"""Answers "is it working?" from a run's curves. docs/report.md states the rules."""

import os
import statistics
from typing import NamedTuple

from bertpre.config import BUDGETS
from bertpre.report.history import History
from bertpre.run.metrics import Record, counted, describe_metrics, format_metrics

# In MLM loss.
_BEYOND_UNIGRAM, _STILL_FALLING = 0.3, 0.02
_PART_OF_UNIGRAM = 0.06  # which is less for an alphabet, where no model gains as much
_SMALL_RISE, _LARGE_RISE, _HUGE_RISE = 0.05, 0.3, 1.0
# In a task's score.
_BEYOND_CHANCE, _STILL_RISING = 0.03, 0.003
# As multiples of an earlier loss.
_SMALL_LOSS_FALL, _SMALL_LOSS_RISE, _LARGE_LOSS_RISE = 0.98, 1.1, 1.5
_UNLEARNED_FRACTION = 0.25  # of the first loss; below it, even a doubled loss is small
_RECENT_FRACTION = 0.3  # of the steps so far
_FEWEST_STEPS, _FEWEST_EPOCHS = 100, 0.5  # below which a curve says little
_CLOSE_COSINE = 0.9  # from which a distilled model's vectors can stand in for the full model's
_NSP_BEYOND_CHANCE = 0.55
_MANY_EPOCHS = 100
_TOO_MANY_SKIPPED = 3  # in a row

_HEADLINES = {
    "early": "Too early to tell",
    "unjudged": "Not judged",
    "guessing": "No better than {}",
    "learning": "Learning",
    "level": "Levelled off",
    "overfitting": "Overfitting",
    "diverged": "Diverged",
    "behind": "Behind {}",
    "worse": "Worse than the {}",
    "kept": "The {} is kept",
}
_STARTS = {"frozen": "probe", "starting_model": "starting model"}  # by their keys in results.json
_PUBLISHED = (
    "a published model, such as sentence-transformers/all-MiniLM-L6-v2 for English, or "
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
)
_LET_IT_RUN = "Let it run. If it has stopped, the same command resumes."
_LET_IT_DECAY = "Let it finish: a falling learning rate usually brings a further gain."
_START_LOWER = (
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
    rival: str = ""  # what the headline compares with

    @property
    def headline(self) -> str:
        return _HEADLINES[self.state].format(self.rival)


class _Signs:
    """What the rules ask about a run. Only the thresholds depend on the kind of run."""

    diverged = worse = overfits = rises_for_now = guesses = cut_short = False

    def __init__(self, run: History) -> None:
        name, task, constant = run.loss_name, run.task, run.constant_score or 0.0
        heldout = [record for record in run.heldout if record[name] is not None]
        self.first, self.last = heldout[0], heldout[-1]
        self.lowest = min(heldout, key=lambda record: record[name])
        first, loss, lowest = (record[name] for record in (self.first, self.last, self.lowest))
        then, now = (_training_loss(run, record["step"]) for record in (self.lowest, self.last))
        self.training_loss = now
        # Progress counts from the best of the earlier records, so a bump in a flat curve is none.
        limit = (1 - _RECENT_FRACTION) * self.last["step"]
        earlier = [self.first, *(record for record in heldout if record["step"] <= limit)]
        self.earlier = (max if task else min)(earlier, key=run.score)
        self.finished, self.too_short = run.done >= 1, self.last["step"] < _FEWEST_STEPS
        self.is_student = run.results.get("self_training", {}).get("exported") == "student"
        self.kept = _STARTS.get(run.results.get("exported", ""), "")  # if step 0 is the model
        self.is_lexical = bool(task and "lexical_start" in task.spec.options)
        self.starts = _STARTS | ({"starting_model": "lexical start"} if self.is_lexical else {})
        # Only rows that took no part in choosing the model can show a lead beyond the noise.
        simple = run.results.get("baseline", {})
        low, high = simple.get("verdict", {}).get("interval", (-1, 1))  # of the model's lead
        self.behind = high < 0
        self.tied = low <= 0 <= high if "verdict" in simple else simple.get("difference", 1) <= 0

        if task:
            exported, start = run.score(run.final), run.results.get("starting_model", {})
            self.drop = run.score(run.best) - run.score(self.last)
            too_high = max(_LARGE_LOSS_RISE * min(then, first), _UNLEARNED_FRACTION * first)
            self.diverged = now > too_high and loss > _LARGE_LOSS_RISE * lowest
            self.worse = start.get(run.score_name) is not None and exported < run.score(start)
            self.guesses = task.gain(exported, constant) < _BEYOND_CHANCE or exported <= 0
            # The curves are the first model's, and say nothing of another that has learned.
            by_curves = not (self.guesses or self.is_student or self.kept)
            self.overfits = by_curves and loss > _SMALL_LOSS_RISE * lowest
            self.overfits &= self.drop > _STILL_RISING
            gains = by_curves and run.score(self.last) >= run.score(self.earlier) + _STILL_RISING
            is_early = self.too_short or run.latest["epoch"] < _FEWEST_EPOCHS
            is_brief = self.finished and not run.stopped_early and run.latest["epoch"] < 1
            self.cut_short = (run.ran_out_of_time and is_early) or (is_brief and self.too_short)
            self.cut_short &= self.last["step"] > 0
            self.too_short = self.cut_short and (self.guesses or (by_curves and self.too_short))
        elif run.distils:  # its loss has no baseline, so it is held against step 0
            self.worse = self.finished and loss > first
            self.rises_for_now = not self.finished and loss > first
            self.overfits = self.finished and loss > _SMALL_LOSS_RISE * lowest
            gains = loss < _SMALL_LOSS_FALL * self.earlier[name]
        else:
            rise, never_fell = loss - lowest, not self.lowest["step"]
            then = max(then, lowest) if never_fell else then  # step 0 has no training record
            self.guesses = loss > constant - min(_BEYOND_UNIGRAM, _PART_OF_UNIGRAM * constant)
            if rise > _SMALL_RISE:
                self.overfits = now < min(then - _SMALL_RISE, loss, constant)
                self.rises_for_now = not self.finished and not self.guesses and rise < _HUGE_RISE
                is_harmed = rise > _LARGE_RISE or (never_fell and not self.guesses)
                self.diverged = is_harmed and not self.overfits and not self.rises_for_now
            gains = self.earlier[name] - loss >= _STILL_FALLING
        # A callback may also stop a run that has met a target, at its best step.
        self.improves = gains and not (run.stopped_early and run.best_step < self.last["step"])


def _training_loss(run: History, step: int) -> float:
    """The mean of the few records nearest to a step, since one alone is noisy."""
    known = [record for record in run.train if record.get(run.loss_name) is not None]
    nearest = sorted(known, key=lambda record: abs(record["step"] - step))
    few = nearest[: min(5, max(1, len(known) // 4))]
    return statistics.fmean(record[run.loss_name] for record in few) if few else float("nan")


class _Words(NamedTuple):
    """What the shared sentences leave to the kind of run."""

    scores: str  # opens every reason
    use: str  # what the finished model is good for
    needs: str  # what a better model needs
    check: str = ""  # what to do about a model that only guesses


def _words(run: History, facts: _Signs) -> _Words:
    first, last = facts.first, facts.last
    if run.distils:
        is_close = last["teacher_cosine"] >= _CLOSE_COSINE
        return _Words(
            "Held out, the cosine between its vectors and the full model's has gone from "
            f"{first['teacher_cosine']:.3f} to {last['teacher_cosine']:.3f}, and the distillation "
            f"loss from {run.score(first):.3g} to {run.score(last):.3g}.",
            "It is ready to use." if is_close else "It is still far from the full model.",
            "more text or more layers",
        )
    if not run.task:
        patience = "A healthy run leaves this level within a few hundred steps."
        if run.config.as_dict()["recipe"] == "classic":
            patience = (
                "The classic recipe stays here for millions of tokens; --recipe=fast does not."
            )
        return _Words(
            f"The held-out loss is {run.score(last):.2f}; the unigram baseline is "
            f"{run.constant_score:.2f}.",
            "It is ready to fine-tune.",
            "more text or a larger model",
            f"{patience} If this one is shorter, {_go_on(run)}. If not, check the text with "
            "`bertpre inspect`, and start again with more of it or a lower --learning_rate.",
        )

    def shown(record: Record) -> str:
        return format_metrics({run.score_name: run.score(record)})

    folds = run.results.get("cross_validation")
    subject = "the fine-tuned model" if folds else "it"  # the folds' models are named before it
    exported = f"{subject} has {shown(run.final)} at its best step, {run.final['step']:,}"
    scores = [f"the student has {shown(run.final)}" if facts.is_student else exported]
    scores = [f"the {facts.kept} has {shown(run.final)}"] if facts.kept else scores
    if facts.is_student and (of_first := run.results["self_training"].get("first")):
        scores.append(f"the first model has {shown(of_first)}")
    for key, name in facts.starts.items():
        if (start := run.results.get(key, {})).get(run.score_name) is not None and not facts.kept:
            scores.append(f"the {name} has {shown(start)}")
    if run.constant_score:
        scores.append(f"the {run.constant_name} has {shown({run.score_name: run.constant_score})}")
    command = "predict" if run.task.has_new_head else "embed"
    check = "Check" if facts.finished else "Let it run. If it stays here, check"
    said = f"Held out, {'; '.join(scores)}."
    if folds:
        if not facts.kept:
            teacher = run.results.get("self_training", {}).get("teacher", {})
            of_folds = {"the probe": folds["frozen"], "the teacher": teacher.get("cross_validated")}
            if simple := folds.get("baseline"):
                of_folds[simple["name"]] = simple[run.score_name]
            scores = [f"{k} has {shown({run.score_name: x})}" for k, x in of_folds.items() if x]
        by_folds = f"Cross-validated on all {folds['rows']:,} rows, {'; '.join(scores)}."
        said = by_folds if facts.kept else f"{by_folds} {said}"
    return _Words(
        said,
        f"It is ready for `bertpre {command}`.",
        "more labelled rows or a better pretrained model",
        f"{check} that the text and label columns are the right ones. Then, in a new "
        "--output_dir, try another --learning_rate or more --num_train_epochs.",
    )


def _go_on(run: History) -> str:
    flags = " and ".join(f"--{name}" for name in BUDGETS if getattr(run.config.training, name))
    return f"run the same command with a larger {flags}" if run.done >= 1 else "let it run"


def _against_simple_model(run: History, facts: _Signs) -> tuple[str, str]:
    """How a finished run stands against TF-IDF or its like, and advice if it is no better."""
    if not (simple := run.results.get("baseline")):
        return "", ""
    name, metric, judged = simple["name"], simple["metric"], simple.get("verdict")
    lead = (judged or simple)["difference"]
    gap = f"the model is {abs(100 * lead):.1f} points {'better' if lead > 0 else 'worse'}"
    gap = gap if lead else "the two are equal"
    choice = f"For now, {name} {'would serve as well' if facts.tied else 'is the better choice'}."
    if judged:
        ours, theirs = (format_metrics({metric: judged[x] or 0.0}) for x in ("model", "baseline"))
        reason = (
            f"On the {judged['rows']:,} held-out rows that took no part in choosing it, the model "
            f"has {ours} and {name} has {theirs}: {gap}, which is "
            f"{'within' if facts.tied else 'beyond'} the noise."
        )
    else:
        reason = (
            f"On the same rows, {name} has {format_metrics({metric: simple[metric] or 0.0})}: "
            f"{gap}. Those rows also chose the model, so they cannot show whether a gap is real."
        )
        choice = f"For now, {name} may serve {'better' if lead else 'as well'}."
    code = f" The report has the lines of scikit-learn for {name}." * ("code" in simple)
    if facts.cut_short:
        return reason, f"{choice} For a fair comparison, {_go_on(run)}.{code}"
    return reason, f"{choice} {_next_to_try(run)}{code}"


def _next_to_try(run: History) -> str:
    """For a run that more steps would not help."""
    settings, results = run.config.as_dict(), run.results
    tries = f"pretrain for longer on text of this domain, or start from {_PUBLISHED}"
    if not os.path.isabs(settings["model"] or "/"):  # it is from the Hub
        tries = (
            "start from a larger model, from one of this language or domain, or from this one "
            "after `bertpre pretrain` on your own text"
        )
    if run.task and run.task.can_self_train and not settings["unlabeled_file"]:
        flags = "" if "self_training" in results else " and --self_training"
        tries = f"give more text as --unlabeled_file{flags}, {tries}"
    frozen, simple = results.get("frozen"), results.get("baseline")
    is_limit = frozen and simple and run.score(frozen) < run.score(simple)
    limit = "The encoder is the limit: its probe is behind. " if is_limit else ""
    return f"{limit}In a new run, {tries}."


def _why_kept(run: History) -> tuple[str, str]:
    """Why step 0 is the model, and what could make a better one."""
    if training := run.results.get("training"):
        before, after = (format_metrics({run.score_name: training[x]}) for x in ("before", "after"))
        rows = counted(training["rows"], "held-out row")
        return f"Training brought no clear gain: from {before} to {after}, on {rows}.", ""
    if run.config.as_dict()["freeze_encoder"]:
        return "", "To train the encoder too, leave --freeze_encoder out in a new run."
    return (
        "--max_minutes left time for too few steps to improve on it.",
        "To train the encoder too, run the same command with a larger --max_minutes.",
    )


def _overfitting(run: History, facts: _Signs, risen: str) -> tuple[str, str]:
    """The reason and the advice."""
    if run.task:
        return (
            f"Since that step, its score has fallen by {100 * facts.drop:.1f} points.",
            "The best step is the one exported, so nothing is lost. More labelled rows would help "
            "most; fewer --num_train_epochs would save time.",
        )
    best = "Give `bertpre export` --checkpoint=best to take the best step. "
    best = best if facts.lowest["step"] else ""
    if (epochs := facts.last["epoch"]) <= 1:
        return (
            f"{risen} No text has been seen twice, so the held-out text is of another kind.",
            f"{best}If that kind matters, add some of it to the training text. If not, start a new "
            "--output_dir whose --eval_file is like the training text.",
        )
    return (
        f"{risen} After {epochs:,.1f} passes, the model fits its own text at the cost of others.",
        f"{best}For a better model, start a new --output_dir with more text, fewer epochs or a "
        "higher --hidden_dropout_prob.",
    )


def judge(run: History) -> Verdict:
    name = run.loss_name
    skipped = run.train[-1].get("skipped_in_a_row", 0) if run.train else 0
    if skipped >= _TOO_MANY_SKIPPED or (run.heldout and run.heldout[-1][name] is None):
        reason = f"By step {run.latest['step']:,}, the loss or its gradient was no longer finite."
        return Verdict("diverged", reason, _RESUME_LOWER)
    if not run.heldout or not (run.heldout[-1]["step"] or run.results):
        reason = "The model has not been evaluated since it began to train."
        return Verdict("early", reason, _LET_IT_RUN)

    if not run.has_heldout:
        scores = describe_metrics(run.results or run.heldout[-1])
        reason = f"Nothing is held out, so these are training scores: {scores}."
        advice = "To see what it has learned, give `bertpre evaluate` data that it has not seen."
        return Verdict("unjudged", reason, advice)

    facts = _Signs(run)
    words, step = _words(run, facts), facts.last["step"]
    risen = (
        f"The held-out loss has risen from {facts.lowest[name]:.3g} at step "
        f"{facts.lowest['step']:,} to {facts.last[name]:.3g}, and the training loss is "
        f"{facts.training_loss:.3g}."
    )
    usual = "That is usual while the learning rate is high on a model that was trained before."
    short = f"A run that is only at step {step:,} is too short to judge."
    guessing = f"By step {step:,}, the model has learned little from its input." * bool(step)
    gained = f"It has improved since step {facts.earlier['step']:,}."
    stalled = "" if facts.is_student else "It has stopped improving."
    overfitting, take_best = _overfitting(run, facts, risen)
    standing, catch_up = _against_simple_model(run, facts)
    longer, learning, level = _LET_IT_RUN, _LET_IT_RUN, _LET_IT_DECAY
    if facts.finished:
        longer = f"To see whether it learns, {_go_on(run)}."
        learning = f"{words.use} For a better model, {_go_on(run)}."
        level = f"More steps will bring little. {words.use} A better model needs {words.needs}."
    if facts.is_student and run.student and run.student.ran_out_of_time:
        stalled = f"--max_minutes ended the student at step {run.student.latest['step']:,}."
        level = f"{words.use} For a better model, run the same command with a larger --max_minutes."
    why_kept, train_more = _why_kept(run) if facts.kept else ("", "")
    if facts.kept:
        further = f"To train for longer, {_go_on(run)}." if facts.cut_short else _next_to_try(run)
        level = words.use if train_more else f"{words.use} {further}"
    if facts.tied:
        take_best = learning = level = catch_up
    go_back = "" if facts.is_lexical else "The starting model is the better choice. "

    rules = [  # whether it holds, the state, the reason, the advice
        (facts.diverged, "diverged", risen, _START_LOWER),
        (facts.worse, "worse", "", go_back + _START_LOWER),
        (facts.behind and not facts.guesses, "behind", "", catch_up),
        (facts.overfits, "overfitting", overfitting, take_best),
        (facts.rises_for_now, "early", f"{risen} {usual}", _LET_IT_DECAY),
        (facts.too_short, "early", short, longer),
        (facts.guesses, "guessing", guessing, words.check),
        (bool(facts.kept), "kept", "", level),
        (facts.improves, "learning", gained, learning),
        (True, "level", stalled, level),
    ]
    _, state, reason, advice = next(rule for rule in rules if rule[0])
    if facts.cut_short:
        part = counted(run.latest["epoch"], "epoch")
        budget = "--max_minutes" if run.ran_out_of_time else "The budget"
        advice = f"{budget} ended training at step {step:,}, after {part}. {advice}"
    rivals = {"behind": run.results.get("baseline", {}).get("name"), "kept": facts.kept}
    rivals["worse"] = facts.starts["starting_model"]
    reason = " ".join(filter(None, [words.scores, reason, standing, why_kept]))
    advice = f"{advice} {train_more}".strip()
    return Verdict(state, reason, advice, rivals.get(state, f"the {run.constant_name}"))


def repeats_warning(epochs: float) -> str:
    if epochs < _MANY_EPOCHS:
        return ""
    return (
        f"The budget is enough to read the same text {epochs:,.0f} times, so the model may learn "
        "it by heart. Give it more text, or a smaller budget."
    )


def remarks(run: History) -> list[str]:
    """What is worth knowing beside the verdict."""
    found = list(run.results.get("warnings", []))
    found += filter(None, [repeats_warning(run.latest["epoch"])])
    if skipped := (run.train[-1]["skipped_steps"] if run.train else 0):
        found.append(f"Steps skipped because their gradients were not finite: {skipped:,}.")
    last = run.heldout[-1] if run.heldout else {}
    if last.get("step") and (last.get("nsp_accuracy") or 1) < _NSP_BEYOND_CHANCE:
        found.append(
            f"NSP accuracy is still near chance ({last['nsp_accuracy']:.0%}). NSP is often "
            "learned later than masked tokens."
        )
    return found
