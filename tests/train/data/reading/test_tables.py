"""Sheets, arrays, Parquet and compressed files give the rows that JSON Lines would."""

import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import feather

from tests.support.samples import rows_of
from uniorch.core.data.summary import Counts
from uniorch.core.errors import InputError
from uniorch.train.data.reading import records
from uniorch.train.data.rows import CompletionRow, TextRow

PAIRS = [("007", "NA"), ('a, "b"; c', "one\ntwo"), ("naïve 你好", "1.50"), ("2024-01-02", "null")]
ROWS = [CompletionRow(*pair) for pair in PAIRS]
OBJECTS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
CHAT = [{"role": "user", "content": "it's 2024-01-02"}, {"role": "assistant", "content": "yes"}]


def sheet(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def read(folder, name, content, **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return rows_of(folder / name, **options)


CSV = sheet([("prompt", "completion"), *PAIRS])
FILES = {
    "a.csv": CSV.encode(),
    "semicolons.CSV": sheet([("Prompt", " COMPLETION "), *PAIRS], delimiter=";").encode("utf-8-sig"),
    "unicode-text.tsv": sheet([("prompt", "completion"), *PAIRS], delimiter="\t").encode("utf-16"),
    "quoted.csv": sheet([("prompt", "completion"), *PAIRS], quoting=csv.QUOTE_ALL, lineterminator="\n").encode(),
    "padded.csv": sheet(
        [(), ("", "prompt", "completion", ""), ("",) * 4, *((1, *pair, "") for pair in PAIRS)]
    ).encode(),
    "hint.csv": ("sep=;\r\n" + sheet([("prompt", "completion"), *PAIRS], delimiter=";")).encode(),
    "a [1]::b#.jsonl": "\n".join(map(json.dumps, OBJECTS)).encode(),
    "array.json": json.dumps(OBJECTS, indent=1, ensure_ascii=False).encode("utf-8-sig"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_as_it_is_saved(tmp_path, name):
    assert read(tmp_path, name, FILES[name]) == ROWS


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [(".gz", gzip.compress), (".ZST", zstandard.compress), (".bz2", bz2.compress), (".xz", lzma.compress)],
)
def test_compressed_files_are_read_whole_or_refused(tmp_path, suffix, compress):
    for name in ("unicode-text.tsv", "a.csv", "a [1]::b#.jsonl", "array.json"):
        content = FILES[name]
        assert read(tmp_path, name + suffix, compress(content[:40]) + compress(content[40:])) == ROWS
    assert read(tmp_path, f"a.txt{suffix}", compress(b"one\r\ntwo")) == [TextRow("one\ntwo")]
    long = "".join(f'{{"text": "{number**3}"}}\n' for number in range(40_000)).encode()
    for name in ("cut.jsonl", "cut.txt"):
        with pytest.raises(InputError, match=rf"{name}.*cannot be read"):
            read(tmp_path, name + suffix, compress(long)[:-2000])


def test_parquet_and_arrow(tmp_path):
    table = pa.Table.from_pylist([{**each, "id": number} for number, each in enumerate(OBJECTS)])
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=3)
    feather.write_feather(table, tmp_path / "a.arrow")
    assert rows_of(tmp_path / "a.parquet") == rows_of(tmp_path / "a.arrow") == ROWS
    pq.write_table(pa.table({"q": ["a", "b"], "a": ["c", None]}), tmp_path / "b.parquet")
    with pytest.raises(InputError, match=r"b\.parquet: row 2: A: is empty or missing"):
        rows_of(tmp_path / "b.parquet", {"prompt": "q", "completion": "A"})
    with pytest.raises(InputError, match=r"c\.parquet: cannot be read"):
        read(tmp_path, "c.parquet", CSV)


@pytest.mark.parametrize("written", [json.dumps, repr])
def test_messages_in_a_cell(tmp_path, written):
    [row] = read(tmp_path, "a.csv", sheet([("Messages", "text"), (written(CHAT), "")]))
    assert row.messages == CHAT


def test_titles_and_repeated_headers_are_counted(tmp_path):
    counts = Counts()
    assert read(tmp_path, "a.csv", "Our questions,\r\n\r\n" + CSV + "\ufeff" + CSV, counts=counts) == ROWS * 2
    assert counts.heading_rows == 2


def test_columns_pick_the_form(tmp_path):
    line = json.dumps({"messages": CHAT, "Body": "b", "prompt": "p", "chosen": "c", "rejected": "r"})
    assert read(tmp_path, "a.jsonl", line, columns={"text": "body"}) == [TextRow("b")]
    assert read(tmp_path, "a.jsonl", line, columns={"completion": "chosen"}) == [CompletionRow("p", "c")]
    assert read(tmp_path, "a.csv", 'text\none, two\n"a ""b"""\n') == [TextRow("one, two"), TextRow('a "b"')]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f\n', r":4: the row has 3 cells.*in quotes"),
        ("a.csv", "prompt,completion\na,b\nc\n", r":3: completion: is missing"),
        ("a.csv", "prompt,completion\na,b\nc,\n", r":3: completion: is empty"),
        ("a.csv", 'prompt,completion\na,"b\nc,d\n', r":2: this row's quotes do not match"),
        ("a.csv", "text,Text\na,b\n", r":1: text: the header has this column twice"),
        ("a.csv", "question;answer\na;b\n", r":2: .*found question, answer.*columns"),
        ("a.csv", b"text\na\ncaf\xe9\n", r":3: this is not UTF-8"),
        ("a.json", '[{"text": "a"},\n{"text": 5}]', r": row 2: text: should be a string"),
        ("a.json", '[{"text": "a"},\n{"text": "b}]', r":2: row 2 is not valid JSON"),
        ("a.json", '[{"text": "a"},\n', r":2: row 2 is not valid JSON"),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', r":1: more follows the end"),
        ("a.json", b'[{"text": "a"},\n{"text": "caf\xe9"}]', r":2: this is not UTF-8"),
        ("a.txt.gz", gzip.compress(b"a\n\ncaf\xe9\n", mtime=0), r":3: this is not UTF-8"),
        ("a.csv", "text\none\ntwo\0\n", r":3: holds a NUL"),
        ("a.csv", "```csv\ntext\none\n```\n", r":1: .*remove the ``` lines"),
        ("a.json", '// Ours\n[{"text": "a"}]', r":1: .*found '// Ours'; remove comments"),
        ("a.json", '["a"]', r": row 1: .*as an object"),
    ],
)
def test_a_bad_row_is_named(tmp_path, name, content, message):
    with pytest.raises(InputError, match=name + message):
        read(tmp_path, name, content)


TEXTS = st.lists(st.text('ab,;\t"\n []{}é', min_size=1, max_size=30).filter(str.strip), min_size=1, max_size=8)


@settings(max_examples=25)
@given(TEXTS, st.sampled_from(",;\t"))
def test_any_cell_comes_back_as_it_was_typed(tmp_path, texts, separator):
    content = sheet([("prompt", "completion"), *((text, text) for text in texts)], delimiter=separator)
    assert read(tmp_path, "a.csv", content) == [CompletionRow(text, text) for text in texts]


@settings(max_examples=60)
@given(TEXTS, st.sampled_from([None, 2]))
def test_an_array_is_read_across_blocks(tmp_path, monkeypatch, texts, indent):
    monkeypatch.setattr(records, "_BLOCK_CHARACTERS", 3)
    content = json.dumps([{"text": text} for text in texts], indent=indent)
    assert read(tmp_path, "a.json", content) == list(map(TextRow, texts))
