"""The cache against the textbook formula, the sampler against the softmax, and the backlog's deal."""

import heapq
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare
from transformers import masking_utils

from uniorch.core.job import Job
from uniorch.core.job_keys.inference import Inference, reserved_tokens
from uniorch.core.plan import ForwardOnly, Plan, Replica, Stage
from uniorch.train.inference.backlog import Backlog, Board
from uniorch.train.inference.cache import KeyValueCache
from uniorch.train.inference.sampling import Sampler
from uniorch.train.model.attention import Rows, one_query_attention, plain_attention
from uniorch.train.model.loss import VocabularyShard
from uniorch.train.model.packing import PackedMask

CPU = torch.device("cpu")


@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.integers(0, 30), st.integers(1, 70), st.integers(0, 40)), min_size=1, max_size=12),
    st.sampled_from([0, 9]),
)
def test_rows_that_come_grow_and_go_see_their_own_past_within_their_reserve(rows, window):
    """Each row joins at a pass, with a length, and stays for some more."""
    sees = masking_utils.sliding_window_causal_mask_function(window) if window else masking_utils.causal_mask_function
    mask, cache = PackedMask((), None, Rows(1, (), window, CPU), None, sees), KeyValueCache(CPU)
    values = [[torch.randn(1, heads, length + more, 4) for heads in (4, 2, 2)] for _, length, more in rows]
    for turn in range(max(start + more for start, _, more in rows) + 1):
        started = {row: length for row, (start, length, _) in enumerate(rows) if start == turn}
        continued = [row for row, (start, _, more) in enumerate(rows) if start < turn <= start + more]
        past = cache.begin_pass(continued, started)
        spans = [
            *((r, slice(at, at + 1)) for r, at in zip(past.rows, past.positions, strict=True)),
            *((r, slice(n)) for r, n in started.items()),
        ]
        if not spans:
            continue
        packed = (torch.cat([values[row][kind][:, :, span] for row, span in spans], dim=2) for kind in range(3))
        outputs = past.attend(*packed, mask, partial(one_query_attention, 0.5))
        for output, (row, span) in zip((each for part in outputs for each in part[0]), spans, strict=False):
            query, key, value = (
                each[:, :, max(0, span.stop - window) if window else 0 : span.stop] for each in values[row]
            )
            expected = plain_attention(query[:, :, -1:], key, value, torch.tensor(True), 0.5)
            torch.testing.assert_close(output, expected[0, 0], rtol=1e-4, atol=1e-5)
        held = sum(shelf.slots * shelf.tokens for shelf in cache._shelves.values())
        assert held <= sum(reserved_tokens(rows[row][1] + rows[row][2] + 1) for row, _ in spans)


def test_tokens_are_drawn_as_often_as_the_softmax_says():
    job = Job.from_dict({"model": "any/model", "global_batch_size": 1})
    job = job.model_copy(update={"inference": Inference(task="generate", temperature=2, top_k=5)})
    logits, likely = torch.full((600,), -1.0), [3, 200, 255, 256, 599]
    logits[likely] = torch.tensor([0.0, 1.0, 2.0, 3.0, 4.0])
    count = 4000
    drawn = Counter(
        Sampler(job, {}, VocabularyShard(), 600).choose(logits.repeat(count, 1), range(count), [[1]] * count)
    )
    assert sorted(drawn) == likely
    expected = (logits[likely].double() / 2).softmax(0) * count
    assert chisquare([drawn[token] for token in likely], expected).pvalue > 0.01


@pytest.mark.parametrize("slowness", [1, 3, 40])
def test_replicas_take_each_row_once_and_finish_together_although_the_plan_is_wrong(slowness):
    """Simulated passes. The plan takes the two for equal, and each has room for a third of all rows."""
    replica = Replica(0, (Stage(1, ("local/0",), forward_seconds=1.0),), 100, 1, 40, ForwardOnly(1, 0, 0.0, 1.0, 1.0))
    board, plan, new_tokens = Board(dist.HashStore()), Plan((replica, replica), ()), 20
    backlogs = [Backlog(board, range(5, 305), plan, index, 20, new_tokens) for index in range(2)]
    left, taken, ends, due = [[], []], [], [0.0, 0.0], [(0.0, 0), (0.0, 1)]
    while due:
        now, index = heapq.heappop(due)
        backlog, own, read = backlogs[index], left[index], 0
        backlog.note(0, sum(own))
        while len(own) < 100 and read < 40 and (row := backlog.take()) is not None:
            taken.append(row)
            own.append(new_tokens)
            read += 20
        if not own:
            backlog.leave()
            ends[index] = now
            continue
        seconds = (read + len(own)) * slowness**index
        backlog.timed(seconds, read, len(own))
        own[:] = [each - 1 for each in own if each > 1]
        heapq.heappush(due, (now + seconds, index))
    assert sorted(taken) == list(range(5, 305))
    assert max(ends) <= 1.08 * 300 * 40 / np.sum([1, 1 / slowness])
