"""The end of a fine-tuning run: which model is exported, and results.json."""

import logging
from typing import Any

import numpy as np
import safetensors.numpy

from bertpre import storage
from bertpre.finetuning import self_training
from bertpre.finetuning.data import TaskData
from bertpre.finetuning.results import Judge
from bertpre.finetuning.start import Prober
from bertpre.run import Outcome, Run
from bertpre.run.checkpoints import POOLED_BY, Checkpoint, FinetuningManifest
from bertpre.run.metrics import SAMPLED_ROWS, read_records
from bertpre.tasks.base import Metrics

log = logging.getLogger(__name__)


def write_results(
    run: Run,
    data: TaskData,
    judge: Judge,
    prober: Prober,
    best: Checkpoint,
    self_trains: bool,
    most_suspects: int | None,
    warnings: list[str],
) -> Metrics:
    """Chooses between the `best` of the first stage and any student; calibrates, and scores."""
    task, metric, first, folds = (
        data.task,
        data.task.headline,
        run.own_checkpoint(),
        prober.folds(run),
    )
    assert isinstance(first.manifest, FinetuningManifest)
    probe_rows, rows = first.manifest.probe_rows, len(data.first_stage)
    start_name = "frozen" if probe_rows else "starting_model"
    exported = "first" if best.state.step else start_name
    more, rivals = dict[str, Any](warnings=warnings), dict[str, np.ndarray]()

    def scores(checkpoint: Checkpoint) -> Metrics:
        return {"step": checkpoint.state.step, **judge.scores(judge.scored(checkpoint))}

    trained = {"first": scores(first)} if first.state.step else {}
    logged = next((x for x in read_records(run.metrics) if x["split"] == "eval"), {})
    is_a_model = probe_rows or task.spec.options.get("kept_head")
    if start := run.own_checkpoint("0") if is_a_model and 0 in run.checkpoints.steps() else None:
        more[start_name] = judge.scores(judge.scored(start))
    elif is_a_model or not task.has_new_head:
        more[start_name] = {metric: None if SAMPLED_ROWS in logged else logged.get(metric)}
    if folds and start:
        more["cross_validation"] = {"rows": len(data.whole or ())}
        more["cross_validation"]["frozen"] = folds.scores(folds.scored(start))[metric]
        if first.manifest.settings["baseline"]:
            name, rival = folds.best_rival()
            more["cross_validation"]["baseline"] = {
                "name": name,
                metric: folds.scores(rival)[metric],
            }
    if self_trains:
        last, lesson = (
            run.student.own_checkpoint("last"),
            self_training.read_lesson(run.student.labels),
        )
        teacher, rivals, lead = lesson.record["teacher"], lesson.rivals, 0.0
        if "cross_validation" in more and "cross_validated" in teacher:
            lead = max(0.0, teacher["cross_validated"] - more["cross_validation"]["frozen"])
        if judge.prefers_student(last, best, lead):
            best, exported, rows = last, "student", len(data.train)
        trained["student"] = scores(last)
        more["self_training"] = trained | {
            "exported": exported,
            "teacher": teacher,
            "texts": lesson.record["texts"],
        }

    if simple := more.get("cross_validation", {}).get("baseline"):  # the folds have chosen it
        judge.rivals, rivals = {simple["name"]: judge.rivals[simple["name"]]}, {}
    if exported == start_name:
        rows = probe_rows
        if trained:
            after = max(x[metric] for x in trained.values())
            more["training"] = {
                "rows": len(data.roles.scored),
                "before": more[start_name][metric],
                "after": after,
            }
        if folds:
            judge, rivals = folds, {}
            more["frozen"] = folds.scores(folds.scored(best))
    if probe_rows:
        more["frozen"] |= {"pooling": task.spec.options.get(POOLED_BY), "train_rows": probe_rows}
    head_sha256 = ""
    if folds and data.whole:
        log.info("The last layer is fitted again, to all %s labelled rows.", f"{len(data.whole):,}")
        storage.write_file(run.head, safetensors.numpy.save(prober.on_all_labels(best)))
        rows, head_sha256 = len(data.whole), storage.sha256_of(run.head)

    results, calibrated = judge.results(best, rivals, most_suspects), judge.scored(best).task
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
