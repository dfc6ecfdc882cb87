"""The peer of the generation benchmark: transformers' generate in padded batches, or its continuous batching."""

import argparse
import json
import time
from pathlib import Path

import torch
import transformers


def in_batches(model, tokenizer, prompts, settings, size, *, by_length):
    order = sorted(range(len(prompts)), key=lambda at: len(prompts[at])) if by_length else range(len(prompts))
    answers = {}
    for start in range(0, len(prompts), size):
        rows = order[start : start + size]
        batch = tokenizer.pad({"input_ids": [prompts[at] for at in rows]}, padding_side="left", return_tensors="pt")
        for at, tokens in zip(rows, model.generate(**batch, generation_config=settings).tolist(), strict=True):
            new = tokens[batch["input_ids"].shape[1] :]
            answers[at] = new[: new.index(tokenizer.eos_token_id) + 1] if tokenizer.eos_token_id in new else new
    return [answers[at] for at in range(len(prompts))]


def continuously(model, prompts, settings):
    results = model.generate_batch(prompts, settings, progress_bar=False)
    by_prompt = {tuple(each.prompt_ids): each.generated_tokens for each in results.values()}
    return [by_prompt[tuple(prompt)] for prompt in prompts]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("new_tokens", type=int)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--sort", action="store_true")
    parser.add_argument("--continuous", action="store_true")
    options = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    chats = [json.loads(line)["messages"] for line in options.prompts.read_text().splitlines()]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    ends = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    settings = transformers.GenerationConfig(max_new_tokens=options.new_tokens, do_sample=False, **ends)
    started = time.perf_counter()
    if options.continuous:
        answers = continuously(model, prompts, settings)
    else:
        answers = in_batches(model, tokenizer, prompts, settings, options.batch, by_length=options.sort)
    print(json.dumps({"seconds": time.perf_counter() - started, "answers": answers}))


if __name__ == "__main__":
    main()
