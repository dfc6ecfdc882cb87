"""Prompts, and what plain transformers makes of them, one at a time."""

import json
import random

import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

from tests.support.jobs import write_rows


def write_prompts(path, count, longest=40):
    draw = random.Random(count)
    prompts = [draw.choices(range(3, 250), k=draw.randint(1, longest)) for _ in range(count)]
    write_rows(path, [{"input_ids": each} for each in prompts])
    return prompts


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def loaded(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def greedy(model, prompts, max_new_tokens, **options):
    answers = []
    for prompt in prompts:
        ids = torch.tensor([prompt])
        settings = {"max_new_tokens": max_new_tokens, "do_sample": False, "pad_token_id": 0, **options}
        answers.append(model.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0, len(prompt) :].tolist())
    return answers


@torch.no_grad()
def plain_scores(model, rows):
    logits = torch.cat([model(torch.tensor([row["input_ids"]])).logits[0, :-1] for row in rows])
    labels = torch.tensor([label for row in rows for label in row["labels"][1:]])
    loss, targets = cross_entropy(logits, labels), int((labels != -100).sum())
    accuracy = int((logits.argmax(1) == labels).sum()) / targets
    return {"loss": float(loss), "perplexity": float(loss.exp()), "token_accuracy": accuracy, "tokens": targets}
