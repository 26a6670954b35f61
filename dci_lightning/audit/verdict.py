"""The audit's findings in plain words, each with its evidence, its interval and a next step."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from dci_lightning.audit.dependence import Dependence, Outcome
from dci_lightning.audit.evidence import MIN_IMAGE_TEST_CLUSTERS, Comparison, Evidence
from dci_lightning.evaluation.differences import Difference
from dci_lightning.utils.errors import quote_cell

# If the interval allows a larger gain from the image, in points, the test is inconclusive.
MAX_NEGLIGIBLE_GAIN = 5
BASELINE_DESCRIPTIONS = {"majority": "each question's most frequent answer", "question_only": "a question-only model"}


class Finding(NamedTuple):
    kind: str
    column: str | None
    message: str


class Verdict(NamedTuple):
    """`findings` are in order of severity. `omitted` has the reason for each test or section that did not run."""

    evidence: Evidence
    findings: list[Finding]
    omitted: dict[str, str]


def create_verdict(evidence: Evidence, omitted: Mapping[str, str], leak: Mapping[str, Any] | None = None) -> Verdict:
    """`omitted` has the caller's own omissions, and `leak` is the result of `find_leaks`."""
    findings = [
        *_describe_leak(leak or {}),
        *_describe_image_use(evidence.image_use, is_conclusive=True),
        *_describe_baseline(evidence),
        *_describe_prediction_dependence(evidence),
        *_describe_image_use(evidence.image_use, is_conclusive=False),
        *_describe_answer_dependence(evidence),
    ]
    return Verdict(evidence, findings, {**omitted, **dict(_list_omissions(evidence))})


def _list_omissions(evidence: Evidence) -> Iterator[tuple[str, str]]:
    if not evidence.image_use:
        yield "image_use", f"fewer than {MIN_IMAGE_TEST_CLUSTERS} patients or images can be compared."
    if not evidence.columns:
        yield "shortcut", "the data has no column to test. Name some with --data.group_columns."
    for column in evidence.columns:
        for name, results in ("shortcut", evidence.prediction_dependence), ("confounder", evidence.answer_dependence):
            if column not in results:
                yield f"{name}/{column}", "the column and the answers vary among too few comparable patients or images."


def _describe_leak(leak: Mapping[str, Any]) -> Iterator[Finding]:
    if leak.get("found"):
        difference = Difference(leak["lookup_gain"], leak["lookup_gain_low"], leak["lookup_gain_high"])
        yield Finding(
            "leak",
            None,
            "Test answers leak from training, so the accuracy is inflated. Copying an answer from the same image's "
            f"training questions beats the question's most frequent answer by {_format_difference(difference)}. "
            "Next: split the data by patient or image, and train again.",
        )


def _describe_image_use(comparison: Comparison | None, is_conclusive: bool) -> Iterator[Finding]:
    """Yield the finding only if its certainty is `is_conclusive`, as an inconclusive one is less serious."""
    if comparison and not comparison.is_better and is_conclusive == (comparison.difference.high <= MAX_NEGLIGIBLE_GAIN):
        step = "check that each question has the right image, then try another vision encoder or more training images"
        yield Finding(
            "ignores_image",
            None,
            f"The model {'ignores' if is_conclusive else 'may ignore'} the image. "
            f"{_format_comparison(comparison, 'shuffled images')} "
            f"Next: {step if is_conclusive else f'audit more images to narrow the interval; {step}'}.",
        )


def _describe_baseline(evidence: Evidence) -> Iterator[Finding]:
    if not (comparison := evidence.baseline).is_better:
        relation = "worse than" if comparison.difference.high < 0 else "not measurably better than"
        rates = [
            f"{name} is {rate:.1f}% ({low:.1f} to {high:.1f})" for name, (rate, (low, high)) in evidence.rates.items()
        ]
        sentences = [
            f"The model's accuracy is {relation} a trivial baseline's.",
            _format_comparison(comparison, BASELINE_DESCRIPTIONS[comparison.rival]),
            *([f"Its {' and its '.join(rates)}."] if rates else []),
            "Next: report the baseline beside the model, and if an answer is rare, judge it by sensitivity and AUROC.",
        ]
        yield Finding("trivial_baseline", None, " ".join(sentences))


def _describe_prediction_dependence(evidence: Evidence) -> Iterator[Finding]:
    results = _select_significant(evidence.prediction_dependence)
    for column, result in sorted(results, key=lambda item: item[1].outcome.kind == "correct"):
        details = f"Given the question and the true answer, {_format_dependence(column, result, 'its answer')}"
        if result.outcome.kind == "correct":
            step = f"report accuracy for each value of {column}, and inspect the errors of the worst"
            yield Finding("accuracy_gap", column, f"The model's accuracy depends on {column}. {details} Next: {step}.")
        else:
            step = f"unless {column} reflects the disease itself, {_suggest_adjustment(column)}"
            message = (
                f"The model uses {column}, or something that varies with it, as a shortcut. {details} Next: {step}."
            )
            yield Finding("shortcut", column, message)


def _describe_answer_dependence(evidence: Evidence) -> Iterator[Finding]:
    source = "training" if evidence.has_training else "audited"
    for column, result in _select_significant(evidence.answer_dependence):
        yield Finding(
            "confounder",
            column,
            f"The column {column} predicts the answer in the {source} data, "
            f"so a model could rely on it. Given the question, {_format_dependence(column, result, 'the true answer')} "
            f"Next: report results for each value of {column}. If it is not a cause of the disease, "
            f"{_suggest_adjustment(column)}.",
        )


def _select_significant(results: Mapping[str, Dependence]) -> list[tuple[str, Dependence]]:
    """Order by the end of the interval that is nearer to zero, so that a large and certain effect is first."""
    significant = [(column, result) for column, result in results.items() if result.is_significant]
    return sorted(significant, key=lambda item: -min(abs(item[1].difference.low), abs(item[1].difference.high)))


def _suggest_adjustment(column: str) -> str:
    return f"train with it in --data.confounder_columns, and test on data where {column} does not predict the answer"


def _format_difference(difference: Difference) -> str:
    return "{:+z.1f} points (95% interval {:+z.1f} to {:+z.1f})".format(*difference)


def _format_comparison(comparison: Comparison, rival: str) -> str:
    return (
        f"On {comparison.questions:,} questions it scores {comparison.accuracy:.1f}%, against "
        f"{comparison.rival_accuracy:.1f}% with {rival}: {_format_difference(comparison.difference)}."
    )


def _format_dependence(column: str, result: Dependence, subject: str) -> str:
    return (
        f"{subject} {_format_outcome(result.outcome, result.value)} in {result.rate:.1f}% of cases where {column} is "
        f"{quote_cell(result.value)}, and in {result.other_rate:.1f}% elsewhere: "
        f"{_format_difference(result.difference)}."
    )


def _format_outcome(outcome: Outcome, value: str) -> str:
    if outcome.kind == "correct":
        return "is correct"
    if outcome.kind == "favored_answer":
        return f"is the one that {quote_cell(value)} favors for that question"
    scope = f"to {quote_cell(outcome.task)} " if outcome.task else ""
    return f"{scope}is {quote_cell(outcome.answer) if outcome.answer else 'empty or ambiguous'}"
