"""The LightningModule: the model, the combined loss, the steps and the optimizer."""

import math
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import Optimizer

from dci_lightning.callbacks import (
    Dictionaries,
    EpochLossLogger,
    Evaluator,
    ExactResume,
    NonFiniteLossCheck,
    Stratification,
)
from dci_lightning.callbacks.compatibility import require_supported_trainer
from dci_lightning.callbacks.task import count_scheduled_steps, count_steps_per_epoch
from dci_lightning.checkpoints.serialization import STRATA_KEY, Checkpoint, add_metadata
from dci_lightning.data.batch import VQABatch
from dci_lightning.data.source import Collator, RecordSource
from dci_lightning.debiasing import Estimator, ScoredBatch
from dci_lightning.evaluation.provenance import Provenance, Stage, check_overlap
from dci_lightning.models.base import Answer, Batch, LossTerm, ModelOutput, VQAModel, get_model_class
from dci_lightning.models.base.batches import move_batch
from dci_lightning.models.base.schedule import LinearSchedule, get_schedule_limits
from dci_lightning.models.encoders import TextEncoder, VisionEncoder
from dci_lightning.settings import (
    EncoderSettings,
    GenerativeSettings,
    LossSettings,
    NetworkSettings,
    OptimizerSettings,
    Settings,
)
from dci_lightning.utils.errors import UserError, require
from dci_lightning.utils.lightning_internals import set_up_train_dataloader
from dci_lightning.utils.plugins import find_subclass, get_subclass

# Lightning warns whenever a module with these hooks is given a DataModule, even one that has no such hook.
warnings.filterwarnings("ignore", r"You have overridden `\w+` in `LightningModule` but have passed in")


