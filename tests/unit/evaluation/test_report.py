import pytest
from bs4 import BeautifulSoup
from markdown_it import MarkdownIt

from dci_lightning.evaluation.differences import Difference
from dci_lightning.evaluation.report import Report, Section, Table, format_difference


@pytest.mark.parametrize("text", ["<b>x</b> &amp;", "a|b *c* _d_ `e`", "![x](y) \\", "# x #", "- x", "1. x", "~~x~~"])
def test_text_stays_text(text):
    report = Report(text, [text], [Section(text, [text], [Table(text, [{text: text}])])])
    for page in (report.render_html(), MarkdownIt("js-default", {"html": True}).render(report.render_markdown())):
        elements = BeautifulSoup(page, "html.parser").find_all(["h1", "h2", "h3", "p", "th", "td"])
        assert [element.get_text() for element in elements] == [text] * 7


def test_the_glossary_has_only_the_terms_in_use_and_empty_columns_are_dropped():
    def create_report(difference):
        rows = [{"group": "overall", "gain": format_difference(difference), "AUROC": ""}]
        return Report("Title", ["3 seeds, 2 folds."], [Section("A", tables=[Table("", rows)])], {"fold": "A part."})

    assert list(create_report(Difference(2, 1, 3)).find_used_terms()) == ["seed", "fold"]
    assert list(create_report(Difference(2, -1, 3)).find_used_terms()) == ["seed", "†", "fold"]
    assert "AUROC" not in create_report(Difference(2, 1, 3)).render_html()
