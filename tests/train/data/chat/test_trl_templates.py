"""Targets against transformers' assistant mask, on the templates that TRL ships with a marked twin."""

import importlib.util
import json
import re
from pathlib import Path

import pytest
from jinja2 import TemplateError

from tests.support.chats import assistant, bracketed, bytes_and, call, encode, encoder_for, result, shown, user
from uniorch.train.data.rows import RowError, parse_row

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.name.removesuffix("_training.jinja") for path in FOLDER.glob("*_training.jinja"))

SYSTEM = {"role": "system", "content": "Be brief."}
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "The tide.", "parameters": PARAMETERS}}]
CHATS = {
    "one turn": [user("Say yes."), assistant("yes")],
    "repeats": [
        user("yes or no?"),
        assistant("yes"),
        user("yes"),
        assistant("yes"),
        user("日本?"),
        assistant("user 🌊"),
    ],
    "system": [SYSTEM, user("a"), assistant("b"), user("c")],
    "spaces": [user(" a \n"), assistant("\n b \n"), user("\n\nc "), assistant("  d\n")],
    "twice": [user("a"), assistant("b"), assistant("c"), user("d"), assistant("e")],
    "first": [assistant("Hello"), user("d"), assistant("e")],
    "reasoning": [
        *(user("2+5?"), assistant("seven", reasoning_content="Add.")),
        *(user("Twice?"), assistant("fourteen", reasoning_content="Double.")),
    ],
    "inline reasoning": [user("2+5?"), assistant("<think>\nAdd.\n</think>\n\nseven")],
    "call": [user("Tide?"), assistant("", tool_calls=[call()]), result("low"), assistant("It is low.")],
    "call last": [user("Hi"), assistant("Hello"), user("Tide?"), assistant("", tool_calls=[call()])],
    "calls": [
        *(user("Tide?"), assistant("Wait.", tool_calls=[call(), call(number=2)])),
        *(result("low"), result("high", number=2), assistant("Both."), user("Good"), assistant("Yes")),
    ],
}

# Where an unmarked template's targets are not its twin's: the twin's text, and what it becomes.
DIFFERENCES = {
    # The prompt ends in <think>. These twins mask an earlier turn's </think>; GLM's train it, and so do we.
    "deepseekv4": (r"(Assistant.>)</think>«", r"\1«</think>"),
    # The prompt after a tool's result lacks this header, so the model must write it.
    "diffusion_gemma": (r"(<tool_response\|>(?:«Wait\.»)?)(<\|turn>model\n)«", r"\1«\2"),
    # With thinking off these twins write a row's reasoning, and mask it. We train what the row gives.
    "laguna": (r"(<think>\n\w+\.\n</think>)«", r"«\1"),
    "qwen3_5_nothink": (r"(<think>\n\w+\.\n</think>\n\n)«", r"«\1"),
    "minicpmv4_7": (r"(<think>\n\w+\.\n</think>\n\n)«", r"«\1"),
    # This twin masks the line break that ends a turn. The others train it, and so do we.
    "tinyllama": (r"<eos>»\n", "<eos>\n»"),
}
# These write tool calls only for content that is None, and close neither one call nor its turn.
BROKEN_CALLS = ("deepseek_r1_distill", "deepseek_r1_distill_v2", "deepseekv3_v3")
NEED_PARTS = ("idefics", "llava", "smolvlm")


def tokenizer_and_stops(name, source):
    tokenizer = bytes_and(sorted(set(re.findall(r"<[^<>\s'\"{}]+>|\[/?[A-Z_]+\]", source))), source, bos="<bos>")
    return tokenizer, ["<|user|>", "<|observation|>"] if name.startswith("glm") else []


def oracle(tokenizer, name, source, record):
    """What transformers makes of a row, or None if the template does not take it or leaves a part out."""
    messages = record["messages"]
    if name.startswith(NEED_PARTS):
        messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
    try:
        found = tokenizer.apply_chat_template(
            messages,
            tools=record["tools"],
            chat_template=source,
            return_assistant_tokens_mask="endgeneration" in source,
        )
    except (TemplateError, TypeError):
        return None
    text = bracketed(tokenizer, found["input_ids"], found.get("assistant_masks", [0] * len(found["input_ids"])))
    after = text.partition("Tide?")[2]
    results = [each["content"] for each in record["messages"] if each["role"] == "tool"]
    calls = sum(len(each.get("tool_calls", ())) for each in messages)
    if after.count("north") < calls or not all(each in after for each in results):
        return None
    return text


