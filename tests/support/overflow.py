"""A gradient overflow on one rank, as fp16 meets them."""

from uniorch.train.workloads.causal_lm import LanguageModelWorkload


def overflow_in_pass(number, rank, monkeypatch):
    """In a worker: spoils that pass of rank 1. Returns a list with an entry for each pass so far."""
    run, calls = LanguageModelWorkload.run, []

    def overflowing(self, dataset, indices, backward):
        calls.append(None)
        spoilt = rank == 1 and len(calls) == number
        return run(self, dataset, indices, type(backward)(1e30, backward.begin) if spoilt else backward)

    monkeypatch.setattr(LanguageModelWorkload, "run", overflowing)
    return calls
