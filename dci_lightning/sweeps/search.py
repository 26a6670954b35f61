"""A search over settings, which gives every variant of a study the same candidates."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dci_lightning.sweeps import worker
from dci_lightning.sweeps.planner import StudyRequest, plan_study, read_title
from dci_lightning.sweeps.runs import read_result
from dci_lightning.sweeps.scheduler import execute_jobs, exit_on_sigterm
from dci_lightning.training.configs import EXPERIMENTS_DIRECTORY
from dci_lightning.utils.errors import UserError, escape_control_characters

SEARCH_DIRECTORY = EXPERIMENTS_DIRECTORY / "search"


def select_candidates(
    request: StudyRequest, candidates: Sequence[Path], output_directory: Path, slot_count: int
) -> StudyRequest:
    """Return `request` with each variant's best candidate, by the validation score of the first seed.

    The unchanged settings are always a candidate, and win a tie. The winner's run is reused as the first seed's.
    """
    options = [None, *candidates]
    trials = []
    for option in options:
        name, choices = (
            f"{request.name}-{option.stem if option else 'unchanged'}",
            dict.fromkeys(request.variants, option),
        )
        trial = replace(request, name=name, seeds=request.seeds[:1], choices=choices)
        trials.append(plan_study(trial, output_directory, plans_name="search").runs)
    pending = {run.directory: run for runs in trials for run in runs if not run.is_finished}
    print(f"\nSearch: {len(pending)} run(s) to do.", flush=True)
    with exit_on_sigterm():
        execute_jobs(list(pending.values()), worker.execute_run, slot_count)

    selected = {}
    for name, runs in zip(request.variants, zip(*trials, strict=True), strict=True):
        scores = []
        for run in runs:
            result = read_result(run.directory)
            if result is None or result.metrics.get("validation_score") is None:
                raise UserError(
                    f"The search requires a validation score from {run.directory}, which has not finished or has none. "
                    "The same command retries an unfinished run."
                )
            scores.append(result.metrics["validation_score"])
        selected[name] = option = options[scores.index(max(scores))]
        choice, values = (read_title(option) or option.stem) if option else "unchanged", [f"{s:.1f}" for s in scores]
        print(escape_control_characters(f"{request.dataset} {name}: {choice} (validation: {', '.join(values)})"))
    return replace(request, choices=selected)
