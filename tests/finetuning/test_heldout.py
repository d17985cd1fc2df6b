"""Which rows are held out, and what each may decide. Nothing here trains a model."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from bertpre.config import FinetuneConfig
from bertpre.finetuning.data import give_roles
from bertpre.finetuning.results import Judge
from bertpre.run.checkpoints import TaskSpec
from bertpre.tasks import folds_of, hold_out, make_task
from bertpre.tasks.base import Labelled, overlap

TASK = make_task(TaskSpec("classification", ["a", "b"]))


def sentences(count, seed=0):
    rng = random.Random(seed)
    return [[f"w{rng.randrange(2000)}" for _ in range(12)] for _ in range(count)]


def labelled(*columns):
    rows = np.arange(len(columns[0]))
    return Labelled(columns, rows[:, None] % 2, [f"line {i}" for i in rows])


def relatives(words):
    text, edited = " ".join(words), " ".join([*words[:6], "other", *words[7:]])
    return [text, text.upper(), text.replace(" ", "", 1), edited, " ".join(words[2:6])]


def test_copies_edits_and_parts_of_a_text_stay_with_it_and_a_common_word_is_trained_on():
    texts = [x for words in sentences(200) for x in relatives([*words, "good"])]
    texts = [x.replace("good", "") if i >= 50 else x for i, x in enumerate(texts)]
    held = hold_out(TASK, labelled([*texts, "good"]))
    assert not held[-1]
    assert set(held[:-1].reshape(200, 5).sum(axis=1)) == {0, 5}
    assert 100 <= held.sum() <= 105


@pytest.mark.parametrize("name", ["embedding", "classification"])
@pytest.mark.parametrize("shared", [0, 1])
def test_pairs_that_share_a_text_stay_together(name, shared):
    own, common = ([" ".join(x) for x in sentences(n, seed=n)] for n in (500, 100))
    columns = [[x for x in common for _ in range(5)], own]
    held = hold_out(make_task(TaskSpec(name, ["a", "b"])), labelled(*columns[:: 1 - 2 * shared]))
    assert set(held.reshape(100, 5).sum(axis=1)) == {0, 5}
    assert held.sum() == 50


@pytest.mark.parametrize("chained", [400, 500])
def test_a_chain_of_pairs_is_trained_on_unless_it_is_all_there_is(chained, caplog):
    texts = [" ".join(x) for x in sentences(1001)]
    second = [texts[i + 1 if i < chained - 1 else i + 501] for i in range(500)]
    held = hold_out(TASK, labelled(texts[:500], second))
    assert 50 <= held.sum() < 75
    assert held[:chained].any() == (chained == 500)
    assert ("share text with a training row" in caplog.text) == (chained == 500)


def test_boilerplate_relates_nothing():
    texts = [f"we thank you for your kind letter of this week on item {i}" for i in range(300)]
    assert hold_out(TASK, labelled(texts)).sum() == 30


@pytest.fixture(scope="module")
def halved():
    """400 held-out rows in groups of five, of which the first group is trained on too."""
    heldout = labelled([x for words in sentences(80) for x in relatives(words)])
    train = heldout.take(np.arange(5))
    return train, heldout, give_roles(TASK, train, heldout)


def test_whole_groups_choose_or_judge_and_trained_rows_do_neither(halved):
    train, heldout, roles = halved
    assert sorted([*roles.choosing, *roles.judging]) == list(roles.scored) == list(range(5, 400))
    assert not set(roles.choosing // 5) & set(roles.judging // 5)
    assert len(roles.judging) == 200
    assert not len(give_roles(TASK, train, heldout.take(np.arange(204))).judging)
    copied = give_roles(TASK, heldout, heldout)
    assert (copied.are_trained_on, copied.can_fit, len(copied.judging)) == (True, False, 0)


def logits(heldout, wrong_rows):
    is_second = heldout.targets[:, 0] ^ np.isin(np.arange(len(heldout)), wrong_rows)
    return np.eye(2, dtype=np.float32)[is_second]


def test_the_choosing_rows_pick_the_rival_and_the_temperature_and_the_others_judge(halved):
    train, heldout, roles = halved
    data = SimpleNamespace(task=TASK, train=train, heldout=heldout, roles=roles)
    judge = Judge(SimpleNamespace(model=None, config=FinetuneConfig()), data)
    ours = judge.calibrated(logits(heldout, roles.judging[:20]))
    assert ours.task.temperature == judge.calibrated(logits(heldout, [])).task.temperature != 1
    judge.rivals = {"TF-IDF": logits(heldout, roles.choosing[:10])}
    found = judge.against_rival(ours, {"an SVM": logits(heldout, roles.judging[:50])})
    assert (found["name"], found["accuracy"]) == ("an SVM", pytest.approx(345 / 395))
    verdict = found["verdict"]
    assert (verdict["rows"], verdict["model"], verdict["baseline"]) == (200, 0.9, 0.75)
    assert verdict["interval"][0] < verdict["difference"] == pytest.approx(0.15)


def with_steps(heldout, roles, *wrong):
    """A judge, and checkpoints of step 0 and on that get these rows wrong."""
    data = SimpleNamespace(task=TASK, heldout=heldout, roles=roles)
    judge = Judge(SimpleNamespace(model=None, config=FinetuneConfig(calibrate=False)), data)
    steps = [
        SimpleNamespace(state=SimpleNamespace(step=step), weights_sha256=step)
        for step in range(len(wrong))
    ]
    for checkpoint, rows in zip(steps, wrong, strict=True):
        judge.remember(checkpoint, logits(heldout, rows))
    return judge, *steps


def few(count):
    heldout = labelled([" ".join(x) for x in sentences(count)])
    return heldout, give_roles(TASK, labelled(["other"]), heldout)


def test_training_replaces_the_probe_by_any_lead_on_many_rows_and_a_clear_one_on_few(halved):
    _, heldout, roles = halved
    for wrong, step in [(roles.choosing[10:19], 1), (roles.choosing[10:20], 0)]:
        judge, probe, first = with_steps(
            heldout, roles, [*roles.choosing[:10]], [*wrong, *roles.judging]
        )
        assert judge.first_or_start(first, probe).state.step == step
    for wrong, step in [(range(8, 17), 0), (range(3), 1)]:
        judge, probe, first = with_steps(*few(30), range(10), wrong)
        assert judge.first_or_start(first, probe).state.step == step


@pytest.mark.parametrize(
    ("rows", "wrong", "has_lower_loss", "teachers_lead", "is_preferred"),
    [
        (150, 13, True, 0.01, False),
        (150, 9, True, 0, True),
        (30, 11, True, 0.08, True),
        (30, 11, False, 0.5, False),
        (30, 14, True, 0.5, False),
    ],
)
def test_a_student_must_do_better_unless_the_rows_are_few_and_it_learned_from_a_good_teacher(
    rows, wrong, has_lower_loss, teachers_lead, is_preferred
):
    judge, other, student = with_steps(*few(rows), range(10), range(wrong))
    judge.heldout(student)[:wrong] *= 0.01 if has_lower_loss else 1  # its mistakes are near misses
    assert judge.prefers_student(student, other, teachers_lead) == is_preferred


def test_related_rows_share_a_fold(halved):
    folds = folds_of(TASK, halved[1]).reshape(80, 5)
    assert (folds == folds[:, :1]).all()
    assert np.bincount(folds[:, 0]).tolist() == [16] * 5


def test_trained_rows_are_named_and_left_out_of_the_score(halved):
    train, heldout, _ = halved
    found = overlap(TASK, logits(heldout, range(5, 84)), heldout, train)
    assert (found["accuracy"], found["eval_rows"]) == (0.8, 395)
    assert found["overlap"]["where"] == [f"line {i}" for i in range(5)]
    assert overlap(TASK, logits(heldout, []), heldout, heldout)["on_training_data"]
