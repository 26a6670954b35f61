"""The LightningCLI that parses one command's options into a model, a DataModule and Trainer arguments."""

import math
import sys
import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import yaml
from jsonargparse import Namespace
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import Logger

from dci_lightning.callbacks import ExitOnSigterm
from dci_lightning.callbacks.checkpoints import AtomicCheckpointIO
from dci_lightning.datamodules import Combined, VQADataModule
from dci_lightning.datamodules.deferral import attach_lightning
from dci_lightning.datamodules.samplers import choose_batch_size
from dci_lightning.module import DCIModule
from dci_lightning.settings import Settings
from dci_lightning.training import hardware
from dci_lightning.training.configs import ConciseParser, convert_configuration_errors, resolve_arguments
from dci_lightning.training.options import COMMAND_OPTIONS, MAX_EPOCHS, MIN_EPOCHS, get_options
from dci_lightning.training.run_directory import CONFIG_NAME, write_config
from dci_lightning.training.slurm import RequeueOnSignal
from dci_lightning.utils.errors import require
from dci_lightning.utils.plugins import import_classes
from dci_lightning.utils.signatures import get_constructor_parameters

TRAINER_DEFAULTS = {
    "default_root_dir": "runs",
    "max_epochs": 30,
    "deterministic": "warn",
    "num_sanity_val_steps": 0,
    "log_every_n_steps": 25,
    "enable_model_summary": False,
}
# Settings that name another run's checkpoint.
CHECKPOINT_SETTINGS = ("init_from", "refit_from")
# Data settings that affect neither the splits nor DCI's weights.
REPORTING_DATA_SETTINGS = ("group_columns", "allow_overlap", "image_size", "num_workers")


class Parser(ConciseParser, LightningArgumentParser):
    def add_class_arguments(self, class_type: type, *args: Any, **kwargs: Any) -> list[str]:
        if class_type is DCIModule:
            # Instances can be given only from Python.
            kwargs["skip"] = {"vision_encoder", "text_encoder"}
        return super().add_class_arguments(class_type, *args, **kwargs)


def _to_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value in (None, True, False) else [value]


def _resolve_paths(settings: dict[str, Any], names: Sequence[str]) -> None:
    """Make existing paths absolute, so that config.yaml works from any directory."""
    for name in names:
        if isinstance(settings.get(name), str) and (path := Path(settings[name]).expanduser()).exists():
            settings[name] = str(path.absolute())


def _resolve_data_paths(settings: dict[str, Any], data: VQADataModule) -> None:
    arguments = settings.get("init_args", {})
    _resolve_paths(arguments, data.path_settings)
    if isinstance(data, Combined):
        for source_settings, source in zip(arguments.get("sources") or [], data.sources, strict=False):
            _resolve_data_paths(source_settings, source)


