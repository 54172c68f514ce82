"""Closed-form fits of a bypass and a router. `z` is a unit's normalised input, [tokens, width]."""

from typing import NamedTuple

import torch
from torch import Tensor

from hf_mod.model.routers import Affine, Bypass, Predictor

NO_OP_RIDGE = 0.2  # as every ridge here, a share of the covariance's diagonal
METRIC_FLOOR = 0.05
DAMAGE_FLOOR = 0.02  # of the mean damage
ROUTER_ROUNDS = 2
LARGEST_SURPRISE = 8.0  # a token counts as at most this many times its predicted damage
LARGEST_UPDATE = 4.0  # in any fit, as a multiple of the median norm


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    """`aᵀ b` over the tokens."""
    return sum(
        (x.t() @ y for x, y in zip(a.split(4096), b.split(4096), strict=True)),
        a.new_zeros(()),
    )


def _solvable(matrix: Tensor) -> Tensor:
    """Apple's MPS, among others, lacks decompositions that the CPU and CUDA have."""
    return matrix if matrix.is_cuda else matrix.cpu()


class Moments(NamedTuple):
    """All that a weighted regression of targets on `z` needs to know of some tokens."""

    weight: Tensor  # of all of them together
    mean: Tensor
    target_mean: Tensor
    covariance: Tensor
    cross_covariance: Tensor  # [width, outputs]

    def pooled(self, other: "Moments") -> "Moments":
        """Those of both sets of tokens, which so need not be in memory at once."""
        weight = self.weight + other.weight
        share = other.weight / weight
        gap, target_gap = other.mean - self.mean, other.target_mean - self.target_mean
        between = share * (1 - share) * gap
        return Moments(
            weight,
            self.mean + share * gap,
            self.target_mean + share * target_gap,
            self.covariance.lerp(other.covariance, share).addr_(between, gap),
            self.cross_covariance.lerp(other.cross_covariance, share).addr_(between, target_gap),
        )

    def solve(self, ridge: float) -> Tensor:
        """The matrix, [width, outputs], from the centred `z` to the centred targets."""
        variances = self.covariance.diagonal()
        regularised = self.covariance + torch.diag(ridge * variances + 1e-6 * variances.mean() + 1e-12)
        return torch.linalg.solve(_solvable(regularised), _solvable(self.cross_covariance)).to(self.mean.device)


class Regression:
    """Weighted ridge regressions, with a bias, from one `z`."""

    def __init__(self, z: Tensor, weights: Tensor | None = None) -> None:
        weights = z.new_ones(len(z)) if weights is None else weights.to(z)
        self.weight = weights.sum()
        self.weights = weights / self.weight
        self.mean = self.weights @ z
        self.centred = z - self.mean
        self.weighted = self.centred * self.weights[:, None]
        self.covariance = _matmul(self.weighted, self.centred)

    def moments(self, targets: Tensor) -> Moments:
        mean = self.weights @ targets
        return Moments(self.weight, self.mean, mean, self.covariance, _matmul(self.weighted, targets - mean))


def sensitivity(gradients: Tensor) -> Tensor:
    """A factor `L` of the metric `E[g gᵀ]`: `‖e L‖` is large for the errors `e` that move the model's output."""
    gradients = gradients / gradients.square().mean().sqrt().clamp(min=1e-30)
    metric = _matmul(gradients, gradients) / len(gradients)
    metric.diagonal().add_(METRIC_FLOOR)
    return torch.linalg.cholesky(_solvable(metric)).to(metric.device)


def _squared_size(errors: Tensor, factor: Tensor) -> Tensor:
    """[tokens]: `‖e L‖²`."""
    return (errors @ factor).square().sum(1)


def clipped(updates: Tensor) -> Tensor:
    """An attention sink's activations are a hundred times the usual size. One such token would outweigh all others."""
    norms = updates.norm(dim=1, keepdim=True)
    return updates * (LARGEST_UPDATE * norms.median() / norms.clamp(min=1e-30)).clamp(max=1)


def log_excess(errors: Tensor, factor: Tensor) -> Tensor:
    """How much clipping hides of a unit's damage. No router is sure to spot a rare sink, so all tokens bear it."""
    whole, kept = (_squared_size(each, factor).sum() + 1e-30 for each in (errors, clipped(errors)))
    return (whole / kept).log()


def token_damage(gradients: Tensor, factor: Tensor, errors: Tensor) -> Tensor:
    """[tokens]: the damage of each token's error, as `‖e L‖²` times a weight for how much that token matters.

    `(e · g)²` is one noisy draw of the damage. This product of two squared norms has the same mean and little noise.
    """
    size = gradients.square().mean().sqrt().clamp(min=1e-30)
    gradients = gradients / size
    whitening = torch.linalg.inv(_solvable(factor)).T.to(factor.device)
    damage = _squared_size(gradients, whitening) * _squared_size(errors, factor)
    mean = torch.linalg.vecdot(errors, gradients).square().mean()
    return damage * (size**2 * mean / damage.mean().clamp(min=1e-30))


