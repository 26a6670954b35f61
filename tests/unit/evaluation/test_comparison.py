import csv
import io
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from generated_predictions import create_finding_predictions, create_yes_no_predictions
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from dci_lightning.evaluation.comparison import Model, compare_models
from dci_lightning.evaluation.comparison_table import format_table_files
from dci_lightning.evaluation.forest_plot import draw_forest_plot

SPECIAL_NAME = "[=x] \\input{a} $b$ 5% a_b --c | <i> ≥ é"


def compare_runs(*models, title="data"):
    return compare_models(title, models[0].runs[0].records, models)


def add_noise(predictions, seed):
    generator = np.random.default_rng(seed)
    noisy = np.clip(np.array(predictions.yes_probabilities) + generator.normal(0, 0.3, len(predictions.texts)), 0, 1)
    return predictions._replace(texts=["yes" if p > 0.5 else "no" for p in noisy], yes_probabilities=noisy.tolist())


def test_sentences_do_not_differ_from_words():
    words = create_yes_no_predictions(0)
    sentences = words._replace(texts=[f"{text}, as the image shows." for text in words.texts])
    first, second = compare_runs(Model("a", [words]), Model("b", [sentences])).models
    assert {difference.points for difference in second.differences["extracted_accuracy"].values()} == {0}
    assert second.differences["accuracy"]["overall"].points == -first.values["accuracy"]["overall"].points
    assert [*first.values["accuracy"]["overall"][1:]] == pytest.approx(words.compute_scores()["intervals"]["overall"])


def test_a_single_run_is_paired_with_every_seed():
    reference = create_yes_no_predictions(0)
    seeds = [add_noise(reference, seed) for seed in range(3)]
    first, second = compare_runs(Model("a", [reference]), Model("b", seeds)).models
    mean = np.mean([run.compute_scores()["accuracy"]["overall"] for run in seeds])
    assert second.values["accuracy"]["overall"].points == pytest.approx(mean)
    assert second.differences["accuracy"]["overall"].points == pytest.approx(
        mean - first.values["accuracy"]["overall"].points
    )


def test_finding_differences_equal_scikit_learns():
    first = create_finding_predictions(["edema"], ["A"])
    second = add_noise(first, 0)
    without_scores = second._replace(yes_probabilities=[None, *second.yes_probabilities[1:]])
    _, model, partial = compare_runs(Model("a", [first]), Model("b", [second]), Model("c", [without_scores])).models
    is_negated = np.array([record.is_negated for record in first.records])
    labels = np.array([record.answer == "yes" for record in first.records]) != is_negated
    aurocs = [roc_auc_score(labels, abs(is_negated - np.array(p.yes_probabilities)).round(15)) for p in (first, second)]
    balanced = [balanced_accuracy_score(labels, (np.array(p.texts) == "yes") != is_negated) for p in (first, second)]
    for metric, (old, new) in {"auroc": aurocs, "balanced_accuracy": balanced}.items():
        assert model.differences[metric]["finding/edema"].points == pytest.approx(100 * (new - old))
    assert "auroc" not in partial.differences


def test_finding_differences_of_equal_models_rarely_exclude_zero():
    exclusions = []
    for seed in range(60):
        base = create_finding_predictions(["edema"], ["A", "B"], patient_count=100, seed=seed)
        models = [Model("", [add_noise(base, [seed, index])]) for index in range(2)]
        differences = compare_runs(*models).models[1].differences
        exclusions += [not differences[metric]["overall"].includes_zero for metric in ("auroc", "balanced_accuracy")]
    assert np.mean(exclusions) <= 0.05


def create_comparisons(model_count):
    runs = create_yes_no_predictions(0, patient_count=6), create_finding_predictions(["edema"], ["$A$"], 40)
    return [
        compare_runs(*(Model(SPECIAL_NAME, [add_noise(run, seed)]) for seed in range(model_count)), title="=a^^M\n\\b")
        for run in runs
    ]


def test_names_stay_text_and_equal_results_give_equal_files():
    files = format_table_files(comparisons := create_comparisons(2))
    assert files["table.tex"].count(r"\begin{tabular}") == 1 and r"\input" not in files["table.tex"]
    assert "\\| \\<i\\>" in files["table.md"] and "AUROC" in files["table.md"]
    rows = [*csv.DictReader(io.StringIO(files["table.csv"]))]
    assert {row["model"] for row in rows} == {SPECIAL_NAME} and all(row["data"].startswith("'=") for row in rows)
    assert draw_forest_plot(comparisons[1:]) == draw_forest_plot(comparisons[1:])


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
@pytest.mark.parametrize("model_count", [2, 30])
def test_the_latex_compiles(model_count):
    Path("table.tex").write_text(table := format_table_files(create_comparisons(model_count))["table.tex"])
    packages = table.splitlines()[0].removeprefix("% Requires ").removesuffix(".")
    Path("paper.tex").write_text(
        rf"\documentclass{{article}}{packages}\begin{{document}}\input{{table}}\end{{document}}"
    )
    result = subprocess.run(["pdflatex", "-interaction=nonstopmode", "paper.tex"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
