"""audit.json, and the end of the audit's terminal output."""

import textwrap
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dci_lightning.audit.verdict import Verdict
from dci_lightning.evaluation.result_files import format_json, write_results
from dci_lightning.utils.errors import escape_control_characters

FORMAT = 1
LINE_WIDTH = 110


def write_audit(directory: Path, results: Mapping[str, Any], verdict: Verdict) -> None:
    """Save `results` with the verdict, and print the verdict, which ends with its findings."""
    findings = [finding._asdict() for finding in verdict.findings]
    contents = {"format": FORMAT, **results, "tests": verdict.evidence.to_dict(), "omitted": verdict.omitted}
    # A prediction may hold a lone surrogate, which UTF-8 cannot encode but JSON can escape.
    text = format_json(contents | {"findings": findings}).encode("utf-8", "backslashreplace").decode()
    write_results(directory, {"audit.json": text})
    names_by_reason = defaultdict(list)
    for name, reason in verdict.omitted.items():
        names_by_reason[reason].append(name)
    for reason, names in names_by_reason.items():
        print(escape_control_characters(f"Omitted ({', '.join(names)}): {reason}"))
    if count := verdict.evidence.unextracted_count:
        print(f"{count:,} prediction(s) name no single answer of the audited questions, and count as wrong.")
    print(f"Saved as {directory / 'audit.json'}\n")
    print("Findings, most serious first:" if findings else "No findings in the tests that ran.")
    for number, finding in enumerate(verdict.findings, 1):
        paragraph = escape_control_characters(f"{number}. {finding.message}")
        print(textwrap.fill(paragraph, LINE_WIDTH, subsequent_indent="   ", break_on_hyphens=False))
