"""With the added line, unequal ranks train what one process does."""

import socket

import datasets
import numpy as np
import pytest
from transformers import Trainer

from tests.integrations.script import make_trainer, outcome, run_rank
from tests.support.jobs import make_model
from tests.support.ranks import PROCESSES
from uniorch.core.errors import InputError
from uniorch.integrations import balance_trainer

# By backend: its ranks, and each kind of script with whether it is resumed.
WORLDS = {
    "gloo": (2, [("plain", True), ("token mean", False), ("classes", False), ("sft-lora", False), ("dpo", False)]),
    "tccl": (3, [("sft", False), ("dpo-lora", True)]),
}

# The last three are means of means, whose parts differ with the number of ranks.
TOLERANCES = {
    "loss": 1e-4,
    "grad_norm": 1e-3,
    "epoch": 1e-9,
    "num_tokens": 0,
    "eval_loss": 0.02,
    "entropy": 0.02,
    "logps/chosen": 0.1,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    make_model((folder := tmp_path_factory.mktemp("scripts")) / "model", layers=1, vocab_size=258)
    return folder


@pytest.mark.parametrize("backend", WORLDS)
def test_weights_and_logs_are_those_of_one_process_and_the_slow_rank_does_less(folder, backend):
    (ranks, cases), results = WORLDS[backend], PROCESSES.Queue()
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    processes = [
        PROCESSES.Process(target=run_rank, args=(rank, ranks, port, backend, cases, folder, results))
        for rank in range(ranks)
    ]
    expected, tokens = {}, {}
    try:
        for process in processes:
            process.start()
        for kind, _ in cases:
            trainer = make_trainer(kind, folder / "model", folder / f"alone-{kind}")
            before = {name: each.copy() for name, each in outcome(trainer)[0].items()}
            trainer.train()
            expected[kind] = outcome(trainer)
            assert max(np.abs(each - before[name]).max() for name, each in expected[kind][0].items()) > 3e-3
        for _ in range(ranks * len(cases)):
            kind, rank, tokens[kind, rank], (weights, logs) = results.get(timeout=120)
            for name, values in expected[kind][0].items():
                np.testing.assert_allclose(weights[name], values, atol=1e-5, rtol=0, err_msg=f"{kind}: {name}")
            for ours, theirs in zip(logs[:-1], expected[kind][1][:-1], strict=True):
                assert ours.keys() == theirs.keys()
                restarted = {"num_tokens"} if dict(cases)[kind] else set()  # TRL does not save its count.
                for key in TOLERANCES.keys() & ours.keys() - restarted:
                    assert ours[key] == pytest.approx(theirs[key], rel=TOLERANCES[key]), (kind, key)
    finally:
        for process in processes:
            process.kill()
    assert sum(tokens[kind, 0] for kind, _ in cases) < 0.8 * sum(tokens[kind, 1] for kind, _ in cases)


def test_what_cannot_be_balanced_is_refused_by_name(folder):
    class Weighted(Trainer):
        def compute_loss(self, *arguments, **options):
            return 2 * super().compute_loss(*arguments, **options)

    def made(kind="plain", **changes):
        return make_trainer(kind, folder / "model", folder / "refused", **changes)

    streaming, mixture, plain = made(), made(), made()
    streaming.train_dataset = datasets.Dataset.from_list([{"input_ids": [1]}]).to_iterable_dataset()
    mixture.model.config.output_router_logits = True
    refused = {
        "Weighted has its own compute_loss": Weighted(plain.model, plain.args, None, plain.train_dataset, []),
        "IterableDataset": streaming,
        "balancing loss": mixture,
        "auto_find_batch_size": made(auto_find_batch_size=True),
        "loss_type='aot'": made("dpo", loss_type=["sigmoid", "aot"]),
        "dict is no Trainer": {},
    }
    for words, trainer in refused.items():
        with pytest.raises(InputError, match=words):
            balance_trainer(trainer)
    assert balance_trainer(plain) is plain
