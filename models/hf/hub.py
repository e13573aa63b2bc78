"""A model's files from Hugging Face's hub. `org/name@revision` names a branch, tag or commit."""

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
    """Its name on the hub. None for the user's own."""

    @classmethod
    def of(cls, name: str, *files: str) -> Self:
        """Resolves the revision, and fetches those of `files` that the model has."""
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
        return self.repo and self.folder.name

    @property
    def name(self) -> str:
        """A name for these very files, even after the hub's branch has moved on."""
        return f"{self.repo}@{self.commit}" if self.repo else str(self.folder)

    def fetch(self, *files: str) -> None:
        """Fetches those of `files` that this commit has."""
        if self.repo:
            with _client(f"Fetching files of {self.name}") as hub:
                self._download(hub, *files)

    def fetch_weights(self) -> Path:
        """Fetches the one file of weights, or the shards that the index names."""
        if not self.repo:
            return self.folder
        with _client(f"Fetching the weights of {self.name}") as hub:
            try:
                if not io.weight_files(self.folder):
                    self._download(hub, io.WEIGHTS, io.INDEX)
                wanted = io.weight_files(self.folder) or [io.WEIGHTS]
                if missing := [file for file in wanted if not (self.folder / file).is_file()]:
                    self._download(hub, *missing)
                # Offline, a snapshot may lack files without a word. Asking for one gives the cause.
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
    """The hub's client. Its errors, which change with its HTTP library, become ours."""
    hub = require("huggingface_hub", "hf")
    require("huggingface_hub.errors", "hf")
    try:
        yield hub
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{action} from Hugging Face failed: {hub_failure(error)}") from error
