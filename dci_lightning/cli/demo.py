"""`make demo`."""

import shlex

from dci_lightning.evaluation.predictions import PREDICTIONS_NAME, read_predictions
from dci_lightning.evaluation.scoring import is_correct
from dci_lightning.evaluation.terminal import format_table
from dci_lightning.imaging.loading import read_image
from dci_lightning.training.evaluate import evaluate
from dci_lightning.training.experiment import DCICLI
from dci_lightning.training.fit import fit

CONFIGS = [f"--config=experiments/{name}.yaml" for name in ("phantom", "overlays/site_declared", "overlays/demo")]
GROUPS = ("overall", "type/shape", "type/size", "type/side")
VARIANTS = {"baseline": ["--config=experiments/ablations/baseline.yaml"], "DCI": []}


def demo(out: str) -> None:
    rows = []
    for title, configs in VARIANTS.items():
        experiment = DCICLI("fit", [*CONFIGS, *configs, f"--trainer.default_root_dir={out}"])
        experiment.name = "phantom-baseline" if configs else "phantom"
        directory = fit(experiment)
        evaluate(DCICLI("test", [f"--ckpt_path={directory / 'best.ckpt'}"]))
        predictions = read_predictions(directory / PREDICTIONS_NAME)
        accuracy = predictions.compute_scores()["accuracy"]
        rows.append({"": title} | {name.removeprefix("type/"): f"{accuracy[name]:.1f}" for name in GROUPS})
    print(
        "\nIn training and validation, the site predicts a lesion's shape nine times in ten. At test, that is "
        f"reversed.\nDCI adjusts for the site. Test accuracy in percent:\n\n{format_table(rows)}"
    )
    correct_records = [
        record for record, text in zip(predictions.records, predictions.texts, strict=True) if is_correct(record, text)
    ]
    example = next((record for record in correct_records if record.question_type == "shape"), predictions.records[0])
    read_image(example.image).save(image := directory / "example.png")
    options = {
        "ckpt_path": directory / "best.ckpt",
        "image": image,
        "question": example.question,
        "heatmap": directory / "heatmap.png",
    }
    command = " ".join(f"--{name} {shlex.quote(str(value))}" for name, value in options.items())
    print(
        f"\nNext, ask about an image (after `source .venv/bin/activate`). The right answer is {example.answer}.\n"
        f"  lightning ask {command}"
    )
