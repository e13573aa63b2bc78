"""Wraps Hugging Face's tokenizers, and streams a text of any length through one.

`load_tokenizer` builds it, on the `tokenizers` package. A long document is cut into pieces at the
end of a word, where tokenizing the 256 characters on either side shows that the cut changes no
token. So the ids are those of the whole text, and memory does not grow with it.
"""

import base64
import functools
import itertools
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from nnx_fp8.data import cache, files, remote
from nnx_fp8.data.messages import DataError
from nnx_fp8.data.text.corpus import Document
from nnx_fp8.data.text.tokenizer import (
    DOCUMENT_START,
    SEPARATOR,
    RowTokenizer,
    Skips,
    checked_ids,
    chunks_of,
)
from nnx_fp8.errors import hub_failure, require

MAX_UNBROKEN = 1 << 22
_MARGIN = 256  # Characters on each side of a cut that could bear on the tokens beside it.
_WORD_END = re.compile(r"(?<=\w)(?=\W)|(?<=\S)(?=\s)")

# Other programs, such as llama.cpp, read these files. We only keep them, to write into an export.
_OTHER_FILES = ("tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json")
_FILES = [
    *_OTHER_FILES,
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("chat_template.jinja", "config.json", "generation_config.json"),
    "additional_chat_templates/*.jinja",
]