class DCICLI(LightningCLI):
    """One command's parsed options. `create_trainer` builds the Trainer, once the run directory is known."""

    model: DCIModule
    datamodule: VQADataModule

    def __init__(self, command: str, args: list[str]) -> None:
        args, name = resolve_arguments(command, args)
        attach_lightning()
        self.command, self.name = command, name or "run"
        paths = (arg.removeprefix("--config=") for arg in args if arg.startswith("--config="))
        self.config_directories = [Path(path).parent for path in paths if not path.startswith("{")]
        warnings.filterwarnings("ignore", message="LightningCLI's args parameter")
        with convert_configuration_errors(MisconfigurationException):
            super().__init__(
                DCIModule,
                VQADataModule,
                subclass_mode_data=True,
                save_config_callback=None,
                trainer_defaults=TRAINER_DEFAULTS,
                seed_everything_default=0,
                parser_class=Parser,
                parser_kwargs={"prog": f"lightning {command}"},
                args=args,
                run=False,
                auto_configure_optimizers=False,
                load_from_checkpoint_support=False,
            )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        for name, option in get_options(self.command).items():
            parser.add_argument(f"--{name}", **option._asdict())

    def instantiate_classes(self) -> None:
        self.config_init = self.parser.instantiate(self.config)
        self.model, self.datamodule = self.config_init.model, self.config_init.data
        import_classes(self.model.settings.class_names, self.config_directories)

    @property
    def root_directory(self) -> Path:
        """The parent of the run directories."""
        return Path(self.config.trainer.default_root_dir or ".").expanduser()

    def create_trainer(
        self, directory: Path, callbacks: Sequence[Callback] = (), logger: Logger | None = None
    ) -> Trainer:
        """Build the configured Trainer, with `callbacks` and `logger` added.

        Args:
            directory: The Trainer's own `default_root_dir`. Under Slurm, Lightning loads any `hpc_ckpt` in it.
        """
        settings, is_training = self.config_init.trainer, self.command == "fit"
        overrides = hardware.choose_trainer_settings(vars(settings), is_training)
        overrides["max_epochs"] = self._resolve_max_epochs(self.config)
        configured = [c for c in _to_list(settings.callbacks) if is_training or not isinstance(c, Checkpoint)]
        if self.config.refit_from:
            configured = [c for c in configured if not str(getattr(c, "monitor", "")).startswith("val")]
        if settings.enable_progress_bar is None:
            has_progress_bar = any(isinstance(callback, ProgressBar) for callback in configured)
            overrides["enable_progress_bar"] = has_progress_bar or (is_training and sys.stdout.isatty())
        callbacks = [ExitOnSigterm(), RequeueOnSignal(), *configured, *callbacks]
        with convert_configuration_errors(MisconfigurationException):
            self.trainer = self.instantiate_trainer(
                **overrides,
                default_root_dir=directory,
                callbacks=callbacks,
                logger=[*_to_list(logger), *_to_list(settings.logger)] if is_training else False,
                enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in callbacks),
                plugins=[*_to_list(settings.plugins), AtomicCheckpointIO()],
            )
        # Deterministic mode would also fill every new tensor, which no kernel here relies on.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        is_cuda = self.trainer.strategy.root_device.type == "cuda"
        torch.set_float32_matmul_precision("high" if is_training and is_cuda else "highest")
        return self.trainer

    @property
    def settings(self) -> dict[str, Any]:
        """The contents of config.yaml."""
        return self._serialize_settings(self.config)

    def parse_settings(self, args: list[str]) -> dict[str, Any]:
        """The settings for other arguments, without building a second parser."""
        return self._serialize_settings(self.parser.parse_args(args))

    def fill_defaults(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Complete a saved configuration of this experiment's data class with the settings added since."""
        defaults = yaml.safe_load(self.parser.dump(self.parser.get_defaults(), skip_unset=False, skip_validation=True))
        parameters = get_constructor_parameters(type(self.datamodule))
        data_defaults = {name: parameters[name].default for name in vars(self.config.data.init_args)}
        sections = {
            "trainer": defaults["trainer"] | saved["trainer"],
            "model": asdict(Settings.from_dict(saved["model"])),
            "data": saved["data"] | {"init_args": data_defaults | saved["data"]["init_args"]},
        }
        return {key: defaults[key] for key in defaults if key not in COMMAND_OPTIONS} | saved | sections

    def _serialize_settings(self, config: Namespace) -> dict[str, Any]:
        settings = yaml.safe_load(self.parser.dump(config, skip_unset=False))
        _resolve_data_paths(settings["data"], self.datamodule)
        _resolve_paths(settings, CHECKPOINT_SETTINGS)
        settings["trainer"]["max_epochs"] = self._resolve_max_epochs(config)
        return {key: value for key, value in settings.items() if key not in COMMAND_OPTIONS}

    def _resolve_max_epochs(self, config: Namespace) -> int | None:
        if self.command != "fit" or config.trainer.max_epochs is not None or config.training_steps is None:
            return config.trainer.max_epochs
        require(config.training_steps > 0, f"training_steps ({config.training_steps}) must be positive.")
        record_count = len(self.datamodule.get_records("train"))
        batch_size = config.data.init_args.get("batch_size") or choose_batch_size(record_count)
        steps_per_epoch = math.ceil(record_count / (batch_size * config.trainer.accumulate_grad_batches))
        return min(max(round(config.training_steps / steps_per_epoch), MIN_EPOCHS), MAX_EPOCHS)


def create_experiment(command: str, settings: dict[str, Any], checkpoint: Path | None = None) -> DCICLI:
    """`settings` come from the user's command, so they are passed with --config, which may name any class."""
    with tempfile.TemporaryDirectory() as directory:
        write_config(Path(directory), settings)
        options = [f"--ckpt_path={checkpoint}"] if checkpoint else []
        return DCICLI(command, [f"--config={Path(directory, CONFIG_NAME)}", *options])
