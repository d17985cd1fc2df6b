import shutil

import numpy as np
import pytest

from bertpre.dataset.store import open_store
from bertpre.report import read_history
from bertpre.run import Run
from bertpre.vocab.files import read_tokenizer
from tests.helpers import (
    ENGLISH,
    SAMPLE,
    SMALL,
    assert_same_weights,
    last_weights,
    records,
    refusal,
    succeeds,
)

BOTH = f"{SAMPLE / 'english.txt'},{SAMPLE / 'kor*.txt'}"


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """20 steps at 0.8 and 0.2, and 20 at 0.25 and 0.75."""
    run = tmp_path_factory.mktemp("mixed") / "run"
    flags = {"input_file": BOTH, "input_weights": "0.8,0.2", "num_train_steps": 20}
    succeeds("prepare", input_file=BOTH, input_weights="1,1", output_dir=run, vocab_size=900)
    prepared = (run / "data" / "train.tokens").stat().st_ino
    succeeds("pretrain", *SMALL, output_dir=run, **flags)
    said = succeeds("train", output_dir=run, input_weights="1,3", num_train_steps=40).out
    assert said.endswith(f" export --output_dir={run}\n")
    assert (run / "data" / "train.tokens").stat().st_ino == prepared
    return run


def test_each_source_keeps_its_tokens_and_its_loss_when_the_weights_change(mixed):
    evaluations = records(mixed, "eval")
    tokens = np.array([[x["tokens"] for x in record["by_source"]] for record in evaluations])
    assert tokens.sum(axis=1).tolist() == [record["tokens"] for record in evaluations]
    gained = np.diff(tokens, axis=0)
    np.testing.assert_allclose(gained[:, 0] / gained.sum(axis=1), [0.8, 0.25], atol=0.01)
    losses = np.array([[x["mlm_loss"] for x in record["by_source"]] for record in evaluations])
    assert evaluations[1]["mlm_loss"] == pytest.approx(losses[1] @ [0.8, 0.2])
    drawn = [record["mlm_loss"] for record in read_history(Run(mixed)).heldout]
    assert drawn == pytest.approx(losses @ [0.25, 0.75])
    page = (mixed / "report.html").read_text("utf-8")
    assert f"{tokens[-1, 1]:,}" in page and f"{losses[-1, 1]:.3f}" in page


def test_a_later_phase_resumes_bit_for_bit(mixed, tmp_path):
    run = shutil.copytree(mixed, tmp_path / "run")
    shutil.rmtree(run / "checkpoints" / "step-00000040")
    succeeds("train", output_dir=run)
    assert_same_weights(last_weights(run), last_weights(mixed))
    assert records(run, "eval")[-1]["by_source"] == records(mixed, "eval")[-1]["by_source"]


def test_the_plan_warns_of_a_source_that_is_repeated_too_often(mixed):
    done = succeeds(
        "train", "--dry_run", output_dir=mixed, input_weights="0,1", num_train_steps=5000
    )
    english = records(mixed, "eval")[-1]["by_source"][0]
    assert f"english.txt: weight 0.0%, {english['tokens']:,} tokens" in done.out
    assert "kor*.txt is repeated" in done.err and "english.txt is repeated" not in done.err


def test_a_run_that_starts_from_another_takes_its_store(mixed, tmp_path):
    flags = {"input_file": BOTH, "input_weights": "9,1", "init_checkpoint": mixed}
    assert "its token store is copied" in succeeds("prepare", output_dir=tmp_path, **flags).err
    assert open_store(tmp_path / "data").record == open_store(mixed / "data").record


def test_each_source_has_held_out_text_beside_the_eval_file(tmp_path):
    texts = {
        "one": ENGLISH[:9000].replace("\n", " "),
        "many": "\n\n".join(f"Boat {n} is late." for n in range(100)),
        "eval": "It rains.",
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text, "utf-8")
    flags = {"input_file": f"{tmp_path}/many,{tmp_path}/one", "eval_file": tmp_path / "eval"}
    succeeds("prepare", output_dir=tmp_path / "run", input_weights="1,1", vocab_size=400, **flags)
    store, tokenizer = open_store(tmp_path / "run/data"), read_tokenizer(tmp_path / "run/vocab")
    (a, b), (c, d) = store.spans("heldout")
    assert {a, b, d} <= set(store.heldout.documents)
    boats, end, rain = (tokenizer.decode(x) for x in np.split(store.heldout.tokens, [c, d]))
    assert boats.count("Boat") == boats.count(".") > 0 and rain == "It rains."
    start = tokenizer.decode(store.train.tokens[slice(*store.spans("train")[1])])
    assert end and f"{start} {end}" == " ".join(texts["one"].split())


@pytest.mark.parametrize(
    ("input_file", "weights", "cause"),
    [
        (BOTH, "0.5,0.3,0.2", "has 3 weights, but --input_file has 2"),
        (SAMPLE, "0.5,0.5", "has 2 weights, but --input_file has 1"),
        (BOTH, "0,0", "leaves nothing to train on"),
        (BOTH, "1,-1", "must be at least 0"),
        (BOTH, "1,nan", "must be a finite number"),
        (BOTH, "70%,30%", "takes numbers"),
        (f"{SAMPLE},{SAMPLE / 'korean.txt'}", "1,1", "korean.txt is in both"),
    ],
)
def test_weights_that_do_not_match_are_refused_at_once(tmp_path, input_file, weights, cause):
    flags = {"input_file": input_file, "input_weights": weights}
    assert cause in refusal("pretrain", output_dir=tmp_path / "run", **flags)
    assert not (tmp_path / "run").exists()


def test_a_store_of_one_source_refuses_two_weights(run):
    cause = refusal("pretrain", output_dir=run, input_file=BOTH, input_weights="1,1")
    assert "was not prepared as 2 sources" in cause
