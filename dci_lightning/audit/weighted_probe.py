"""The reference baseline for confounded data: inverse-propensity-weighted logistic regression on image features."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dci_lightning.audit.rows import get_label
from dci_lightning.data.answers import is_yes_or_no
from dci_lightning.data.records import Record
from dci_lightning.debiasing import Estimator
from dci_lightning.debiasing.appearance import Appearance
from dci_lightning.debiasing.probe import balance_findings, get_task_name
from dci_lightning.debiasing.strata import get_declared_strata
from dci_lightning.evaluation.baselines import subsample_records
from dci_lightning.models.base import VQAModel

COMPONENT_COUNT = 200
INVERSE_PENALTIES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)
# For one question. A rarer one gets the fallback answer, and rarer answers are never given.
MIN_ROW_COUNT, MAX_ROW_COUNT, MAX_CLASS_COUNT = 10, 10_000, 16


def predict_weighted_probe(
    model: VQAModel, train: Sequence[Record], val: Sequence[Record], test: Sequence[Record], fallback: Sequence[str]
) -> list[str]:
    """Fit one regression for each finding or question, and select their penalty by the weighted log loss on `val`.

    `fallback` answers the `test` questions that have no regression.
    """
    propensities = Estimator(train, get_declared_strata(train, val)).propensities
    weights = propensities.compute_weights(train, is_training=True) | propensities.compute_weights(val, False)
    appearance = Appearance.from_records(model, [*train, *val, *test], with_trend=True)
    images = appearance.features.numpy()
    training_images = images[appearance.get_image_indices(train).unique().numpy()]
    reduction = PCA(min(COMPONENT_COUNT, *training_images.shape), random_state=0)
    images = make_pipeline(StandardScaler(), reduction).fit(training_images).transform(images)

    def get_inputs(rows: Sequence[Record]) -> np.ndarray:
        return images[appearance.get_image_indices(rows).numpy()]

    def get_weights(rows: Sequence[Record]) -> np.ndarray:
        is_binary = all(is_yes_or_no(row.answer) for row in rows)
        return balance_findings(rows, weights).numpy() if is_binary else np.array([weights[row.id] for row in rows])

    regressions, losses, held_out = {}, np.zeros(len(INVERSE_PENALTIES)), _group_by_task(val)
    for task, rows in _group_by_task(train).items():
        labels = dict(Counter(map(_get_label, rows)).most_common(MAX_CLASS_COUNT))
        if len(rows) < MIN_ROW_COUNT or len(labels) < 2:
            continue
        sample = subsample_records([row for row in rows if _get_label(row) in labels], MAX_ROW_COUNT)
        arguments = get_inputs(sample), [*map(_get_label, sample)], get_weights(sample)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            regressions[task] = [LogisticRegression(C=value).fit(*arguments) for value in INVERSE_PENALTIES]
        classes = list(regressions[task][0].classes_)
        if rows := [row for row in held_out[task] if _get_label(row) in classes]:
            cells = np.arange(len(rows)), [classes.index(_get_label(row)) for row in rows]
            losses -= [fit.predict_log_proba(get_inputs(rows))[cells] @ get_weights(rows) for fit in regressions[task]]
    best, answers = int(losses.argmin()) if losses.any() else len(losses) // 2, {}
    for task, rows in _group_by_task([row for row in test if not row.choices]).items():
        if task in regressions:
            for row, label in zip(rows, regressions[task][best].predict(get_inputs(rows)).tolist(), strict=True):
                answers[row.id] = get_label(row, label)
    return [answers.get(record.id, answer) for record, answer in zip(test, fallback, strict=True)]


def _get_label(record: Record) -> str:
    return get_label(record, record.answer)


def _group_by_task(records: Sequence[Record]) -> dict[str, list[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[get_task_name(record)].append(record)
    return groups
