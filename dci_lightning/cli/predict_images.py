"""`lightning predict --images`. Images are streamed, so neither memory nor the cache grows with the directory."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from dci_lightning.checkpoints.serialization import get_run_directory
from dci_lightning.datamodules.readers.directories import find_images
from dci_lightning.imaging.loading import MAX_DECODING_THREADS, create_decoding_pool
from dci_lightning.inference.answer_files import create_output_directory, describe_answer, write_answers
from dci_lightning.inference.predictor import Predictor
from dci_lightning.models.base import Answer
from dci_lightning.utils.errors import UserError, raise_if_problems, require, summarize_items
from dci_lightning.utils.progress import report_progress

log = logging.getLogger(__name__)

NO_ANSWER = Answer("", 0.0, [])


def predict_images(
    ckpt_path: str, images: str, question: list[str], choice: list[str] | None, output: str | None, abstain: bool
) -> None:
    root = Path(images).expanduser().absolute()
    require(images and root.exists(), f"--images names {images!r}, which does not exist.")
    with report_progress("Loading the model"):
        predictor = Predictor(ckpt_path, abstain=abstain)
    paths, other_files = find_images(root, group_series=bool(predictor.model.summary.slice_count))
    require(paths, f"--images names {images!r}, which has no image files.")
    if other_files:
        names = summarize_items([str(path.relative_to(root)) for path in other_files])
        log.warning(f"Skipping {len(other_files):,} file(s) that are not images: {names}")
    # A Hub name has no run directory.
    checkpoint_path = Path(ckpt_path).expanduser()
    run_directory = get_run_directory(checkpoint_path) if checkpoint_path.exists() else Path()
    rows: list[dict[str, Any]] = []
    directory = None
    try:
        with report_progress(f"Answering about {len(paths):,} image(s)", len(paths)) as add_completed:
            for path, answers, error in _iterate_answers(predictor, paths, question, choice):
                # Not before the questions have been accepted, and not after hours of work.
                directory = directory or create_output_directory(output, run_directory)
                rows += [
                    {"id": str(len(rows) + index), "image": str(path), "question": text}
                    | describe_answer(answer)
                    | {"error": error}
                    for index, (text, answer) in enumerate(zip(question, answers, strict=True), 1)
                ]
                add_completed(1)
    finally:
        # An interrupted run keeps its answers.
        if directory:
            write_answers(directory, rows)
    raise_if_problems([*dict.fromkeys(row["error"] for row in rows if row["error"])], images)


def _iterate_answers(
    predictor: Predictor, paths: Sequence[Path], questions: list[str], choices: list[str] | None
) -> Iterator[tuple[Path, list[Answer], str | None]]:
    """Yield each path with its answers, and with its error if it is unreadable."""

    def read_images(path: Path) -> list[Image.Image] | str:
        try:
            return predictor.read_images(path)
        except UserError as error:
            return str(error) if str(path) in str(error) else f"{path}: {error}"

    with create_decoding_pool() as pool:
        for path, result in zip(paths, pool.map(read_images, paths, buffersize=MAX_DECODING_THREADS), strict=True):
            if isinstance(result, str):
                yield path, [NO_ANSWER] * len(questions), result
            else:
                yield path, predictor.ask_many(result, questions, [choices] * len(questions)), None
