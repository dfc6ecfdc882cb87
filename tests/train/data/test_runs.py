"""Epochs, a held-out part and a template, in workers that nobody has prepared the data for."""

import json

import pytest
from transformers import AutoTokenizer

from tests.support.chats import assistant, bytes_and, user
from tests.support.jobs import job_settings, make_model, replica, write_rows
from tests.support.ranks import export_run, train
from uniorch.core.errors import InputError

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}>{{ m.content }}<stop>{% endfor %}"
    "{% if add_generation_prompt %}a>{% endif %}"
)


def test_a_run_by_epochs_and_what_its_resume_refuses(tmp_path):
    model = make_model(tmp_path / "model", layers=2)
    bytes_and(["<stop>"], template="{{ raise_exception('the base model has no use for this') }}").save_pretrained(model)
    chat = bytes_and(["<stop>"], template=TEMPLATE)
    chat.eos_token = "<stop>"
    chat.save_pretrained(tmp_path / "instruct")
    rows = [{"messages": [user(str(number)), assistant(str(number**2))]} for number in range(25)]
    data = str(write_rows(tmp_path / "a.jsonl", rows))
    settings = job_settings(tmp_path, model=str(model), data=data, layout=[replica(8, (2, 0))], eval_every=1)
    del settings["steps"]
    settings |= {"epochs": 1, "eval_fraction": 0.2, "chat_template": str(tmp_path / "instruct")}
    assert len(train(settings, tmp_path / "out")) == 3

    (tmp_path / "other.jinja").write_text(TEMPLATE.replace(">{{", ":{{"))
    for change, message in [
        ({"data": {"path": data, "weight": 2}}, r"data\.weight: was not set"),
        ({"eval_fraction": 0.3}, r"eval_fraction: was 0\.2"),
        ({"chat_template": str(tmp_path / "other.jinja")}, "chat_template: the template has changed"),
        ({"tokenizer": "bytes"}, "tokenizer: the tokenizer or its chat template has changed"),
        ({"epochs": 0.5}, "epochs: the run is already at step 3"),
    ]:
        with pytest.raises(InputError, match=message):
            train(settings | change, tmp_path / "out", resume=True)

    resumed = train(settings | {"epochs": 2, "tokenizer": str(tmp_path / "out/model")}, tmp_path / "out", resume=True)
    split = train(settings | {"epochs": 2, "layout": [replica(5, (2, 0)), replica(3, (2, 1))]}, tmp_path / "split")
    assert len(resumed) == 5
    for key in ("loss", "eval_loss"):
        assert [row[key] for row in resumed] == pytest.approx([row[key] for row in split], rel=1e-4)

    exported = AutoTokenizer.from_pretrained(folder := export_run(tmp_path / "out"))
    assert exported.chat_template == TEMPLATE
    stops = json.loads((folder / "generation_config.json").read_text())["eos_token_id"]
    assert exported.convert_tokens_to_ids("<stop>") in stops
