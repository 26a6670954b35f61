"""The time and memory of scoring with intervals, in the worst case of one cluster for each question."""

import random
import time
import tracemalloc
from pathlib import Path

from dci_lightning.data.records import Record
from dci_lightning.evaluation.predictions import Predictions

PREDICTION_COUNT = 100_000
GROUP_COUNTS = {"site": 20, "scanner": 8, "sex": 2}
OPEN_ANSWERS = [
    f"{side} {part} {number}" for side in ("left", "right") for part in ("lobe", "rib") for number in range(250)
]


def generate_predictions(count: int) -> Predictions:
    """Half are yes/no questions with scores, and half are open. Every prediction is a distinct sentence."""
    generator, predictions = random.Random(0), Predictions([], [], [])
    for index in range(count):
        answers, answer_type = (("yes", "no"), "closed") if index % 2 else (OPEN_ANSWERS, "open")
        question = "Is there a mass?" if index % 2 else "Where is the mass?"
        answer, question_type = generator.choice(answers), str(generator.randrange(10))
        record = Record(str(index), Path(), question, answer, answer_type, question_type, patient=str(index))
        record.image_hash = record.pixel_hash = f"{generator.getrandbits(128):032x}"
        record.metadata = {column: str(generator.randrange(size)) for column, size in GROUP_COUNTS.items()}
        predictions.records.append(record)
        predicted = answer if generator.random() < 0.5 else generator.choice(answers)
        predictions.texts.append(f"{predicted}, which is what the image shows. It is study S{index} of this series.")
        predictions.yes_probabilities.append(generator.random())
    return predictions


def measure_scoring() -> dict[str, float]:
    predictions = generate_predictions(PREDICTION_COUNT)
    started = time.perf_counter()
    scores = predictions.compute_scores()
    seconds = time.perf_counter() - started
    # A second pass, because tracing allocations is slow.
    tracemalloc.start()
    try:
        predictions.compute_scores()
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    return {
        "scoring_predictions": scores["questions"]["overall"],
        "scoring_clusters": scores["clusters"]["overall"],
        "scoring_groups": len(scores["questions"]),
        "scoring_seconds": seconds,
        "scoring_peak_gigabytes": peak_bytes / 1e9,
    }
