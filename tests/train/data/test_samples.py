"""From rows to samples."""

import json
import subprocess
import sys

import pytest
from transformers import AutoTokenizer

from tests.needs import need_model
from tests.support.jobs import write_rows
from tests.support.samples import data_settings, samples, stores
from uniorch.core.errors import InputError
from uniorch.train.data.tokenizer import byte_tokenizer

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say yes."},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": "yes or no?"},
    {"role": "assistant", "content": "no"},
]


def targets(sample, tokenizer):
    return tokenizer.decode(sample.labels[sample.labels != -100])


def test_text_is_packed_with_nothing_lost(tmp_path):
    tokenizer = byte_tokenizer()
    found = samples(
        write_rows(tmp_path / "a.jsonl", [{"text": "one two"}, {"text": ""}, {"text": "three"}]), sequence_length=5
    )
    assert [len(sample.input_ids) for sample in found] == [5, 5, 4]
    assert "".join(targets(sample, tokenizer) for sample in found) == "one two<|end|>three<|end|>"


def test_only_completions_and_replies_are_targets(tmp_path):
    tokenizer = byte_tokenizer()
    rows = [{"prompt": "2+2=", "completion": "4"}, {"messages": CHAT}, {"prompt": CHAT[:2], "completion": CHAT[2:3]}]
    found = samples(write_rows(tmp_path / "a.jsonl", rows))
    assert [targets(sample, tokenizer) for sample in found] == ["4<|end|>", "yes<|end|>no<|end|>", "yes<|end|>"]
    assert tokenizer.decode(found[0].input_ids) == "2+2=4<|end|>"


def test_a_template_that_rewrites_earlier_turns(tmp_path):
    tokenizer = byte_tokenizer()
    (tmp_path / "template.jinja").write_text(
        "{% for m in messages %}{{ m.role }}:{% if loop.last and m.role == 'assistant' %}<think>{% endif %}"
        "{{ m.content }}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )
    [sample] = samples(
        write_rows(tmp_path / "a.jsonl", [{"messages": CHAT}]), chat_template=tmp_path / "template.jinja"
    )
    assert targets(sample, tokenizer) == "yes<|end|><think>no<|end|>"
    assert sample.labels[len("system:Be brief._user:Say ")] == -100


def test_a_real_tokenizer_and_template(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(model := need_model("HuggingFaceTB/SmolLM2-135M-Instruct"))
    [chat] = samples(write_rows(tmp_path / "a.jsonl", [{"messages": CHAT}]), tokenizer=model)
    assert chat.input_ids.tolist() == tokenizer.apply_chat_template(CHAT)["input_ids"]
    assert targets(chat, tokenizer) == "yes<|im_end|>\nno<|im_end|>\n"
    text = "The quick brown fox, again and again.\n\n" * 20000
    (tmp_path / "b.txt").write_text(text)
    found = samples(tmp_path / "b.txt", tokenizer=model, sequence_length=100)
    packed = [token for sample in found for token in sample.input_ids]
    assert packed == [*tokenizer.encode(text), tokenizer.eos_token_id][: len(packed)]
    assert len(packed) >= len(tokenizer.encode(text))


def test_long_rows_are_cut_with_one_warning(tmp_path):
    rows = [{"input_ids": list(range(size))} for size in (3, 9, 9)]
    found, [warning] = stores(data_settings(tmp_path, write_rows(tmp_path / "a.jsonl", rows), sequence_length=4))
    assert [len(sample.labels) for sample in found["data"]] == [3, 4, 4]
    assert "2 of 3 rows were cut" in warning


def test_a_token_outside_the_vocabulary_names_its_line(tmp_path):
    with pytest.raises(InputError, match=r"a\.jsonl:2: input_ids: token 10 is outside"):
        samples(write_rows(tmp_path / "a.jsonl", [{"input_ids": [1, 9]}, {"input_ids": [1, 10]}]), vocabulary=10)


PEAK = """
import json, resource, sys
from uniorch.core.data.preparation import prepared
from uniorch.core.data.recipe import Recipe
from uniorch.core.job import Job
from uniorch.train.data.store import SampleStore
with prepared(Recipe.of(Job.from_dict(json.loads(sys.argv[1])))) as (folder, _):
    assert sum(sample.targets for sample in SampleStore(folder / "data")) == 511 * int(sys.argv[2])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def test_ten_times_the_data_needs_no_more_memory(tmp_path):
    def peak_kib(count):
        path = write_rows(tmp_path / f"{count}.jsonl", [{"input_ids": list(range(300, 812))}] * count)
        settings = json.dumps(data_settings(tmp_path, path))
        return int(subprocess.check_output([sys.executable, "-c", PEAK, settings, str(count)]))

    assert peak_kib(30_000) - peak_kib(3_000) < 8192  # The larger file is 77 MB, and its tokens 61 MB.
