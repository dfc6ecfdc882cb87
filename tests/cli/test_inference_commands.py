"""``uniorch generate`` and ``uniorch eval``, as a user runs them."""

import signal

import pytest

from tests.support.answers import greedy, loaded, read_rows, write_prompts
from tests.support.chats import bytes_and, user
from tests.support.commands import started, uniorch, wait_for
from tests.support.jobs import cpu_cluster, make_model, write_json, write_rows
from uniorch.sdk import InputError, evaluation_job, generation_job

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<eos>{% endfor %}<assistant>"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("model"), bytes_and(template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    return make_model(folder, layers=2, vocab_size=len(tokenizer), initializer_range=0.3, eos_token_id=257)


def test_one_prompt_is_a_chat_and_its_answer_is_all_that_is_printed(model):
    tokenizer = bytes_and(template=TEMPLATE)
    [answer] = greedy(loaded(model), [tokenizer.apply_chat_template([user("Tides?")])["input_ids"]], 60)
    printed = uniorch("generate", model, "Tides?", "--max-new-tokens", 60).stdout
    assert (
        printed == tokenizer.decode(answer, skip_special_tokens=True).replace("\r\n", "\n").replace("\r", "\n") + "\n"
    )


def test_a_file_goes_on_after_an_interruption_on_other_devices(model, tmp_path):
    prompts, to = write_prompts(tmp_path / "prompts.jsonl", 300), tmp_path / "answers.jsonl"
    command = ["generate", model, "--prompts", tmp_path / "prompts.jsonl", "--to", to, "--max-new-tokens", 16]
    with started(*command, "--batch-size", 1, "--cluster", cpu_cluster(tmp_path, {"throttle": 0.3})) as process:
        wait_for(lambda: process.poll() is not None or (to.exists() and to.stat().st_size))
        process.send_signal(signal.SIGINT)
        said = process.communicate(timeout=60)[0]
    before = read_rows(to)
    assert process.returncode == 1 and f"has {len(before)} answers, and the same command goes on" in said, said
    result = uniorch(*command, "--cluster", cpu_cluster(tmp_path, {}, {"throttle": 0.5}))
    assert f"Resuming after {len(before)} of 300 rows" in result.stderr
    rows = read_rows(to)
    assert rows[: len(before)] == before and [row["index"] for row in rows] == list(range(300))
    assert [row["output_ids"] for row in rows[::15]] == greedy(loaded(model), prompts[::15], 16)
    assert not list(tmp_path.glob("*.unfinished"))
    assert "already exists" in uniorch(*command, expect=2).stderr


def test_a_bad_row_is_named_before_any_device_is_taken(model, tmp_path):
    write_rows(tmp_path / "prompts.jsonl", [{"input_ids": [1]}, {"question": "Why?"}])
    result = uniorch("generate", model, "--prompts", tmp_path / "prompts.jsonl", "--to", tmp_path / "a.jsonl", expect=2)
    assert "prompts.jsonl:2: columns: a row needs the key 'prompt'" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["prompts.jsonl"]


def test_what_makes_no_sense_is_refused(model, tmp_path):
    factory = write_json(tmp_path / "job.json", {"factory": "package.module:make", "global_batch_size": 1})
    refused = {
        "either a prompt or a file": lambda: generation_job(model),
        "--top-p: has no effect on greedy": lambda: generation_job(model, prompt="a", top_p=0.5),
        "--max-new-tokens: should be greater": lambda: generation_job(model, prompt="a", max_new_tokens=0),
        "--set optimizer.lr: has no effect here": lambda: generation_job(
            model, prompt="a", overrides=["optimizer.lr=1"]
        ),
        "--step: names a run's checkpoint": lambda: generation_job(model, prompt="a", step="best"),
        "one of a model's files": lambda: generation_job(model / "config.json", prompt="a"),
        "no such file": lambda: generation_job(tmp_path / "absent.yaml", prompt="a"),
        "only a language model": lambda: evaluation_job(factory),
        "no rows to score": lambda: evaluation_job(model),
    }
    for words, make in refused.items():
        with pytest.raises(InputError, match=words):
            make()
    assert "add --queue" in uniorch("eval", model, "--priority", 3, expect=2).stderr
    assert generation_job(model, prompt=" a\n").inference.prompt == " a\n"
