from pathlib import Path

import pytest

from dci_lightning.training.trusted_classes import require_trusted_classes
from dci_lightning.utils.errors import UserError


def describe_class(path, **arguments):
    return {"class_path": path, "init_args": arguments}


@pytest.mark.parametrize(
    "trainer",
    [
        {"strategy": "ddp", "devices": [0, 1], "max_time": "00:01:00:00", "default_root_dir": "my.runs"},
        {"precision": "bf16-mixed", "val_check_interval": 0.5, "profiler": "simple", "logger": False},
        {"strategy": describe_class("lightning.pytorch.strategies.DDPStrategy", start_method="popen")},
        {"logger": [describe_class("lightning.pytorch.loggers.CSVLogger", save_dir="a.b", name="logs")]},
        {
            "callbacks": describe_class(
                "lightning.pytorch.callbacks.ModelCheckpoint", monitor="val/overall", dirpath="x"
            )
        },
    ],
)
def test_stock_settings_are_trusted(trainer):
    assert require_trusted_classes({"trainer": trainer}, Path("config.yaml")) is None


@pytest.mark.parametrize(
    "config",
    [
        {"trainer": {"callbacks": [describe_class("untrusted.Callback")]}},
        {"trainer": {"callbacks": ["untrusted.Callback"]}},
        {"trainer": {"callbacks+": "untrusted.Callback"}},
        {"trainer.logger": "untrusted.Logger"},
        {"trainer": {"strategy": "untrusted.Strategy"}},
        {"trainer": {"plugins": {"class_path": "lightning.pytorch.plugins.Precision", "dict_kwargs": {}}}},
        {"trainer": {"callbacks": describe_class("lightning.pytorch.callbacks.LambdaCallback", setup="untrusted.run")}},
        {
            "trainer": {
                "strategy": describe_class("lightning.pytorch.strategies.DDPStrategy", ddp_comm_hook="untrusted.run")
            }
        },
        {"trainer": "other.yaml"},
        {"config": "other.yaml"},
        {"model": {"encoders": describe_class("untrusted.Settings")}},
        {"data": describe_class("dci_lightning.datamodules.base.untrusted.Data")},
    ],
)
def test_any_other_import_is_refused(config):
    with pytest.raises(UserError, match="pass it with --config"):
        require_trusted_classes(config, Path("config.yaml"))
