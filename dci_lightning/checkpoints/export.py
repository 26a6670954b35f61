"""A model for publication. Only its trained weights and its answers may come from fewer than five patients."""

import copy
import re
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from dci_lightning.checkpoints.agreement import describe_agreement
from dci_lightning.checkpoints.model_card import create_model_card
from dci_lightning.checkpoints.portable import require_export_directory, write_export
from dci_lightning.checkpoints.published_results import get_public_title, read_public_results
from dci_lightning.checkpoints.refit_status import describe_unfinished_refit
from dci_lightning.checkpoints.serialization import FORMAT, Checkpoint
from dci_lightning.data.answers import normalize_text
from dci_lightning.data.patients import MIN_PATIENT_COUNT, count_patients, select_common_keys
from dci_lightning.data.records import Record, merge_validation
from dci_lightning.data.source import RecordSource
from dci_lightning.evaluation.provenance import Stage
from dci_lightning.models.base import get_model_class
from dci_lightning.utils.errors import UserError, escape_control_characters, get_first_line, require
from dci_lightning.utils.hub import HUB_NAME

REDUCED_NOTICE = (
    "So the export omits the prototypes, contexts, novelty detectors, test figures and every word that may be rare, "
    "and its answers may differ from the checkpoint's. To keep them, export from the run directory, with the data "
    "that its config.yaml names."
)


def export_checkpoint(
    ckpt_path: str | PathLike[str], output: str | PathLike[str], load_data: Callable[[], RecordSource]
) -> None:
    """`load_data` returns the DataModule that the checkpoint was trained on, or raises a UserError."""
    require_export_directory(directory := Path(output).expanduser())
    checkpoint = Checkpoint.open(ckpt_path)
    config, epoch = _remove_local_paths(checkpoint.config), checkpoint.contents["epoch"]
    weights = {name: tensor.contiguous().clone() for name, tensor in checkpoint.weights.items()}
    stages, training, agreement = config["provenance"]["stages"], None, ""
    # Only an export of format 3 or later has no hash, and it has nothing left to remove.
    if stages[-1]["splits_hash"]:
        model_class = get_model_class(checkpoint.settings)
        device = "cuda" if torch.cuda.is_available() else "cpu"
        try:
            training = _load_training_records(checkpoint, load_data())
            model = checkpoint.load_model().to(device)
        except (UserError, OSError) as error:
            print(f"Cannot count the patients behind the model's entries: {get_first_line(error)}\n{REDUCED_NOTICE}")
            model_class.remove_private_state(config, weights, training, None)
        else:
            model_class.remove_private_state(config, weights, training, model)
            exported = Checkpoint(directory, {"state_dict": weights}, config).load_model().to(device)
            agreement = describe_agreement(model, exported, training)
    config["provenance"]["stages"] = [vars(Stage(get_public_title(stage["data"]), "", None)) for stage in stages]
    if generative := config["settings"].get("generative"):
        # Only now, as the model above had to find its base. The stored revision identifies that directory's files.
        generative["model"] = generative["model"] and _remove_directories(generative["model"])
    results = read_public_results(checkpoint) if agreement else []
    card = create_model_card(config, epoch, results, agreement)
    write_export(directory, {"format": FORMAT, "epoch": epoch, "model": config}, weights, card)
    messages = [f"Exported to {directory}", agreement, _describe_rare_answers(config["answers"], training)]
    if agreement and not any(metrics["split"] == "test" for metrics in results):
        messages.append(
            f"The model card has no test figures. To add them, run `lightning test` on {MIN_PATIENT_COUNT} or more "
            "patients before exporting."
        )
    messages.append(describe_unfinished_refit(checkpoint) or "")
    print(*filter(None, messages), sep="\n")


def _load_training_records(checkpoint: Checkpoint, data: RecordSource) -> list[Record]:
    stage = checkpoint.load_provenance().stages[-1]
    require(stage.matches(data), stage.describe_mismatch(data))
    return (merge_validation(data.splits) if stage.is_refit else data.splits)["train"]


def _describe_rare_answers(answers: list[str], training: list[Record] | None) -> str:
    common_answers = select_common_keys(count_patients(training or [], lambda record: [normalize_text(record.answer)]))
    if not (rare_answers := [answer for answer in answers if normalize_text(answer) not in common_answers]):
        return ""
    verb = "may be" if training is None else "are"
    heading = f"Review these answers in config.json, which {verb} from fewer than {MIN_PATIENT_COUNT} patients:"
    return "\n  ".join([heading, *map(escape_control_characters, rare_answers)])


def _remove_directories(name: str) -> str:
    prefix, source = re.fullmatch(r"(open_clip:local-dir:|)(.*)", name, re.DOTALL).groups()  # type: ignore[union-attr]
    is_public = source.startswith(("open_clip:", "timm:")) or (HUB_NAME.fullmatch(source) and not prefix)
    is_local = "/" in source and (not is_public or Path(source).parent.is_dir())
    return prefix + Path(source).name if is_local else name


def _remove_local_paths(config: dict[str, Any]) -> dict[str, Any]:
    """The weights and tokenizer are in the export, so the names of their sources are only labels."""

    config = copy.deepcopy(config)
    encoders, open_clip_text = config["settings"]["encoders"], config.get("text", {}).get("config", {})
    encoders["pmc_clip_weights"] = None
    for values, keys in (
        (encoders, ("vision", "second_vision", "text", "pmc_clip_tokenizer")),
        (open_clip_text, ("hf_model_name", "hf_tokenizer_name")),
    ):
        values |= {key: _remove_directories(values[key]) for key in keys if values.get(key)}
    return config
