"""A user's script, in several kinds. Each runs in one process as it is, and on several ranks with the added line."""

import os
import random
import time

import datasets
import torch
from peft import LoraConfig
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    DataCollatorForSeq2Seq,
    DataCollatorWithPadding,
    Trainer,
    TrainingArguments,
    set_seed,
)
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from tests.support.chats import bytes_and
from uniorch.integrations import balance_trainer
from uniorch.train.model.quantized.library import import_quietly

# The last batch of an epoch is short, and the last step has one batch only.
ROWS, BATCH, ACCUMULATION, STEPS = 50, 6, 2, 20
SLOW_SECONDS_PER_TOKEN = 2e-4


def _text(draw):
    return "".join(draw.choices("abcdefg ", k=draw.randint(2, 24)))


def _rows(kind, tokenizer, count):
    draw = random.Random(count)
    for _ in range(count):
        prompt, answer, other = _text(draw), _text(draw), _text(draw)
        ids = tokenizer(prompt + answer).input_ids
        yield {
            "sft": {"prompt": prompt, "completion": answer},
            "dpo": {"prompt": prompt, "chosen": answer, "rejected": other},
            "classes": {"input_ids": ids, "labels": len(prompt) % 2},
        }.get(kind.split("-")[0], {"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) :]})


def make_trainer(kind, folder, output, ranks=1, **changes):
    datasets.disable_progress_bars()
    import_quietly()
    set_seed(0)
    tokenizer = bytes_and()
    settings = {
        "output_dir": str(output),
        "use_cpu": True,
        "bf16": False,
        "optim": "sgd",
        "learning_rate": 0.2,
        "max_steps": STEPS,
        "per_device_train_batch_size": BATCH // ranks,
        "per_device_eval_batch_size": BATCH // ranks,
        "gradient_accumulation_steps": ACCUMULATION,
        "eval_strategy": "steps",
        "eval_steps": 10,
        "save_steps": 12,
        "ddp_find_unused_parameters": False,
        "logging_steps": 4,
        "disable_tqdm": True,
        "report_to": "none",
        **changes,
    }
    data = {
        key: datasets.Dataset.from_list(list(_rows(kind, tokenizer, n)))
        for key, n in (("train_dataset", ROWS), ("eval_dataset", 6))
    }
    if kind == "classes":
        model = AutoModelForSequenceClassification.from_pretrained(folder, pad_token_id=tokenizer.pad_token_id)
        return Trainer(model, TrainingArguments(**settings), DataCollatorWithPadding(tokenizer), **data)
    model = AutoModelForCausalLM.from_pretrained(folder)
    lora = LoraConfig(r=4, lora_alpha=32) if kind.endswith("lora") else None
    if kind.startswith("sft"):
        return SFTTrainer(model, SFTConfig(**settings), **data, processing_class=tokenizer, peft_config=lora)
    if kind.startswith("dpo"):
        return DPOTrainer(model, args=DPOConfig(**settings), **data, processing_class=tokenizer, peft_config=lora)
    model.accepts_loss_kwargs = kind != "token mean"
    return Trainer(model, TrainingArguments(**settings), DataCollatorForSeq2Seq(tokenizer), **data)


def outcome(trainer):
    weights = {name: each.detach().numpy() for name, each in trainer.model.named_parameters()}
    return weights, trainer.state.log_history


def run_rank(rank, ranks, port, backend, cases, folder, results):
    """Rank 0 is slow. Each case is a kind, and whether it is stopped and resumed."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    torch.distributed.init_process_group(backend)
    tokens = []

    def count(module, inputs):
        if module.training and torch.is_grad_enabled():
            tokens.append(inputs[0].numel())
            time.sleep(SLOW_SECONDS_PER_TOKEN * tokens[-1] if rank == 0 else 0)

    for kind, resumes in cases:
        for checkpoint in (None, True) if resumes else (None,):
            trainer = balance_trainer(make_trainer(kind, folder / "model", folder / f"{backend}-{kind}", ranks))
            trainer.model.get_input_embeddings().register_forward_pre_hook(count)
            trainer.train(checkpoint and str(folder / f"{backend}-{kind}/checkpoint-12"))
        results.put((kind, rank, sum(tokens), outcome(trainer)))
        tokens.clear()
