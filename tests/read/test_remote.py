"""URLs, against servers on this machine: HTTP, moto's S3, and a Hub that is a function."""

import base64
import functools
import gzip
import http.server
import json
import logging
import os
import shutil
import sys
import threading
import traceback
from pathlib import Path

import pytest

import bertpre as api
from bertpre.config import ReadingConfig
from bertpre.errors import UserError
from bertpre.read import remote
from bertpre.read.files import check_urls, find_files, split_at_commas
from bertpre.read.tables import Table
from scripts import pretrain
from tests.helpers import SAMPLE, SMALL, assert_same_weights, last_weights, refusal, succeeds
from tests.test_hub import hub  # noqa: F401

LOGIN, QUERY = "me:pass/w0rd@", "?tok=t0kvalue%2Fen,more&X-Amz-Signature=s1gnature"
SECRETS = ["w0rd", "t0kvalue", "s1gnature", base64.b64encode(b"me:pass/w0rd").decode()]


class Handler(http.server.SimpleHTTPRequestHandler):
    """What is under /private/ needs both the login and the query, exactly as they were given."""

    def send_head(self):
        self.server.requests.append((self.command, self.path))
        is_let_in = self.headers["Authorization"] == f"Basic {SECRETS[-1]}"
        if self.path.startswith("/private/") and not (is_let_in and self.path.endswith(QUERY)):
            return self.send_error(403)
        if self.path == self.server.missing:
            return self.send_error(404)
        return super().send_head()

    def send_header(self, name, value):
        if not (name == "Content-Length" and self.command == "GET" and self.server.hides_length):
            super().send_header(name, value)

    def copyfile(self, source, output):
        output.write(source.read(3 if self.server.cut in self.path else -1))

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    new_process()
    return tmp_path / "cache"


def new_process():
    remote.start_afresh([])
    remote.urls._credentials.clear()


@pytest.fixture
def web(tmp_path):
    folder = tmp_path / "web"
    server = http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder))
    server.requests, server.cut, server.missing, server.hides_length = [], "\0", None, False
    server.folder, server.url = folder, f"http://127.0.0.1:{server.server_port}"
    server.private = lambda name: f"{server.url}/private/{name}{QUERY}".replace("//", f"//{LOGIN}")
    server.fetched = lambda: [x for verb, x in server.requests if verb == "GET" and x[-1] != "/"]
    server.stop = lambda: (server.shutdown(), server.server_close())
    write(
        folder,
        {"a.txt": "Apples.", "d/b,c.txt": "Berries.", "d/e/한 f.txt": "Figs.", "d/g.md": "G"},
    )
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.stop()


def write(folder, files):
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)


def texts(*names):
    """As a new command finds them."""
    remote.start_afresh([])
    return [path.read_text() for path in find_files(names).paths]


def assert_no_secret(folders, *printed):
    files = [x for folder in folders for x in folder.rglob("*")]
    found = [*(os.fsencode(x) for x in [*files, *printed])]
    found += [x.read_bytes() for x in files if x.is_file()]
    assert [x for x in SECRETS if any(x.encode() in content for content in found)] == []


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("a.txt", ["Apples."]),
        ("a.txt?a=1,2&b=*", ["Apples."]),
        ("d/b,c.txt", ["Berries."]),
        ("d/e/한 f.txt", ["Figs."]),
        ("d/", ["Berries.", "Figs.", "G"]),
        ("d/*", ["Berries.", "Figs.", "G"]),
        ("*/*.txt", ["Berries."]),
        ("**/*.txt", ["Apples.", "Berries.", "Figs."]),
    ],
)
def test_a_url_names_a_file_a_folder_or_a_glob(web, path, expected):
    assert texts(f"{web.url}/{path}") == expected


def test_a_comma_ends_a_url_only_before_another_entry():
    def split(*entries):
        return [remote.urls.bare(x) for x in split_at_commas(",".join(map(str, entries)))]

    found = split(SAMPLE, "https://u:p,w@h/a,b?c=1,2", "s3://b/?.txt", "hf://d/e@f/g", SAMPLE)
    assert found == [str(SAMPLE), "https://h/a,b", "s3://b/?.txt", "hf://d/e@f/g", str(SAMPLE)]
    assert split("https://h:80/a@b?c=1", "mistyped.txt") == ["https://h:80/a@b", "mistyped.txt"]
    assert split("s3://b", "hf://d/e@f/g") == ["s3://b", "hf://d/e@f/g"]


def test_queries_tell_files_apart_but_signatures_do_not():
    names = ["st=1&Signature=a&Expires=1", "st=1&Signature=b&Expires=2", "st=2&Signature=a"]
    first, second, third = (api.Config(input_file=f"https://h/get?{x}") for x in names)
    assert first == second != third
    assert first.replace(preset="toy").corpus == first.corpus


def test_only_what_has_changed_is_downloaded_again(web):
    texts(f"{web.url}/d/")
    write(web.folder, {"d/g.md": "Grapes."})
    (web.folder / "d" / "b,c.txt").unlink()
    web.requests.clear()
    assert (texts(f"{web.url}/d/"), web.fetched()) == (["Figs.", "Grapes."], ["/d/g.md"])


