"""A journal of how far a corpus has been tokenized, so that a stopped `prepare` can go on.

`preparing.py` adds a line after each chunk of ids. It has the sizes and the checksums of the id
files, and the signature of the sources read so far. A resume keeps the lines that still hold. So no
kill, power cut or edited source can leave wrong ids, and an edit costs only what follows it.
"""

import contextlib
import json
from pathlib import Path
from typing import Any

from nnx_fp8.data import cache, files, messages
from nnx_fp8.data.text import id_files
from nnx_fp8.data.text.corpus import Corpus
from nnx_fp8.data.text.id_files import Written


class Journal:
    """The journal of tokenizing `corpus` into the id file `path`.

    `settings` is all else that decides the ids, such as the tokenizer, as JSON can hold it.
    """

    def __init__(self, path: Path, corpus: Corpus, settings: Any):
        self._files, self._path = id_files.both(path), path.with_suffix(".journal")
        self._signatures = files.running_signatures([source.path for source in corpus.sources])
        self._settings, self._noted = [settings, corpus.methods, corpus.has_only_rows], 0

    def resume(self) -> Written:
        """Returns the progress as of the last line that still holds, and drops the later lines."""
        written, length = Written(), 0
        with contextlib.ExitStack() as stack:
            lines, *streams = (
                stack.enter_context(p.open("a+b")) for p in (self._path, *self._files)
            )
            for file in (lines, *streams):
                file.seek(0)
            size = files.total_size(self._files)
            bar, task = stack.enter_context(messages.progress("Checking what is done", size))
            for line in lines:
                if (more := self._verified(line, written, streams)) is None:
                    break
                written, length = more, length + len(line)
                bar.update(task, completed=sum(written.sizes))
            lines.truncate(length)
        self._noted = len(written.firsts)
        return written

    def note(self, written: Written) -> None:
        """Appends a line for the progress so far."""
        entry = {
            "place": written.place,
            "sources": self._read_until(written.place[0]),
            "sizes": written.sizes,
            "digests": written.digests,
            "firsts": written.firsts[self._noted :],
        }
        with self._path.open("a") as file:
            file.write(json.dumps(entry) + "\n")
        self._noted = len(written.firsts)

    def _read_until(self, source: int) -> str:
        """Returns a digest of the settings, and of the sources up to and including this index.

        The index after the last source stands for a finished corpus.
        """
        return cache.digest(self._settings, self._signatures[source : source + 2])

    def _verified(self, line: bytes, before: Written, streams: list[Any]) -> Written | None:
        """Returns the progress as of `line`, or None if it is cut or the files do not match it."""
        try:
            entry = json.loads(line)
            source, rows = entry["place"]
            if not line.endswith(b"\n") or entry["sources"] != self._read_until(source):
                return None
            hashes = [running.copy() for running in before.hashes]
            for index, (file, running) in enumerate(zip(streams, hashes, strict=True)):
                running.update(file.read(entry["sizes"][index] - before.sizes[index]))
            after = Written(entry["sizes"], hashes, before.firsts, (source, rows))
            if after.digests != entry["digests"]:
                return None
            after.firsts += entry["firsts"]
        except (ValueError, KeyError, TypeError):
            return None
        return after
