"""The end of a fine-tuning run: which model is exported, and results.json."""

import logging
from typing import Any

import numpy as np
import safetensors.numpy

from bertpre import storage
from bertpre.finetuning import self_training
from bertpre.finetuning.job import Job
from bertpre.run import Outcome
from bertpre.run.checkpoints import POOLED_BY, Checkpoint
from bertpre.run.metrics import SAMPLED_ROWS, read_records
from bertpre.tasks.base import Metrics

log = logging.getLogger(__name__)


def write_results(job: Job, self_trains: bool, warnings: list[str]) -> Metrics:
    """Chooses between the best of the first stage and any student; calibrates, and scores."""
    run, data, judge, task = job.run, job.data, job.judge, job.data.task
    best, first, folds = job.best_so_far(), run.own_checkpoint(), job.prober.folds(run)
    metric, probe_rows, rows = task.headline, job.probe_rows, len(data.first_stage)
    start_name = "frozen" if probe_rows else "starting_model"
    exported = "first" if best.state.step else start_name
    more, rivals = dict[str, Any](warnings=warnings), dict[str, np.ndarray]()

    def scores(checkpoint: Checkpoint) -> Metrics:
        return {"step": checkpoint.state.step, **judge.scores(judge.scored(checkpoint))}

    trained = {"first": scores(first)} if first.state.step else {}
    logged = next((x for x in read_records(run.metrics) if x["split"] == "eval"), {})
    if start := job.step_0():
        more[start_name] = judge.scores(judge.scored(start))
    elif job.has_start or not task.has_new_head:
        more[start_name] = {metric: None if SAMPLED_ROWS in logged else logged.get(metric)}
    of_folds: Metrics = {}
    if folds and start:
        of_folds["rows"] = len(data.whole or ())
        of_folds["frozen"] = folds.scores(folds.scored(start))[metric]
        if first.manifest.settings["baseline"]:
            name, rival = folds.best_rival()
            of_folds["baseline"] = {"name": name, metric: folds.scores(rival)[metric]}
        more["cross_validation"] = of_folds
    if self_trains:
        last = run.student.own_checkpoint("last")
        lesson = self_training.read_lesson(run.student.labels)
        teacher, rivals, lead = lesson.record["teacher"], lesson.rivals, 0.0
        if of_folds and "cross_validated" in teacher:
            lead = max(0.0, teacher["cross_validated"] - of_folds["frozen"])
        if judge.prefers_student(last, best, lead):
            best, exported, rows = last, "student", len(data.train)
        trained["student"] = scores(last)
        more["self_training"] = trained | {
            "exported": exported,
            "teacher": teacher,
            "texts": lesson.record["texts"],
        }

    if simple := of_folds.get("baseline"):  # the folds have chosen it
        judge.rivals, rivals = {simple["name"]: judge.rivals[simple["name"]]}, {}
    if exported == start_name:
        rows = probe_rows
        if trained:
            before, after = more[start_name][metric], max(x[metric] for x in trained.values())
            more["training"] = {"rows": len(data.roles.scored), "before": before, "after": after}
        if folds:
            judge, rivals = folds, {}
            more["frozen"] = folds.scores(folds.scored(best))
    if probe_rows:
        more["frozen"] |= {"pooling": task.spec.options.get(POOLED_BY), "train_rows": probe_rows}
    head_sha256 = ""
    if folds and data.whole:
        log.info("The last layer is fitted again, to all %s labelled rows.", f"{len(data.whole):,}")
        storage.write_file(run.head, safetensors.numpy.save(job.prober.on_all_labels(best)))
        rows, head_sha256 = len(data.whole), storage.sha256_of(run.head)

    results = judge.results(best, rivals, job.timing.affordable_rows)
    calibrated = judge.scored(best).task
    if results["loss"] is None:
        results["loss"] = (best.state.evaluation if best.state.step else logged)["loss"]
    results |= {"exported": exported, "train_rows": rows} | more
    outcome = Outcome(
        run.own_checkpoint("last").weights_sha256, self_trains, exported == "student",
        best.weights_sha256, calibrated.temperature, calibrated.spec.options.get("thresholds", []),
        exported == start_name, head_sha256,
    )  # fmt: skip
    run.write_results(results, outcome)
    return results