class HuggingFaceTokenizer(RowTokenizer):
    """A `Tokenizer` made from the text of a tokenizer.json, with `tokenizers` 0.2x or 1.x.

    A text gets the tokens that the tokenizer opens one with (Llama's BOS), unless it has them
    already. It gets no closing tokens, since a language model is to continue it.
    """

    batch_size = 1 << 20  # Enough pieces to keep the library's own threads busy.

    def __init__(
        self,
        tokenizer_json: str,
        eos_id: int | None = None,
        tokenizer_config: dict[str, Any] | None = None,
        bos_id: int | None = None,
        stop_ids: Sequence[int] = (),
        packed_files: Mapping[str, str] | None = None,
    ):
        self._json, self.config, self.eos_id = tokenizer_json, tokenizer_config or {}, eos_id
        self._stop_ids, self._packed_files = stop_ids, dict(packed_files or {})
        tokenizers = require("tokenizers", "hf")
        try:
            # A file's own truncation would silently drop nearly all of a corpus.
            whole = json.loads(tokenizer_json) | {"truncation": None, "padding": None}
            loaded = tokenizers.Tokenizer.from_str(json.dumps(whole))
            self._backend = loaded.compile() if hasattr(loaded, "compile") else loaded
        except Exception as error:  # tokenizers 0.2x raises nothing narrower.
            raise DataError(f"`tokenizer`: its tokenizer.json is not valid: {error}") from error
        self.vocab_size = max(self._backend.get_vocab().values()) + 1
        marked, plain = self._backend.encode("a").ids, self.bare_ids("a")
        self.opening = marked[: marked.index(plain[0])] if plain else []
        self.bos_id = self.opening[0] if self.opening else bos_id
        self.closes_texts = marked != [*self.opening, *plain]  # Our `encode` leaves those out.

    @classmethod
    def from_pretrained(cls, name: files.PathLike) -> Self:
        """Loads a tokenizer from a folder, a tokenizer.json or the Hub's `name[@revision]`.

        The files beside tokenizer.json give its special tokens, added tokens and chat templates.
        """
        path = _locate(name)
        folder, tokenizer_json = path.parent, _text(path)
        if tokenizer_json is None:
            raise DataError(
                f"`tokenizer`: {name} has no tokenizer.json. transformers writes one with "
                "AutoTokenizer.from_pretrained(...).save_pretrained(...)."
            )
        config = _settings(folder / "special_tokens_map.json") | _settings(
            folder / "tokenizer_config.json"
        )
        if template := _chat_templates(folder):
            config["chat_template"] = template
        tokenizer = cls(tokenizer_json, tokenizer_config=config)
        if missing := tokenizer._missing_tokens(_settings(folder / "added_tokens.json")):
            tokenizer = cls(_with_tokens(tokenizer_json, missing), tokenizer_config=config)
            for token in missing:
                if tokenizer.bare_ids(token["content"]) != [token["id"]]:
                    raise DataError(
                        f"`tokenizer`: {name} lists {token['content']!r} as id {token['id']}, "
                        "which does not fit its tokenizer.json. Save it again with transformers."
                    )
        model_files = [
            _settings(folder / file) for file in ("config.json", "generation_config.json")
        ]
        bos, eos = (tokenizer._ids_named(kind, model_files) for kind in ("bos", "eos"))
        tokenizer.eos_id, tokenizer._stop_ids = next(iter(eos), None), eos
        tokenizer.bos_id = next(iter([*tokenizer.opening, *bos]), None)
        for other in filter(Path.is_file, map(folder.joinpath, _OTHER_FILES)):
            with files.reading(other):
                packed = base64.b64encode(zlib.compress(other.read_bytes(), 1))
            tokenizer._packed_files[other.name] = packed.decode()
        return tokenizer

    def with_tokens(self, texts: Sequence[str]) -> Self:
        """Returns a copy in which each text is one special token. New tokens get the next ids."""
        if not all(text.strip() for text in texts):
            raise DataError("`add_tokens` has an empty token. In a shell, put quotes around each.")
        options = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        next_ids = itertools.count(self.vocab_size)
        tokens: dict[int, dict[str, Any]] = {}
        for text in dict.fromkeys(text for text in texts if text not in self.added_tokens):
            known = self._backend.token_to_id(text)
            id = next(next_ids) if known is None else known
            tokens[id] = {"content": text, "special": True, **options}
        listed = self.config.get("added_tokens_decoder") or {}
        listed = listed | {str(id): token for id, token in tokens.items()}
        added = [{"id": id} | token for id, token in tokens.items()]
        copy = self._replace(_with_tokens(self._json, added), added_tokens_decoder=listed)
        if any(copy.bare_ids(token["content"]) != [id] for id, token in tokens.items()):
            raise DataError("The tokenizer's ids have gaps, so it takes no `add_tokens`.")
        return copy if tokens else self

    def with_template(self, path: Path) -> Self:
        """Returns a copy whose only chat template is the content of the file `path`."""
        if not (template := _text(path)):
            raise DataError(f"`chat_template`: {path} is no file, or is empty.")
        return self._replace(self._json, chat_template=template)

    def _replace(self, tokenizer_json: str, **settings: Any) -> Self:
        """Returns a copy with another tokenizer.json, and with `settings` added to its config."""
        ids = self.bos_id, self._stop_ids
        config = self.config | settings
        return type(self)(tokenizer_json, self.eos_id, config, *ids, self._packed_files)

    @functools.cached_property
    def added_tokens(self) -> dict[str, int]:
        """The ids of the tokens that are never cut or merged, by their texts."""
        tokens = json.loads(self._json).get("added_tokens") or ()
        return {token["content"]: token["id"] for token in tokens}

    @property
    def other_files(self) -> dict[str, bytes]:
        """The tokenizer's files that only other programs read, such as tokenizer.model, by name."""
        packed = {name: text for name, text in self._packed_files.items() if name in _OTHER_FILES}
        return {name: zlib.decompress(base64.b64decode(text)) for name, text in packed.items()}

    @property
    def stop_ids(self) -> Sequence[int]:
        return tuple(dict.fromkeys([*super().stop_ids, *self._stop_ids]))

    @property
    def special_tokens(self) -> dict[str, str]:
        """The text of each special token by its name, such as "eos_token", for chat templates."""
        named = {name: token for name, token in self.config.items() if name.endswith("_token")}
        texts = {k: v.get("content") if isinstance(v, dict) else v for k, v in named.items()}
        return {name: text for name, text in texts.items() if isinstance(text, str)}

    def _ids_named(self, kind: str, model_files: list[dict[str, Any]]) -> list[int]:
        """Returns the "bos" or "eos" ids: the tokenizer's own, then the model configs'."""
        text = self.special_tokens.get(f"{kind}_token")
        found = [self._backend.token_to_id(text)] if text else []
        for ids in (file.get(f"{kind}_token_id") for file in model_files):
            found += ids if isinstance(ids, list) else [ids]
        return [i for i in dict.fromkeys(found) if i is not None and i in range(self.vocab_size)]

    def _missing_tokens(self, legacy: dict[str, int]) -> list[dict[str, Any]]:
        """Returns the added tokens that the other files list and tokenizer.json lacks.

        Without them it would cut their texts into pieces. `legacy` is added_tokens.json.
        """
        listed = {text: {"id": id} for text, id in legacy.items()}
        for text in self.special_tokens.values():
            if (id := self._backend.token_to_id(text)) is not None and len(self.bare_ids(text)) > 1:
                listed[text] = {"id": id, "special": True}
        for id, token in (self.config.get("added_tokens_decoder") or {}).items():
            listed[token["content"]] = token | {"id": int(id)}
        options = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
        return [
            {"id": token["id"], "content": text} | {k: token.get(k, v) for k, v in options.items()}
            for text, token in listed.items()
            if text not in self.added_tokens
        ]

    def encode(self, text: str) -> np.ndarray:
        return np.array(self._opened(self.bare_ids(text)), np.int32)

    def bare_ids(self, text: str) -> list[int]:
        """Returns the ids of a text, with no start token added."""
        return self._backend.encode(text, add_special_tokens=False).ids

    def _opened(self, ids: list[int]) -> list[int]:
        """Puts `opening` before the ids, unless they start with it and `always_opens` is off."""
        is_open = ids[: len(self.opening)] == self.opening and not self.always_opens
        return ids if is_open else [*self.opening, *ids]

    def decode(self, ids: ArrayLike) -> str:
        return self._backend.decode(checked_ids(ids, self.vocab_size), skip_special_tokens=False)

    def to_dict(self) -> dict[str, Any]:
        return {
            "kind": "huggingface",
            "tokenizer_json": self._json,
            "eos_id": self.eos_id,
            "tokenizer_config": self.config,
            "bos_id": self.bos_id,
            "stop_ids": list(self.stop_ids),
        } | ({"packed_files": self._packed_files} if self._packed_files else {})

    @functools.cached_property
    def fingerprint(self) -> str:
        return cache.digest(json.loads(self._json), self.eos_id)

    def encode_documents(self, documents: Iterable[Document]) -> Iterator[np.ndarray]:
        for index, document in enumerate(documents):
            yield np.array(self._between if index else [], np.int32)
            yield DOCUMENT_START
            for text, skip in self.pieces(document):
                yield self.encode_rows([text], True, {} if skip is None else {0: skip})[0]

    def encode_rows(
        self, rows: Sequence[str], first: bool, skips: Skips
    ) -> tuple[np.ndarray, np.ndarray]:
        ids: list[int] = []
        starts: list[int] = []
        encodings = self._backend.encode_batch(list(rows), add_special_tokens=False)
        for row, encoding in enumerate(encodings):
            if row not in skips and (row or not first):
                ids += self._between
            starts.append(len(ids))
            ids += encoding.ids[skips[row] :] if row in skips else self._opened(encoding.ids)
        return np.array(ids, np.int32), np.array(starts, np.int64)

    @property
    def gap(self) -> int:
        return len(self._between)

    @functools.cached_property
    def _between(self) -> list[int]:
        """The ids that separate documents: the end-of-text token, or else a blank line."""
        return self.bare_ids(SEPARATOR) if self.eos_id is None else [self.eos_id]

    def pieces(self, document: Document) -> Iterator[tuple[str, int | None]]:
        """Cuts a document into `(text, skip)` pieces that together give the ids of the whole.

        Each piece repeats the end of the one before, and `skip` counts the ids of that overlap. It
        is needed since some tokenizers treat the start of a text specially, as by adding a space.
        """
        chunks = chunks_of(document)
        text, skip = next(chunks, ""), None
        for chunk in chunks:
            start = max(len(text) - _MARGIN, _MARGIN)
            text += chunk
            if (cut := self._find_cut(text, start)) is not None:
                yield text[:cut], skip
                text = text[cut - _MARGIN :]
                skip = len(self.bare_ids(text[:_MARGIN]))
            elif len(text) > MAX_UNBROKEN:
                raise DataError(
                    f"The text has over {MAX_UNBROKEN:,} characters with no break between words, "
                    f"near {text[-40:]!r}. Break them up, or set `tokenizer` to byte."
                )
        yield text, skip

    def _find_cut(self, text: str, start: int) -> int | None:
        """Returns the first word end from `start` on where a cut changes no token, or None."""
        for match in itertools.islice(_WORD_END.finditer(text, start, len(text) - _MARGIN), 100):
            cut = match.start()
            left = self.bare_ids(text[cut - _MARGIN : cut])
            if self.bare_ids(text[cut - _MARGIN : cut + _MARGIN])[: len(left)] == left:
                return cut
        return None


