"""`splits` and `score` read the data without importing Lightning."""

import subprocess
import sys
from pathlib import Path

import pytest
from generated_tables import create_rows, create_table

from dci_lightning.cli.data_options import load_data
from dci_lightning.utils.errors import UserError

SCRIPT = """
import sys
from pathlib import Path

from dci_lightning.cli import main

data = ["--config=experiments/table.yaml", "--config=experiments/overlays/quick.yaml", "--data.table=t.csv"]
main(["splits", *data, "--output=splits"])
Path("answers.jsonl").write_text(Path("splits/test.jsonl").read_text().replace('"answer"', '"prediction"'))
main(["score", *data, "--predictions=answers.jsonl", "--output=scores"])
assert not sys.modules.keys() & {"lightning", "transformers", "torch"}
main(["splits", f"--ckpt_path={sys.argv[1]}", "--output=run_splits"])
assert "lightning" not in sys.modules

from dci_lightning.datamodules import Table

class OwnTable(Table):
    def __init__(self, table):
        super().__init__(table)
        self.save_hyperparameters()

from lightning.pytorch import LightningDataModule

assert OwnTable("t.csv").hparams == {"table": "t.csv"} and issubclass(Table, LightningDataModule)
"""


@pytest.mark.slow
def test_lightning_is_imported_only_for_a_subclass(tmp_path):
    # This fills the cache, which needs torch.
    assert create_table(tmp_path, create_rows(tmp_path)).splits
    run = tmp_path / "run"
    run.mkdir()
    (run / "config.yaml").write_text("data: {class_path: dci_lightning.datamodules.Table, init_args: {table: t.csv}}")
    subprocess.run([sys.executable, "-c", SCRIPT, run / "best.ckpt"], check=True)
    assert Path("run_splits/test.jsonl").read_text() == Path("splits/test.jsonl").read_text()


def test_damaged_index_of_images_is_recomputed(tmp_path, empty_cache):
    expected = create_table(tmp_path, rows := create_rows(tmp_path)).splits
    (index,) = empty_cache.glob("thumbnails/*.json.gz")
    index.write_bytes(index.read_bytes()[:-8] + bytes(8))
    assert create_table(tmp_path, rows).splits == expected == create_table(tmp_path, rows).splits


def test_model_and_trainer_options_are_ignored_but_data_options_are_checked():
    options = ["--config=experiments/phantom.yaml", "--model.network.width", "8", "--trainer.max_epochs=1"]
    assert load_data("splits", [*options, "--data.split_seed", "3"]).split_seed == 3
    with pytest.raises(UserError, match="split_sed"):
        load_data("splits", [*options, "--data.split_sed=3"])
    with pytest.raises(UserError, match=r"^validation_share must be between"):
        load_data("splits", [*options, "--data.validation_share=2"])
    with pytest.raises(UserError, match="Name an experiment"):
        load_data("splits", [])
