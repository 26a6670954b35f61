"""The README.md of an exported model."""

from typing import Any

from dci_lightning.checkpoints.published_scores import MAX_VALUE_COUNT, Score, ScoreRow
from dci_lightning.evaluation.report import Report, Section, Table, format_estimate
from dci_lightning.settings import GenerativeSettings, Settings

FRONT_MATTER = """---
library_name: dci-lightning
pipeline_tag: visual-question-answering
tags: [medical, causal-inference]
---

"""
USAGE = """
## Usage

```python
import dci_lightning

model = dci_lightning.load("DIRECTORY_OR_HUB_NAME")
print(model.ask("scan.png", "Is there an effusion?"))
```
"""
INTRODUCTION = "A medical visual question answering model, trained with dci-lightning. For research, not diagnosis."
SELECTION_NOTE = "The model selects among its training answers, or among a question's own options."
GENERATION_NOTE = "The model generates its answers, and can produce any text, including one that it was trained on."
LIMITATIONS = (
    "Its confidence is calibrated only for data like its validation split, if it had one.",
    "The licenses of the training data and of the pretrained encoders may restrict its use.",
    "Apart from the trained weights and the list of answers, the files hold nothing from fewer than five patients. "
    "They have no image hashes, so overlap between the training data and a test set cannot be checked.",
)
METRIC_HEADERS = {"accuracy": "accuracy", "sensitivity": "sensitivity", "specificity": "specificity", "auroc": "AUROC"}
GLOSSARY = {"weighted probe": "A linear model of the encoder's image features, weighted to balance any confounder."}
SCORE_NOTE = (
    "Percent, with 95% intervals. A figure is omitted if it describes fewer than five patients, alone or subtracted "
    f"from others. At most the {MAX_VALUE_COUNT} most frequent values of a column are listed."
)


def _describe_encoder(encoders: dict[str, Any], modality: str) -> str:
    names = " and ".join(filter(None, [encoders[modality], encoders.get(f"second_{modality}")]))
    state = "frozen" if encoders[f"freeze_{modality}"] else "trained"
    if layer_count := encoders.get(f"trainable_{modality}_layers"):
        state = f"last {layer_count} layer(s) trained"
    return f"{names}, {state}" + ("" if encoders["pretrained"] else ", from random weights")


def _describe_architecture(config: dict[str, Any], generative: GenerativeSettings) -> dict[str, str]:
    encoders, network = config["settings"]["encoders"], config["settings"]["network"]
    if class_path := config["settings"].get("class_path"):
        return {"model class": class_path}
    if generative.model:
        rows = {"base model": f"{generative.model}, revision {config['revision']}"}
        if generative.zero_shot:
            return rows
        rows["adapter"] = f"LoRA of rank {generative.rank}"
    else:
        rows = {f"{modality} encoder": _describe_encoder(encoders, modality) for modality in ("vision", "text")}
    components = {"backdoor adjustment": network["backdoor"], "instrument": network["instrument"]}
    return rows | {name: "yes" if is_enabled else "no" for name, is_enabled in components.items()}


def create_model_card(config: dict[str, Any], epoch: int, results: list[dict[str, Any]], agreement: str) -> str:
    """`results` are those of `read_public_results`, and `agreement` is `describe_agreement`'s or empty."""
    generative = Settings.from_dict(config["settings"]).generative
    training = {
        "data": ", then ".join(stage["data"] for stage in config["provenance"]["stages"]),
        **_describe_architecture(config, generative),
        **_describe_confounders(config["settings"], results),
        "answers": f"{len(config['answers']):,}",
        "epoch": epoch + 1,
        "seed": config["provenance"]["seed"],
    }
    settings = Table("", [{"setting": name, "value": str(value)} for name, value in training.items()])
    sections = [_describe_results(metrics) for metrics in results]
    sections = sections or [Section("Results", ["This export has no results."])]
    notes = [f"The results are the checkpoint's, before rare entries were removed. {agreement}"] if results else []
    limitations = [GENERATION_NOTE if generative.model else SELECTION_NOTE, *LIMITATIONS, *notes]
    sections = [Section("Training", tables=[settings]), *sections, Section("Limitations", limitations)]
    report = Report("Dual Causal Inference model", [INTRODUCTION], sections, GLOSSARY)
    return FRONT_MATTER + report.render_markdown() + USAGE


def _describe_confounders(settings: dict[str, Any], results: list[dict[str, Any]]) -> dict[str, str]:
    if not results or (columns := results[0]["confounder_columns"]) is None:
        return {}
    network = Settings.from_dict(settings).network
    rows = {"declared confounders": ", ".join(columns) or "none"}
    if network.discover_strata and not columns:
        rows["discovered confounders"] = "any strata that were found in the images' appearance"
    return rows | {"estimator": network.effective_estimator} if columns or network.discover_strata else rows


def _create_score_table(header: str, rows: dict[str, ScoreRow]) -> Table:
    return Table(
        "",
        [
            {header: name, "count": f"{row.question_count:,}" if row.question_count else ""}
            | {title: _format_score(row.scores.get(metric)) for metric, title in METRIC_HEADERS.items()}
            for name, row in rows.items()
        ],
    )


def _format_score(score: Score | None) -> str:
    if score is None:
        return ""
    return format_estimate(*score) if score.interval else f"{score.value:.1f}"


def _describe_results(metrics: dict[str, Any]) -> Section:
    baselines = {name.replace("_only", "-only").replace("_", " "): row for name, row in metrics["baselines"].items()}
    tables = {**metrics["tables"], "reference baseline": baselines}
    accuracy = tables["questions"]["overall"].scores["accuracy"].value
    notes = []
    rivals = [name for name, row in baselines.items() if round(row.scores["accuracy"].value - accuracy, 6) >= 0]
    if rivals:
        notes.append(f"The model does not beat these baselines in accuracy: {', '.join(rivals)}.")
    if overlap := metrics.get("overlap"):
        if overlap["questions"]:
            notes.append("Some of the images or patients occur in training.")
        if overlap["not_checked"]:
            notes.append("Overlap with the training data was not fully checked.")
    if metrics.get("refit_unfinished"):
        notes.append("The run's refit was unfinished.")
    return Section(
        f"Results on {metrics['data']}: {metrics['split']}",
        [*notes, f"{SCORE_NOTE} Hardware: {metrics['hardware']}."],
        [_create_score_table(header, rows) for header, rows in tables.items()],
    )
