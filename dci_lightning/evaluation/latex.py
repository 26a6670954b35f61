"""Tables as LaTeX, in which a user's text stays text."""

import re
from collections.abc import Sequence
from itertools import islice

from dci_lightning.evaluation.report import INCLUDES_ZERO_MARKER, Table, convert_to_line

# A longer table is a longtable, which continues on the next page.
MAX_ROWS_PER_PAGE = 45
LATEX_ESCAPES = str.maketrans(
    {character: rf"\{character}" for character in "&%$#_{}"}
    # After the `\\` that ends a row, `[` and `*` would start its optional arguments.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"±": r"$\pm$", "≤": r"$\leq$", "≥": r"$\geq$", INCLUDES_ZERO_MARKER: r"$^\dagger$"}
)


def format_latex(table: Table, blocks: Sequence[tuple[str, int]]) -> str:
    """tabulate is not used, as it passes some LaTeX commands through.

    Args:
        table: Its first column is a label, and the others are numbers. Its title becomes a comment.
        blocks: The heading and the row count of each part of the table.
    """
    headers, *cells = table.get_cells()
    if not cells:
        return "% No results.\n"
    is_long = len(cells) + len(blocks) > MAX_ROWS_PER_PAGE
    environment, rows = "longtable" if is_long else "tabular", iter(cells)
    lines = [
        rf"% Requires \usepackage{{array, booktabs{', longtable' if is_long else ''}}}.",
        f"% {_escape_latex(table.title)}",
        r"\begingroup\footnotesize\setlength{\tabcolsep}{4pt}",
        rf"\begin{{{environment}}}{{@{{}}>{{\raggedright\hangindent=1em}}p{{12em}}{'r' * (len(headers) - 1)}@{{}}}}",
        r"\toprule",
        " & ".join(map(_escape_latex, headers)) + (r" \\ \endhead" if is_long else r" \\"),
    ]
    for heading, row_count in blocks:
        lines += [r"\midrule", rf"\multicolumn{{{len(headers)}}}{{@{{}}l}}{{\textit{{{_escape_latex(heading)}}}}} \\"]
        lines += [
            " & ".join([_escape_latex(label), *map(_format_number, numbers)]) + r" \\"
            for label, *numbers in islice(rows, row_count)
        ]
    return "\n".join([*lines, r"\bottomrule", rf"\end{{{environment}}}", "\\endgroup\n"])


def _escape_latex(text: str) -> str:
    # These pairs are ligatures.
    return re.sub(r"-(?=-)|[!?](?=`)", r"\g<0>{}", convert_to_line(text).translate(LATEX_ESCAPES))


def _format_number(cell: str) -> str:
    text = re.sub(r"(?<=\d)-", "--", re.sub(r"(?<!\d)[-+]", r"$\g<0>$", _escape_latex(cell)))
    return re.sub(r"(\(.*\)) ?", r"{\\scriptsize \1}", text).replace("$^", r"\rlap{$^").replace("dagger$", "dagger$}")
