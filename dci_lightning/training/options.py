"""An experiment's options beyond LightningCLI's. This imports neither torch nor Lightning, which take seconds."""

import re
from difflib import get_close_matches
from typing import Any, NamedTuple

from jsonargparse.typing import NonNegativeFloat

from dci_lightning.settings import Settings
from dci_lightning.utils.errors import UserError

# The range of the epoch count that `training_steps` gives. A large data set needs more steps, and a small one fewer.
MIN_EPOCHS, MAX_EPOCHS = 12, 60
# Only the full parser knows the names within these, which come from the classes' signatures.
CLASS_SECTIONS = ("trainer", "data")
LIGHTNING_OPTIONS = ("help", "config", "print_config", "print_shtab", "seed_everything")


class Option(NamedTuple):
    type: Any
    help: str
    default: bool | float | None = None


RUN_SETTINGS = {
    "cuda_graphs": Option(bool, "On a GPU, replay training as CUDA graphs.", False),
    "training_steps": Option(
        int | None, f"If trainer.max_epochs is null: about this many steps, in {MIN_EPOCHS} to {MAX_EPOCHS} epochs."
    ),
    "selection_tolerance": Option(
        NonNegativeFloat, "best.ckpt is the last epoch within this many standard errors of the peak accuracy.", 0.0
    ),
    "refit": Option(bool, "For fit: then repeat the run with its validation data added.", False),
    "continue_refit": Option(bool, "Where possible, the refit continues from the selected weights.", False),
    "init_from": Option(str | None, "For fit: a checkpoint to fine-tune on this data."),
    "refit_from": Option(str | None, "For fit: a run's best.ckpt, to repeat with its validation data added."),
}


def get_options(command: str) -> dict[str, Option]:
    if command == "fit":
        return RUN_SETTINGS | {"ckpt_path": Option(str | None, "The last.ckpt of a run to resume.")}
    options = RUN_SETTINGS | {
        "ckpt_path": Option(str | None, "By default, the newest run with these settings."),
        "output": Option(str | None, "Directory for the results. By default, the run's."),
    }
    if command == "predict":
        options["abstain"] = Option(bool, "False also answers unfamiliar inputs.", True)
    return options


# Options of one invocation, which are not settings of the run. `predict` has them all.
COMMAND_OPTIONS = get_options("predict").keys() - RUN_SETTINGS.keys()


def require_known_options(command: str, args: list[str]) -> None:
    """Raise a UserError for the first `--name` that the parser would reject. It accepts a name's prefix too."""
    model_options = (f"model.{name}" for name in Settings().to_flat_dict())
    known = [*CLASS_SECTIONS, *LIGHTNING_OPTIONS, *get_options(command), *model_options]
    for option in (arg.partition("=")[0] for arg in args if arg.startswith("--")):
        # Without the parser's suffixes, as in `--trainer.callbacks+` and `--data:keep`.
        name = re.split(r"[+:]", option.removeprefix("--"))[0]
        if name.partition(".")[0] not in CLASS_SECTIONS and not any(other.startswith(name) for other in known):
            hint = "".join(f" Did you mean --{match}?" for match in get_close_matches(name, known, 1))
            raise UserError(f"Unrecognized option {option}.{hint}\nSee `lightning {command} --help` for the settings.")
