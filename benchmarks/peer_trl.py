"""The peer of the chat benchmark: TRL's SFTTrainer on the same rows, in the same order. Runs under torchrun."""

import argparse
import json
import os
import time
from pathlib import Path

import datasets
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, TrainerCallback
from trl import SFTConfig, SFTTrainer

# Those of transformers' own Trainer, too.
COMMON_SETTINGS = {
    "use_cpu": True,
    "optim": "adamw_torch_fused",
    "learning_rate": 1e-4,
    "train_sampling_strategy": "sequential",
    "ddp_find_unused_parameters": False,
    "dataloader_pin_memory": False,
    "logging_strategy": "no",
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


class Clock(TrainerCallback):
    """Writes what the benchmark reads of a UniOrch run."""

    def __init__(self, output, tokens_by_step, pids=None):
        self._output, self._tokens, self._pids = output, tokens_by_step, pids or [os.getpid()]

    def on_train_begin(self, args, state, control, **_):
        if state.is_world_process_zero:
            (self._output / "status.json").write_text(json.dumps({"workers": [{"pid": pid} for pid in self._pids]}))
        self._previous = time.perf_counter()

    def on_step_end(self, args, state, control, **_):
        started, self._previous = self._previous, time.perf_counter()
        row = {"step_seconds": self._previous - started, "input_tokens": self._tokens[state.global_step - 1]}
        if state.is_world_process_zero:
            with (self._output / "metrics.jsonl").open("a") as metrics:
                print(json.dumps(row), file=metrics)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("job", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--rows", type=int, default=1, help="in a micro-batch")
    parser.add_argument("--padding-free", action="store_true")
    options = parser.parse_args()
    job = json.loads(options.job.read_text())
    size, steps = job["global_batch_size"], job["steps"]
    rows = [json.loads(line) for line in Path(job["data"]).read_text().splitlines()] * steps
    tokens = [sum(len(row["input_ids"]) for row in rows[step * size :][:size]) for step in range(steps)]
    datasets.disable_progress_bars()
    core = Tokenizer(models.WordLevel({"<pad>": 0, "<bos>": 1, "<eos>": 2}, "<pad>"))
    settings = SFTConfig(
        output_dir=str(options.output / "trl"),
        bf16=False,
        activation_checkpointing=False,
        max_steps=steps,
        max_length=None,
        per_device_train_batch_size=options.rows,
        gradient_accumulation_steps=size // options.rows // int(os.environ["WORLD_SIZE"]),
        padding_free=options.padding_free,
        **COMMON_SETTINGS,
    )
    SFTTrainer(
        AutoModelForCausalLM.from_pretrained(job["model"]),
        settings,
        train_dataset=datasets.Dataset.from_list(rows[: steps * size]),
        processing_class=PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>"),
        callbacks=[Clock(options.output, tokens)],
    ).train()


if __name__ == "__main__":
    main()
