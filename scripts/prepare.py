"""`nnx-fp8 prepare`: tokenizes text ahead of training, so that no GPU waits for that.

`nnx_fp8/data/text/preparing.py` does the work, on all cores, and resumes it if it was stopped.
"""

import shlex

from nnx_fp8.errors import UserError, one_line, show
from nnx_fp8.scripts.common import arguments
from nnx_fp8.scripts.common.help_pages import Help


def prepare(
    out: str,
    data: str | None = None,
    tokenizer: str = "char",
    val_data: str | None = None,
    add_tokens: tuple[str, ...] = (),
    encoding: str | None = None,
    text_field: str | None = None,
    processes: int | None = None,
) -> None:
    """Tokenizes text into a folder, which train-gpt and eval-model take as --data.

    The folder gives the batches that the text gives, carries its tokenizer, and can be copied
    anywhere. If the work is stopped, the same command goes on from there.

    Args:
        out: The folder to write, which may be in a bucket.
        data: A text, JSON Lines, Parquet or CSV file, compressed or not; a folder or a quoted glob
            of them; or `tinyshakespeare`. Chats cannot be prepared. None: Python's language
            reference.
        tokenizer: `char` for the text's own characters, `byte` for UTF-8 bytes, or a Hugging Face
            name or folder.
        val_data: Held-out text. None: the validation or test split in the folder --data. If there
            is none, a run holds out its --val-fraction.
        add_tokens: Special tokens to add to a Hugging Face tokenizer, such as '<|user|>'.
        encoding: The encoding of text files that have no byte order mark. None: UTF-8.
        text_field: The field of JSON Lines, or the column of a table, that holds the text.
            None: `text`.
        processes: How many processes tokenize. None: one for each core.
    """
    from nnx_fp8.data import load_tokenizer, messages, remote
    from nnx_fp8.data.text import prepared, preparing
    from nnx_fp8.data.text.huggingface import HuggingFaceTokenizer

    chosen = None if tokenizer == "char" else load_tokenizer(tokenizer)
    if add_tokens:
        if not isinstance(chosen, HuggingFaceTokenizer):
            raise UserError("--add-tokens needs a Hugging Face --tokenizer.")
        chosen = chosen.with_tokens(add_tokens)
    try:
        with remote.uploading(out, prepared.MANIFEST, resumes=True) as local:
            folder = preparing.prepare(
                data,
                local,
                tokenizer=chosen or "char",
                val_data=val_data,
                encoding=encoding,
                text_field=text_field,
                processes=processes,
            )
    except KeyboardInterrupt:
        messages.notify("Stopped. The same command goes on from here.")
        raise
    for line in folder.summary():
        show(one_line(line))
    show(one_line(f"Train on it with: nnx-fp8 train-gpt --data {shlex.quote(out)}"))


HELP = Help(
    examples="""
    # Tokenize the built-in text, into the folder tokens
    nnx-fp8 prepare --tokenizer byte --out tokens
    """,
)
main = arguments.command(prepare, HELP, tidies_up=True)

if __name__ == "__main__":
    main()
