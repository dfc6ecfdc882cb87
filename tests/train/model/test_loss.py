"""The fused head and cross-entropy, against autograd."""

import pytest
import torch

from uniorch.train.model.loss import PROBE_LOGITS, LogitTransform, VocabularyShard, cross_entropy, linear_cross_entropy


@pytest.mark.parametrize("tail", [lambda x: x, lambda x: x / 8, lambda x: 3 * torch.tanh(x * 2 / 3)])
@pytest.mark.parametrize("rows", [0, 5, 600])
def test_loss_and_gradients_match_autograd(tail, rows):
    torch.manual_seed(0)
    head, hidden, targets = torch.nn.Linear(8, 33), torch.randn(rows, 8, requires_grad=True), torch.randint(33, (rows,))
    transform = LogitTransform.fitted(tail(torch.tensor(PROBE_LOGITS)[:, None].repeat(1, 33)))
    losses = [
        torch.nn.functional.cross_entropy(tail(head(hidden)), targets, reduction="sum"),
        linear_cross_entropy(hidden, head, targets, transform, VocabularyShard(), 0.01),
        cross_entropy(tail(head(hidden)), targets, VocabularyShard()),
    ]
    plain, *ours = ((loss, torch.autograd.grad(0.25 * loss, [hidden, *head.parameters()])) for loss in losses)
    torch.testing.assert_close(ours, [plain, plain], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "tail", [lambda x: x + 1, lambda x: x.clamp(-10, 10), lambda x: x.index_fill(1, torch.tensor([7]), -1e9)]
)
def test_any_other_change_of_the_logits_is_noticed(tail):
    assert LogitTransform.fitted(tail(torch.tensor(PROBE_LOGITS)[:, None].repeat(1, 33))) is None
