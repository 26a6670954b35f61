"""Detection of a run whose best.ckpt is still the first stage's, because its refit has not finished."""

import shlex

import yaml

from dci_lightning.checkpoints.serialization import SELECTED_NAME, Checkpoint


def describe_unfinished_refit(checkpoint: Checkpoint) -> str | None:
    """Return a notice with the command that completes the refit, or None if `checkpoint` awaits no refit."""
    path = checkpoint.path
    if path.name != "best.ckpt":
        return None
    try:
        config = dict(yaml.safe_load(path.with_name("config.yaml").read_text(encoding="utf-8")))
    except (OSError, yaml.YAMLError, TypeError, ValueError):
        # The checkpoint is not in a run directory.
        return None
    # A refitted stage has no validation split, and a run without one is never refitted.
    if not config.get("refit") or "val" not in (checkpoint.load_provenance().stages[-1].images or {}):
        return None
    command = f"lightning fit --ckpt_path {shlex.quote(str(path.with_name('last.ckpt')))}"
    trainer = config.get("trainer", {})
    has_both_limits = all(trainer.get(name) not in (None, -1) for name in ("max_epochs", "max_steps"))
    if has_both_limits and not path.with_name(SELECTED_NAME).exists():
        command += " --trainer.max_steps -1"
    return (
        f"The run's refit has not finished, so {path} is the first stage's model, trained without the validation "
        f"split. To complete it: {command}"
    )
