import subprocess
import sys

import pytest
from helpers import SMALL

from dci_lightning.cli.commands import COMMANDS, EXPERIMENT
from dci_lightning.training.experiment import DCICLI
from dci_lightning.training.options import require_known_options
from dci_lightning.utils.errors import UserError


@pytest.mark.slow
@pytest.mark.parametrize("command", [name for name in COMMANDS if COMMANDS[name].experiment_parameter == EXPERIMENT])
def test_every_option_of_the_parser_is_known(command):
    options = [option for action in DCICLI(command, SMALL).parser._actions for option in action.option_strings]
    assert len(options) > 100
    require_known_options(command, [*options, "--model.network.dep=1", "--data.images", "--seed=-1"])


@pytest.mark.parametrize(
    ("option", "expected"),
    [("--model.network.widht=8", "--model.network.width"), ("--ckpt-path", "--ckpt_path"), ("--refitt", "--refit")],
)
def test_a_mistyped_option_gets_a_suggestion(option, expected):
    with pytest.raises(UserError, match=rf"Did you mean {expected}\?"):
        require_known_options("fit", [option])


def test_a_mistyped_option_is_reported_without_importing_torch():
    code = "import sys; sys.modules['torch'] = None; from dci_lightning.cli import main; main(['fit', '--modle=1'])"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert process.stderr.startswith("Error: Unrecognized option --modle.")
