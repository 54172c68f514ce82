"""`MixtureOfDepthsBlock` around plain PyTorch modules."""

import copy

import pytest
import torch
from cases import close, mask_of
from torch import nn
from torch.utils.checkpoint import checkpoint

from hf_mod import MixtureOfDepthsBlock, MoDError

WIDTH = 8
X = torch.randn(4, 16, WIDTH, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


class Mixing(nn.Module):
    """Sensitive to the order of its tokens, and to any that should not be there."""

    def __init__(self, causal=True):
        super().__init__()
        self.linear, self.causal, self.calls = nn.Linear(WIDTH, WIDTH), causal, []

    def forward(self, x, **options):
        self.calls.append((x, options))
        return self.linear(x.cumsum(1) + (0 if self.causal else x.sum(1, keepdim=True))).tanh()


def make(block=None, capacity=0.5, **options):
    torch.manual_seed(0)
    return MixtureOfDepthsBlock(WIDTH, block or Mixing(), capacity, **{"has_residual": False} | options).double()


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("gate", ["sigmoid", "raw", "none"])
def test_a_chosen_token_gets_its_gated_update_and_the_others_nothing(training, gate):
    layer = make(Mixing(causal=False), gate=gate).train(training)
    output, (scores, decisions, _) = layer(X, output_routing=True)
    assert (len(set(decisions.sum(1).tolist())) == 1) == training
    assert torch.equal(output[~decisions], X[~decisions])
    for row, keep in enumerate(decisions):
        gates = {"sigmoid": scores.sigmoid(), "raw": scores.clone(), "none": torch.ones_like(scores)}[gate][row, keep]
        gates[0] = 1
        close(output[row, keep], X[row, keep] + gates[:, None] * layer.block(X[None, row, keep])[0])


def test_training_gives_the_block_only_the_top_k_with_their_positions():
    layer = make(capacity=0.25, positions_argument="position_ids")
    _, routing = layer(X, output_routing=True, scale=3)
    [(seen, options)] = layer.block.calls
    best = (routing.scores[:, 1:].topk(3).indices + 1).sort().values
    assert options["position_ids"].tolist() == [[0, *row] for row in best.tolist()]
    assert torch.equal(seen, X[routing.decisions].view(4, 4, WIDTH))
    assert options["scale"] == 3


def test_each_row_gets_its_own_part_of_a_tensor_keyword():
    block = nn.TransformerDecoderLayer(WIDTH, 2, 16, batch_first=True)
    layer, memory = make(block, has_residual=True).eval(), X.flip(0)[:, :5]
    close(layer(X, memory=memory), torch.cat([layer(X[None, row], memory=memory[None, row]) for row in range(4)]))


def test_a_blocks_own_residual_is_not_added_twice():
    class InPlace(Mixing):
        def forward(self, x):
            return x.add_(super().forward(x.clone()))

    plain, residual = make(), make(InPlace(), has_residual=True)
    residual.load_state_dict(plain.state_dict())
    close(residual(X), plain(X))


def test_at_full_capacity_and_ungated_it_is_the_block():
    block = nn.TransformerEncoderLayer(WIDTH, 2, 16, dropout=0.0, batch_first=True, dtype=torch.float64)
    layer = MixtureOfDepthsBlock(WIDTH, block, 1.0, gate="none").double()
    for training in (True, False):
        close(layer.train(training)(X), block(X))


def test_eval_never_looks_ahead():
    layer = make().eval()
    close(layer(X[:, :9]), layer(X)[:, :9])
    assert not torch.allclose(layer(X[:, :9], routing="topk"), layer(X, routing="topk")[:, :9])


def test_decoding_token_by_token_skips_what_a_whole_pass_skips():
    layer = make(nn.Linear(WIDTH, WIDTH)).eval()
    steps = torch.cat([layer(X[:, at, None], start=at) for at in range(16)], 1)
    close(steps, layer(X))
    assert (steps == X).all(2).any()


@pytest.mark.parametrize("training", [False, True])
def test_padding_takes_no_capacity(training):
    layer, mask = (
        make(Mixing(causal=False)).train(training),
        mask_of("x" * 16, "." * 6 + "x" * 10, "x" + "." * 15, "." * 16),
    )
    output = layer(X, attention_mask=mask)
    assert torch.equal(output[mask == 0], X[mask == 0])
    for row, real in enumerate(mask.bool()[:3]):
        close(output[row, real], layer(X[None, row, real])[0])


def test_eval_realises_any_capacity_on_the_scores_that_training_saw():
    layer, x = make(nn.Linear(WIDTH, WIDTH)), torch.randn(32, 64, WIDTH, dtype=torch.float64)
    nn.init.constant_(layer.router.bias, 3.0)
    for _ in range(150):
        layer(x)
    loaded = make(nn.Linear(WIDTH, WIDTH)).eval()
    loaded.load_state_dict(layer.state_dict())
    for capacity in (0.1, 0.5, 0.8):
        loaded.capacity_factor = capacity
        share = loaded(x, output_routing=True)[1].decisions[:, 1:].double().mean()
        assert share == pytest.approx(capacity, abs=0.01)


def test_the_task_and_the_auxiliary_loss_both_teach_the_router():
    layer = make()
    output, routing = layer(X, output_routing=True)
    for loss in (output.square().sum(), routing.loss):
        assert torch.autograd.grad(loss, layer.router.weight, retain_graph=True)[0].any()


@pytest.mark.parametrize("kind", ["topk", "causal"])
def test_checkpointing_changes_no_gradient(kind):
    layer = make()

    def loss(x):
        output, routing = layer(x, routing=kind, output_routing=True)
        return output.square().sum() + routing.loss

    parameters = list(layer.parameters())
    close(*(torch.autograd.grad(each, parameters) for each in (loss(X), checkpoint(loss, X, use_reentrant=False))))


def test_it_stacks_in_half_precision_and_keeps_its_routing_in_float32():
    layer = MixtureOfDepthsBlock(WIDTH, nn.Linear(WIDTH, WIDTH))
    stack = nn.Sequential(layer, copy.deepcopy(layer)).bfloat16()
    assert stack(X.bfloat16().transpose(0, 1)).dtype == torch.bfloat16
    assert layer.router.weight.dtype == layer.thresholds.values.dtype == torch.float32


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: make(capacity=0), "capacity_factor must be"),
        (lambda: make(gate="tanh"), "gate must be"),
        (lambda: make(torch.relu), "must be a torch.nn.Module"),
        (lambda: make()(X[0]), r"must be \(batch, tokens, 8\)"),
        (lambda: make()(X, src_mask=torch.ones(16, 16)), "must make its own masks"),
        (lambda: make()(X, start=3), "top-k needs whole sequences"),
        (lambda: make(nn.Linear(WIDTH, 3))(X), r"not \(4, 8, 3\)"),
        (lambda: make(nn.GRU(WIDTH, WIDTH))(X), "not a tuple"),
    ],
)
def test_bad_input_is_named(call, complaint):
    with pytest.raises(MoDError, match=complaint):
        call()
