"""The closed-form fits."""

from functools import reduce

import pytest
import torch

from hf_mod.calibration.fitting import Moments, Regression, unshrunk


def test_pooled_moments_are_those_of_all_the_tokens():
    torch.manual_seed(0)
    drift = torch.linspace(0, 5, 90)[:, None]
    z, targets, weights = torch.randn(90, 6) + drift, torch.randn(90, 4) - drift, torch.rand(90)
    parts = zip(*(each.split([50, 39, 1]) for each in (z, targets, weights)), strict=True)
    pooled = reduce(Moments.pooled, (Regression(x, weight).moments(y) for x, y, weight in parts))
    torch.testing.assert_close(pooled, Regression(z, weights).moments(targets))


def test_shrunken_predictions_regain_the_measured_slope_and_level():
    log_damage = torch.linspace(-9, -3, 100)
    torch.testing.assert_close(unshrunk(0.4 * log_damage + 2, log_damage.exp()), log_damage, atol=0.01, rtol=0)


@pytest.mark.parametrize(("predicted", "damage"), [([1.0], [2.0]), ([1.0, 1.0], [1.0, 3.0]), ([0.0, 1.0], [0.0, 0.0])])
def test_without_a_slope_they_have_the_mean_damage(predicted, damage):
    damage = torch.tensor(damage)
    torch.testing.assert_close(unshrunk(torch.tensor(predicted), damage).exp(), damage.mean().expand_as(damage))
