"""The verdict on a run that distils. Its loss has no baseline, so it is held against step 0."""

from bertpre.report.history import History

_LOSS = "distillation_loss"
_RECENT_FRACTION = 0.3  # of the steps so far
_STILL_FALLING, _RISEN = 0.98, 1.1  # as multiples of an earlier loss
_CLOSE = 0.9  # the cosine from which its vectors can stand in for the full model's


def judge_distillation(run: History, larger_budget: str) -> tuple[str, str, str]:
    """The state, the reason and the advice, for a run that has been evaluated since step 0."""
    heldout = [record for record in run.heldout if record[_LOSS] is not None]
    first, last = heldout[0], heldout[-1]
    reason = (
        f"Held out, the cosine between its vectors and the full model's has gone from "
        f"{first['teacher_cosine']:.3f} to {last['teacher_cosine']:.3f}, and the distillation loss "
        f"from {first[_LOSS]:.3g} to {last[_LOSS]:.3g}."
    )
    is_done, let_it_run = run.done >= 1, "Let it run. If it has stopped, the same command resumes."
    if last[_LOSS] > first[_LOSS]:
        lower = "Start again in a new --output_dir with a --learning_rate a third as large."
        return ("worse", reason, lower) if is_done else ("early", reason, let_it_run)
    lowest = min(heldout, key=lambda record: record[_LOSS])
    if is_done and last[_LOSS] > _RISEN * lowest[_LOSS]:
        return (
            "overfitting",
            f"{reason} The loss was lowest at step {lowest['step']:,}.",
            "Give `bertpre export` --checkpoint=best to take that step, or add text.",
        )
    before = [x for x in heldout if x["step"] <= (1 - _RECENT_FRACTION) * last["step"]] or [first]
    if last[_LOSS] < _STILL_FALLING * min(record[_LOSS] for record in before):
        finished = f"It is ready to use. To come closer to the full model, {larger_budget}."
        if last["teacher_cosine"] < _CLOSE:
            finished = f"It is still far from the full model. Add text, or {larger_budget}."
        return "learning", reason, finished if is_done else let_it_run
    finished = "More steps will bring little. To come closer, add text or keep more layers."
    return "level", f"{reason} It has stopped falling.", finished if is_done else let_it_run
