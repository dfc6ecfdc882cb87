"""The script of the trainer benchmark: transformers' Trainer, with or without the added line. Runs under torchrun."""

import argparse
import json
import os
from pathlib import Path

import datasets
import torch.distributed as dist
from peer_trl import COMMON_SETTINGS, Clock
from tokenizers import Tokenizer, models
from transformers import (
    AutoModelForCausalLM,
    DataCollatorForSeq2Seq,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
)

from uniorch.integrations import balance_trainer

ROWS_IN_A_PASS = 4


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("job", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--balance", action="store_true")
    options = parser.parse_args()
    job, ranks = json.loads(options.job.read_text()), int(os.environ["WORLD_SIZE"])
    size, steps = job["global_batch_size"], job["steps"]
    rows = [json.loads(line) for line in Path(job["data"]).read_text().splitlines()] * steps
    tokens = [sum(len(row["input_ids"]) for row in rows[step * size :][:size]) for step in range(steps)]
    core = Tokenizer(models.WordLevel({"<pad>": 0}, "<pad>"))
    settings = TrainingArguments(
        output_dir=str(options.output / "trainer"),
        max_steps=steps,
        per_device_train_batch_size=ROWS_IN_A_PASS,
        gradient_accumulation_steps=size // ROWS_IN_A_PASS // ranks,
        **COMMON_SETTINGS,
    )
    pids = [os.getpid()] * ranks
    if ranks > 1:
        dist.all_gather_object(pids, os.getpid())
    trainer = Trainer(
        AutoModelForCausalLM.from_pretrained(job["model"]),
        settings,
        DataCollatorForSeq2Seq(PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>")),
        datasets.Dataset.from_list([{"labels": row["input_ids"], **row} for row in rows[: steps * size]]),
        callbacks=[Clock(options.output, tokens, pids)],
    )
    if options.balance:
        balance_trainer(trainer)
    trainer.train()


if __name__ == "__main__":
    main()
