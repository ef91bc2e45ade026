"""Multinomial logistic regression on frozen features, solved to convergence so that it is deterministic."""

from typing import NamedTuple

import torch
from torch import Tensor

L2_PENALTY = 3e-3
MAX_ITERATIONS = 50


class LinearHead(NamedTuple):
    weight: Tensor  # (C, K)
    bias: Tensor  # (K,); -inf for classes that no training pixel has

    def __call__(self, features: Tensor) -> Tensor:
        return features @ self.weight + self.bias


def fit_linear_head(features: Tensor, class_fractions: Tensor, penalty: float = L2_PENALTY) -> LinearHead:
    """`features` is (N, C). `class_fractions` is (N, K): the fraction of each cell's pixels in each class."""
    is_present = class_fractions.sum(0) > 0
    targets = class_fractions[:, is_present] / class_fractions.sum()
    mean = features.mean(0)
    std = features.std(0, correction=0).clamp(min=1e-6)
    standardised = (features - mean) / std
    # Whitening only preconditions L-BFGS: the penalty stays on the weights of the standardised features.
    eigenvalues, eigenvectors = torch.linalg.eigh(standardised.T @ standardised / len(standardised))
    whitening = eigenvectors * (eigenvalues + 20 * penalty).rsqrt()
    whitened = standardised @ whitening
    sample_weights = targets.sum(1, keepdim=True)
    weight = whitened.new_zeros(whitened.shape[1], targets.shape[1])
    bias = targets.sum(0).log()
    optimiser = torch.optim.LBFGS(
        [weight, bias], max_iter=MAX_ITERATIONS, history_size=20, line_search_fn="strong_wolfe"
    )

    def compute_loss_and_gradients() -> Tensor:
        log_probabilities = torch.addmm(bias, whitened, weight).log_softmax(1)
        logit_gradient = log_probabilities.clamp(min=-40).exp() * sample_weights - targets
        standardised_weight = whitening @ weight
        weight.grad = whitened.T @ logit_gradient + penalty * whitening.T @ standardised_weight
        bias.grad = logit_gradient.sum(0)
        return penalty / 2 * standardised_weight.square().sum() - (targets * log_probabilities).sum()

    optimiser.step(compute_loss_and_gradients)
    class_count = len(is_present)
    head = LinearHead(whitened.new_zeros(len(weight), class_count), whitened.new_full((class_count,), -torch.inf))
    head.weight[:, is_present] = whitening @ weight / std[:, None]
    head.bias[is_present] = bias - mean @ head.weight[:, is_present]
    return head
