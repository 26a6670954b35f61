"""The base DataModule: validation, splitting and batching. A subclass only reads its files into records."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from dci_lightning.data.answers import is_yes_or_no
from dci_lightning.data.records import QUESTION_CONFOUNDER, SPLITS, Record, Splits, merge_validation
from dci_lightning.data.source import Collator
from dci_lightning.datamodules.checks import check_records
from dci_lightning.datamodules.confounders import assign_confounders, check_stratum_count
from dci_lightning.datamodules.deferral import get_base_class
from dci_lightning.datamodules.folds import assign_group_folds, assign_value_folds
from dci_lightning.datamodules.ranges import divide_numeric_columns
from dci_lightning.datamodules.readers.schema import normalize_column_name
from dci_lightning.datamodules.sites import SITE_COLUMN, simulate_sites
from dci_lightning.datamodules.splits import get_patient_groups, reverse_priors, split_by_group
from dci_lightning.datamodules.summary import describe_overlaps, summarize_splits
from dci_lightning.evaluation.clusters import get_cluster_names
from dci_lightning.imaging.limits import DEFAULT_SLICE_COUNT, MAX_IMAGE_COUNT
from dci_lightning.imaging.signatures import Signature
from dci_lightning.utils.errors import escape_control_characters, require, summarize_items

if TYPE_CHECKING:
    from lightning.pytorch import LightningDataModule
    from torch.utils.data import DataLoader
else:
    LightningDataModule = get_base_class()

log = logging.getLogger(__name__)


class VQADataModule(LightningDataModule):
    """Questions about images. The loaders yield a `VQABatch`, and need neither a Trainer nor a DCI model.

    Args:
        batch_size: Questions in a step, over all devices together. Null grows it with the data, from 32 to 128.
        questions_per_image: How many of an image's questions go into a batch together, on average.
        validation_share: Share of training that is held out when the data has no validation split.
        split_seed: Seeds the splits. It is independent of the run's seed, so all seeds see the same splits.
        reverse_priors: Subsample the splits so that each question's usual answers are rare after training.
        group_columns: Metadata columns to report results by, such as [site, sex].
        allow_overlap: Accept evaluation on images or patients that also occur in training. Results record the overlap.
        image_size: Side of the images in a VQABatch. DCI uses its vision encoder's size instead.
        num_workers: DataLoader worker processes. DCI reads cached tensors, and is usually fastest with none.
        folds: For cross-validation, the number of folds that the training data is divided into.
        leave_out: For cross-validation, a metadata column, such as site. Each of its values is a fold.
        fold: With folds or leave_out, the fold that is the test split, from 1.
        train_on_validation: Merge the validation split into the training split. `fit --refit_from` sets this.
        confounder_columns: Columns to adjust for, such as [site, age]. `question` is its own answer prior.
        site_signature: Simulate two sites, A and B, of which B's images have this signature. `site` is then a column.
        site_agreement: With simulated or subsampled sites, how often an answer is at its usual site before test.
        yes_no_only: Keep only the questions whose answer is yes or no.
        reverse_validation: With reverse_priors, whether validation is reversed as test is, or sampled like training.
        slice_count: The number of evenly spaced slices that are read from a DICOM or NIfTI volume.
    """

    # Settings that hold file paths. A run's config.yaml stores them as absolute paths.
    path_settings: ClassVar[tuple[str, ...]] = ("root",)
    has_intended_overlap = False

    def __init__(
        self,
        batch_size: int | None = 32,
        questions_per_image: int = 4,
        validation_share: float = 0.1,
        split_seed: int = 0,
        reverse_priors: bool = False,
        group_columns: list[str] | None = None,
        allow_overlap: bool = False,
        image_size: int = 224,
        num_workers: int = 0,
        folds: int | None = None,
        leave_out: str | None = None,
        fold: int | None = None,
        train_on_validation: bool = False,
        confounder_columns: list[str] | None = None,
        site_signature: Signature | None = None,
        site_agreement: float = 0.9,
        yes_no_only: bool = False,
        reverse_validation: bool = True,
        slice_count: int = DEFAULT_SLICE_COUNT,
    ) -> None:
        super().__init__()
        sizes = {"batch_size": batch_size, "questions_per_image": questions_per_image, "image_size": image_size}
        for name, value in sizes.items():
            require(value is None or value > 0, f"{name} must be positive, not {value}.")
        require(num_workers >= 0, f"num_workers must be at least 0, not {num_workers}.")
        require(0 < validation_share < 1, f"validation_share must be between 0 and 1, not {validation_share}.")
        self.batch_size, self.questions_per_image = batch_size, questions_per_image
        self.validation_share, self.split_seed, self.reverse_priors = validation_share, split_seed, reverse_priors
        self.group_columns, self.allow_overlap = list(group_columns or []), allow_overlap
        self.image_size, self.num_workers, self.train_on_validation = image_size, num_workers, train_on_validation
        require(folds is None or folds > 1, f"folds ({folds}) must be at least 2.")
        require(not (folds and leave_out), f"folds ({folds}) cannot be combined with leave_out ({leave_out}).")
        require(
            (fold is not None) == bool(folds or leave_out),
            f"fold ({fold}) must be set together with folds ({folds}) or leave_out ({leave_out}). "
            "To run every fold, use `lightning cross_validate`.",
        )
        self.folds, self.leave_out, self.fold = folds, leave_out and normalize_column_name(leave_out), fold
        if self.leave_out and self.leave_out not in map(normalize_column_name, self.group_columns):
            self.group_columns.append(self.leave_out)
        require(0 <= site_agreement <= 1, f"site_agreement ({site_agreement}) must be from 0 to 1.")
        self.site_signature, self.site_agreement, self.yes_no_only = site_signature, site_agreement, yes_no_only
        require(0 < slice_count <= MAX_IMAGE_COUNT, f"slice_count ({slice_count}) must be from 1 to {MAX_IMAGE_COUNT}.")
        self.reverse_validation, self.slice_count = reverse_validation, slice_count
        self.confounder_columns = [*map(normalize_column_name, confounder_columns or [])]
        # A subclass reads `group_columns` and `stratum_columns`, which omit the columns that no file has.
        simulated = [SITE_COLUMN] if site_signature else []
        self.group_columns = [name for name in self.group_columns if normalize_column_name(name) not in simulated]
        self.stratum_columns = [c for c in self.confounder_columns if c not in (QUESTION_CONFOUNDER, *simulated)]
        # These are set when the splits are read.
        self.fold_names: list[str] = []
        self._fold_ids: set[str] = set()
        # False lets prediction batches group questions by image, which encodes fewer images.
        self.predict_in_order = True
        # Whether this is a source of a `Combined`, which then chooses the ranges and the training wordings.
        self.is_source = False
        # Lines for the summary, and the invalid rows that the reader has found.
        self.notes: list[str] = []
        self.problems: list[str] = []
        self._get_collator: Callable[[str], Collator] | None = None
        self._shuffle_seed: int | None = None

    @property
    def variant(self) -> str:
        """The name of the data set and its split."""
        raise NotImplementedError

    @property
    def unfolded_title(self) -> str:
        suffixes = {
            "yes or no": self.yes_no_only,
            "priors reversed" + " at test" * (not self.reverse_validation): self.reverse_priors,
            f"two sites ({self.site_signature}, agreement {self.site_agreement})": self.site_signature,
            "trained on validation": self.train_on_validation,
        }
        return ", ".join([self.variant, *filter(suffixes.get, suffixes)])

    @property
    def title(self) -> str:
        if self.fold is None:
            return self.unfolded_title
        return f"{self.unfolded_title}, {self.fold_names[self.fold - 1] if self.fold_names else f'fold {self.fold}'}"

    @property
    def published(self) -> dict[str, int]:
        """The split sizes that the data set's authors report."""
        return {}

    def read_splits(self) -> Splits:
        """Return the records of the splits that the files define."""
        raise NotImplementedError

    def get_split_groups(self, records: Sequence[Record]) -> list[str]:
        """Return a group name for each record. A held-out split takes whole groups."""
        return get_patient_groups(records)

    def complete_splits(self, splits: Splits) -> Splits:
        """Add the splits that the files lack. The records' images have been validated."""
        if "val" in splits or "train" not in splits:
            return splits
        return self._split_validation_by_patient(splits)

    def _split_validation_by_patient(self, splits: Splits) -> Splits:
        unit = "patient" if any(record.patient for record in splits["train"]) else "image"
        return self.split_validation(splits, self.get_split_groups(splits["train"]), unit)

    def split_validation(self, splits: Splits, groups: list[str], unit: str) -> Splits:
        """Hold out whole `groups` of the training records as `val`. `unit` names a group in messages.

        In cross-validation, `val` also has the test fold until `complete_splits` returns. Whatever a subclass does
        to make its validation split mirror its test split therefore applies to the fold too.
        """
        records = splits["train"]
        fold_records: list[Record] = []
        if self.fold is not None:
            records, groups, fold_records = self._select_fold(records, groups, unit, self.fold)
        train, val = split_by_group(records, groups, self.validation_share, self.split_seed)
        self.notes.append(f"Validation is held out from training, by {unit}.")
        return {**splits, "train": train, "val": val + fold_records}

    def _select_fold(
        self, records: list[Record], groups: list[str], unit: str, fold: int
    ) -> tuple[list[Record], list[str], list[Record]]:
        """Return the records that share no group with the fold, their groups, and the fold's records."""
        if self.leave_out:
            names, indices = assign_value_folds(records, self.leave_out)
        else:
            names, indices = assign_group_folds(groups, self.folds or 0, self.split_seed, unit)
        require(1 <= fold <= len(names), f"fold ({fold}) must be from 1 to {len(names)}.")
        fold_records = [record for record, index in zip(records, indices, strict=True) if index == fold - 1]
        fold_groups = {group for group, index in zip(groups, indices, strict=True) if index == fold - 1}
        remaining = [record for record, group in zip(records, groups, strict=True) if group not in fold_groups]
        self.fold_names, self._fold_ids = names, {record.id for record in fold_records}
        require(
            len(set(groups) - fold_groups) > 1,
            f"{self.title} leaves fewer than two groups (by {unit}) for training and validation. "
            "Add data, or change folds or leave_out.",
        )
        if excluded_count := len(records) - len(remaining) - len(fold_records):
            self.notes.append(
                f"{excluded_count:,} question(s) with another {self.leave_out} are excluded from training and "
                f"validation, as their {unit} is also in the test fold."
            )
        return remaining, [group for group in groups if group not in fold_groups], fold_records

    def _complete_fold_splits(self, splits: Splits) -> Splits:
        """Divide the training split, or all rows of an undivided table, into training, validation and the fold."""
        if not splits.keys() & set(SPLITS):
            splits = {"train": [record for records in splits.values() for record in records]}
        require("train" in splits, f"Cross-validation divides the training split, and {self.variant} has none.")
        if unused := [f"{name} split ({len(splits[name]):,} questions)" for name in SPLITS[1:] if name in splits]:
            hint = "" if self.has_intended_overlap else " To use all rows, set --data.columns '{split: null}'."
            self.notes.append(f"Only the training split is cross-validated, not the {' or '.join(unused)}.{hint}")
        splits = self.complete_splits(splits)
        if not self.fold_names:
            splits = self._split_validation_by_patient(splits)
        train, val = splits["train"], [record for record in splits["val"] if record.id not in self._fold_ids]
        test = [record for record in splits["val"] if record.id in self._fold_ids]
        if self.leave_out:
            # A subclass may have returned paraphrases of the fold's questions to training, and marked the others.
            train = [record for record in train if record.id not in self._fold_ids]
            test = [replace(record, subset="") for record in test]
        return {"train": train, "val": val, "test": test}

    def reword_training_record(self, record: Record) -> Record:
        """Return the record as training asks it. Validation rows keep their wording in a refit."""
        return record

    def _finalize_splits(self, splits: Splits) -> Splits:
        records = [record for split_records in splits.values() for record in split_records]
        # The folds of a cross-validation divide one training split, and their results are pooled by group.
        reference_records = splits.get("train", records) if self.fold is None else records
        self.notes += divide_numeric_columns(records, reference_records, [self.leave_out])
        check_stratum_count(splits.get("train", []))
        return splits | {name: [*map(self.reword_training_record, splits[name])] for name in splits.keys() & {"train"}}

    def validate_records(self, splits: Splits) -> Splits:
        problems, self.problems = self.problems, []
        all_records = [record for records in splits.values() for record in records]
        check_records(all_records, self.variant, problems, self.slice_count)
        if any(record.further_images for record in all_records):
            for record, cluster in zip(all_records, get_cluster_names(all_records), strict=True):
                record.cluster = cluster
        return {name: records for name, records in splits.items() if records}

    @cached_property
    def splits(self) -> Splits:
        splits = self.validate_records(self.read_splits())
        if unanswered := [record.origin for record in splits.get("train", []) if not record.answer.strip()]:
            self.notes.append(f"Excluded from training, as the answer is empty: {summarize_items(unanswered)}.")
            splits["train"] = [record for record in splits["train"] if record.answer.strip()]
        splits = self.complete_splits(splits) if self.fold is None else self._complete_fold_splits(splits)
        if self.yes_no_only:
            splits = {name: [r for r in records if is_yes_or_no(r.answer)] for name, records in splits.items()}
            require(any(splits.values()), f"yes_no_only is true, but no answer in {self.variant} is yes or no.")
        if self.reverse_priors:
            require("train" in splits, "reverse_priors requires a training split.")
            splits = reverse_priors(splits, self.split_seed, self.reverse_validation)
        splits = {name: splits[name] for name in SPLITS if splits.get(name)}
        if not (self.has_intended_overlap or self.allow_overlap):
            overlaps = "; ".join(describe_overlaps(splits))
            require(
                not overlaps,
                f"The splits of {self.title} overlap: {overlaps}.\n"
                "Assign each patient and image to one split. To use them as given, set --data.allow_overlap true.",
            )
        if self.site_signature:
            splits = simulate_sites(splits, self.site_signature, self.site_agreement, self.split_seed)
        splits = assign_confounders(splits, self.confounder_columns, bool(self.site_signature))
        if not self.is_source:
            splits = self._finalize_splits(splits)
        if self.train_on_validation and "train" in splits:
            splits = merge_validation(splits)
        is_complete = self.fold is None and not self.yes_no_only
        summary = summarize_splits(self.title, splits, self.published if is_complete else {}, self.notes)
        log.info(escape_control_characters(summary, keep_newlines=True))
        return splits

    def get_records(self, split: str) -> list[Record]:
        """Return the records of `train`, `val`, `test`, or `predict`: those that `lightning predict` answers."""
        split = "test" if split == "predict" else split
        require(split in self.splits, f"{self.title} has no {split} split.")
        return self.splits[split]

    def setup(self, stage: str | None = None) -> None:
        """Read and validate the records, and return to the default batches."""
        self.teardown(stage)
        self.get_records({"validate": "val", "test": "test", "predict": "predict"}.get(stage or "", "train"))

    def teardown(self, stage: str | None = None) -> None:
        self._get_collator = self._shuffle_seed = None

    def __getstate__(self) -> dict[str, Any]:
        """Like a LightningModule, it is pickled without its Trainer."""
        return vars(self) | {"trainer": None}

    def configure_batches(self, get_collator: Callable[[str], Collator], seed: int) -> None:
        """Replace the default batches until teardown. A model calls this from its own `setup`.

        Args:
            get_collator: Maps a split's name to a picklable function that turns a list of its records into a batch.
            seed: Seeds the training order. The default is the seed of `seed_everything`.
        """
        self._get_collator, self._shuffle_seed = get_collator, seed

    @property
    def training_batch_size(self) -> int:
        from dci_lightning.datamodules.samplers import choose_batch_size

        return self.batch_size or choose_batch_size(len(self.get_records("train")))

    def train_dataloader(self) -> "DataLoader[Any]":
        require(
            self.trainer is None or not self.trainer.overfit_batches,  # type: ignore[attr-defined]
            "overfit_batches would replace the DataModule's batch sampler. Use limit_train_batches.",
        )
        return self._create_dataloader("train")

    def val_dataloader(self) -> "DataLoader[Any] | list[DataLoader[Any]]":
        return [] if self.train_on_validation else self._create_dataloader("val")

    def test_dataloader(self) -> "DataLoader[Any]":
        return self._create_dataloader("test")

    def predict_dataloader(self) -> "DataLoader[Any]":
        return self._create_dataloader("predict")

    def _count_completed_batches(self) -> int:
        """Nonzero only when a run resumes in the middle of an epoch."""
        from dci_lightning.utils.lightning_internals import count_started_batches

        return count_started_batches(self.trainer) if self.trainer and self.trainer.training else 0

    def _create_dataloader(self, split: str) -> "DataLoader[Any]":
        # Imported late, as reading the splits needs no torch.
        from dci_lightning.datamodules import loading, samplers

        records = self.get_records(split)
        sampler: samplers.RankBatchSampler
        if split == "train":
            seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if self._shuffle_seed is None else self._shuffle_seed
            sampler = samplers.ImageGroupedSampler(
                records, self.training_batch_size, self.questions_per_image, seed, self._count_completed_batches
            )
        else:
            order = range(len(records)) if split == "predict" and self.predict_in_order else None
            # A VQABatch holds one image for each question, so it is no larger than a training batch.
            batch_size = samplers.MAX_EVALUATION_QUESTIONS if self._get_collator else self.batch_size or 32
            sampler = samplers.EvaluationSampler(records, order, batch_size)
        collator = self._get_collator(split) if self._get_collator else loading.VQACollator(self.image_size)
        pin_memory = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        return loading.create_dataloader(records, sampler, collator, self.num_workers, pin_memory)
