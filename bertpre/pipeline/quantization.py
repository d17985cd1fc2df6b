"""What int8 weights gain and lose against float32, on a run's own held-out data."""

import logging
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from bertpre.dataset.sequences import Encoding, Inputs
from bertpre.errors import UserError
from bertpre.model.runner import Runner
from bertpre.pipeline import labelled
from bertpre.pipeline.plan import plan_finetuning
from bertpre.pretrained.handle import PretrainedModel
from bertpre.run.folder import Run
from bertpre.tasks import task_of

log = logging.getLogger(__name__)

_LARGE_LOSS = 0.01  # of a score that is 1 at best


class _OnnxRunner(Runner):
    def __init__(self, session: Any, output: str, encoding: Encoding) -> None:
        super().__init__(lambda tokens: tokens, encoding)
        self._session, self._output, self.seconds = session, output, 0.0

    def _run(self, inputs: Inputs) -> np.ndarray:
        arrays = (inputs.token_ids, inputs.sequence_ids, inputs.type_ids)
        feed = dict(zip((x.name for x in self._session.get_inputs()), arrays, strict=False))
        started = time.perf_counter()
        (found,) = self._session.run([self._output], feed)
        self.seconds += time.perf_counter() - started
        return found


def comparison(
    run: Run, pretrained: PretrainedModel, sentences: list[str]
) -> Callable[[Any, Any], list[str]]:
    """A fine-tuned model is scored on its held-out rows, and any other is run on `sentences`."""
    encoding, task = (
        Encoding(pretrained.tokenizer, pretrained.embedding_length),
        task_of(pretrained),
    )

    def compare(*sessions: Any) -> list[str]:
        output = task.output_name if task else "last_hidden_state"
        exact, small = runners = [_OnnxRunner(x, output, encoding) for x in sessions]
        try:
            change = (
                _scores(run, pretrained, runners)
                if pretrained.task
                else _cosine(sentences, runners, bool(task))
            )
        except UserError as error:
            log.warning("The held-out data cannot be read: %s", error)
            return ["The speed and the score were not measured."]
        return [f"Speed: {exact.seconds / small.seconds:.2f} times that of float32.", change]

    return compare


def _scores(run: Run, pretrained: PretrainedModel, runners: list[_OnnxRunner]) -> str:
    data = labelled.read_data(plan_finetuning(run, {}), pretrained, keeps_copies=False)
    task, heldout = task_of(pretrained), data.heldout
    assert task
    found = (task.metrics(task.predict_labelled(x, heldout), heldout.targets) for x in runners)
    before, after = (metrics[data.headline] or 0.0 for metrics in found)
    if before - after > _LARGE_LOSS:
        log.warning("int8 loses more than a point here. Consider exporting without --quantize.")
    return (
        f"Held-out {data.headline} on {len(heldout):,} rows: {after:.4f}, against {before:.4f} in "
        f"float32 ({100 * (after - before):+.2f} points)."
    )


def _cosine(sentences: list[str], runners: list[_OnnxRunner], are_pooled: bool) -> str:
    if not sentences:
        raise UserError("the run has no held-out text.")
    sequences = runners[0].encoding.cut([sentences])
    means = [
        run(sequences) if are_pooled else np.array([x.mean(0) for x in run.by_token(sequences)])
        for run in runners
    ]
    exact, small = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in means)
    return (
        f"The vectors of {len(sentences):,} held-out sentences have a mean cosine of "
        f"{(exact * small).sum(axis=1).mean():.4f} with those of float32."
    )
