"""`load_tokenizer`: from a name, a path or a stored description to a tokenizer."""

from collections.abc import Mapping
from typing import Any

from nnx_fp8.data.files import PathLike
from nnx_fp8.data.messages import DataError
from nnx_fp8.data.text.huggingface import HuggingFaceTokenizer
from nnx_fp8.data.text.tokenizer import ByteTokenizer, CharTokenizer, IdTokenizer, Tokenizer


def load_tokenizer(spec: PathLike | Mapping[str, Any] | Tokenizer) -> Tokenizer:
    """Takes "byte", a Hugging Face name, folder or tokenizer.json, or what `to_dict` gave."""
    if isinstance(spec, Tokenizer):
        return spec
    if spec == "byte":
        return ByteTokenizer()
    if spec == "char":
        raise DataError("The char tokenizer takes its alphabet from a text: use load_text.")
    if not isinstance(spec, Mapping):
        return HuggingFaceTokenizer.from_pretrained(spec)
    kinds: dict[str, type[Tokenizer]] = {
        "char": CharTokenizer,
        "byte": ByteTokenizer,
        "ids": IdTokenizer,
        "huggingface": HuggingFaceTokenizer,
    }
    fields = dict(spec)
    if (kind := fields.pop("kind", None)) not in kinds:
        raise DataError(f"Unknown kind of tokenizer {kind!r}. A newer nnx-fp8 may have written it.")
    return kinds[kind](**fields)
