import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import roc_auc_score

from lrs.reports.ranking import Ranked, ranking
from lrs.reports.statistics import accuracy_interval, auroc, paired, pass_at_k, sign_flip_p

RUNS = 1500


def simulate(chance, problems, samples, gain):
    """Problems differ in difficulty, so both arms and all samples of a problem go together."""
    ease = chance.beta(0.5, 0.5, (problems, 1)) * 0.8
    return chance.random((problems, samples)) < ease, chance.random((problems, samples)) < ease + gain


@pytest.mark.parametrize(("problems", "samples"), [(30, 1), (500, 1), (60, 4)])
def test_false_positives_stay_under_five_percent(problems, samples):
    chance = np.random.default_rng(0)
    rate = np.mean([paired(*simulate(chance, problems, samples, 0)).p < 0.05 for _ in range(RUNS)])
    assert 0.005 < rate <= 0.055


@pytest.mark.parametrize(("problems", "samples"), [(30, 1), (500, 1), (60, 4)])
def test_intervals_cover_the_truth_95_times_in_100(problems, samples):
    chance = np.random.default_rng(1)
    runs = [simulate(chance, problems, samples, 0.08) for _ in range(RUNS)]
    gains = np.mean([low <= 0.08 <= high for low, high in (paired(*run).ci95 for run in runs)])
    accuracies = np.mean([low <= 0.4 <= high for low, high in (accuracy_interval(run[0]) for run in runs)])
    assert 0.935 <= gains <= 0.98 and 0.935 <= accuracies <= (0.975 if samples == 1 else 1)


def test_a_signal_that_knows_only_a_problems_difficulty_is_at_chance_within_it():
    chance, covered = np.random.default_rng(2), []
    for _ in range(100):
        ease = chance.random((60, 1))
        right = chance.random((60, 4)) < ease
        columns = np.stack([right, 0.99 * ease + 0.01 * chance.random(right.shape), right, 1.0 - right], axis=-1)
        found = ranking([[Ranked(*answer) for answer in problem] for problem in columns])
        assert found["lead_over_confidence"] == pytest.approx(found["reward_within_problem"] - 1)
        assert found["calibration_error"] < 0.15
        assert found["reward"] > 0.7
        assert (found["confidence_within_problem"], found["shortness_within_problem"]) == (1, 0)
        low, high = found["reward_within_problem_ci95"]
        covered.append(low <= 0.5 <= high)
    assert 0.9 <= np.mean(covered) < 1


@given(st.integers(0, 80), st.integers(1, 80))
def test_one_sample_gives_mcnemars_exact_test(fixed, broken):
    result = paired([0] * fixed + [1] * (broken + 3), [1] * fixed + [0] * broken + [1] * 3)
    assert (result.fixed, result.broken) == (fixed, broken)
    assert result.p == pytest.approx(stats.binomtest(fixed, fixed + broken).pvalue)


@given(st.lists(st.integers(-4, 4), min_size=1, max_size=8))
def test_sign_flip_equals_full_enumeration(differences):
    sums = [np.dot(signs, differences) for signs in itertools.product((-1, 1), repeat=len(differences))]
    assert sign_flip_p(np.array(differences)) == pytest.approx(np.mean(np.abs(sums) >= abs(sum(differences))))


@given(st.lists(st.booleans(), min_size=3, max_size=7), st.integers(1, 3))
def test_pass_at_k_is_the_mean_over_all_subsets(outcomes, k):
    assert pass_at_k([outcomes], k) == pytest.approx(np.mean([any(c) for c in itertools.combinations(outcomes, k)]))


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 5)), min_size=1))
def test_auroc_matches_scikit_learn(pairs):
    labels, scores = zip(*pairs, strict=True)
    assert auroc(labels, scores) == (pytest.approx(roc_auc_score(labels, scores)) if len(set(labels)) == 2 else None)
