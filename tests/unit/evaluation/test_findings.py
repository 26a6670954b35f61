import io
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from generated_predictions import create_finding_predictions, create_record, create_yes_no_predictions
from PIL import Image
from sklearn.metrics import average_precision_score, roc_auc_score

from dci_lightning.evaluation.labels import compute_mean_auroc
from dci_lightning.evaluation.predictions import Predictions, format_predictions, read_predictions
from dci_lightning.evaluation.result_files import write_results
from dci_lightning.evaluation.roc_curves import draw_roc_curves
from dci_lightning.evaluation.scoring import score_predictions
from dci_lightning.evaluation.terminal import describe_question_only, format_scores


def create_table(predictions):
    """Return the predictions in terms of the finding's presence."""
    return pd.DataFrame(
        {
            "finding": record.finding,
            "site": f"site/{record.metadata['site']}",
            "is_present": (record.answer == "yes") != record.is_negated,
            "score": round(1 - probability if record.is_negated else probability, 2),
            "is_correct": text == record.answer,
        }
        for record, text, probability in zip(*predictions, strict=True)
    )


def test_metrics_of_each_finding_and_site_equal_scikit_learns():
    predictions = create_finding_predictions(["Edema", "Mass"], "AB")
    scores, table = predictions.compute_scores(), create_table(predictions)
    for group, group_rows in [("overall", table), *table.groupby("site")]:
        expected = {
            finding: {
                "auroc": roc_auc_score(rows.is_present, rows.score),
                "auprc": average_precision_score(rows.is_present, rows.score),
                "prevalence": rows.is_present.mean(),
                "sensitivity": rows.is_correct[rows.is_present].mean(),
                "specificity": rows.is_correct[~rows.is_present].mean(),
            }
            for finding, rows in group_rows.groupby("finding")
        }
        for metric, values in (100 * pd.DataFrame(expected).T).items():
            assert [scores["findings"][name][group][metric] for name in values.index] == pytest.approx(list(values))
            assert scores["finding_means"][group][metric] == pytest.approx(values.mean())
    assert scores["sensitivity"]["overall"] == pytest.approx(100 * table.is_correct[table.is_present].mean())
    cells, actual = (
        100 * table.groupby(["finding", "site", "is_present"]).is_correct.mean(),
        scores["label_groups"]["site"],
    )
    worst = actual["worst_group"]
    assert (actual["balanced_accuracy"], worst["accuracy"]) == pytest.approx((cells.mean(), cells.min()))
    assert (worst["finding"], worst["group"], worst["label"] == "present") == cells.idxmin()
    assert json.loads(json.dumps(scores, allow_nan=False)) == scores


def test_a_constant_diagnosis_scores_chance_even_if_a_site_lacks_labels():
    cells = [("A", "nv")] * 20 + [("B", "nv")] * 9 + [("A", "mel")] * 2 + [("B", "mel")] * 5 + [("A", "bcc")]
    records = [create_record(i, label, finding="dx", metadata={"site": site}) for i, (site, label) in enumerate(cells)]
    predictions = Predictions(records, ["NV"] * len(records), [None] * len(records))
    scores = predictions.compute_scores()
    assert scores["label_groups"]["site"]["balanced_accuracy"] == pytest.approx(100 / 3)
    assert "auroc" not in scores["findings"]["dx"]["overall"] and draw_roc_curves(predictions) is None
    assert "site/B with dx mel, accuracy 0.0" in format_scores(scores)


def test_a_finding_with_one_label_is_omitted_from_the_means_with_a_note():
    predictions = create_finding_predictions(["Edema", "Hernia"], "AB")
    predictions.records[1::2] = [replace(r, answer="no", is_negated=False) for r in predictions.records[1::2]]
    scores = predictions.compute_scores()
    assert scores["finding_means"]["overall"]["auroc"] == scores["findings"]["Edema"]["overall"]["auroc"]
    assert scores["label_groups"]["site"]["finding_count"] == 1
    assert "Of 2 findings, AUROC and AUPRC average 1 in overall" in " ".join(format_scores(scores).split())


