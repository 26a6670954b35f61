import json
import shutil
from pathlib import Path

import pytest
from generated_sweeps import read_results

from dci_lightning.sweeps.report import write_report

FIXTURES = Path(__file__).parents[2] / "fixtures" / "format_1"


@pytest.fixture
def plan_path():
    shutil.copytree(FIXTURES / "sweep", "sweep")
    return Path("sweep/plans/phantom-tiny-small.json")


def test_the_report_describes_its_runs_and_only_the_columns_that_it_has(plan_path):
    page = write_report(Path("sweep")).read_text()
    for text in ("24 test questions about 4 images", "Seeds: 0, 1", "up to 3 epoch", "+51.2) †", "<dt>BDA</dt>"):
        assert text in page
    assert "PMC-CLIP" not in page and "no rewording" not in page
    plan_path.write_text(plan_path.read_text().replace('"dataset": "phantom"', '"dataset": "slake"'))
    page = write_report(Path("sweep")).read_text()
    assert "<td>86.8 / 91.3 / 88.6</td>" in page and "<dt>paper: open / closed / overall</dt>" in page


def test_titles_stay_text(plan_path):
    plan = json.loads(plan_path.read_text())
    plan["rows"]["=sum\x1b"] = plan["rows"].pop("full") | {"title": "[x] \\textbf{a} $b$ 5% <b>&\x1b[31m"}
    plan["overlay"] = "@data^^M\n\\relax"
    plan_path.write_text(json.dumps(plan))
    write_report(Path("sweep"))
    files = {
        name: Path("sweep", name).read_text() for name in ("report.html", "report.md", "tables.tex", "results.csv")
    }
    assert not any("\x1b" in text or "<b>" in text for text in files.values())
    assert r"{[}x{]} \textbackslash{}textbf\{a\} \$b\$ 5\% \textless{}b\textgreater{}\&" in files["tables.tex"]
    assert "^^" not in files["tables.tex"] and "\n\\relax" not in files["tables.tex"]
    assert read_results()["'=sum\\x1b"]["overlay"].startswith("'@data")
