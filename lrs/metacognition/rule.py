"""The harness's decision rule: from an attempt's signals to the chance that it is right.

A rule is stored as its anchor points and the name of its classifier, and is fitted again when it is read.
That takes milliseconds and needs no pickle.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.calibration import CalibratedClassifierCV
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import RepeatedStratifiedKFold, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from lrs.reports.calibration import calibration_error, is_usable
from lrs.reports.statistics import auroc

FOLDS, REPEATS, FEWEST_OF_A_KIND = 5, 3, 8
REPEATED_FOLDS = RepeatedStratifiedKFold(n_splits=FOLDS, n_repeats=REPEATS, random_state=0)
CLASSIFIERS = {
    "logistic": functools.partial(LogisticRegression, class_weight="balanced"),
    "linear svm": functools.partial(SVC, kernel="linear", class_weight="balanced"),
    "rbf svm": functools.partial(SVC, kernel="rbf", class_weight="balanced"),
}
CANDIDATES = [(classifier, method) for classifier in CLASSIFIERS for method in ("sigmoid", "isotonic")]
Readings = Mapping[str, float]


def _fitted(classifier: str, calibration: str, features: Any, is_right: Any) -> Any:
    pipeline = make_pipeline(StandardScaler(), CLASSIFIERS[classifier]())
    return CalibratedClassifierCV(pipeline, method=calibration, cv=3).fit(features, is_right)


@dataclass(frozen=True)
class Rule:
    signals: list[str]
    """those above chance; with none, every attempt gets the anchors' accuracy"""
    features: list[list[float]]
    is_right: list[bool]
    classifier: str = "logistic"
    calibration: str = "sigmoid"
    on_plain_answers: bool = False
    """its signals are those of an answer to the bare question, and not of a form"""

    @functools.cached_property
    def _model(self) -> Any:
        return _fitted(self.classifier, self.calibration, self.features, self.is_right)

    def __call__(self, attempts: Sequence[Readings]) -> list[float]:
        if not self.signals:
            return [float(np.mean(self.is_right))] * len(attempts)
        return self._model.predict_proba([[row[name] for name in self.signals] for row in attempts])[:, 1].tolist()


def fit_rule(attempts: Sequence[Readings], is_right: Sequence[bool], names: Sequence[str]) -> Rule:
    """The candidate with the best out-of-fold AUROC; of equals, the best calibrated."""
    labels = np.array(is_right, dtype=bool)
    is_enough = min(labels.sum(), (~labels).sum()) >= FEWEST_OF_A_KIND
    usable = [name for name in names if is_enough and is_usable(labels, [row[name] for row in attempts])]
    features = np.array([[row[name] for name in usable] for row in attempts])

    def merit(candidate: tuple[str, str]) -> tuple[float, float]:
        predicted = np.zeros(len(labels))
        for seen, held in REPEATED_FOLDS.split(features, labels):
            predicted[held] += _fitted(*candidate, features[seen], labels[seen]).predict_proba(features[held])[:, 1]
        return round(auroc(labels, predicted) or 0, 3), -calibration_error(labels, predicted / REPEATS)

    return Rule(usable, features.tolist(), labels.tolist(), *(max(CANDIDATES, key=merit) if usable else CANDIDATES[0]))


def nested_predictions(attempts: Sequence[Readings], is_right: Sequence[bool], names: Sequence[str]) -> list[float]:
    """Each anchor's chance by a rule whose signals, classifier and fit never saw it."""
    predicted = np.zeros(len(attempts))
    for seen, held in StratifiedKFold(FOLDS, shuffle=True, random_state=0).split(predicted, is_right):
        rule = fit_rule([attempts[i] for i in seen], [is_right[i] for i in seen], names)
        predicted[held] = rule([attempts[i] for i in held])
    return predicted.tolist()
