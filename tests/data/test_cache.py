import contextlib
import errno
import functools
import gzip
import hashlib
import http.server
import os
import signal
import stat
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from nnx_fp8 import UserError
from nnx_fp8.data import cache, load_images, load_text
from nnx_fp8.data.images import labelled

# Builds an entry slowly, or is killed halfway, and prints what it then finds.
WORKER = """
import os, signal, sys, time
from nnx_fp8.data.cache import cached

def build(folder):
    (folder / "ids").write_text("half")
    if "die" in sys.argv:
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.5)
    (folder / "ids").write_text("whole")
    return {"builder": os.getpid()}

folder, info = cached("test", "key", "state", build)
print((folder / "ids").read_text(), info["builder"])
"""


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("NNX_FP8_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def entry(state, content):
    def build(folder):
        (folder / "ids").write_text(content)
        return {}

    return cache.cached("test", "key", state, build)[0] / "ids"


def start(*arguments):
    return subprocess.Popen([sys.executable, "-c", WORKER, *arguments], stdout=subprocess.PIPE)


def test_a_kill_in_mid_write_leaves_nothing_that_is_used(root):
    with start("die") as process:
        assert process.wait() == -signal.SIGKILL
    assert [path.read_text() for path in root.rglob("ids")] == ["half"]
    assert entry("state", "rebuilt").read_text() == "rebuilt"
    assert len(list(root.rglob("ids"))) == 1


def test_processes_that_start_together_build_once():
    outputs = {process.communicate()[0] for process in [start(), start()]}
    assert len(outputs) == 1
    assert outputs.pop().startswith(b"whole")


@pytest.mark.parametrize("other_state", ["state", "the same text, with other times"])
def test_hosts_that_share_no_lock_leave_each_other_alone(root, monkeypatch, other_state):
    monkeypatch.setattr(cache.filelock, "FileLock", lambda _: contextlib.nullcontext())
    theirs = []

    def write(folder):
        (folder / "ids").write_text("whole")
        return {"ids": cache.checksum(folder / "ids")}

    def build(folder):
        (folder / "ids").write_text("half")
        with monkeypatch.context() as patch:  # The other host begins later, and ends first.
            patch.setattr(cache.socket, "gethostname", lambda: "other")
            theirs.append((cache.cached("test", "key", other_state, write, dict)[0] / "ids").stat())
        assert (folder / "ids").read_text() == "half"
        return write(folder)

    folder, _ = cache.cached("test", "key", "state", build, dict)
    assert (folder / "ids").stat().st_ino == theirs[0].st_ino  # It may be reading that file.
    assert list(root.rglob("ids")) == [folder / "ids"]
    cache.cached("test", "key", "state", lambda _: pytest.fail("built again"), dict)


def test_what_another_host_left_is_removed_after_a_day():
    folder = entry("first", "").parent
    (theirs := folder.with_name(f"{folder.name}.other.7.x.partial")).mkdir()
    entry("second", "")
    assert theirs.exists()
    os.utime(theirs, (0, 0))
    entry("third", "")
    assert not theirs.exists()


def test_a_new_state_replaces_the_entry(root):
    entry("old", "first")
    assert entry("old", "second").read_text() == "first"
    assert entry("new", "third").read_text() == "third"
    assert len(list(root.rglob("ids"))) == 1


@pytest.mark.parametrize("name", ["ids", "manifest.json"])
def test_a_damaged_entry_is_rebuilt(name):
    entry("state", "first").with_name(name).write_text("{")
    assert entry("state", "second").read_text() == "second"


def test_only_its_owner_can_open_an_entry(root, tmp_path):
    def modes():
        paths = [*root.glob("*/text-*/"), *root.glob("*/text-*/*")]
        return {stat.S_IMODE(path.stat().st_mode) for path in paths}

    (tmp_path / "secret.txt").write_text("for my eyes only")
    for _ in ("written", "checked"):
        ids = Path(load_text(tmp_path / "secret.txt").train.filename)
        assert modes() == {0o700, 0o600}
    ids.chmod(0o644)  # As earlier releases left it.
    ids.parent.chmod(0o755)
    load_text(tmp_path / "secret.txt")
    assert modes() == {0o700, 0o600}


def test_a_full_disk_names_the_remedy_and_frees_its_space(root):
    def build(folder):
        (folder / "ids").write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(UserError, match=r"No space left.*NNX_FP8_CACHE"):
        cache.cached("test", "key", "state", build)
    assert not list(root.rglob("ids"))


@pytest.fixture
def server(tmp_path, monkeypatch):
    """The address of a server of the files in `tmp_path`."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{httpd.server_port}"
        httpd.shutdown()


def test_a_download_is_checked_and_kept(server, tmp_path, root):
    url, checksum = f"{server}/play.txt", hashlib.sha256(b"To be").hexdigest()
    with pytest.raises(UserError, match=r"404.*`data`"):
        cache.download(url, checksum)
    (tmp_path / "play.txt").write_bytes(b"Not to be")
    with pytest.raises(UserError, match=f"expected {checksum}"):
        cache.download(url, checksum)
    assert not list(root.rglob("play.txt"))

    (tmp_path / "play.txt").write_bytes(b"To be")
    assert cache.download(url, checksum).read_bytes() == b"To be"
    cache.download(url, checksum).write_bytes(b"To do")  # Damage is mended by fetching again.
    assert cache.download(url, checksum).read_bytes() == b"To be"
    (tmp_path / "play.txt").unlink()
    assert cache.download(url, checksum).read_bytes() == b"To be"


def test_a_download_is_found_in_a_folder_of_any_name(server, root):
    (path := root / "data-v1/download-0123/play.txt").parent.mkdir(parents=True)
    path.write_bytes(b"To be")
    assert cache.download(f"{server}/play.txt", hashlib.sha256(b"To be").hexdigest()) == path


def test_the_cache_is_in_the_home_folder_unless_another_is_named(tmp_path, monkeypatch):
    for name in ("NNX_FP8_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache.cache_dir() == tmp_path / ".cache/nnx-fp8"


def test_fashion_mnist_is_downloaded_where_debian_has_none(server, tmp_path, monkeypatch):
    checksums = {}
    for name in labelled.FASHION_MNIST_FILES:
        shape = (4 if "train" in name else 2, *((3, 3) if "images" in name else ()))
        header = bytes([0, 0, 8, len(shape)]) + np.array(shape, ">u4").tobytes()
        content = (
            header + bytes(range(np.prod(shape)))[:: 1 if len(shape) == 1 or shape[0] == 4 else -1]
        )
        (tmp_path / f"{name}-ubyte.gz").write_bytes(gzip.compress(content))
        checksums[name] = cache.checksum(tmp_path / f"{name}-ubyte.gz")
    monkeypatch.setattr(labelled, "DEBIAN_FASHION_MNIST", tmp_path / "absent")
    monkeypatch.setattr(labelled, "FASHION_MNIST_URL", server)
    monkeypatch.setattr(labelled, "FASHION_MNIST_FILES", checksums)
    data = load_images("fashion-mnist")
    assert (data.train.labels.tolist(), data.val.labels.tolist()) == ([0, 1, 2, 3], [0, 1])
    assert data.class_names[1] == "Trouser"
