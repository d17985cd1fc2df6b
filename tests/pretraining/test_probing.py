import random

import pytest

from bertpre.run.metrics import format_metrics
from tests.finetuning.test_defaults import classification, write_rows
from tests.helpers import (
    ROOT,
    SAMPLE,
    SMALL,
    assert_same_weights,
    last_weights,
    records,
    refusal,
    succeeds,
)


def test_evaluations_gain_the_probes_score_and_no_weight_changes(trained, tmp_path, monkeypatch):
    monkeypatch.setattr("bertpre.pretraining.probing._LEAST_SECONDS", 1e9)
    rng, run = random.Random(0), tmp_path / "run"
    table = write_rows(tmp_path / "t.jsonl", [classification(rng) for _ in range(90)])
    said = succeeds("pretrain", *SMALL, input_file=SAMPLE, output_dir=run, probe_file=table).err
    assert "on the 90 rows of --probe_file." in said
    assert_same_weights(last_weights(run), last_weights(trained))
    found = records(run, "eval")
    assert [(x["probe_rows"], x["probe_baseline"]) for x in found] == [(90, 1)] * 3
    assert all(0.45 < x["probe_score"] <= 1 for x in found)
    assert all(x in (run / "report.html").read_text("utf-8") for x in ("s score", "TF-IDF"))

    monkeypatch.setattr("bertpre.pretraining.probing._LEAST_SECONDS", 0)
    monkeypatch.setattr("bertpre.pretraining.probing._SHARE", 0)
    succeeds("train", output_dir=run, num_train_steps=43, eval_steps=1)
    assert ["probe_score" in x for x in records(run, "eval")[3:]] == [True, False, True]


def test_the_probes_baseline_is_printed_only_beside_its_score():
    record = {"mlm_loss": 4.0, "probe_baseline": 0.5, "probe_rows": 100}
    assert format_metrics(record) == "MLM loss 4.000"
    scored = record | {"probe_score": 0.25}
    assert format_metrics(scored) == "MLM loss 4.000 | probe 0.250 (TF-IDF 0.500)"


@pytest.mark.parametrize("name", ["new.csv", "entities.conll", "gone.csv"])
def test_a_table_without_labels_is_refused_before_any_work(tmp_path, name):
    flags = {"input_file": SAMPLE, "output_dir": tmp_path, "probe_file": ROOT / "examples" / name}
    assert "--probe_file: " in refusal("pretrain", *SMALL, **flags)
    assert not (tmp_path / "vocab").exists()
