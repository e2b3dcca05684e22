"""Statistics that are learned from earlier cases and applied to later ones.

A statistic fixed before a case is seen ranks that case's target uniformly, however it was chosen.
So the models can be refitted between stages, and all the ranks still pool into one exact test.
"""

import numpy as np
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import RidgeCV

from keras_cycle.diagnostics.statistics.deviations import Deviations, divide_no_nan
from keras_cycle.diagnostics.statistics.features import CaseEmbedding, Features, PrincipalComponents
from keras_cycle.diagnostics.statistics.fixed import Statistic, StatisticValues

_MIN_TRAINING_CASES = 8
_MAX_TRAINING_CASES = 2000
_STORED_MEMBERS = 9  # Of each training case.
_CLASSIFIER_MEMBERS = 4
_TESTED_COMPONENTS = 3


def _describe_model(
    model_name: str, family: str, diagnosis: str, is_nonspecific: bool = True
) -> Statistic:
    name = f"score by a {model_name}"
    return Statistic(name, family, diagnosis, diagnosis, is_nonspecific, model_name)


WHITENED_DISTANCE = Statistic(
    "whitened distance from the centre",
    "correlation",
    "the draws are too narrow along some patterns",
    "the draws are too wide along some patterns",
    is_nonspecific=True,
)
LEADING_FRACTION = Statistic.for_correlation("share of error in the leading patterns", "values")
BIAS_MAP = _describe_model("learned map of bias", "bias", "the draws are biased in places")
SPREAD_MAP = _describe_model("learned map of spread", "spread", "the spread is wrong in places")
PREDICTED_ERROR = _describe_model(
    "regression of error on the measurement",
    "measurement",
    "the draws miss information that is in the measurement",
    is_nonspecific=False,
)
PREDICTED_SHAPE = _describe_model(
    "regression of spread and shape on the measurement",
    "measurement",
    "the draws' spread or shape is wrong in a way that depends on the measurement",
)
CLASSIFIER = _describe_model("classifier", "classifier", "truth and draws can be told apart")


