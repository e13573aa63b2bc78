"""`load_tokenizer`: builds a tokenizer from a name, a path or a stored description.

It is apart from `tokenizer.py` because it also needs `huggingface.py`, which builds on that.
"""

from collections.abc import Mapping
from typing import Any

from nnx_fp8.data.files import PathLike
from nnx_fp8.data.messages import DataError
from nnx_fp8.data.text.huggingface import HuggingFaceTokenizer
from nnx_fp8.data.text.tokenizer import ByteTokenizer, CharTokenizer, IdTokenizer, Tokenizer


def load_tokenizer(spec: PathLike | Mapping[str, Any] | Tokenizer) -> Tokenizer:
    """Builds a tokenizer from its name, its files, or the description that a checkpoint stores.

    A Hugging Face tokenizer puts its start token, if it uses one, before each text that lacks it.
    Its truncation, padding and closing tokens are left out.

    Args:
        spec: `"byte"`, for the 256 bytes of UTF-8; a Hugging Face name (`name@revision` too),
            folder or `tokenizer.json`, which needs the `hf` extra; the result of
            `Tokenizer.to_dict`, which needs no network; or a `Tokenizer`, which is returned as it
            is.

    Returns:
        The tokenizer.

    Raises:
        UserError: If the tokenizer cannot be found or read, or if `spec` is `"char"`. That one
            takes its alphabet from a text, so only `load_text` can build it.

    Examples:
        >>> from nnx_fp8 import data
        >>> tokenizer = data.load_tokenizer("byte")
        >>> tokenizer.encode("Hi").tolist()
        [72, 105]
        >>> data.load_tokenizer(tokenizer.to_dict()).decode([72, 105])
        'Hi'
    """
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