def _chat_templates(folder: Path) -> str | list[dict[str, str]] | None:
    """Reads a folder's .jinja files into the form of tokenizer_config.json's `chat_template`.

    That is a string for one template, a list of named ones for several, and None for none.
    """
    default = _text(folder / "chat_template.jinja")
    others = sorted(folder.glob("additional_chat_templates/*.jinja"))
    named = {"default": default} | {path.stem: _text(path) for path in others}
    return [{"name": k, "template": v} for k, v in named.items() if v] if others else default


def _with_tokens(tokenizer_json: str, tokens: list[dict[str, Any]]) -> str:
    """Returns the text of a tokenizer.json with more entries in its `added_tokens`."""
    content = json.loads(tokenizer_json)
    added = sorted([*(content.get("added_tokens") or ()), *tokens], key=lambda token: token["id"])
    return json.dumps(content | {"added_tokens": added})


def _locate(name: files.PathLike) -> Path:
    """Returns the local path of tokenizer.json for a file, a folder or the Hub's `name[@revision]`.

    It fetches that file, and those that belong beside it, from the Hub or a bucket if need be.
    """
    local = Path(remote.local(name)).expanduser()
    if local.exists():
        return local if local.is_file() else local / "tokenizer.json"
    hub = require("huggingface_hub", "hf")
    repo, _, revision = str(name).partition("@")
    try:
        folder = hub.snapshot_download(repo, revision=revision or None, allow_patterns=_FILES)
        return Path(folder, "tokenizer.json")
    except Exception as error:  # The hub's errors change with its HTTP client.
        raise DataError(
            f"`tokenizer`: '{name}' is not char, byte or a folder, and fetching it from Hugging "
            f"Face failed: {hub_failure(error)}"
        ) from error


def _settings(path: Path) -> dict[str, Any]:
    """Reads a JSON file of settings, or returns {} if there is no such file."""
    content = _text(path)
    try:
        return {} if content is None else dict(json.loads(content))
    except (ValueError, TypeError, RecursionError) as error:
        raise DataError(
            f"`tokenizer`: the {path.name} of {path.parent} is not JSON settings: {error}"
        ) from None


def _text(path: Path) -> str | None:
    """Reads a UTF-8 file, or returns None if there is no such file."""
    try:
        with files.reading(path):
            return path.read_text("utf-8-sig") if path.is_file() else None
    except UnicodeError as error:
        raise DataError(f"`tokenizer`: {path} is damaged or not UTF-8: {error}.") from None
