"""The forms of a row."""

import copy
import json

import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.chats import assistant, bytes_and, call, encoder_for, user
from uniorch.train.data.rows import COLUMNS, ChatRow, CompletionRow, RowError, TextRow, TokenRow, parse_row

CHAT = [user("Hi"), assistant("Hello")]


def parts(*texts):
    return [{"type": "text", "text": text, "image": None} for text in texts]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": CHAT, "tools": "", "images": [], "id": 7},
        {" Messages": json.dumps(CHAT), "text": None},
        {"messages": [json.dumps(each) for each in CHAT]},
        {"messages": [{"Role": "Human", "content": "Hi"}, {"role": "gpt", "content": "Hello", "tool_calls": []}]},
        {"messages": [user(parts("H", "i")), assistant(parts("Hello"), weight=1.0, name=None)]},
        {"messages": CHAT, "chosen": CHAT, "rejected": CHAT},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}], "system": ""},
        {"instruction": "Hi", "input": "", "output": "Hello"},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
        {"prompt": "Hi", "completion": CHAT[1:]},
        {"prompt": CHAT[:1], "completion": "Hello"},
        {"prompt": json.dumps(CHAT[:1]), "completion": json.dumps(CHAT[1:])},
    ],
)
def test_spellings_of_one_chat(record):
    row = parse_row(record)
    assert (row.messages, row.trained, row.arguments) == (CHAT, [1], {})


@pytest.mark.parametrize(
    ("record", "row"),
    [
        ({"text": "a", "label": True, "image": "a.png"}, TextRow("a")),
        ({"instruction": "a", "output": "b", "text": "a b"}, TextRow("a b")),
        ({"Prompt": "[1]", "completion": "[2]", "label": "math"}, CompletionRow("[1]", "[2]")),
        (
            {"input_ids": [0, 1.0, 2], "labels": [-100, -100, 2], "attention_mask": [0, 1, 1]},
            TokenRow([1, 2], [-100, 2]),
        ),
        (
            {"input_ids": "[1, 2, 3]", "completion_mask": [False, True, True], "assistant_masks": [1, 1, 0]},
            TokenRow([1, 2, 3], [-100, 2, -100]),
        ),
        (
            {"instruction": "a", "input": "b", "output": "c", "system": "s", "history": [["Hi", "Hello"]]},
            ChatRow(
                [{"role": "system", "content": "s"}, *CHAT, user("a\n\nb"), assistant("c")], [2, 4], {}, "instruction"
            ),
        ),
    ],
)
def test_other_forms(record, row):
    assert parse_row(record) == row


@pytest.mark.parametrize("flag", [{"weight": 0}, {"weight": 0.0}, {"train": False}, {"loss": "false"}])
def test_an_answer_may_be_left_untrained(flag):
    assert parse_row({"messages": [user("a"), assistant("b", **flag), *CHAT]}).trained == [3]


@pytest.mark.parametrize("documents", ["a", ["a"], [{"text": "a"}], '[{"text": "a"}]'])
def test_spellings_of_a_document(documents):
    assert parse_row({"messages": CHAT, "documents": documents}).arguments == {"documents": [{"text": "a"}]}


def test_sharegpt_tool_calls():
    function = {"name": "tide", "arguments": {"port": "north"}}
    turns = [("human", "Tide?"), ("function_call", json.dumps(function)), ("observation", "low")]
    row = parse_row(
        {"conversations": [{"from": role, "value": value} for role, value in turns], "tools": '[{"name": "tide"}]'}
    )
    assert row.messages[1:] == [
        assistant("", tool_calls=[{"type": "function", "function": function}]),
        {"role": "tool", "content": "low"},
    ]
    assert row.arguments == {"tools": [{"name": "tide"}]}


