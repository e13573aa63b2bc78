"""Runs and data in a bucket. A folder stands in for it, except in the slow tests."""

import shlex
import shutil
import struct
import threading

import manual
import numpy as np
import pytest
import s3_server
from flax import nnx
from fsspec.implementations.local import LocalFileSystem
from toy_training import SMALL_GPT, Line, assert_same_bits, fit, records, saved_arrays

import nnx_fp8 as fp8
from nnx_fp8 import UserError, buckets
from nnx_fp8.data import load_images, load_text, remote
from nnx_fp8.models import open_source
from nnx_fp8.scripts import cli
from nnx_fp8.training import TrainConfig, lease, read_metadata, read_metrics, restore, save

URL = "gs://bucket/a run"
SCORED = {"eval_every": 1, "checkpoint_every": 2, "keep_checkpoints": 2}


class Store:
    """The part of fsspec's interface that is used. `before` sees each request, and may fail it."""

    def __init__(self, root):
        self.root, self.requests, self.before = root, [], lambda verb, key: None
        self._files = LocalFileSystem(auto_mkdir=True)

    def _ask(self, verb, key):
        self.before(verb, key)
        self.requests.append((verb, key))
        return str(self.root / key)

    def find(self, key, detail):
        found = self._files.find(self._ask("list", key), detail=detail)
        return {name.removeprefix(f"{self.root}/"): info for name, info in found.items()}

    def cat_file(self, key):
        return self._files.cat_file(self._ask("read", key))

    def get_file(self, key, path):
        self._files.get_file(self._ask("read", key), path)

    def pipe_file(self, key, content, mode):
        self._files.pipe_file(self._ask("write", key), content, mode=mode)

    def put_file(self, path, key):
        self._files.put_file(path, self._ask("write", key))

    def rm_file(self, key):
        self._files.rm_file(self._ask("delete", key))

    def keys(self, verb, part=""):
        return [key for asked, key in self.requests if asked == verb and part in key]

    def whole_steps(self):
        found = self.root.glob("bucket/a run/checkpoints/step-????????/manifest.json")
        return sorted(int(path.parent.name[5:]) for path in found)


@pytest.fixture
def new_machine(tmp_path, monkeypatch):
    disks = (tmp_path / f"disk {number}" for number in range(100))
    return lambda: monkeypatch.setenv("NNX_FP8_CACHE", str(next(disks)))


@pytest.fixture
def store(tmp_path, monkeypatch, new_machine):
    store = Store(tmp_path / "store")
    monkeypatch.setattr(buckets, "_file_system", lambda scheme, shared: store)
    monkeypatch.setattr(buckets, "RETRY_SECONDS", 0)
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.1)
    monkeypatch.chdir(tmp_path)
    new_machine()
    yield store
    assert not (tmp_path / "gs:").exists()


def scored(out, **options):
    """Step 3 is the best."""
    evaluate = lambda model, step: {"loss": abs(step - 3)}  # noqa: E731
    return fit(Line(), out, steps=8, evaluate=evaluate, **SCORED | options)


def test_a_run_goes_on_from_an_empty_disk_and_copies_only_what_it_needs(
    store, new_machine, tmp_path, capsys
):
    scored(tmp_path / "whole")
    scored(URL, stop_at=5, files={"notes.txt": "kept"})
    new_machine()
    store.requests.clear()
    scored(URL, files={"notes.txt": "kept"})
    assert f"Resuming {URL} from step 5" in capsys.readouterr().out
    assert {key.split("/")[3] for key in store.keys("read", "/arrays/")} == {"step-00000005"}
    assert store.whole_steps() == [3, 6, 8]
    assert (store.root / "bucket/a run/notes.txt").read_text() == "kept"

    new_machine()
    assert_same_bits(saved_arrays(URL), saved_arrays(tmp_path / "whole"))
    assert records(store.root / "bucket/a run") == records(tmp_path / "whole")
    assert [line["step"] for line in read_metrics(URL)] == list(range(1, 9))
    assert restore(f"{URL}@best", Line()).step == 3
    assert read_metadata(f"{URL}/checkpoints/step-00000006")["step"] == 6
    assert restore(store.root / "bucket/a run", Line()).step == 8  # It is a run folder as any.


