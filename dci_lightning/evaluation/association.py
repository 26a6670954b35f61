"""How much a categorical label adds to the question in predicting the answer."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from dci_lightning.data.answers import normalize_text
from dci_lightning.data.records import Record
from dci_lightning.evaluation.clusters import get_cluster_names

FOLD_COUNT = 5


def measure_answer_gain(records: Sequence[Record], labels: Sequence[str]) -> float:
    """The points of accuracy that `labels` add to a lookup of the question's most frequent answer.

    The lookup is cross-validated by patient or image. With a label, each answer's count is multiplied by
    P(label | answer), and its count with that question and label is added.
    """
    clusters = get_cluster_names(records)
    folds = {name: index % FOLD_COUNT for index, name in enumerate(sorted(set(clusters)))}
    rows = [
        (folds[cluster], normalize_text(record.question), normalize_text(record.answer), label)
        for record, label, cluster in zip(records, labels, clusters, strict=True)
    ]
    unlabeled = [(fold, question, answer, "") for fold, question, answer, _ in rows]
    return 100 * (_count_hits(rows) - _count_hits(unlabeled)) / len(rows)


def _count_hits(rows: list[tuple[int, str, str, str]]) -> int:
    hit_count = 0
    for held_out in range(FOLD_COUNT):
        by_question: dict[str, Counter[str]] = defaultdict(Counter)
        joint: Counter[tuple[str, str, str]] = Counter()
        pairs: Counter[tuple[str, str]] = Counter()
        totals: Counter[str] = Counter()
        for fold, question, answer, label in rows:
            if fold != held_out:
                by_question[question][answer] += 1
                joint[question, answer, label] += 1
                pairs[answer, label] += 1
                totals[answer] += 1
        frequent = Counter(dict(totals.most_common(10)))
        for fold, question, answer, label in rows:
            if fold == held_out:
                counts = by_question[question] or frequent
                scores = {
                    text: joint[question, text, label] + count * (pairs[text, label] + 0.5) / (totals[text] + 1)
                    for text, count in counts.items()
                }
                hit_count += max(scores, key=scores.__getitem__, default=None) == answer
    return hit_count
