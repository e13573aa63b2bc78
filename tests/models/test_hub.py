"""Models from the hub, fetched by its own client from a server on the loopback address."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
from chat_models import write_tokenizer
from flax import nnx
from huggingface_hub import constants, hf_api
from safetensors.numpy import load_file, save
from zoo import LLAMA, random_model, replace, weights_of

from nnx_fp8 import UserError, add_lora, training
from nnx_fp8.models import GPT, export, load_run, open_source

CONFIG = replace(LLAMA, vocab_size=260, layers=1)
NAME, OLD, NEW = "org/model", "a" * 40, "b" * 40
INDEX, HEAD = "model.safetensors.index.json", "head.embedding"
SHARDS = ["model.safetensors-00001-of-00002.safetensors", "more/rest[2].safetensors"]


@pytest.fixture(scope="module")
def commits(tmp_path_factory):
    """Each commit's files, and its head."""
    files, heads = {}, {}
    for seed, commit in enumerate((OLD, NEW)):
        model, folder = random_model(CONFIG, seed=seed), tmp_path_factory.mktemp("commit")
        export(model, folder)
        tensors = load_file(folder / "model.safetensors")
        (folder / "model.safetensors").unlink()
        own = {path.name: path.read_bytes() for path in write_tokenizer(folder, commit).iterdir()}
        shards = {name: SHARDS[i % 2] for i, name in enumerate(tensors)}
        own |= {s: save({n: t for n, t in tensors.items() if shards[n] == s}) for s in SHARDS}
        own |= {INDEX: json.dumps({"weight_map": shards}).encode(), "model-old.safetensors": b"x"}
        files[commit], heads[commit] = own, weights_of(model)[HEAD]
    return files, heads


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        kind, _, rest = path.partition(NAME)[2].lstrip("/").partition("/")
        revision, _, file = rest.partition("/") if kind == "resolve" else (rest or "main", "", "")
        commit = hub.refs.get(revision, revision)
        if (files := hub.files.get(commit)) is None:
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        ids = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if kind == "tree":
            tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": ids[n]} for n in ids]
            return self.reply(200, json.dumps(tree).encode(), {})
        if kind != "resolve":
            info = {"id": NAME, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
            return self.reply(200, json.dumps(info).encode(), {})
        if file not in files:
            return self.reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        hub.fetched.add(file)
        return self.reply(200, files[file], {"X-Repo-Commit": commit, "ETag": f'"{ids[file]}"'})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(commits, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files = {commit: dict(files) for commit, files in commits[0].items()}
    server.refs, server.fetched = {"main": OLD, "refs/pr/1": NEW}, set()
    url = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", url)
    monkeypatch.chdir(tmp_path)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()


def test_all_files_are_of_one_commit_and_the_shards_are_those_of_the_index(hub, commits):
    source = open_source(NAME)
    assert not any(name.endswith(".safetensors") for name in hub.fetched)
    hub.refs["main"] = NEW
    assert source.tokenizer.config["chat_template"] == OLD
    np.testing.assert_array_equal(source.weights()(HEAD), commits[1][OLD])
    assert {name for name in hub.fetched if name.endswith(".safetensors")} == set(SHARDS)


def test_a_revision_can_be_named(hub, commits, tmp_path):
    for source in (open_source(f"{NAME}@refs/pr/1"), open_source(NAME, revision=NEW)):
        assert source.tokenizer.config["chat_template"] == NEW
        np.testing.assert_array_equal(source.weights()(HEAD), commits[1][NEW])
    (tmp_path / "mine").mkdir()
    for name, message in [
        (f"{NAME}@v9", "(?i)revision not found"),
        (f"{NAME}@../x", "is no revision"),
        (f"{NAME}@", "is no revision"),
        ("mine@v1", "folder, which has no revisions"),
        ("runs/typo@best", "no checkpoint"),
    ]:
        with pytest.raises(UserError, match=message):
            open_source(name)


def test_a_run_records_its_commit_and_exports_adapters_for_it(hub, tmp_path):
    model = GPT.from_pretrained(NAME, recipe=None, revision="refs/pr/1")
    add_lora(model, 1, rngs=nnx.Rngs(0))
    training.save("run", model)
    origin = training.read_metadata("run")["model"]["origin"]
    assert origin["config.json"]["_commit_hash"] == NEW
    hub.refs["refs/pr/1"] = OLD
    export(load_run("run"), "adapter", format="peft")
    settings = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (settings["base_model_name_or_path"], settings["revision"]) == (NAME, NEW)
    assert open_source("adapter").base.snapshot.commit == NEW
    export(model, "merged")
    assert NEW not in (tmp_path / "merged/config.json").read_text()


@pytest.mark.parametrize("is_listed", [True, False])
def test_offline_it_says_that_the_weights_are_not_cached(hub, commits, monkeypatch, is_listed):
    def go_offline():
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        if not is_listed:  # Older clients keep no list of a commit's files.
            for listing in open_source(NAME).snapshot.folder.parents[1].glob("trees/*"):
                listing.unlink()

    open_source(NAME)
    go_offline()
    with pytest.raises(UserError, match="weights of org/model are not in the cache"):
        open_source(NAME).weights()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    folder = open_source(NAME).snapshot.fetch_weights()
    template = open_source(NAME).tokenizer.config["chat_template"]
    go_offline()
    assert open_source(NAME).tokenizer.config["chat_template"] == template
    np.testing.assert_array_equal(open_source(NAME).weights()(HEAD), commits[1][OLD])
    (folder / SHARDS[0]).resolve().unlink()
    with pytest.raises(UserError, match="not in the cache"):
        open_source(NAME).weights()


def test_a_model_without_safetensors_or_with_a_stray_shard_is_refused(hub):
    del hub.files[OLD][INDEX]
    with pytest.raises(UserError, match="pickles"):
        open_source(NAME).weights()
    hub.files[NEW][INDEX] = b'{"weight_map": {"lm_head.weight": "../x.safetensors"}}'
    with pytest.raises(UserError, match="outside its folder"):
        open_source(NAME, revision=NEW).weights()
