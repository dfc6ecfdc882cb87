"""From the bytes of a file to rows."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.samples import rows_of
from uniorch.core.errors import InputError
from uniorch.train.data.reading import records
from uniorch.train.data.rows import ChatRow, CompletionRow, TextRow, TokenRow

LINES = [
    '{"text": "naïve"}',
    '{"Prompt": "a", "completion": "b", "text": null}',
    "",
    '{"messages": [{"role": "User", "content": "hi"}]}',
    '{"input_ids": [0, 1.0, 2], "labels": [-100, -100, 2], "attention_mask": [0, 1, 1]}',
]


def read(tmp_path, content, name="data.jsonl"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return rows_of(tmp_path / name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_every_form_of_row(tmp_path, encoding, newline):
    assert read(tmp_path, newline.join(LINES).encode(encoding), "DATA.JSONL") == [
        TextRow("naïve"),
        CompletionRow("a", "b"),
        ChatRow([{"role": "user", "content": "hi"}], []),
        TokenRow([1, 2], [-100, 2]),
    ]


@pytest.mark.parametrize("name", ["a.jsonl", "a.ndjson", "a.json"])
def test_lines_that_no_table_could_hold(tmp_path, name):
    """A column's type varies, a text looks like a date or holds other line breaks, and files were joined with cat."""
    lines = [
        '{"text": "2024-01-02", "id": 1, "meta": {"a": [1]}}',
        '\ufeff{" TEXT ": "a\u2028b\x85c", "id": "two", "meta": NaN}',
        '  {"prompt": "1", "completion": "", "id": 1e400, "label": 0}\t',
    ]
    expected = [TextRow("2024-01-02"), TextRow("a\u2028b\x85c"), CompletionRow("1", "")]
    assert read(tmp_path, "\n".join(lines), name) == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "a"', "not valid JSON"),
        (b"[1, 2]", "one JSON object per line"),
        (b'{"body": "a"}', "needs the key .* found body"),
        (b'{"text": 5}', "text: should be a string"),
        (b'{"text": "\\ud800"}', "surrogate"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"input_ids": [1, 2.5]}', "input_ids: should be a list of whole numbers"),
        (b'{"input_ids": [1, 2], "labels": [1]}', "labels: has 1 entries"),
        (b'{"input_ids": [1, -100]}', "input_ids: -100 is not a token"),
        (b'{"input_ids": [1, 2], "labels": [1, -1]}', "labels: -1 is not a token"),
        (b'{"messages": [{"role": "user"}]}', r"messages\[0\]\.content"),
        (b'{"text": "' + b"a" * (17 << 20) + b'"}', "longer than the limit"),
    ],
    ids=lambda value: str(value[:30]),
)
def test_a_bad_row_is_named_by_its_line(tmp_path, line, message):
    with pytest.raises(InputError, match=rf"data\.jsonl:3: .*{message}"):
        read(tmp_path, b'{"text": "fine"}\n\n' + line)


@settings(max_examples=60)
@given(st.text("ab é\n", min_size=1, max_size=200).filter(str.strip))
def test_plain_text_comes_back_whole_in_bounded_blocks(tmp_path, monkeypatch, text):
    monkeypatch.setattr(records, "_BLOCK_CHARACTERS", 16)
    found = read(tmp_path, text, "data.txt")
    assert "".join(row.text for row in found) == text
    assert [row.ends for row in found] == [False] * (len(found) - 1) + [True]
    assert max(len(row.text) for row in found) <= 48