@pytest.mark.parametrize("hides_length", [False, True])
def test_a_cut_download_leaves_no_part_and_keeps_the_whole_files(web, cache, hides_length):
    web.cut, web.hides_length, url = "f.txt", hides_length, f"{web.url}/**/*.txt"
    with pytest.raises(UserError, match="could not be downloaded"):
        texts(url)
    assert sorted(x.name for x in cache.rglob("*.txt*")) == ["a.txt", "b,c.txt"]
    web.requests.clear()
    web.cut = "\0"
    remote.start_afresh([url])  # as a run that resumes would
    assert len(find_files([url]).paths) == 3 and len(web.fetched()) == 1


def test_what_cannot_be_read_is_refused_before_any_download(web, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    web.missing = "/d/e/"
    for url, message in [
        (f"{web.url}/b.txt", "b.txt cannot be read: the server answers with the status 404"),
        (f"{web.url}/*.csv", "names no files"),
        (f"{web.url}/**/*.txt", "it does not exist"),  # one page of the index is lost
        (web.private("a.txt") + "x", "the status 403"),
        ("gs://bucket/a.txt", "pip install gcsfs"),
        ("htp://h/a.txt", "Use one of https://"),
        (f"s3://{LOGIN}bucket/a.txt", "AWS_ACCESS_KEY_ID"),
    ]:
        said = refusal("pretrain", input_file=f"{web.url}/a.txt,{url}", output_dir=tmp_path / "run")
        assert message in said
        assert_no_secret([], said)
    (table := tmp_path / "probe.csv").write_text("text\nThe ferry is late.\n")
    flags = {"input_file": f"{web.url}/a.txt", "probe_file": table}
    assert "--probe_file" in refusal("pretrain", output_dir=tmp_path / "run", **flags)
    assert "/a.txt" not in web.fetched() and not (tmp_path / "run").exists()
    for flag in ("vocab_file", "output_dir"):
        assert "takes no URL" in refusal("vocab", **{"output_dir": tmp_path, flag: web.url})


def test_no_error_echo_or_debug_log_holds_a_credential(web, cache, caplog):
    caplog.set_level(logging.DEBUG)
    write(web.folder, {"private/a.txt": "Apples."})
    web.cut, url = "a.txt", web.private("a.txt")
    printed = [refusal("inspect", url), refusal("vocab", vocab_size=url), refusal(url)]
    for message in ("could not be downloaded", "Cannot connect"):
        with pytest.raises(UserError, match=message) as error:
            texts(url)
        printed += traceback.format_exception(error.value)
        web.stop()
    typed = pretrain.arguments(url, "", ["--eval_file", url])
    assert typed[1:3] == [f"--input_file={url}", "--output_dir=save_model/a"]
    printed += [*map(pretrain.without_credentials, typed), repr(api.Config(input_file=Path(url)))]
    assert_no_secret([cache], caplog.text, *printed)


def test_a_run_from_a_signed_url_keeps_no_credential_and_resumes_with_no_server(
    web, trained, cache, tmp_path
):
    names = ["english.txt", "korean.txt"]
    files = {f"private/{x}": gzip.compress((SAMPLE / x).read_bytes()) for x in names}
    write(web.folder, files)
    flags = {"input_file": ",".join(map(web.private, names)), "output_dir": tmp_path / "run"}
    printed = [*succeeds("prepare", "--vocab_size=900", **flags)[1:]]
    web.stop()
    assert_no_secret([cache])
    shutil.rmtree(cache)
    printed += succeeds("pretrain", *SMALL, **flags)[1:]
    assert "goes on with the text as it was prepared" in printed[-1]
    assert_same_weights(last_weights(tmp_path / "run"), last_weights(trained))
    new_process()
    for given in (flags, {"output_dir": tmp_path / "run"}):
        printed += succeeds("pretrain", **given)[1:]
        assert "This run is finished" in printed[-1] and "warning" not in printed[-1]
    assert_no_secret([tmp_path / "run"], *printed)
    new_process()
    repeated = refusal("prepare", config=tmp_path / "run/config.toml", output_dir=tmp_path / "new")
    assert "Give its flag again, with the whole URL" in repeated


def test_a_run_that_resumes_takes_its_side_files_from_the_cache(web):
    settings = {"probe_file": f"{web.url}/a.txt", "unlabeled_file": [f"{web.url}/d/*.md"]}
    check_urls(settings, {}, {})
    found = find_files([settings["probe_file"], *settings["unlabeled_file"]])
    web.stop()
    check_urls(settings, settings, {})
    assert find_files([settings["probe_file"], *settings["unlabeled_file"]]) == found
    with pytest.raises(UserError, match="Cannot connect"):  # a new run needs its server
        check_urls(settings, {}, {})


def test_text_that_changed_on_the_server_is_prepared_again(web, run):
    shutil.rmtree(run / "checkpoints")
    for name in ("english.txt", "korean.txt"):
        write(web.folder, {"news.txt": (SAMPLE / name).read_bytes()})
        done = succeeds("prepare", input_file=f"{web.url}/news.txt", output_dir=run)
    assert "news.txt has changed" in done.err


def test_fine_tuning_reads_shards_and_resumes_with_no_server(web, trained, cache, tmp_path):
    rows = [f"The ferry {x} is late.,{x % 2}\n" for x in range(24)]
    tables = {f"t/{x}.csv": "text,label\n" + "".join(rows[x : x + 8]) for x in (0, 8)}
    write(web.folder, tables | {"private/dev.csv": "text,label\n" + "".join(rows[16:])})
    run, held_out = tmp_path / "run", web.private("dev.csv")
    config = api.FinetuneConfig(
        model=trained, train_file=f"{web.url}/t/*.csv", eval_file=held_out, num_train_steps=2
    )
    results = api.fine_tune(config.replace(baseline=False), run).metrics
    assert (results["train_rows"], results["eval_rows"]) == (16, 8)
    shards, labelled = config.finetuning.train_file, run / "labelled.jsonl"
    succeeds("predict", model=run, input_file=shards, output_file=labelled)
    lines = labelled.read_text().splitlines()
    assert [json.loads(x)["text"] for x in lines] == [x[:-3] for x in rows[:16]]
    printed = succeeds("evaluate", "--json", model=run, input_file=held_out)[1:]
    assert json.loads(printed[0])["eval_rows"] == 8
    assert_no_secret([run, cache], *printed)
    shutil.rmtree(cache)
    web.requests.clear()
    new_process()
    assert "This run is finished" in succeeds("finetune", output_dir=run).err
    assert web.requests == []
    # A local glob of the same shards is the same table, and so is the run's copy of them.
    flags = {"train_file": web.folder / "t/*.csv", "output_dir": run}
    assert "own copy is read" not in succeeds("finetune", **flags).err
    shutil.rmtree(web.folder / "t")
    assert "own copy is read" in succeeds("finetune", **flags).err


def test_a_shard_is_named_in_a_message_and_must_have_the_same_columns(web):
    write(web.folder, {"1.csv": "text,label\na,b\n", "2.csv": "text,label\nc,d\n"})
    table = Table.open(f"{web.url}/*.csv", ReadingConfig(), "train_file")
    assert table.where(1) == f"{web.url}/*.csv, line 2 of 2.csv"
    write(web.folder, {"3.csv": "text,score\ne,1\n"})
    new_process()
    with pytest.raises(UserError, match=r"3\.csv has the columns text, score"):
        _ = Table.open(f"{web.url}/*.csv", ReadingConfig(), "train_file").rows


def test_a_bucket_is_read_by_key_prefix_and_glob(tmp_path, monkeypatch):
    import boto3
    from moto.server import ThreadedMotoServer

    for name in [x for x in os.environ if x.startswith("AWS_")]:
        monkeypatch.delenv(name)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    for name, value in {
        "ENDPOINT_URL": "http://{}:{}".format(*server.get_host_and_port()),
        "ACCESS_KEY_ID": "dummy",
        "SECRET_ACCESS_KEY": "dummy",
        "DEFAULT_REGION": "us-east-1",
        "EC2_METADATA_DISABLED": "true",
        "CONFIG_FILE": str(tmp_path / "none"),
        "SHARED_CREDENTIALS_FILE": str(tmp_path / "none"),
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    try:
        bucket = boto3.resource("s3").create_bucket(Bucket="news")
        for key in ["d/", "d/1.txt", "d/22.txt", "d/e/3.txt", "d/_SUCCESS", "f/../../../4.txt"]:
            bucket.put_object(Key=key, Body=key.encode() * (key != "d/"))
        assert texts("s3://news/d/1.txt") == texts("s3://news/d/?.txt") == ["d/1.txt"]
        assert texts("s3://news/d") == texts("s3://news/d*") == ["d/1.txt", "d/22.txt", "d/e/3.txt"]
        bucket.put_object(Key="d/1.txt", Body=b"as long")
        assert texts("s3://news/d/1.txt") == ["as long"]
        assert "does not exist" in refusal("inspect", input_file="s3://news/none.txt")
        assert "leads out of its folder" in refusal("inspect", input_file="s3://news/f")
    finally:
        server.stop()


def test_a_dataset_on_the_hub_is_read_and_a_cut_file_is_refused(hub):  # noqa: F811
    hub.files = {"train-0.txt": b"Apples and pears.", "train-1.txt": b"Berries.", "test.txt": b"X"}
    hub.cut = "train-0.txt"
    with pytest.raises(UserError, match="could not be downloaded"):
        texts("hf://datasets/someone/news/train-*.txt")
    hub.cut = None
    assert texts("hf://datasets/someone/news/train-*.txt") == ["Apples and pears.", "Berries."]
    assert texts("hf://datasets/someone/news@main/test.txt") == ["X"]
