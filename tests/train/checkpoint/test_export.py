"""Exports, against what transformers and PEFT save and load themselves."""

import shutil
import subprocess
import sys

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from tests.support.chats import assistant, bytes_and, user
from tests.support.jobs import job_settings, make_model, make_small, replica, small_config, write_json, write_rows
from tests.support.ranks import export_run, run_ranks
from tests.support.reference import train_plainly
from tests.support.releases import environment_with
from tests.train.checkpoint import older_reader
from tests.train.checkpoint.older_reader import CONFIGS, TOKENS, auto_class
from uniorch.cli.export import run_export
from uniorch.core.errors import InputError
from uniorch.core.formats.files import read_json
from uniorch.core.formats.run_folder import OutputFolder
from uniorch.core.formats.units import parse_bytes
from uniorch.train.checkpoint.export import export

TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role[0] }}{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>a{% endif %}"
)


def train(folder, model, **changes):
    """Returns the job and its run."""
    short = {"steps": 2, "global_batch_size": 4, "layout": [replica(4, (None, 0))]}
    settings = job_settings(folder, model=str(model), **short | changes)
    run_ranks(settings, folder / "run")
    return settings, folder / "run"


def load(folder):
    return auto_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder, dtype=torch.float32)


def shapes(folder):
    return {name: each.shape for path in folder.glob("*.safetensors") for name, each in load_file(path).items()}


def logits(model):
    """No model here has dropout, and in evaluation bitsandbytes would repack its weights for bf16."""
    with torch.no_grad():
        return model.train()(input_ids=TOKENS).logits


def assert_has_keys(document, source):
    for key, value in source.items():
        if key.endswith("_config"):
            assert_has_keys(document[key], value)
        elif key != "transformers_version":
            assert document[key] == value, key


def test_exports_have_their_sources_names_and_the_same_logits_in_transformers_4(tmp_path):
    environment = environment_with(tmp_path / "old", "transformers==4.57.*")

    def in_transformers_4(*arguments):
        subprocess.run([sys.executable, older_reader.__file__, *arguments], env=environment, check=True)

    in_transformers_4("save", tmp_path)
    tokenizer = bytes_and()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<turn>"]})
    sources = [tmp_path / kind for kind in CONFIGS]
    for kind in ("llama", "qwen3_moe", "gpt_neox", "gemma3"):  # Their configs again, as transformers 5 spells them.
        sources.append(shutil.copytree(tmp_path / kind, tmp_path / f"{kind}-5"))
        AutoConfig.from_pretrained(tmp_path / kind).save_pretrained(sources[-1])
    expected = {}
    for source in sources:
        tokenizer.save_pretrained(source)
        settings, run = train(tmp_path / f"{source.name}-job", source)
        exported = export_run(run)
        assert shapes(exported) == shapes(source)
        assert_has_keys(read_json(exported / "config.json"), read_json(source / "config.json"))
        plain, _ = train_plainly(settings, load(source))
        torch.testing.assert_close(load(exported).state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)
        expected[exported] = logits(plain)
        torch.testing.assert_close(logits(load(exported)), expected[exported], rtol=0, atol=1e-4)

    in_transformers_4("read", *expected)
    for exported, ours in expected.items():
        theirs, prompt = torch.load(f"{exported}.pt")
        torch.testing.assert_close(theirs, ours, rtol=0, atol=1e-4, msg=lambda text, at=exported: f"{at}: {text}")
        assert prompt.tolist() == [tokenizer.encode("Tide")]


def test_shards_types_and_side_files_are_those_of_save_pretrained_and_need_no_base(tmp_path, caplog):
    base = make_small(tmp_path / "base", "deepseek_v3")
    load(base).to(torch.bfloat16).save_pretrained(base)
    config = read_json(base / "config.json")
    write_json(base / "config.json", config | {"torch_dtype": config["dtype"], "note": "ours"})
    weights = load_file(base / "model.safetensors")
    save_file(weights | {"value_head.weight": torch.ones(3)}, base / "model.safetensors", {"format": "pt"})
    bytes_and(template={"default": TEMPLATE, "tool_use": "{{ tools }}"}).save_pretrained(base)
    write_json(base / "generation_config.json", {"eos_token_id": 257, "do_sample": True, "top_k": 3})
    side_files = ["preprocessor_config.json", "processor_config.json", "tokenizer.model.v3", "LICENSE"]
    for name in [*side_files, "params.json"]:
        write_json(base / name, {"name": name})
    side_files += ["generation_config.json", "additional_chat_templates/tool_use.jinja", "tokenizer.json"]
    contents = {name: (base / name).read_bytes() for name in side_files}
    _, run = train(tmp_path, base)
    shutil.rmtree(base)

    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    export(OutputFolder(run), 2, ours, torch.bfloat16, adapter=False, shard_bytes=parse_bytes("20KB"))
    assert "left out: value_head.weight" in caplog.text
    assert {name: (ours / name).read_bytes() for name in side_files} == contents
    assert not (ours / "params.json").exists()
    whole = export_run(run)
    assert_has_keys(read_json(whole / "config.json"), {"dtype": "float32", "torch_dtype": "float32", "note": "ours"})
    assert [path.name for path in whole.glob("model*")] == ["model.safetensors"]

    AutoModelForCausalLM.from_pretrained(whole, dtype=torch.bfloat16).save_pretrained(theirs)
    index = read_json(ours / "model.safetensors.index.json")
    shards = {path.name: load_file(path) for path in sorted(ours.glob("*.safetensors"))}
    assert list(shards) == [f"model-{number + 1:05}-of-{len(shards):05}.safetensors" for number in range(len(shards))]
    assert index["weight_map"] == {name: file for file, shard in shards.items() for name in shard}
    sizes = {file: sum(each.nbytes for each in shard.values()) for file, shard in shards.items()}
    assert all(size <= 20_000 or len(shards[file]) == 1 for file, size in sizes.items())
    assert index["metadata"]["total_size"] == sum(sizes.values())
    tensors = {name: each for shard in shards.values() for name, each in shard.items()}
    torch.testing.assert_close(tensors, load_file(theirs / "model.safetensors"), rtol=0, atol=0)
    torch.testing.assert_close(logits(load(ours)), logits(load(theirs)), rtol=0, atol=0)