def test_the_nulls_that_arrow_adds_are_dropped_and_a_rows_own_are_kept():
    def record(name, value=1):
        tool = {
            "type": "function",
            "function": {"name": name, "parameters": {"properties": {name: {"default": value}}}},
        }
        messages = [user("?"), assistant(None, tool_calls=[call(name, {name: value})])]
        return {"messages": messages, "tools": [tool], "chat_template_kwargs": {name: True}}

    records = [record("tide"), record("wind")]
    padded = pyarrow.Table.from_pylist(records).to_pylist()
    assert padded != records
    assert [parse_row(each, padded=True) for each in padded] == list(map(parse_row, records))
    assert parse_row(record("tide", None)).messages[1]["tool_calls"] == [call("tide", {"tide": None})]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"question": "a", "answer": "b"}, "found question, answer; .*columns: "),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "chosen: this is preference data"),
        ({"conversations": CHAT, "chosen": "b", "rejected": "c"}, "chosen: this is preference data"),
        ({"prompt": "a", "completion": "b", "label": False}, "label: this is preference data"),
        ({"prompt": "a", "completion": "b", "label": "TRUE"}, "label: this is preference data"),
        ({"messages": CHAT, "label": False}, "label: this is preference data"),
        ({"messages": CHAT, "images": ["a.png"]}, "images: images, audio and video cannot"),
        ({"messages": [user([{"type": "image_url"}])]}, r"messages\[0\]\.content\[0\]: .*'image_url'"),
        ({"messages": CHAT, "weight": 0}, "weight: a row has no weight"),
        ({"messages": [assistant("a", weight=0.5)]}, r"messages\[0\]\.weight: should be 0 or 1"),
        ({"messages": CHAT, "completion_mask": [1]}, "completion_mask: marks tokens"),
        ({"messages": [{"role": "user"}]}, r"messages\[0\]\.content: should be a string"),
        ({"messages": [assistant("", tool_calls=[{"function": {}}])]}, "a call has no name"),
        ({"messages": []}, "messages: should be a list"),
        ({"messages": "[{'role': 'user'}]"}, "messages: .* is not valid JSON"),
        ({"messages": CHAT, "tools": {"name": "tide"}}, "tools: should be a list"),
        ({"messages": CHAT, "tools": [{"name": "\ud800"}]}, "surrogate"),
        ({"text": 5}, "text: should be a string"),
        ({"text": "\ud800"}, "surrogate"),
        ({"input_ids": [1, 2.5]}, "input_ids: should be a list of whole numbers"),
        ({"input_ids": [1, 2], "labels": [1]}, "labels: has 1 entries"),
        ({"input_ids": [1, -100]}, "input_ids: -100 is not a token"),
        ({"input_ids": [1, 2], "labels": [1, -1]}, "labels: -1 is not a token"),
        ({"input_ids": [1, 2], "completion_mask": [1, 2]}, "completion_mask: holds 2"),
    ],
)
def test_a_bad_row_is_named_by_its_column(record, message):
    with pytest.raises(RowError, match=message):
        encoder_for(bytes_and(template="{{ tools | tojson }}{{ messages | map(attribute='content') | join }}")).encode(
            [parse_row(record)]
        )


KEYS = st.sampled_from(["role", "content", "from", "value", "tool_calls", "function", "name", "type", "text", "weight"])
VALUES = st.recursive(
    st.sampled_from(
        [None, True, 0, 1, -1, 0.5, float("nan"), "", "a", "[]", "[1]", "user", "assistant", "function_call"]
    ),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=8,
)
TURNS = st.lists(st.dictionaries(KEYS, VALUES, max_size=2).map(lambda more: assistant("a") | more), max_size=2)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.dictionaries(st.sampled_from(COLUMNS), VALUES, max_size=3), st.none() | TURNS, st.booleans())
def test_any_record_is_a_row_or_a_row_error_and_stays_as_it_was(record, messages, padded):
    record = {"messages": messages} | record
    before = copy.deepcopy(record)
    try:
        assert isinstance(parse_row(record, padded=padded), TextRow | ChatRow | CompletionRow | TokenRow)
    except RowError as error:
        assert ": " in str(error)
        assert "; " in str(error)
    assert record == before