def test_the_manifest_goes_up_last_and_comes_down_first(store):
    fit(Line(), URL, steps=2, checkpoint_every=1, keep_checkpoints=1)
    changes = [key for verb, key in store.requests if verb in ("write", "delete")]
    first, second = (f"bucket/a run/checkpoints/step-0000000{n}/manifest.json" for n in (1, 2))
    assert store.keys("write", "step-00000002")[-1] == second
    assert store.keys("delete", "step-")[0] == first
    assert changes.index(second) < len(changes) - 1 - changes[::-1].index(first)
    assert store.whole_steps() == [2]


def test_a_failed_upload_stops_the_run_and_costs_no_checkpoint(store, new_machine, tmp_path):
    def fail(verb, key):
        if verb == "write" and "step-00000004/arrays/optimizer" in key:
            raise ConnectionError("The server has gone")

    options = {"checkpoint_every": 2, "keep_checkpoints": 1}
    store.before = fail
    with pytest.raises(UserError, match=r"upload failed.*has gone.*from step-00000002"):
        fit(Line(), URL, **options)
    assert store.whole_steps() == [2]
    store.before = lambda *_: None
    new_machine()
    fit(Line(), URL, **options)
    fit(Line(), tmp_path / "whole", **options)
    assert_same_bits(saved_arrays(URL), saved_arrays(tmp_path / "whole"))
    assert not list(store.root.glob("**/step-00000004/**/*.ocdbt"))


def test_a_failed_upload_is_tried_again(store, monkeypatch, capsys):
    failures = [ConnectionError("Not now")]

    def fail_once(verb, key):
        if verb == "write" and key.endswith("manifest.json") and failures:
            raise failures.pop()

    store.before = fail_once
    monkeypatch.setattr(buckets, "RETRY_SECONDS", 10)
    fit(Line(), URL)
    assert store.whole_steps() == [6] and "Trying again" in capsys.readouterr().err


def test_a_damaged_checkpoint_is_set_aside_in_the_bucket_too(store, new_machine):
    fit(Line(), URL, checkpoint_every=2, stop_at=4)
    (store.root / "bucket/a run/checkpoints/step-00000004/arrays/model/_METADATA").write_text("?")
    new_machine()
    assert fit(Line(), URL, checkpoint_every=2).history[0]["step"] == 3
    new_machine()
    assert restore(URL, Line(), step=4).step == 4
    assert (store.root / "bucket/a run/checkpoints/step-00000004.damaged-1/manifest.json").exists()


def test_a_frozen_base_goes_up_once_and_comes_down_with_a_step(store, new_machine):
    def adapted():
        model = fp8.Fp8Linear(4, 4, recipe=None, rngs=nnx.Rngs(0))
        fp8.add_lora(model, rank=2, rngs=nnx.Rngs(1))
        return model

    fit(adapted(), URL, checkpoint_every=2)
    assert len([key for key in store.keys("write", "/base-") if "manifest.json" in key]) == 1
    new_machine()
    assert restore(URL, adapted()).step == 6


def test_the_bucket_decides_and_not_the_disk(store):
    fit(Line(), URL)
    shutil.rmtree(store.root)
    assert fit(Line(), URL, steps=2).history[0]["step"] == 1
    assert store.whole_steps() == [2] and len(read_metrics(URL)) == 2


