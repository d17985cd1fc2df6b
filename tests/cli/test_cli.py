import csv
import io
import json
import re
import subprocess
import sys
import tomllib
import zipfile

import pytest

from bertpre.cli.commands import COMMANDS
from bertpre.cli.output import output_path, write_predictions
from bertpre.config import ReadingConfig
from bertpre.read.tables import Table
from bertpre.storage import sha256_of
from scripts import demo_corpus, pretrain
from tests.helpers import ROOT, SAMPLE, refusal, succeeds


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_a_commands_own_flags_and_an_example(command):
    text = succeeds(command, "--help").out
    assert f"bertpre {command} --" in text
    assert ("--learning_rate" in text) == (command in ("pretrain", "train", "finetune"))
    assert command in succeeds("--help").out
    assert len(re.findall(r"^  --", text, re.M)) <= 21
    full = succeeds(command, "--helpfull").out
    assert all(re.search(rf"--(\[no\])?{name}\b", full) for name in COMMANDS[command].flags)


def test_a_dry_run_prints_a_config_in_which_flags_beat_the_file(tmp_path):
    (path := tmp_path / "c.toml").write_text("embedding_lr_multiplier = 0.25\nweight_decay = 0.5")
    flags = {"config": path, "weight_decay": 0.2, "preset": "tiny"}
    done = succeeds("pretrain", "--dry_run", input_file=SAMPLE, output_dir=tmp_path / "a", **flags)
    found = tomllib.loads(done.out)["optimization"]
    assert (found["embedding_lr_multiplier"], found["weight_decay"]) == (0.25, 0.2)
    assert not (tmp_path / "a").exists()


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["pretrian"], "Did you mean pretrain?"),
        (["pretrain", "--input-file=x"], "Did you mean --input_file?"),
        (["inspect", "--learning_rate=1"], "These have it: pretrain, train, finetune"),
        (["pretrain", "--input_file=x"], "--output_dir is needed"),
        (["pretrain", "--num_train_steps=many"], "num_train_steps"),
        (["pretrain", "--num_train_steps=0"], "must be at least 1"),
        (["inspect", "--input_file", "a.txt", "b.txt"], "'b.txt' belongs to no flag"),
        (["inspect", "--flagfile=nowhere"], "nowhere"),
        (["inspect", "--input_file=x", "--encoding=base64"], "is unknown"),
    ],
)
def test_a_mistyped_command_line_exits_2_with_the_fix(argv, message):
    assert message in refusal(*argv)


def test_flags_come_from_a_flagfile_and_inputs_repeat(tmp_path):
    (tmp_path / "flags").write_text(f"--input_file={SAMPLE / 'english.txt'}\n--json\n")
    facts = json.loads(
        succeeds("inspect", flagfile=tmp_path / "flags", input_file=SAMPLE / "korean.txt").out
    )
    assert (facts["documents"], facts["files"], facts["warnings"]) == (20, 2, [])


def test_the_data_commands_do_not_import_tensorflow(tmp_path):
    flags = [f"--input_file={SAMPLE}", f"--output_dir={tmp_path}"]
    commands = [
        ["--help"],
        ["--version"],
        ["inspect", flags[0]],
        ["vocab", *flags],
        ["prepare", *flags],
        ["inspect", flags[1]],
        ["report", flags[1]],
    ]
    program = (
        "import sys; from bertpre.cli.main import main\n"
        f"assert not any(map(main, {commands}))\n"
        "assert not {'tensorflow', 'keras'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_make_pretrain_takes_input_then_the_users_files_then_the_demo(tmp_path):
    (tmp_path / "sample").mkdir()
    (tmp_path / "demo").mkdir()
    (tmp_path / "demo" / "speech.txt").touch()
    demo = [
        "pretrain",
        f"--input_file={tmp_path / 'demo'}",
        "--max_minutes=3",
        "--output_dir=save_model/demo",
    ]
    assert pretrain.arguments("", "", [], tmp_path) == demo
    assert "--max_minutes=3" not in pretrain.arguments("", "", ["--num_train_steps=5"], tmp_path)
    (tmp_path / "mine.txt").touch()
    assert pretrain.arguments("", "out", [], tmp_path)[1:] == [
        f"--input_file={tmp_path / 'mine.txt'}",
        "--output_dir=out",
    ]
    assert pretrain.arguments("a $b/news.txt.gz", "", ["--preset=mini"])[1:] == [
        "--input_file=a $b/news.txt.gz",
        "--output_dir=save_model/news",
        "--preset=mini",
    ]


def test_the_demo_takes_only_text_from_a_wheel_with_the_right_hash(tmp_path):
    wheel = tmp_path / "w.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for name in [
            "p/__init__.py",
            "p/speeches/a.txt",
            "../speeches/b.txt",
            "p/speeches/c.py",
            "p/x.txt",
        ]:
            archive.writestr(name, "text")
    with pytest.raises(SystemExit, match="expected hash"):
        demo_corpus.unpack_speeches(wheel, "0" * 64, tmp_path / "demo")
    demo_corpus.unpack_speeches(wheel, sha256_of(wheel), tmp_path / "demo")
    written = sorted(path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.*"))
    assert written == ["demo/a.txt", "demo/b.txt", "w.whl"]


def test_the_demos_labels_are_split_by_year_and_are_not_pretrained_on(tmp_path):
    (tmp_path / "demo").mkdir()
    for name in ["1849-A-1", "1850-B-1", "1850-B-2", "1961-C-1"]:
        (tmp_path / "demo" / f"{name}.txt").write_text(f"Friends:\n\n{name}" + ', "so"' * 30)
    for _ in range(2):
        assert pretrain.arguments("", "", [], tmp_path)[1] == f"--input_file={tmp_path / 'demo'}"

    def rows(name):
        with (tmp_path / "demo_eras" / name).open(newline="") as file:
            return [(row["text"][:8], row["label"]) for row in csv.DictReader(file)]

    assert rows("train.csv") == [("1849-A-1", "early republic"), ("1961-C-1", "modern")]
    assert rows("test.csv") == [("1850-B-1", "industrial age"), ("1850-B-2", "industrial age")]


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_cells_pass_through_and_no_text_becomes_a_formula(tmp_path, suffix):
    text, path = ' @pier\r\nsay "hi"', tmp_path / f"in{suffix}"
    with path.open("w", newline="") as file:
        if suffix == ".csv":
            csv.writer(file).writerows([["", "text", "-n "], [" 1", text, "=1+1"]])
        else:
            file.write(json.dumps({"": " 1", "text": text, "-n ": "=1+1"}))
    _, columns, table = Table.open(path, ReadingConfig(), "input_file").survey()
    parts, written = [(table.rows, [{"prediction": "=2+2"}])], io.BytesIO()
    write_predictions(written, ".csv", columns, parts, table.source.header)
    mark = "" if suffix == ".csv" else "'"
    assert table.texts("text") == [text]
    assert list(csv.reader(io.StringIO(written.getvalue().decode()))) == [
        ["", "text", f"{mark}-n ", "prediction"],
        [" 1", mark + text, "'=1+1", "'=2+2"],
    ]


def test_a_second_command_for_one_output_file_is_refused(trained, tmp_path):
    flags = {"model": trained, "input_file": SAMPLE / "english.txt"}
    with output_path(str(path := tmp_path / "v.npy"), overwrite=False):
        assert "Another process" in refusal("embed", "--overwrite", **flags, output_file=path)
    assert not list(tmp_path.iterdir())
