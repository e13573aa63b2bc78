"""Downloads a model's files from Hugging Face's hub, all from one commit, or finds a local folder.

`org/name@revision` names a branch, tag or commit. `HuggingFaceSource` holds one `Snapshot`, and
fetches the weights through it only when they are needed.
"""

import contextlib
import dataclasses
import glob
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Self

from nnx_fp8.data import remote
from nnx_fp8.errors import UserError, hub_failure, require
from nnx_fp8.models.hf import io

_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_REVISION = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A model's folder: the user's own, or the cache's copy of one commit on the hub."""

    folder: Path
    repo: str | None = None
    """The model's name on the hub. None for the user's own folder."""

    @classmethod
    def of(cls, name: str, *files: str) -> Self:
        """Opens a local folder, or resolves a name on the hub to one commit and downloads `files`.

        Those of `files` that the model does not have are passed over.
        """
        if (folder := Path(remote.local(name)).expanduser()).is_dir():
            return cls(folder)
        repo, has_revision, revision = name.partition("@")
        _check_name(name, repo, revision if has_revision else "main")
        failure = f"There is no folder '{name}', and fetching a model of that name"
        with _client(failure) as hub:
            found = hub.snapshot_download(repo, revision=revision or None, allow_patterns=[*files])
        return cls(Path(found), repo)

    @property
    def commit(self) -> str | None:
        """The hash of the commit on the hub. None for a local folder."""
        return self.repo and self.folder.name

    @property
    def name(self) -> str:
        """`repo@commit`, or a local folder's path: a name that holds if the branch moves on."""
        return f"{self.repo}@{self.commit}" if self.repo else str(self.folder)

    def fetch(self, *files: str) -> None:
        """Downloads those of `files` that this commit has. For a local folder, does nothing."""
        if self.repo:
            with _client(f"Fetching files of {self.name}") as hub:
                self._download(hub, *files)

    def fetch_weights(self) -> Path:
        """Downloads `model.safetensors`, or the shards that the index names. Returns the folder."""
        if not self.repo:
            return self.folder
        with _client(f"Fetching the weights of {self.name}") as hub:
            try:
                if not io.weight_files(self.folder):
                    self._download(hub, io.WEIGHTS, io.INDEX)
                wanted = io.weight_files(self.folder) or [io.WEIGHTS]
                if missing := [file for file in wanted if not (self.folder / file).is_file()]:
                    self._download(hub, *missing)
                # Offline, `snapshot_download` skips missing files silently. Asking for one by name
                # raises an error that gives the cause.
                for file in (file for file in missing if not (self.folder / file).is_file()):
                    hub.hf_hub_download(self.repo, file, revision=self.commit)
            except hub.errors.LocalEntryNotFoundError as error:
                raise UserError(
                    f"The weights of {self.repo} are not in the cache, and Hugging Face cannot be "
                    "reached. Connect once, without HF_HUB_OFFLINE, or name a folder that has "
                    f"them. Its client says: {hub_failure(error)}"
                ) from error
            except hub.errors.EntryNotFoundError:
                pass  # The hub has no such file. Opening the folder says what to do.
        return self.folder

    def _download(self, hub: ModuleType, *files: str) -> None:
        patterns = [glob.escape(file) for file in files]
        hub.snapshot_download(self.repo, revision=self.commit, allow_patterns=patterns)


def _check_name(name: str, repo: str, revision: str) -> None:
    """Raises if `repo` and `revision` cannot be on the hub, or `name` looks like a mistyped run."""
    folder = Path(repo).expanduser()
    if folder.is_dir():
        raise UserError(f"{repo} is a folder, which has no revisions. Drop '@{revision}'.")
    if not _NAME.fullmatch(repo):  # No model on the hub has such a name.
        raise UserError(f"There is no folder '{name}'. Name a run's folder, or a model's.")
    if len(folder.parts) > 1 and (runs := sorted(folder.parent.glob("*/checkpoints"))):
        names = ", ".join(str(run.parent) for run in runs)
        raise UserError(f"There is no folder '{name}'. The runs beside it are: {names}.")
    if not _REVISION.fullmatch(revision):
        raise UserError(f"'{revision}' is no revision of {repo}. Name a branch, tag or commit.")


@contextlib.contextmanager
def _client(action: str) -> Iterator[ModuleType]:
    """Yields the `huggingface_hub` module, and turns any error inside into a `UserError`.

    All errors are caught, since their types change with the client's HTTP library. `action` begins
    the message.
    """
    hub = require("huggingface_hub", "hf")
    require("huggingface_hub.errors", "hf")
    try:
        yield hub
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"{action} from Hugging Face failed: {hub_failure(error)} If you can download the "
            "model in another way, give its folder in place of its name."
        ) from error