def _assign(layer: Affine, weight: Tensor, bias: Tensor) -> None:
    layer.weight.copy_(weight)
    layer.bias.copy_(bias)


def fit_bypass(bypass: Bypass, moments: Moments, factor: Tensor, ridge: float) -> None:
    """Regress the updates on `z`, and spend the bypass's rank where the output is sensitive."""
    seen = moments.solve(ridge) @ factor
    variances, directions = torch.linalg.eigh(_solvable(seen.T @ moments.covariance @ seen))
    rank = len(bypass.down.weight)
    scale = variances[-rank:].clamp(min=1e-8 * float(variances[-1]) + 1e-20).sqrt()  # `down` gets unit variance
    down = seen @ (directions[:, -rank:] / scale).to(seen.device)
    up = torch.linalg.solve_triangular(_solvable(factor).T, directions[:, -rank:] * scale, upper=True)
    _assign(bypass.down, down.T, -moments.mean @ down)
    _assign(bypass.up, up, moments.target_mean)


def predict_damage(regression: Regression, damage: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
    """The matrix, [width, 1], that predicts the log of the damage from the centred `z`, and each token's prediction."""
    mean_damage = damage.mean() + 1e-30
    damage = damage / mean_damage + 1e-6
    targets = torch.log(damage + DAMAGE_FLOOR)
    # Least squares on the log predicts the typical damage. Rounds of gamma regression turn that into the mean.
    for _ in range(1 + ROUTER_ROUNDS):
        matrix = regression.moments(targets[:, None]).solve(ridge)
        predicted = (regression.centred @ matrix)[:, 0]
        level = (damage * torch.exp(-predicted)).mean().log()
        targets = predicted + (damage * torch.exp(-predicted - level)).clamp(max=LARGEST_SURPRISE)
    return matrix, predicted + level + mean_damage.log()


def unshrunk(predicted: Tensor, damage: Tensor) -> Tensor:
    """The predicted log damage of some tokens, with the slope and the level that their measured `damage` has.

    A ridge pulls predictions towards the mean of the whole mixture. That leaves a unit's ranking alone, but misleads a
    comparison between units.
    """
    centred, measured = predicted - predicted.mean(), damage + 1e-6 * damage.mean() + 1e-30
    slope = (centred * (measured / measured.mean()).log()).mean() / centred.square().mean().clamp(min=1e-8)
    centred = centred * slope.clamp(min=0)
    return centred + (measured * torch.exp(-centred)).mean().log()


def fit_router(
    router: Affine, regression: Regression, damage: Tensor, ridge: float, centre: float, size: float
) -> Tensor:
    """Teach the router to rank tokens by the damage of skipping them, with scores of about `centre` ± `size`.

    Returns the log of the damage that it predicts for each token.
    """
    matrix, log_damage = predict_damage(regression, damage, ridge)
    if (spread := log_damage.std()) > 1e-4:
        matrix = matrix * size / spread
        _assign(router, matrix.T, centre - regression.mean @ matrix)
    else:  # the unit does nothing, and its random router will do
        _assign(router, router.weight * size, torch.tensor(centre))
    return log_damage


def fit_no_ops(router: Affine, regression: Regression, log_damage: Tensor, logits: Tensor) -> Tensor:
    """Set the no-op experts' logits so that they displace the picks that matter least. `logits`: [tokens, picks].

    A pick's part of its token's damage goes with the square of its weight. So twice its lead over this no-op logit is
    the log of that part, which is returned for all picks.
    """
    wanted = ((2 * logits).logsumexp(1) - log_damage) / 2
    moments = regression.moments(wanted[:, None])
    matrix, mean = moments.solve(NO_OP_RIDGE), moments.target_mean
    level = logits.mean()  # keeps the scores around 0
    _assign(router, matrix.T, level - regression.mean @ matrix)
    return 2 * (logits - regression.centred @ matrix - mean)


def copy_router(predictor: Predictor, router: Affine) -> None:
    """Start the predictor as an exact copy of the router: silu(s) - silu(-s) = s."""
    signs = router.weight.new_tensor([1.0, -1.0])
    predictor.hidden.weight[:2] = signs[:, None] * router.weight
    predictor.hidden.bias[:2] = signs * router.bias
    predictor.output.weight.zero_()[0, :2] = signs
    predictor.output.bias.zero_()