def test_auroc_on_a_subset_is_marked_and_the_subset_is_stated():
    predictions = create_finding_predictions(["Edema"], "A", patient_count=60)
    assert "*" not in format_scores(predictions.compute_scores())
    table = create_table(predictions)
    indices = set(table.groupby("is_present").head(2).index)
    probabilities = [p if index in indices else None for index, p in enumerate(predictions.yes_probabilities)]
    text = format_scores(predictions._replace(yes_probabilities=probabilities).compute_scores())
    # Three groups, and two areas each for the finding and its site.
    assert "4 of 60 yes/no questions" in text and text.count(")*") == 7


def test_mean_auroc_is_weighted_and_ignores_other_records():
    predictions = create_finding_predictions(["Edema", "Mass"], "AB")
    table = create_table(predictions).assign(weight=np.random.default_rng(0).random(600))
    values = [roc_auc_score(t.is_present, t.score, sample_weight=t.weight) for _, t in table.groupby("finding")]
    others = [create_record(0), create_record(1, "nv", finding="dx"), create_record(2, finding="Mass")]
    records, probabilities = predictions.records + others, [*predictions.yes_probabilities, 0.1, 0.1, None]
    assert compute_mean_auroc(records, probabilities, [*table.weight, 1, 1, 1]) == pytest.approx(100 * np.mean(values))
    expected = predictions.compute_scores()["finding_means"]["overall"]["auroc"]
    assert compute_mean_auroc(records, probabilities) == pytest.approx(expected)
    assert compute_mean_auroc(others, [0.5] * 3) is None and compute_mean_auroc([], []) is None
    assert compute_mean_auroc(predictions.records, predictions.yes_probabilities, table.is_present) is None


def test_predictions_file_reproduces_the_findings():
    records, texts, probabilities = predictions = create_finding_predictions(["Edema", "Mass"], "AB")
    outputs = [{"prediction": text, "yes_probability": p} for text, p in zip(texts, probabilities, strict=True)]
    Path("p.jsonl").write_text(format_predictions(records, outputs))
    assert read_predictions(Path("p.jsonl")).compute_scores() == predictions.compute_scores()
    assert "findings" not in score_predictions([create_record(0)], ["yes"], intervals=True)


def test_fourteen_findings_at_four_sites_fit_a_terminal():
    findings = ["Enlarged Cardiomediastinum", *(f"Finding {index}" for index in range(13))]
    predictions = create_finding_predictions(findings, ["rosendahl", "vidir_modern", "vidir_molemax", "vienna_dias"])
    lines = format_scores(predictions.compute_scores()).splitlines()
    assert max(map(len, lines)) <= 100 and sum(line.startswith(findings[0]) for line in lines) == 2


@pytest.mark.slow
def test_roc_curves_are_reproducible_and_an_outdated_image_is_archived():
    # Invalid as matplotlib's math text.
    predictions = create_finding_predictions([r"$\x$"], ["_A", r"$\y$"])
    image = Image.open(io.BytesIO(data := draw_roc_curves(predictions))).convert("RGB")
    site_colors = {(31, 119, 180), (255, 127, 14)}
    assert site_colors <= {color for _, color in image.getcolors(2**24)}
    assert not write_results(Path(), {"roc.png": data}) and not write_results(
        Path(), {"roc.png": draw_roc_curves(predictions)}
    )
    archive = write_results(Path(), {"roc.png": draw_roc_curves(create_yes_no_predictions(0))})
    assert (archive / "roc.png").read_bytes() == data and not Path("roc.png").exists()


@pytest.mark.parametrize(("detected_count", "is_beaten"), [(1, False), (36, True)])
def test_findings_are_compared_with_the_question_only_baseline_by_balanced_accuracy(detected_count, is_beaten):
    answers = ["yes"] * 40 + ["no"] * 360
    records = [replace(create_record(index, answer), finding="Mass") for index, answer in enumerate(answers)]
    # One detection raises accuracy above the baseline's. With 36, the false positives lower it.
    texts = ["yes"] * detected_count + ["no"] * (360 - detected_count) + ["yes" if is_beaten else "no"] * 40
    scores, baseline = (score_predictions(records, row, intervals=True) for row in (texts, ["no"] * 400))
    assert (scores["accuracy"]["overall"] > baseline["accuracy"]["overall"]) != is_beaten
    assert ("does not measurably beat" in describe_question_only(scores, baseline)) != is_beaten
