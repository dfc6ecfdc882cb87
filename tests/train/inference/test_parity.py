"""Real workers generate and score as plain transformers does, however they are split."""

import json
from collections import Counter

import pytest
from peft import PeftModel

from tests.support.answers import greedy, loaded, plain_scores, read_rows, write_prompts
from tests.support.chats import assistant, bytes_and, user
from tests.support.jobs import job_settings, make_model, make_small, ragged_rows, replica, write_json, write_rows
from tests.support.ranks import export_run
from tests.support.samples import call_in_this_process
from uniorch.core.errors import InputError
from uniorch.sdk import evaluation_job, generation_job
from uniorch.train.inference.decoder import Decoder
from uniorch.train.inference.generating import Generating
from uniorch.train.inference.seats import Row, Seats

NEW_TOKENS = 14
LAYOUTS = {
    "one": [replica(1, (4, 0))],
    "replicas": [replica(1, (4, 0)), replica(1, (1, 1), (3, 2))],
    "pipeline": [replica(1, (1, 0), (3, 1, 2))],
    "wide first": [replica(1, (3, 0, 1), (1, 2))],
}
# Large weights make the next token depend on the whole row, and several stop tokens make the answers ragged.
LIVELY = {"initializer_range": 0.3, "eos_token_id": [2, 7, 11, 13, 17]}
SLOWER_WAYS = {"bloom": ["own", "none"], "mamba": ["own"]}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
SHORT = {"original_max_position_embeddings": 20}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}


def on(layout):
    replicas = LAYOUTS[layout] if isinstance(layout, str) else layout
    return [f"layout={json.dumps(replicas)}", f"global_batch_size={len(replicas)}"]


def noting_the_way(_rank, monkeypatch):
    ways, run = set(), Decoder.run
    monkeypatch.setattr("uniorch.core.data.preparation.call", call_in_this_process)
    monkeypatch.setattr(Decoder, "run", lambda decoder, *arguments: ways.add(decoder.way) or run(decoder, *arguments))
    return lambda: ways


def answers(workers, source, folder, layout, ways=("shared",), **options):
    output = folder / f"out-{len(list(folder.iterdir()))}"
    options = {"max_new_tokens": NEW_TOKENS, "batch_size": 3, **options}
    job = generation_job(source, folder / "prompts.jsonl", overrides=on(layout), **options)
    assert set().union(*workers.run(job, output, prepare=noting_the_way)) == set(ways)
    return read_rows(output / "answers.jsonl")


def ids_of(rows):
    return [row["output_ids"] for row in rows]


@pytest.mark.parametrize(
    ("kind", "layouts"),
    [
        ("llama", LAYOUTS),
        ("qwen2", ["pipeline"]),
        ("mixtral", ["pipeline"]),
        ("gemma2", ["wide first"]),
        ("gpt2", ["pipeline"]),
        ("bloom", ["replicas"]),
        ("mamba", ["one"]),
    ],
)
def test_greedy_tokens_are_those_of_transformers(tmp_path, workers, kind, layouts):
    model = make_model(tmp_path / "model", kind, **LIVELY)
    expected = greedy(loaded(model), write_prompts(tmp_path / "prompts.jsonl", 13), NEW_TOKENS)
    assert len({token for each in expected for token in each}) > 10
    for layout in layouts:
        rows = answers(workers, model, tmp_path, layout, SLOWER_WAYS.get(kind, ["shared"]))
        assert ids_of(rows) == expected, layout
        assert [row["finish_reason"] == "stop" for row in rows] == [e[-1] in LIVELY["eos_token_id"] for e in expected]


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gpt_oss", {"sliding_window": 6}),
        ("llama4_text", {"attention_chunk_size": 8, "attn_temperature_tuning": False}),
        ("llama", {"max_position_embeddings": 20, "rope_parameters": DYNAMIC}),
        (
            "phi3",
            {
                **SHORT,
                "max_position_embeddings": 80,
                "rope_parameters": {**LONGROPE, **SHORT, "partial_rotary_factor": 1.0},
            },
        ),
    ],
)
def test_sinks_chunks_and_rotary_embeddings_that_follow_the_length(tmp_path, workers, kind, changes):
    model = make_small(tmp_path / "model", kind, **changes, initializer_range=0.3)
    prompts = write_prompts(tmp_path / "prompts.jsonl", 6, longest=26)
    expected = [greedy(loaded(model), [each], NEW_TOKENS)[0] for each in prompts]
    assert ids_of(answers(workers, model, tmp_path, [replica(1, (2, 0), (2, 1))])) == expected