def test_an_emptied_cache_does_not_empty_the_bucket(store, tmp_path):
    def empty(record):
        if record["step"] == 5:
            shutil.rmtree(tmp_path / "disk 0/buckets/runs")
            (tmp_path / "disk 0/buckets/runs/gs/bucket/a run").mkdir(parents=True)

    fit(Line(), URL, checkpoint_every=2, stop_at=4)
    with pytest.raises(UserError, match="was emptied while"):
        fit(Line(), URL, checkpoint_every=2, callback=empty)
    assert store.whole_steps() == [2, 4] and len(read_metrics(URL)) == 4


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_second_run_is_refused_and_a_reader_is_not(store, new_machine, elsewhere):
    def intrude(record):
        if elsewhere:
            new_machine()
        with pytest.raises(UserError, match=f"Another run is using {URL}"):
            fit(Line(), URL)
        assert restore(URL, Line()).step == 2

    fit(Line(), URL, stop_at=2)
    fit(Line(), URL, log_every=6, callback=intrude)
    assert store.whole_steps() == [2, 6]


def test_a_dead_runs_lease_is_taken_and_a_stalled_run_writes_no_more(store):
    leases = store.root / "bucket/a run" / lease.FOLDER
    leases.mkdir(parents=True)
    (leases / "7").write_text("of a run that was killed")
    with pytest.raises(UserError, match="has taken over"):
        fit(Line(), URL, callback=lambda record: (leases / "9").touch())
    assert store.whole_steps() == [] and not (leases / "7").exists()


def test_other_files_at_the_prefix_are_not_written_over(store):
    buckets.Bucket(URL).write("metrics.jsonl", b"theirs")
    with pytest.raises(UserError, match=f"{URL} holds metrics.jsonl but no run"):
        fit(Line(), URL)
    assert buckets.Bucket(URL).read("metrics.jsonl") == b"theirs"


def test_places_that_cannot_be_used_are_refused(store):
    with pytest.raises(UserError, match="cannot be in a bucket"):
        save(URL, Line())
    with pytest.raises(UserError, match="out must be a folder, s3"):
        TrainConfig(out="az://container/run")
    for url in ("gs://", "gs://bucket/../../home"):
        with pytest.raises(UserError, match="Write it as in gs://bucket/folder"):
            fit(Line(), url)
    with pytest.raises(UserError, match=f"no checkpoint in {URL}"):
        restore(URL, Line())


def test_data_is_copied_once_and_follows_the_bucket(store):
    bucket = buckets.Bucket("gs://bucket/data")
    for name in ("a.txt", "more/b.txt", "more/c.csv", "run/checkpoints/.nnx-fp8", "run/x.txt"):
        bucket.write(name, name.encode())

    assert remote.local("gs://bucket/data/a.txt").read_text() == "a.txt"
    assert remote.local("gs://bucket/data/m*/*.txt").name == "*.txt"
    assert store.keys("read") == ["bucket/data/a.txt", "bucket/data/more/b.txt"]
    folder = remote.local("gs://bucket/data/")
    assert buckets.files_in(folder) == ["a.txt", "more/b.txt", "more/c.csv"]
    assert len(store.keys("read")) == 3

    bucket.delete(["more/b.txt", "more/c.csv"])
    bucket.write("a.txt", b"other")
    assert [path.read_text() for path in remote.local(bucket.url).iterdir()] == ["other"]
    with pytest.raises(UserError, match="nothing at gs://bucket/date"):
        remote.local("gs://bucket/date")


def test_files_that_belong_together_come_together(store):
    ids = np.arange(300, dtype=np.uint16) % 256
    bucket = buckets.Bucket("gs://bucket/ids")
    for name, part in {"train.bin": ids[:200], "val.bin": ids[200:][::-1], "big.bin": ids}.items():
        bucket.write(name, part.tobytes())
    text = load_text("gs://bucket/ids/train.bin", tokenizer="byte")
    assert (text.train.tolist(), text.val.tolist()) == (ids[:200].tolist(), ids[:199:-1].tolist())
    assert not store.keys("read", "big.bin")

    bucket.write("a-images-idx3-ubyte", struct.pack(">4i", 2051, 20, 2, 2) + bytes(range(80)))
    bucket.write("a-labels-idx1-ubyte", struct.pack(">2i", 2049, 20) + bytes([0, 1] * 10))
    images = load_images("gs://bucket/ids/a-images-idx3-ubyte")
    assert len(images.train) + len(images.val) == 20


