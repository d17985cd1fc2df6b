import json
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from bertpre.pretrained import open_model
from bertpre.report import _CorpusFacts, _run_page, samples_of
from bertpre.report.charts import charts_of, overlays_of
from bertpre.report.history import read_history
from bertpre.report.samples import _place_to_mask, sample
from bertpre.run import Run
from tests.helpers import ENGLISH, KOREAN, SAMPLE, records, refusal, succeeds

MARKUP = "<script>alert(1)</script> \"'&amp; {{ 7*7 }}"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed(html)
        self.text = self.text.partition("<body>")[2]

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.text += "<body>" if tag == "body" else ""
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def read(path):
    return Page(path.read_text("utf-8"))


def test_a_run_ends_with_one_self_contained_page_that_opens_with_the_verdict(trained):
    found = read(trained / "report.html")
    headline = found.text.strip().splitlines()[0]
    assert f"\n{headline}. " in trained.with_name("stdout").read_text()
    assert len(found.addresses) == 7
    assert not {"script", "link", "iframe"} & found.tags
    assert all(address.startswith("data:image/svg+xml") for address in found.addresses)
    last = records(trained, "eval")[-1]
    for part in [f"MLM loss {last['mlm_loss']:.3f}", "20 documents", "[MASK]", "Layer 1, head 1"]:
        assert part in found.text
    assert "hidden_size32" in found.text
    assert ("code" in found.tags, "<code>" in found.text) == (True, False)


def test_the_curves_are_the_logged_metrics_with_their_baselines(trained):
    charts = {x.title: x.lines for x in charts_of(read_history(Run(trained)))}
    assert read_history(Run(trained)).done == 1
    train, heldout, baseline = charts["Masked-LM loss"]
    assert train.y == [x["mlm_loss"] for x in records(trained, "train")]
    assert (heldout.x, heldout.y) == (
        [0, 20, 40],
        [x["mlm_loss"] for x in records(trained, "eval")],
    )
    assert baseline.y == [records(trained, "eval")[0]["frequency_loss"]]
    assert charts["NSP loss"][-1].y == [pytest.approx(0.6931, abs=1e-4)]


def test_matplotlib_is_imported_only_to_draw():
    code = "import sys, bertpre.report; sys.exit('matplotlib' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_guesses_and_attention_are_those_of_transformers(trained, tokenizer):
    ids = tokenizer.encode_texts([ENGLISH[:300]]).ids[:12]
    samples = sample(open_model(str(trained)), [ids])
    (filled,), special = samples.filled, tokenizer.special
    assert filled.before + filled.truth.lstrip("▁") + filled.after == tokenizer.decode(ids)
    model = transformers.BertForPreTraining.from_pretrained(
        trained / "export", attn_implementation="eager"
    )
    row = torch.tensor([[special.cls, *ids, special.sep]])
    attention = model(row, output_attentions=True).attentions[0][0, -1].detach()
    np.testing.assert_allclose(samples.attention[-1].weights, attention, atol=1e-5)
    at = 1 + len(tokenizer.encode_texts([filled.before]).ids)
    row[0, at] = special.mask
    shares, best = model(row).prediction_logits[0, at].softmax(0).topk(3)
    assert [piece for piece, _ in filled.guesses] == [tokenizer.tokens[i] for i in best]
    assert [share for _, share in filled.guesses] == pytest.approx(shares.tolist(), abs=1e-5)


def test_each_language_of_a_mixed_corpus_has_a_sample(trained, tokenizer):
    texts = [x for text in (ENGLISH, KOREAN) for x in text.replace("\n", " ").split(". ")[:20]]
    filled = sample(open_model(str(trained)), tokenizer.encode_texts(texts).rows()).filled
    is_english = [x.before.isascii() for x in filled]
    assert (len(filled), is_english[0], is_english[-1]) == (5, True, False)


def test_a_mask_never_parts_a_thai_letter_from_its_vowel_sign():
    pieces = ["▁ก", "ข", "ค", "ง", "ย", "ิ่ง", "ไป", "มา"]
    thai = SimpleNamespace(readable_tokens=pieces, starts_word=np.arange(8) == 0)
    assert pieces[_place_to_mask(np.arange(8), thai)] == "ไป"


