"""`lightning export`."""

from dci_lightning.checkpoints.export import export_checkpoint
from dci_lightning.cli.data_options import load_data


def export(ckpt_path: str, output: str) -> None:
    export_checkpoint(ckpt_path, output, lambda: load_data("test", [f"--ckpt_path={ckpt_path}"]))
