"""Fitting a scope gate to labelled states, and measuring its errors."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from lrs.core.scope import ScopeGate
from lrs.training.scope.chats import PROBLEM

PENALTY = 1 / 0.03


class Examples(NamedTuple):
    states: Tensor
    kinds: NDArray[np.str_]


def fit_gate(examples: Examples) -> ScopeGate:
    states = examples.states.double().numpy()
    scaler = StandardScaler().fit(states)
    fitted = LogisticRegression(alpha=PENALTY, max_iter=1000).fit(scaler.transform(states), examples.kinds == PROBLEM)
    weight = fitted.coef_[0] / scaler.scale_
    return ScopeGate(torch.tensor(weight).float(), torch.tensor(weight @ scaler.mean_ - fitted.intercept_[0]).float())


def error_rates(gate: ScopeGate, examples: Examples) -> dict[str, Any]:
    admitted, is_problem = gate.admits(examples.states).numpy(), examples.kinds == PROBLEM
    others = sorted(set(examples.kinds[~is_problem].tolist()))
    return {
        "held_out": {"problems": int(is_problem.sum()), "others": int((~is_problem).sum())},
        "problems_kept_out": float((~admitted[is_problem]).mean()),
        "others_let_in": float(admitted[~is_problem].mean()),
        "let_in": {kind: float(admitted[examples.kinds == kind].mean()) for kind in others},
    }
