"""Downloads, by huggingface_hub's own code, from a Hub that is a function in this process."""

import hashlib
import json
import os
import time

import httpx2
import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

import bertpre as api
from bertpre.plan.finetuning import plan_finetuning
from bertpre.plan.pretraining import plan_pretraining
from bertpre.pretrained import open_model
from bertpre.run import Run
from tests.helpers import assert_same_weights, start

NAME, COMMIT = "someone/model", "c" * 40


class Hub:
    def __init__(self, files):
        self.files, self.fetched = files, []
        self.refusal = None  # part of the addresses, the status and the Hub's code
        self.failing = self.cut = (
            None  # part of the addresses that give 503; a file that ends early
        )

    def __call__(self, request):
        path = request.url.path
        if self.failing and self.failing in path:
            return httpx2.Response(503)
        if self.refusal and self.refusal[0] in path:
            headers = {"X-Error-Code": self.refusal[2], "X-Error-Message": "The Hub's words."}
            return httpx2.Response(self.refusal[1], headers=headers)
        if "/tree/" in path:
            sizes = {name: len(content) for name, content in self.files.items()}
            listed = [{"type": "file", "path": k, "size": v, "oid": "0"} for k, v in sizes.items()]
            return httpx2.Response(200, json=listed)
        if path.startswith("/api/"):
            return httpx2.Response(200, json={"id": NAME, "sha": COMMIT})
        name = path.partition("/resolve/")[2].split("/", 1)[1]
        content = self.files[name]
        headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(content).hexdigest()}
        headers["Content-Length"] = str(len(content))
        if request.method == "GET":
            self.fetched.append(name)
        return httpx2.Response(
            200, headers=headers, content=content[: 9 if name == self.cut else None]
        )


@pytest.fixture
def hub(trained, tmp_path, monkeypatch):
    hub = Hub({path.name: path.read_bytes() for path in (trained / "export").iterdir()})
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between retries
    options = {"event_hooks": {"request": [_http.hf_request_event_hook]}}  # which refuses offline
    huggingface_hub.set_client_factory(
        lambda: httpx2.Client(transport=httpx2.MockTransport(hub), **options)
    )
    yield hub
    huggingface_hub.set_client_factory(_http.default_client_factory)


def test_a_cached_model_opens_with_no_bar_and_with_no_hub(hub, trained, monkeypatch, capsys):
    monkeypatch.setenv("TQDM_POSITION", "-1")  # bars, as on a terminal
    hub.files["pytorch_model.bin"] = b"pickled"
    assert_same_weights(open_model(NAME).weights, open_model(trained).weights)
    assert "model.safetensors" in capsys.readouterr().err
    assert not {"pytorch_model.bin", "README.md"} & set(hub.fetched)

    hub.fetched.clear()
    for hub.failing, is_offline in [(None, False), ("/", False), (None, True)]:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        assert open_model(NAME).max_length == 48
    assert (hub.fetched, capsys.readouterr().err) == ([], "")


@pytest.mark.parametrize("fault", ["failing", "cut"])
@pytest.mark.parametrize("file", ["tokenizer_config.json", "model.safetensors"])
def test_a_file_that_was_not_fetched_is_not_taken_for_an_absent_one(hub, monkeypatch, fault, file):
    for broken, is_offline in [(file, False), (None, True)]:
        setattr(hub, fault, broken)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        with pytest.raises(api.UserError, match="could not be fetched"):
            open_model(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert open_model(NAME).read_now().max_length == 48


@pytest.mark.parametrize("is_offline", [False, True])
def test_what_another_program_cached_is_not_taken_for_the_whole_model(hub, monkeypatch, is_offline):
    for file in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        huggingface_hub.hf_hub_download(NAME, file)
    hub.failing = "/api/"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
    with pytest.raises(api.UserError, match="may lack some") as refused:
        open_model(NAME)
    assert open_model(str(refused.value).rpartition(" name ")[2][:-1]).has_mlm_head


def test_a_new_process_that_is_offline_says_that_the_model_is_not_cached(tmp_path):
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    process = start("fill_mask", "[MASK]", model=NAME, env=env)
    assert "Hub (Cannot find an appropriate cached snapshot" in process.communicate()[1]
    assert process.returncode == 2


def test_shards_are_fetched_by_the_names_in_their_index(hub):
    hub.files["part-1.safetensors"] = hub.files.pop("model.safetensors")
    index = {"weight_map": {"cls.predictions.bias": "part-1.safetensors"}}
    hub.files["model.safetensors.index.json"] = json.dumps(index).encode()
    assert open_model(NAME).has_mlm_head


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
def test_a_file_that_the_hub_does_not_list_is_named_as_absent(hub, file):
    del hub.files[file]
    with pytest.raises(api.UserError, match=f"{NAME} has no {file}"):
        open_model(NAME)


def test_another_family_is_refused_before_its_weights_are_fetched(hub):
    hub.files["config.json"] = b'{"model_type": "deberta-v2", "hidden_size": 8}'
    with pytest.raises(api.UserError, match=rf"{NAME} has model_type='deberta-v2'.*ELECTRA"):
        open_model(NAME)
    assert hub.fetched == ["config.json"]


@pytest.mark.parametrize(
    ("refusal", "fix"),
    [
        (("/resolve/", 401, "GatedRepo"), "ask for access"),
        (("/", 401, "RepoNotFound"), "If the model is private"),
        (("/v2", 404, "RevisionNotFound"), "a branch, a tag or a commit"),
    ],
)
def test_a_refusal_gives_the_hubs_own_reason(hub, refusal, fix):
    hub.refusal = refusal
    with pytest.raises(api.UserError, match=f"The Hub's words.*{fix}"):
        open_model(f"{NAME}@v2")


def test_a_run_stores_the_commit_of_its_starting_model(hub, tmp_path):
    run, pinned = Run(tmp_path / "run"), f"{NAME}@{COMMIT}"
    plan = plan_finetuning(run, {"model": f"{NAME}@v2", "train_file": "t.csv"})
    assert plan.config.finetuning.model == pinned
    plan = plan_pretraining(run, {"init_checkpoint": NAME}, reads_text=False)
    assert plan.config.model.init_checkpoint == pinned


def test_a_repository_with_only_onnx_is_named_as_that(hub):
    hub.files["onnx/model.onnx"] = hub.files.pop("model.safetensors")
    with pytest.raises(api.UserError, match="only for ONNX"):
        open_model(NAME)
