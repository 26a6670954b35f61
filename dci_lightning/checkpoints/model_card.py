"""The README.md of an exported model."""

from typing import Any

from dci_lightning.evaluation.report import Report, Section, Table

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
LIMITATIONS = (
    "The model selects among its training answers, or among a question's own options. Its confidence is "
    "calibrated only for data like its validation split.",
    "The licenses of the training data and of the pretrained encoders may restrict its use.",
    "Apart from the trained weights and the list of answers, the files hold nothing from fewer than five patients. "
    "They have no image hashes, so overlap between the training data and a test set cannot be checked.",
)


def _describe_encoder(encoders: dict[str, Any], modality: str) -> str:
    names = " and ".join(filter(None, [encoders[modality], encoders.get(f"second_{modality}")]))
    state = "frozen" if encoders[f"freeze_{modality}"] else "trained"
    if layer_count := encoders.get(f"trainable_{modality}_layers"):
        state = f"last {layer_count} layer(s) trained"
    return f"{names}, {state}" + ("" if encoders["pretrained"] else ", from random weights")


def create_model_card(config: dict[str, Any], epoch: int, results: list[dict[str, Any]], agreement: str) -> str:
    """`results` are those of `read_public_results`, and `agreement` is `describe_agreement`'s or empty."""
    encoders, network = config["settings"]["encoders"], config["settings"]["network"]
    architecture = {
        **{f"{modality} encoder": _describe_encoder(encoders, modality) for modality in ("vision", "text")},
        "backdoor adjustment": "yes" if network["backdoor"] else "no",
        "instrument": "yes" if network["instrument"] else "no",
    }
    training = {
        "data": ", then ".join(stage["data"] for stage in config["provenance"]["stages"]),
        **({"model class": class_path} if (class_path := config["settings"].get("class_path")) else architecture),
        "answers": f"{len(config['answers']):,}",
        "epoch": epoch + 1,
        "seed": config["provenance"]["seed"],
    }
    settings = Table("", [{"setting": name, "value": str(value)} for name, value in training.items()])
    sections = [_describe_results(metrics) for metrics in results]
    sections = sections or [Section("Results", ["This export has no results."])]
    notes = [f"The results are the checkpoint's, before rare entries were removed. {agreement}"] if results else []
    sections = [Section("Training", tables=[settings]), *sections, Section("Limitations", [*LIMITATIONS, *notes])]
    return FRONT_MATTER + Report("Dual Causal Inference model", [INTRODUCTION], sections).render_markdown() + USAGE


def _describe_results(metrics: dict[str, Any]) -> Section:
    rows = [
        {
            "questions": group,
            "count": f"{metrics['questions'][group]:,}",
            "accuracy %": f"{metrics['accuracy'][group]:.1f}",
            "interval": "{:.1f} to {:.1f}".format(*bounds)
            if (bounds := metrics.get("intervals", {}).get(group))
            else "",
        }
        for group in metrics["accuracy"]
    ]
    notes = [f"Hardware: {metrics['hardware']}."]
    if overlap := metrics.get("overlap"):
        if overlap["questions"]:
            notes.append("Some of the images or patients occur in training.")
        if overlap["not_checked"]:
            notes.append("Overlap with the training data was not fully checked.")
    return Section(f"Results on {metrics['data']}: {metrics['split']}", [" ".join(notes)], [Table("", rows)])