@pytest.mark.slow
def test_the_whole_job_with_a_new_machine_for_each_command(store, new_machine, capsys):
    def command(line):
        new_machine()
        name, *flags = shlex.split(line)
        cli.main([name, *(SMALL_GPT if name == "train-gpt" else ()), *flags])
        return capsys.readouterr().out

    rng = np.random.default_rng(0)
    for name in ("web", "code"):
        buckets.Bucket(f"gs://b/raw/{name}").write("a.txt", str(rng.random(300)).encode())
    command("prepare --data 'gs://b/raw/w*/*.txt' --tokenizer byte --out gs://b/web")
    assert store.keys("write")[-1] == "b/web/nnx-fp8.json"
    train = "train-gpt --tokenizer byte --steps 6 --out gs://b/run --mix gs://b/web=1"
    command(f"{train} gs://b/raw/code=1 --stop-at 2")
    command(f"{train} gs://b/raw/code=3 --stop-at 4 --amend")
    assert "Resuming gs://b/run from step 4" in command("train-gpt --config gs://b/run/config.yaml")
    assert "delayed" in command("eval-model gs://b/run@4 --recipes delayed --batches 1")
    assert "val_loss/code" in command("compare gs://b/run gs://b/run/")
    assert "Wrote gs://b/model" in command("export gs://b/run --out gs://b/model")
    assert store.keys("write")[-1] == "b/model/config.json"
    with pytest.raises(SystemExit):
        command("export gs://b/run --out gs://b/model")
    assert "gs://b/model is not empty" in capsys.readouterr().err
    for name in ("run", "model"):
        tune = f"train-gpt --init-from gs://b/{name} --data gs://b/web --out gs://b/{name}2"
        command(f"{tune} --steps 2 --stop-at 1")
        assert "Finished at step 2" in command(f"{tune} --steps 2")
    with pytest.raises(SystemExit):
        command("train-gpt --data gs://b/raw/code --out gs://b/raw/code")
    assert "cannot hold both" in capsys.readouterr().err


needs_server = pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS's weed")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with (
        s3_server.running(tmp_path_factory.mktemp("s3")) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in server.environment.items():
            patch.setenv(name, value)
        yield server


@pytest.mark.slow
@needs_server
def test_with_a_real_server(server, tmp_path, new_machine, monkeypatch):
    """One test, since the server takes long to start."""
    from kill_in_bucket import check

    monkeypatch.setattr(lease, "BEAT_SECONDS", 1)
    bucket, outcomes = buckets.Bucket(f"{s3_server.BUCKET}/race"), []
    started, tried = threading.Barrier(4), threading.Barrier(4)

    def race():
        started.wait()
        try:
            with lease.Lease(bucket):
                outcomes.append("held")
                tried.wait(120)
        except UserError as error:
            # SeaweedFS may answer the loser of a simultaneous write with an internal error.
            causes = ("Another run", f"Cannot write {bucket.url}/{lease.FOLDER}/")
            outcomes.append("refused" if str(error).startswith(causes) else str(error))
            tried.wait(120)

    threads = [threading.Thread(target=race) for _ in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert sorted(outcomes) == ["held", "refused", "refused", "refused"]

    new_machine()
    with pytest.raises(UserError, match="s3://no-such-bucket/run"):
        fit(Line(), "s3://no-such-bucket/run")
    check(tmp_path, server, kills=1, seed=0)

    buckets.Bucket(f"{s3_server.BUCKET}/raw").write("a.txt", str([*range(500)]).encode())
    for command in manual.commands(manual.ROOT / "docs/buckets.md"):
        manual.run_shrunk([word.replace("s3://team", s3_server.BUCKET) for word in command])
    assert open_source(f"{s3_server.BUCKET}/model").config.vocab_size == 256
