"""Fitting a scope gate to labelled states, and measuring its errors."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from lrs.core.scope import ScopeGate
from lrs.training.scope.chats import PROBLEM

UNITS, PENALTY, EPOCHS = 64, 1.0, 30


class Examples(NamedTuple):
    states: NDArray[np.float32]
    kinds: NDArray[np.str_]
    groups: NDArray[np.intp]
    """examples of one group were made from the same text"""

    @classmethod
    def of(cls, states: Tensor, kinds: Sequence[str], sources: Sequence[str]) -> Self:
        numbers = {source: number for number, source in enumerate(dict.fromkeys(sources))}
        return cls(states.float().numpy(), np.array(kinds), np.array([numbers[source] for source in sources]))


def fit_gate(examples: Examples, seed: int) -> ScopeGate:
    scaler = StandardScaler().fit(examples.states)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        network = MLPClassifier((UNITS,), alpha=PENALTY, max_iter=EPOCHS, random_state=seed)
        network.fit(scaler.transform(examples.states), examples.kinds == PROBLEM)
    weight = network.coefs_[0].T / scaler.scale_
    parts = weight, network.intercepts_[0] - weight @ scaler.mean_, network.coefs_[1][:, 0], -network.intercepts_[1][0]
    return ScopeGate(*(torch.tensor(part, dtype=torch.float32) for part in parts))


def error_rates(gate: ScopeGate, examples: Examples) -> dict[str, Any]:
    admitted, is_problem = gate.admits(torch.from_numpy(examples.states)).numpy(), examples.kinds == PROBLEM
    others = sorted(set(examples.kinds[~is_problem].tolist()))
    return {
        "held_out": {"problems": int(is_problem.sum()), "others": int((~is_problem).sum())},
        "problems_kept_out": float((~admitted[is_problem]).mean()),
        "others_let_in": float(admitted[~is_problem].mean()),
        "let_in": {kind: float(admitted[examples.kinds == kind].mean()) for kind in others},
    }
