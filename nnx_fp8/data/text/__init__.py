"""Plain text: finding its files, tokenizing them, and cutting the ids into batches.

Start at `loading.py`. It has `layout.py` choose the files, `corpus.py` read them and
`tokenizing.py` cache their ids, and `windows.py` then makes batches. Text that is tokenized already
is opened by `prepared.py` (our format) or `token_files.py` (those of other programs).
"""