class DCIModule(LightningModule):
    """Dual Causal Inference.

    Args:
        encoders: The image and text encoders.
        network: Everything between the encoders and the answer.
        loss: The weights of the loss terms.
        optimizer: AdamW and its schedule.
        vision_encoder: An instance of a user-defined encoder, in place of `encoders.vision`.
        text_encoder: An instance of a user-defined encoder, in place of `encoders.text`.
        class_path: Your own VQAModel's MODULE.CLASS, in place of the paper's model.
        init_args: The keyword arguments of that class.
        generative: A vision-language model, in place of the paper's model.
    """

    # Whether `predict_step` withholds its answer about an image or question that is unlike the training data.
    abstain = True
    # These exist once the module is built from training data or from a checkpoint.
    model: VQAModel
    objective: nn.Module
    provenance: Provenance

    def __init__(
        self,
        encoders: EncoderSettings = EncoderSettings(),
        network: NetworkSettings = NetworkSettings(),
        loss: LossSettings = LossSettings(),
        optimizer: OptimizerSettings = OptimizerSettings(),
        vision_encoder: VisionEncoder | None = None,
        text_encoder: TextEncoder | None = None,
        class_path: str | None = None,
        init_args: dict[str, Any] | None = None,
        generative: GenerativeSettings = GenerativeSettings(),
    ) -> None:
        super().__init__()
        if vision_encoder is not None:
            encoders = replace(encoders, vision=f"custom:{type(vision_encoder).__name__}")
        if text_encoder is not None:
            encoders = replace(encoders, text=f"custom:{type(text_encoder).__name__}")
        self.settings = Settings(encoders, network, loss, optimizer, class_path, init_args, generative)
        self.save_hyperparameters(self.settings.to_flat_dict())
        # A tuple, so that they are registered only as submodules of `model`.
        self.encoder_instances = (vision_encoder, text_encoder)
        self.evaluator = Evaluator()
        self.stratification = Stratification()
        self.estimator: Estimator | None = None
        self.data: RecordSource | None = None
        self.collators: dict[str, Collator] = {}

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | os.PathLike[str] | Checkpoint,
        map_location: Any = None,
        hparams_file: None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        **kwargs: Any,
    ) -> Self:
        """Load a trained module. Unlike Lightning's loader, this never imports a class that the file names.

        Args:
            checkpoint_path: A checkpoint file, an exported directory or a Hub name.
            map_location: The device for the weights, as in `torch.load`. The default is the CPU.
            hparams_file: Not supported: a checkpoint holds its own settings.
            strict: Whether the checkpoint must have exactly the module's weights. The default is True.
            weights_only: Ignored: the file is always read with `weights_only=True`.
            kwargs: Constructor arguments: `loss`, `optimizer`, user-defined encoders, or a subclass's own.
        """
        require(hparams_file is None, "hparams_file is not supported: a checkpoint holds its own settings.")
        checkpoint, map_location = checkpoint_path, map_location or "cpu"
        is_device = isinstance(map_location, str | torch.device)
        if not isinstance(checkpoint, Checkpoint):
            checkpoint = Checkpoint.open(checkpoint, "cpu" if is_device else map_location)
        fixed_names = sorted(kwargs.keys() & {"encoders", "network", "generative"})
        require(not fixed_names, f"{' and '.join(fixed_names)} cannot be given: they are fixed by the checkpoint.")
        module = cls(**vars(checkpoint.settings) | kwargs)
        module._set_model(checkpoint.load_model(*module.encoder_instances), checkpoint.load_provenance())
        # Inference does not need the user's loss terms, whose classes may not be imported.
        weights = {
            k: v for k, v in checkpoint.weights.items() if module.extra_terms or not k.startswith("extra_terms.")
        }
        module.load_state_dict(weights, strict=module.strict_loading if strict is None else strict)
        return module.to(map_location if is_device else checkpoint.weights["model.temperature"].device)

    @property
    def is_built(self) -> bool:
        return hasattr(self, "model")

    def build(self, data: RecordSource, init_from: str | os.PathLike[str] | None = None) -> None:
        """Create the model for the answers and concepts of `data`'s training split. `Trainer.fit` does this itself.

        Args:
            data: The DataModule to train on.
            init_from: A checkpoint to fine-tune. Its encoders and network size must equal this module's.
        """
        provenance = Provenance(seed=int(os.environ.get("PL_GLOBAL_SEED", 0)))
        instances, checkpoint, model_class = self.encoder_instances, None, get_model_class(self.settings)
        if init_from is not None:
            (checkpoint := Checkpoint.open(init_from)).require_same_architecture(self.settings)
            pretrained = checkpoint.settings.encoders.pretrained
            self.settings = replace(self.settings, encoders=replace(self.settings.encoders, pretrained=pretrained))
            provenance = replace(checkpoint.load_provenance(), seed=provenance.seed)
        if self.settings.generative.zero_shot:
            require(checkpoint is None, f"A zero_shot model cannot start from init_from ({init_from}).")
            provenance.stages.append(Stage("no data (zero-shot)", "", {"train": [], "val": []}))
            training = []
        else:
            provenance.add_stage(data)
            training = data.get_records("train")
        if checkpoint is None:
            self._set_model(model_class.from_records(self.settings, training, *instances), provenance)
        else:
            check_overlap(provenance, data, "val")
            model = model_class.from_pretrained_config(checkpoint.config, self.settings, training, *instances)
            self._set_model(model, provenance)
            weights = model.select_transferred_weights(checkpoint.config, checkpoint.weights, self.state_dict())
            self.load_state_dict(self.state_dict() | weights)
        self.data = data

    def _set_model(self, model: VQAModel, provenance: Provenance) -> None:
        model.settings = self.settings
        self.model, self.provenance, self.collators = model, provenance, {}
        self.objective = model.create_objective()
        classes = [find_subclass(LossTerm, name) for name in self.settings.loss.extra_terms or ()]
        self.extra_terms = nn.ModuleList(cls(model) for cls in classes if cls and all(classes))
        self.save_hyperparameters({"data": provenance.data, "seed": provenance.seed, **self.settings.to_flat_dict()})

    def setup(self, stage: str) -> None:
        require_supported_trainer(self.trainer)
        datamodule = getattr(self.trainer, "datamodule", None)
        if isinstance(datamodule, RecordSource):
            self.data = datamodule
        elif stage != TrainerFn.FITTING:
            self.data = None
        self.collators = {}
        if self.settings.generative.zero_shot:
            require(stage != TrainerFn.FITTING, "A zero_shot model is not trained. Call Trainer.test.")
            if not self.is_built and self.data is not None:
                self.build(self.data)
        if stage == TrainerFn.FITTING:
            if self.data is None:
                raise UserError(
                    "DCIModule takes its answers and dictionaries from the training records. Give Trainer.fit a "
                    "VQADataModule, or call module.build(datamodule) before you give it DataLoaders."
                )
            if not self.is_built:
                self.build(self.data)
            for name in self.settings.loss.extra_terms or ():
                get_subclass(LossTerm, name)
            # Before training, and not when the test split is first used.
            for record in (record for records in self.data.splits.values() for record in records):
                self.model.require_image_count(record.image_count, record.origin or record.id)
            self.model.require_capacity(self.data.splits)
        self._configure_batches()

    def _configure_batches(self) -> None:
        if self.data is not None:
            self.data.configure_batches(self.get_collator, self.provenance.seed if self.is_built else 0)

    def get_collator(self, split: str) -> Collator:
        """Return the collator of one of the DataModule's splits. The first call fills the feature cache."""
        self._require_built()
        if split not in self.collators:
            assert self.data is not None
            self.model.check_image_counts(records := self.data.get_records(split))
            self.collators[split] = self.model.create_collator(records, augment=split == "train")
        return self.collators[split]

    def _require_built(self) -> None:
        require(self.is_built, "The module is untrained. Fit it, give ckpt_path, or use load_from_checkpoint.")

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"collators": {}, "estimator": None}

    def configure_callbacks(self) -> Sequence[Callback]:
        return [
            ExactResume(),
            Dictionaries(),
            self.stratification,
            NonFiniteLossCheck(),
            EpochLossLogger(),
            self.evaluator,
        ]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        add_metadata(checkpoint, self.model, self.provenance)
        if (strata := self.stratification.discovered_strata) is not None and self.data is not None:
            records = (record for split in self.data.splits.values() for record in split if record.id in strata)
            checkpoint[STRATA_KEY] = {record.image_hash: strata[record.id] for record in records}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """The answers, tokenizer and provenance that belong to the weights replace any built from the data."""
        stored = Checkpoint.from_contents(Path(self.trainer.ckpt_path or ""), checkpoint)
        if self.trainer.state.fn == TrainerFn.FITTING:
            self.require_resumable(stored)
            schedules = self.settings.optimizer.previous_schedules or stored.settings.optimizer.previous_schedules
            self.settings = replace(self.settings, network=stored.settings.network).with_previous_schedules(schedules)
        else:
            self.settings = stored.settings
        self._set_model(stored.load_model(*self.encoder_instances), stored.load_provenance())
        self._configure_batches()

    def require_resumable(self, checkpoint: Checkpoint) -> None:
        path, changes = checkpoint.path, checkpoint.settings.describe_changes(self.settings)
        require("optimizer_states" in checkpoint.contents, f"{path} has no optimizer state. Resume from last.ckpt.")
        require(
            not changes,
            f"{path} was trained with other settings: {changes}.\n"
            "Omit --config to resume with the run's own config.yaml, or start a new run from it with --init_from.",
        )

    def on_fit_start(self) -> None:
        assert self.data is not None
        self.provenance.continue_stage(self.data)
        # Lightning has called the callbacks' hooks, so the feature statistics that erasure needs are fitted.
        self.estimator = self.stratification.prepare_estimator(self.trainer, self)
        validation = self.data.splits.get("val", [])
        self.evaluator.weights = {}
        if self.estimator and (self.data.splits["train"][0].confounders or self.stratification.discovered_strata):
            self.evaluator.weights = self.estimator.propensities.compute_weights(validation, is_training=False)

    def on_fit_end(self) -> None:
        self.estimator = None

    def on_validation_start(self) -> None:
        if self.trainer.state.fn == TrainerFn.VALIDATING and self.data is not None:
            check_overlap(self.provenance, self.data, "val")

    def on_test_start(self) -> None:
        if self.data is not None:
            check_overlap(self.provenance, self.data, "test")

    def on_before_batch_transfer(self, batch: VQABatch | Batch, dataloader_idx: int) -> Batch:
        if not isinstance(batch, VQABatch):
            return batch
        self._require_built()
        if batch.images.shape[2:] != (size := self.model.image_size,) * 2:
            rank_zero_warn(
                f"The batch's images are resized again. Give the DataModule image_size={size} to avoid that."
            )
        return self.model.collate(batch.create_records(), batch.images)

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        return move_batch(batch, device)

    def forward(self, batch: VQABatch | Batch) -> ModelOutput:
        """Return `logits` over `model.answers.texts` and the text decoder's slots, and the hidden states."""
        self._require_built()
        if isinstance(batch, VQABatch):
            batch = move_batch(self.on_before_batch_transfer(batch, 0), self.device)
        return self.model(batch.inputs) if self.training else self.model.infer(batch.inputs)

    def all_gather_batch(self, rows: Tensor) -> Tensor:
        """Concatenate every rank's rows in rank order, with gradients."""
        if self.trainer.world_size == 1:
            return rows
        return self.trainer.strategy.all_gather(rows, sync_grads=rows.requires_grad).flatten(0, 1)

    def training_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        output = self(batch)
        loss, terms = self.objective(output, batch, self.all_gather_batch, partial(self._compute_answer_loss, batch))
        for (name, weight), term in zip((self.settings.loss.extra_terms or {}).items(), self.extra_terms, strict=True):
            value = terms[f"loss/{name}"] = term(output, batch.records)
            loss, terms["loss/total"] = loss + weight * value, terms["loss/total"] + weight * value
        if (self.global_step + 1) % max(1, self.trainer.log_every_n_steps) == 0:  # type: ignore[attr-defined]
            learning_rate = self.trainer.optimizers[0].param_groups[0]["lr"]
            self.log_dict({f"{name}_step": value for name, value in terms.items()} | {"learning_rate": learning_rate})
        return {"loss": loss, "terms": terms, "output": output}

    def _compute_answer_loss(self, batch: Batch, logits: Tensor, get_losses: Callable[[Tensor], Tensor]) -> Tensor:
        if self.estimator is None:
            return get_losses(logits).mean()
        return self.estimator.adjust_loss(
            ScoredBatch(batch.records, logits, self.model.answers, get_losses, self._get_progress())
        )

    def _get_progress(self) -> float:
        return self.global_step / (count_scheduled_steps(self.trainer) or math.inf)

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        if self.estimator and self.estimator.trains_only_decoder(self._get_progress()):
            for parameter in set(self.parameters()) - set(self.model.get_parameter_groups()["decoder"]):
                parameter.grad = None

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any]:
        return {"output": self(batch)}

    def test_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> dict[str, Any]:
        return {"output": self(batch)}

    def predict_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> list[Answer]:
        answers = self.model.predict_answers(self(batch), batch.records)
        return [answer.withhold_if_abstained() for answer in answers] if self.abstain else answers

    def configure_optimizers(self) -> OptimizerLRScheduler:
        settings, trainer = self.settings.optimizer, self.trainer
        # Optimizer state is stored by position, so a subclass's parameters come last in their group.
        encoders = dict.fromkeys(self.model.get_parameter_groups()["encoders"])
        parameters = [*self.model.parameters(), *self.objective.parameters(), *self.parameters()]
        heads = dict.fromkeys(parameter for parameter in parameters if parameter not in encoders)
        encoder_lr = settings.lr if settings.encoder_lr is None else settings.encoder_lr
        groups: list[dict[str, Any]] = [
            {"params": list(heads)},
            {"params": [parameter for parameter in encoders if parameter.requires_grad], "lr": encoder_lr},
        ]
        # A fused step undoes float16's loss scaling itself, too late for clipping.
        fused = getattr(trainer.precision_plugin, "scaler", None) is None
        optimizer = torch.optim.AdamW(groups, settings.lr, weight_decay=settings.weight_decay, fused=fused)
        set_up_train_dataloader(trainer)
        steps_per_epoch = count_steps_per_epoch(trainer)
        schedule = LinearSchedule(settings, steps_per_epoch, get_schedule_limits(trainer.max_epochs, trainer.max_steps))
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: schedule.compute_multiplier(step))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Optimizer | LightningOptimizer, optimizer_closure: Any = None
    ) -> None:
        super().optimizer_step(epoch, batch_idx, optimizer, optimizer_closure)
        # Lightning would hold the gradients through the next forward pass, when memory is at its peak.
        optimizer.zero_grad()

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Lightning refuses to clip for a fused optimizer, though only float16's loss scaling makes it unsafe."""
        if gradient_clip_val:
            plugin = self.trainer.precision_plugin
            clip = plugin.clip_grad_by_value if gradient_clip_algorithm == "value" else plugin.clip_grad_by_norm
            clip(optimizer, gradient_clip_val)