@pytest.mark.parametrize("tokenizer", ["own", "bytes", "other"])
def test_generating_stops_where_the_answers_ended(tmp_path, tokenizer):
    """Under the template a token closes an answer that is no EOS. The model's own EOS is the byte "#"."""
    base = make_model(tmp_path / "base", layers=1)
    write_json(base / "generation_config.json", {"eos_token_id": 2})
    changes = {"tokenizer": str(tmp_path / "other") if tokenizer == "other" else tokenizer}
    bytes_and(["<turn>", "<end>"], TEMPLATE).save_pretrained(tmp_path / "other")
    if tokenizer == "own":
        shutil.copytree(tmp_path / "other", base, dirs_exist_ok=True)
        changes = {}
    answer = "no" if tokenizer == "own" else "#1"
    data = write_rows(tmp_path / "chat.jsonl", [{"messages": [user("?"), assistant(answer)]}] * 4)
    optimizer = {"name": "adamw", "lr": 0.02}
    _, run = train(tmp_path, base, data=str(data), steps=20, sequence_length=32, optimizer=optimizer, **changes)

    exported = AutoTokenizer.from_pretrained(folder := export_run(run))
    prompt = exported.apply_chat_template([user("?")], add_generation_prompt=True, return_tensors="pt")
    written = load(folder).generate(**prompt, max_new_tokens=10)[0, prompt["input_ids"].shape[1] :]
    assert exported.decode(written) == answer + ("<|end|>" if tokenizer == "bytes" else "<end>")


@pytest.mark.parametrize("kind", ["qwen3_moe", "mistral3", "qwen3_5", "gemma3-nf4"])
def test_an_adapter_on_its_base_is_the_merged_model(tmp_path, kind):
    """AutoModelForCausalLM has no class for Mistral 3, a text model for Qwen3.5, and the whole one for Gemma 3."""
    kind, _, quantized = kind.partition("-")
    base = plain = tmp_path / "plain"
    torch.manual_seed(0)
    auto_class(config := small_config(kind, layers=2)).from_config(config).save_pretrained(plain)
    if quantized:
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        base = tmp_path / "base"
        AutoModelForCausalLM.from_pretrained(plain, quantization_config=nf4, device_map="cpu").save_pretrained(base)
    _, run = train(tmp_path, base, lora={"rank": 2, "alpha": 16})
    merged = export_run(run)
    assert shapes(merged) == shapes(plain)
    assert "quantization_config" not in read_json(merged / "config.json")
    before, after = (load_file(folder / "model.safetensors") for folder in (plain, merged))
    towers = [name for name in before if ".vis" in f".{name}"]
    assert bool(towers) == (kind != "qwen3_moe")
    for name in towers:
        assert (after[name] - before[name]).norm() <= (0.2 * before[name].norm() if quantized else 0)

    base = base.rename(tmp_path / "moved")
    model = load(base) if kind == "mistral3" else AutoModelForCausalLM.from_pretrained(base, device_map="cpu")
    untrained = logits(model)
    adapted = logits(PeftModel.from_pretrained(model, export_run(run, adapter=True)))
    assert not torch.allclose(adapted, untrained, atol=1e-3)
    torch.testing.assert_close(logits(load(merged)), adapted, rtol=0, atol=1e-4)
    with pytest.raises(InputError, match="base model"):
        export(OutputFolder(run), 2, tmp_path / "again", torch.float32, adapter=False)
    assert not list(tmp_path.glob("*again*"))


def test_layers_for_multi_token_prediction_pass_through_and_a_head_that_the_files_untie_stays_so(tmp_path):
    base = make_small(tmp_path / "base", "deepseek_v3", tie_word_embeddings=False)
    write_json(base / "config.json", read_json(base / "config.json") | {"tie_word_embeddings": True})
    extra = {"model.layers.61.eh_proj.weight": torch.full((2, 2), 1e5)}
    save_file(load_file(base / "model.safetensors") | extra, base / "model.safetensors", {"format": "pt"})
    _, run = train(tmp_path, base)
    assert shapes(exported := export_run(run)) == shapes(base)
    assert load_file(exported / "model.safetensors")["model.layers.61.eh_proj.weight"].eq(1e5).all()
    assert read_json(exported / "config.json")["tie_word_embeddings"] is False
    with pytest.raises(InputError, match=r"eh_proj\.weight has values beyond the range of fp16"):
        export(OutputFolder(run), 2, tmp_path / "half", torch.float16, adapter=False)


def test_sizes():
    sizes = {"5GB": 5 * 10**9, "1.5 gb": 15 * 10**8, "2MiB": 2 << 20, "700": 700}
    assert {text: parse_bytes(text) for text in sizes} == sizes


@pytest.mark.parametrize("size", ["", "0", "-5GB", "GB", "1,5GB", "5G", "5GB each", "nan", "1e400", "5GiB"])
def test_a_bad_shard_size_is_refused_by_name(tmp_path, size):
    with pytest.raises(InputError, match=r"--max-shard-size: .*(like 5GB|PEFT reads)"):
        run_export(None, tmp_path, tmp_path / "to", None, "fp32", adapter=size == "5GiB", max_shard_size=size)