class LearnedStatistics:
    """Models that `fit` trains on the stored cases, and that score cases not yet stored."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._training_batches: list[Features] = []
        self._case_count = 0
        self._map_sums: np.ndarray | float = 0.0
        self._map_squares: np.ndarray | float = 0.0
        self._components: PrincipalComponents | None = None

    def store_batch(self, deviations: Deviations, features: Features) -> None:
        """Adds a batch to the training set of the next `fit`."""
        if self._case_count >= _MAX_TRAINING_CASES:
            return
        self._case_count += len(features.errors)
        self._training_batches.append(features.take_members(_STORED_MEMBERS))
        magnitudes = np.abs(deviations.standardized)
        errors = np.stack([deviations.standardized[:, 0], magnitudes[:, 0] - magnitudes.mean(1)])
        self._map_sums += errors.sum(1)
        self._map_squares += np.square(errors).sum(1)

    def fit(self) -> None:
        """Fits every model to the stored cases, if there are enough."""
        if self._case_count < _MIN_TRAINING_CASES:
            return
        features = Features.concatenate(self._training_batches)
        if self._components is None:  # Fitted once, so that each keeps its meaning and its sign.
            rows = features.errors.reshape(-1, features.errors.shape[-1])
            self._components = PrincipalComponents(rows)
        self._embed_cases = CaseEmbedding(features)
        leading, regressors = self._embed_cases(features)
        whitened = _whiten(features, self._components)

        # Squaring the z-scores favours the few values at which a local fault shows.
        z_scores = divide_no_nan(self._map_sums, np.sqrt(self._map_squares))
        self._bias_map, self._spread_map = z_scores * np.abs(z_scores)
        self._error_model = _Regression(regressors, _stack_signed_errors(features, whitened)[:, 0])
        self._shape_model = _Regression(regressors, features.summaries[:, 0, 1:])

        inputs = _stack_classifier_inputs(features, whitened, leading)[:, :_CLASSIFIER_MEMBERS]
        is_target = np.tile(np.arange(inputs.shape[1]) == 0, len(inputs))
        self._classifier = ExtraTreesClassifier(
            n_estimators=16,
            min_samples_leaf=12,
            max_features=0.4,
            random_state=self._rng.integers(2**31),
        ).fit(inputs.reshape(-1, inputs.shape[-1]), is_target)

    def compute_values(self, deviations: Deviations, features: Features) -> StatisticValues:
        """Yields each statistic with values `(cases, members)`; none before the first fit."""
        if self._components is None:
            return
        leading, regressors = self._embed_cases(features)
        whitened = _whiten(features, self._components)
        signed_errors = _stack_signed_errors(features, whitened)
        yield PREDICTED_ERROR, self._error_model.score_members(regressors, signed_errors)
        yield (
            PREDICTED_SHAPE,
            self._shape_model.score_members(regressors, features.summaries[..., 1:]),
        )

        inputs = _stack_classifier_inputs(features, whitened, leading)
        probabilities = self._classifier.predict_proba(inputs.reshape(-1, inputs.shape[-1]))[:, 1]
        yield CLASSIFIER, probabilities.reshape(inputs.shape[:2])

        if features.errors.shape[-1] == 1:
            return
        yield BIAS_MAP, deviations.standardized @ self._bias_map
        yield SPREAD_MAP, np.abs(deviations.standardized) @ self._spread_map
        yield WHITENED_DISTANCE, np.sqrt(np.vecdot(whitened, whitened))
        component_count = whitened.shape[-1]
        coefficients = (whitened * self._components.stds)[..., : max(1, component_count // 4)]
        energy = np.vecdot(features.errors, features.errors)
        yield LEADING_FRACTION, divide_no_nan(np.vecdot(coefficients, coefficients), energy)
        for index in range(min(_TESTED_COMPONENTS, component_count)):
            name, diagnosis = f"amount of leading pattern {index + 1}", "the draws are biased"
            yield Statistic(name, "bias", diagnosis, diagnosis), whitened[..., index]


class _Regression:
    """A ridge regression that predicts how a case's target differs from its draws."""

    def __init__(self, regressors: np.ndarray, responses: np.ndarray) -> None:
        responses = responses.astype(np.float64)
        ridge = RidgeCV(np.logspace(0, 4, 5), alpha_per_target=True).fit(regressors, responses)
        # Most responses are unpredictable, and would add only noise: weight each by its R².
        variances = responses.var(0)
        r_squared = np.maximum(divide_no_nan(variances + ridge.best_score_, variances), 1e-4)
        self._weights = ridge.coef_.reshape(responses.shape[1], -1).T * r_squared
        self._mean = regressors.mean(0)

    def score_members(self, regressors: np.ndarray, responses: np.ndarray) -> np.ndarray:
        """Returns the inner product of each member's responses with its case's prediction."""
        predictions = ((regressors - self._mean) @ self._weights).astype(np.float32)
        return np.vecdot(responses, predictions[:, None])


def _whiten(features: Features, components: PrincipalComponents) -> np.ndarray:
    return divide_no_nan(components.project(features.errors), components.stds)


def _stack_signed_errors(features: Features, whitened: np.ndarray) -> np.ndarray:
    """Returns the total, then each component, clipped so that no outlier dominates a fit."""
    return np.concatenate([features.summaries[..., :1], whitened.clip(-5, 5)], -1)


def _stack_classifier_inputs(
    features: Features, whitened: np.ndarray, leading: np.ndarray
) -> np.ndarray:
    """Returns the features of each (measurement, member) pair, `(cases, members, features)`."""
    shared = np.broadcast_to(leading[:, None], (*whitened.shape[:2], leading.shape[1]))
    return np.concatenate([features.summaries, whitened[..., :6], shared], -1, dtype=np.float32)
