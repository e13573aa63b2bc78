"""Data that each release has read in a way of its own. It is written anew, the same every time."""

import json
from pathlib import Path

from PIL import Image


def prose(seed, words=300):
    return " ".join(str((seed + 7) ** 5 * i**3 % 9973) for i in range(words))


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


FILES = {
    "one/a.txt": prose(0),
    "repeats/a.txt": prose(0) + prose(0, 30),
    "two/a.txt": prose(0),
    "two/z_mine.txt": prose(1, 25),
    "splits/README.md": "About it",
    "splits/corpus.txt": prose(0) + prose(2, 50),
    "splits/test.txt": prose(1),
    "splits/the-dev-blog.txt": prose(3),
    "splits/val.txt": prose(2),
    "table/a.csv": "id,text\n" + "".join(f"{i},{prose(i, 9)}\n" for i in range(30)),
    "both/a.jsonl": lines({"text": prose(i, 9), "messages": []} for i in range(30)),
    "chats/a.jsonl": lines({"prompt": "?", "completion": prose(i % 15, 9)} for i in range(20)),
    "chats/dev.jsonl": lines({"prompt": "?", "completion": prose(i, 9)} for i in range(4)),
}
PICTURES = {
    "copies": ["cat", "dog"],
    "beside": ["cat", "dog", "val/cat", "val/dog", "test"],
    "named": ["training_set/cat", "training_set/dog", "test_set/cat"],
}


def write(root):
    for name, content in FILES.items():
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_text(content)
    for name, folders in PICTURES.items():
        for number, folder in enumerate(folders):
            Path(root, name, folder).mkdir(parents=True)
            for i in range(10):
                pixels = bytes((number * 50 + i // 2 * 9 + j) % 256 for j in range(16))
                Image.frombytes("L", (4, 4), pixels).save(Path(root, name, folder, f"{i}.pgm"))