@pytest.mark.parametrize(
    ("text", "language"), [("배가 늦는다", "ko"), ("船が遅れる", "ja"), ("เรือมาช้า", "th")]
)
def test_users_text_stays_text_in_every_part(trained, text, language):
    run, hostile = Run(trained), f"{text} {MARKUP}"
    history, samples = read_history(run), samples_of(run)
    history = type(history)(hostile, history.config.replace(input_file=hostile), [], [])
    filled = samples.filled[0]._make([hostile, "<mask>", hostile, hostile, [(hostile, 0.5)]])
    attention = samples.attention[0]._replace(tokens=[hostile], weights=[[1.0]])
    corpus = _CorpusFacts([hostile], [f"`{hostile}`"])
    html = _run_page(history, [], corpus, samples._make([[filled], [attention]]))
    found = Page(html)
    assert found.text.count(hostile) == 10  # four facts of the run, and six in its samples
    assert f"{hostile}<mask>{hostile}" in found.text
    assert "script" not in found.tags
    assert f'lang="{language}"' in html


class Watcher:
    def on_log(self, event):
        if event.step == 50:
            shutil.copy("run/report.html", "seen.html")


def test_the_page_follows_each_evaluation(run, monkeypatch):
    monkeypatch.chdir(run.parent)
    watcher = f"{__name__}:Watcher"
    succeeds("train", output_dir=run, num_train_steps=50, eval_steps=3, callbacks=watcher)
    assert "Held out, at step 48:" in read(run.parent / "seen.html").text
    assert "Held out, at step 50:" in read(run / "report.html").text


def test_runs_are_overlaid_by_tokens_and_by_time(trained, run, tmp_path):
    config = run / "config.toml"
    config.write_text(config.read_text().replace("log_steps = 5", "log_steps = 77"))
    succeeds("report", output_dir=f"{trained},{run}", output_file=tmp_path / "both.html")
    found = read(tmp_path / "both.html")
    assert "log_steps577" in found.text
    assert "cannot be compared" not in found.text
    by_tokens, by_time, *_ = overlays_of([read_history(Run(run))] * 2)
    for chart, name in [(by_tokens, "tokens"), (by_time, "seconds")]:
        assert [line.x for line in chart.lines[:2]] == [[x[name] for x in records(run, "eval")]] * 2

    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    other = "".join(json.dumps(line | {"frequency_loss": 9.0}) + "\n" for line in lines)
    (run / "metrics.jsonl").write_text(other)  # as after training on other text
    succeeds("report", f"--output_dir={run}", output_dir=trained)
    assert "cannot be compared" not in read(run / "comparison.html").text
    config.write_text(
        config.read_text().replace("max_eval_sequences = 1024", "max_eval_sequences = 2")
    )
    succeeds("report", f"--output_dir={run}", output_dir=trained)
    assert f"between these groups:\n({run}), ({trained})." in read(run / "comparison.html").text


def test_a_run_that_is_only_prepared_or_half_written_has_a_page(run, tmp_path):
    succeeds("prepare", input_file=SAMPLE, output_dir=tmp_path / "new", vocab_size=400)
    assert "Too early to tell" in succeeds("report", output_dir=tmp_path / "new").out
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"split": "tra')
    shutil.rmtree(run / "checkpoints")
    succeeds("report", output_dir=run)
    assert "[MASK]" in read(run / "report.html").text


def test_bad_input_is_named_and_a_users_own_file_is_kept(run, tmp_path):
    assert "is not a run" in refusal("report", output_dir=tmp_path / "nowhere")
    (run / "report.html").write_text("mine")
    succeeds("report", output_dir=run)
    succeeds("report", output_dir=run)
    assert [path.read_text() for path in run.glob("report.html.old*")] == ["mine"]
    (run / "metrics.jsonl").write_text("[1]\n")
    assert "metrics.jsonl, line 1 is not a record" in refusal("report", output_dir=run)