def with_a_small_cache(_rank, monkeypatch):
    """Answers are taken to end at once, so more rows come in than can stay. Gives how often each was read."""
    reads, order = Counter(), Generating._order

    def counted(generating, lane):
        reads.update((made := order(generating, lane)).started.keys())
        return made

    monkeypatch.setattr("uniorch.core.data.preparation.call", call_in_this_process)
    monkeypatch.setattr("uniorch.train.inference.generating.Seats", lambda _, may_yield: Seats(250, may_yield))
    monkeypatch.setattr(Row, "tokens_to_come", lambda *_: 1)
    monkeypatch.setattr(Generating, "_order", counted)
    return lambda: max(reads.values(), default=0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_row_yields_its_place_in_a_full_cache_unless_that_would_change_its_answer(tmp_path, workers, dynamic):
    changes = {"max_position_embeddings": 20, "rope_parameters": DYNAMIC} if dynamic else {}
    model = make_small(tmp_path / "model", "llama", **changes, initializer_range=0.3, eos_token_id=None)
    prompts = write_prompts(tmp_path / "prompts.jsonl", 8, longest=26)
    layout = on([replica(1, (2, 0), (2, 1))])
    job = generation_job(model, tmp_path / "prompts.jsonl", max_new_tokens=24, overrides=layout)
    assert (max(workers.run(job, tmp_path / "out", prepare=with_a_small_cache)) == 1) == dynamic
    expected = [greedy(loaded(model), [each], 24)[0] for each in prompts]
    assert ids_of(read_rows(tmp_path / "out/answers.jsonl")) == expected


@pytest.mark.parametrize("lora", [None, {"rank": 4, "alpha": 32}], ids=["full", "lora"])
def test_a_run_needs_no_export(tmp_path, workers, lora):
    model, run = make_model(tmp_path / "model", **LIVELY), tmp_path / "run"
    rows = ragged_rows(12, seed=1)
    held_out = {"eval_data": str(write_rows(tmp_path / "held-out.jsonl", rows)), "layout": {"pp": 2}}
    workers.run(job_settings(tmp_path, model=str(model), steps=3, lora=lora, **held_out), run)
    if lora:
        trained = PeftModel.from_pretrained(loaded(model), export_run(run, adapter=True)).eval()
    else:
        trained = loaded(export_run(run))
    prompts = write_prompts(tmp_path / "prompts.jsonl", 7)
    expected = greedy(trained, prompts, NEW_TOKENS)
    assert expected != greedy(loaded(model), prompts, NEW_TOKENS)
    if not lora:
        model.rename(tmp_path / "gone")
    assert ids_of(answers(workers, run, tmp_path, "pipeline")) == expected
    workers.run(evaluation_job(run, overrides=on("wide first")), tmp_path / "scored")
    scores = json.loads((tmp_path / "scored/scores.json").read_text())
    assert scores["loss"] == pytest.approx(plain_scores(trained, rows)["loss"], rel=1e-5)
    assert scores["loss"] == pytest.approx(read_rows(run / "metrics.jsonl")[-1]["eval_loss"], rel=1e-5)


def test_scores_are_those_of_transformers(tmp_path, workers):
    model = make_model(tmp_path / "model", "mistral", **LIVELY)
    prompts = write_prompts(tmp_path / "prompts.jsonl", 10)
    rows = [
        {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}
        for prompt, answer in zip(prompts, greedy(loaded(model), prompts, 4), strict=True)
    ]
    rows += [*ragged_rows(15), {"input_ids": [5, 6], "labels": [-100, -100]}]
    data, expected = write_rows(tmp_path / "rows.jsonl", rows), plain_scores(loaded(model), rows)
    assert 0.1 < expected["token_accuracy"] < 0.9
    for layout in LAYOUTS:
        workers.run(evaluation_job(model, data, batch_size=4, overrides=on(layout)), tmp_path / layout)
        scores = json.loads((tmp_path / layout / "scores.json").read_text())
        assert {key: scores[key] for key in expected} == pytest.approx(expected, rel=1e-4), layout
        assert scores["samples"] == len(rows)


def test_a_sampled_answer_depends_on_the_seed_and_its_row_and_not_on_the_split(tmp_path, workers):
    model = make_model(tmp_path / "model", **LIVELY)
    write_rows(tmp_path / "prompts.jsonl", [{"input_ids": [5, 6, 7]}] * 8)
    alone, split, other_seed = (
        ids_of(answers(workers, model, tmp_path, layout, temperature=1.5, top_p=0.95, seed=seed, batch_size=size))
        for layout, seed, size in (("one", 3, 8), ("pipeline", 3, 1), ("one", 4, 8))
    )
    assert alone == split != other_seed
    assert len(set(map(tuple, alone))) > 4


def test_chats_texts_penalties_and_stops_are_as_transformers_has_them(tmp_path, workers):
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<eos>{% endfor %}"
    tokenizer = bytes_and(template=template + "{% if add_generation_prompt %}<assistant>{% endif %}", bos="<bos>")
    model = make_model(tmp_path / "model", vocab_size=len(tokenizer), **LIVELY)
    tokenizer.save_pretrained(model)
    write_json(model / "generation_config.json", {"repetition_penalty": 1.5, "eos_token_id": 2})
    chat = [{"role": "system", "content": "Be brief."}, user("Tides?")]
    rows = [{"messages": chat}, {"messages": [*chat, assistant("Two.")]}, {"prompt": chat}, {"Prompt": " naïve "}]
    write_rows(tmp_path / "prompts.jsonl", [*rows, {"instruction": "Add.", "input": "1, 2"}])
    asked, summed = (
        tokenizer.apply_chat_template(each, add_generation_prompt=True)["input_ids"]
        for each in (chat, [user("Add.\n\n1, 2")])
    )
    prompts = [asked, asked, asked, tokenizer(" naïve ").input_ids, summed]
    expected = greedy(loaded(model), prompts, NEW_TOKENS, eos_token_id=[2, tokenizer.eos_token_id])
    assert expected != greedy(loaded(model), prompts, NEW_TOKENS, repetition_penalty=1.0)
    found = answers(workers, model, tmp_path, "pipeline")
    assert ids_of(found) == expected
    assert [row["text"] for row in found] == tokenizer.batch_decode(expected, skip_special_tokens=True)


def test_the_context_ends_an_answer_and_refuses_a_longer_prompt_by_its_line(tmp_path, workers):
    model = make_model(tmp_path / "model", "gpt2", eos_token_id=None)
    write_rows(tmp_path / "prompts.jsonl", [{"input_ids": [5] * 60}])
    [row] = answers(workers, model, tmp_path, "one")
    assert (row["output_ids"], row["finish_reason"]) == (*greedy(loaded(model), [[5] * 60], 4), "context")
    write_rows(tmp_path / "prompts.jsonl", [{"input_ids": [5]}, {"input_ids": [5] * 64}])
    with pytest.raises(InputError, match=r"prompts.jsonl:2: the prompt has 64 tokens, but the model's context of 64"):
        answers(workers, model, tmp_path, "one")