def plain(text):
    return re.sub("[«»]", "", text)


def test_there_are_enough_twins():
    assert len(NAMES) >= 80


@pytest.mark.parametrize("name", NAMES)
def test_targets_are_the_twins(name):
    twin = (FOLDER / f"{name}_training.jinja").read_text()
    original = (FOLDER / f"{name}.jinja").read_text()
    # Many twins also write other text than their original, so each is tried with its marks taken out, too.
    unmarked = re.sub(r"(\{%-?)\s*(end)?generation\s*(-?%\})", r"\1 \2with \3", twin)
    tokenizer, stops = tokenizer_and_stops(name, twin)
    encoder = encoder_for(tokenizer, stops)
    compared = 0
    for kind, messages in CHATS.items():
        record = {"messages": messages, "tools": TOOLS if "call" in kind else None}
        marked = oracle(tokenizer, name, twin, record)
        if marked is None or (name in BROKEN_CALLS and record["tools"]):
            continue
        if (name, kind) == ("diffusion_gemma", "calls"):
            continue  # The twin ends "Wait." with nothing, where we add a stop token.
        inferred = marked
        for family, (pattern, replacement) in DIFFERENCES.items():
            inferred = re.sub(pattern, replacement, inferred) if name.startswith(family) else inferred
        expected = {twin: marked, unmarked: inferred}
        if own := oracle(tokenizer, name, original, record):
            if "endgeneration" in original:
                expected[original] = own
            elif own == plain(marked) or (name.startswith("glm") and plain(marked) in [own + stop for stop in stops]):
                expected[original] = inferred
        for source, text in expected.items():
            tokenizer.chat_template = source
            assert shown(tokenizer, encoder.encode([parse_row(record)])[0]) == text, kind
        compared += original in expected
    assert compared or name.startswith(("olmo3_instruct", "gemma4_v7", "gemma4_v8", "gemma4_v9", "gemma4_v10"))


def targets(name, record):
    tokenizer, stops = tokenizer_and_stops(name, (FOLDER / f"{name}.jinja").read_text())
    encoded = encode(tokenizer, record, stops)
    return re.findall("«(.*?)»", shown(tokenizer, encoded), re.DOTALL), encoded.notes


@pytest.mark.parametrize(
    ("name", "first", "last"),
    [
        ("qwen3", "seven<|im_end|>\n", "<think>\nDouble.\n</think>\n\nfourteen<|im_end|>\n"),
        ("qwen3_6", "seven<|im_end|>\n", "Double.\n</think>\n\nfourteen<|im_end|>\n"),
        ("olmo3_instruct", "seven<|im_end|>\n", "fourteen<eos>"),
        ("gemma4_v10", "seven<turn|>\n", "<|channel>thought\nDouble.\n<channel|>fourteen<turn|>\n"),
    ],
)
def test_originals_that_write_other_text_than_their_twins(name, first, last):
    found, notes = targets(name, {"messages": CHATS["reasoning"]})
    assert found == [first, last]
    assert "the chat template leaves an answer's reasoning out of the targets" in notes


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "llama3_1", "gemma4", "gptoss", "deepseekv3", "glm4moe"])
def test_arguments_as_json_text_are_written_as_objects_are(name):
    def row(arguments):
        messages = [
            user("Tide?"),
            assistant("", tool_calls=[call(arguments=arguments)]),
            result("low"),
            assistant("Low"),
        ]
        return {"messages": messages, "tools": json.dumps(TOOLS)}

    found, _ = targets(name, row({"port": "north"}))
    assert "north" in found[0]
    assert targets(name, row('{"port": "north"}'))[0] == found


def test_json_text_keeps_its_spacing_where_the_template_writes_it_as_it_is():
    messages = [user("Tide?"), assistant("", tool_calls=[call(arguments='{"port":"north"}')])]
    assert '{"port":"north"}' in targets("qwen3", {"messages": messages})[0][0]
    assert '{"port": "north"}' in targets("qwen2_5", {"messages": messages})[0][0]


@pytest.mark.parametrize("name", ["smollm2", "phi3", "deepseek_r1_distill"])
def test_a_template_without_tool_calls_refuses_them(name):
    with pytest.raises(RowError, match=r"leaves out tool calls; set chat_template"):
        targets(name, {"messages": CHATS["call"]})
