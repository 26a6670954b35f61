import pytest

from dci_lightning.cli import parse_command


def test_a_mode_takes_abbreviated_options_and_keeps_values_as_text():
    arguments = parse_command(["predict", "--ckpt=m", "--image", "007", "--question", "a: b", "--choice", "null"])[1]
    assert (arguments["images"], arguments["question"], arguments["choice"]) == ("007", ["a: b"], ["null"])


def test_a_mode_names_its_missing_option(capsys):
    with pytest.raises(SystemExit, match="2"):
        parse_command(["predict", "--ckpt_path=m", "--question=q"])
    assert "images" in capsys.readouterr().err.partition("error: ")[2]


@pytest.mark.parametrize(("name", "option"), [("predict", "--images"), ("audit", "--predictions")])
def test_help_shows_both_forms(name, option, capsys):
    assert parse_command([name, "--help"])[1] == {"experiment": ["--help"]}
    assert option in capsys.readouterr().out
