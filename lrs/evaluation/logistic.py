"""The logistic fit behind every calibrated chance that a bundle stores."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import logit
from sklearn.linear_model import LogisticRegression


def fit_logistic(features: Any, labels: Sequence[bool]) -> list[float]:
    """The weights, then the bias. With one kind of label, only its smoothed rate."""
    if len(set(labels)) < 2:
        return [0.0] * np.shape(features)[1] + [float(logit((sum(labels) + 1) / (len(labels) + 2)))]
    fitted = LogisticRegression().fit(features, labels)
    return [*fitted.coef_[0].tolist(), *fitted.intercept_.tolist()]
