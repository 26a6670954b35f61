"""Whether heat maps point at the anatomy that a question names, and at what the answer depends on."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np
import torch
from PIL import ImageDraw, ImageStat
from torch.nn import functional as F

from dci_lightning.audit.probes import iterate_record_batches
from dci_lightning.data.boxes import find_named_boxes
from dci_lightning.data.records import Record
from dci_lightning.evaluation.baselines import subsample_records
from dci_lightning.imaging.loading import read_image
from dci_lightning.models.base import ModelOutput, VQAModel
from dci_lightning.models.base.batches import move_batch

Point = tuple[float, float]
# The index of one of a question's images, and a point in it.
Location = tuple[int, Point]

# Each takes two passes through the vision encoder.
MAX_MASKED_QUESTIONS = 100
# As a fraction of the image's side.
MASK_SIDE = 1 / 3


def compute_pointing_accuracy(
    model: VQAModel, records: Sequence[Record], training: Sequence[Record] = ()
) -> dict[str, object] | None:
    """How often the heat map's peak, the image's center and the usual position lie in a box that the question names."""
    if not (records := [record for record in records if find_named_boxes(record, record.question)]):
        return None
    usual_points = _compute_mean_box_centers(training)

    def get_usual_point(record: Record) -> Point:
        boxes = find_named_boxes(record, record.question)
        return usual_points.get(next(name for name, box in record.boxes if box in boxes), (0.5, 0.5))

    is_peak_in_box = [
        peak is not None and _is_in_box(record, peak[1]) for record, peak, *_ in _iterate_peaks(model, records)
    ]
    return {
        "method": model.heatmap_method,
        "questions": len(records),
        "peak_in_box": 100 * fmean(is_peak_in_box),
        "centre_in_box": 100 * fmean(_is_in_box(record, (0.5, 0.5)) for record in records),
        "usual_position_in_box": 100 * fmean(_is_in_box(r, get_usual_point(r)) for r in records) if training else None,
    }


@torch.no_grad()
def measure_faithfulness(model: VQAModel, records: Sequence[Record]) -> dict[str, float]:
    """The mean drop in the answer's probability, in points, when a square at the peak or at random is masked."""
    named = [record for record in records if find_named_boxes(record, record.question)]
    generator, drops = random.Random(0), []
    sample = subsample_records(named or records, MAX_MASKED_QUESTIONS)
    for record, peak, answer, probability in _iterate_peaks(model, sample):
        index = generator.randrange(record.image_count) if record.image_count > 1 else 0
        random_point = index, (generator.random(), generator.random())
        points = peak or random_point, random_point
        drops.append([100 * (probability - _compute_masked_probability(model, record, p, answer)) for p in points])
    peak_drop, random_drop = np.mean(drops, 0).tolist()
    return {"questions": len(drops), "drop_when_peak_masked": peak_drop, "drop_when_random_masked": random_drop}


def _compute_masked_probability(model: VQAModel, record: Record, location: Location, answer: str) -> float:
    images, (index, mask_center) = [read_image(reference.path) for reference in record.images], location
    image = images[index]
    # The square stays inside the image, so that every mask has the same area.
    start = np.clip(np.array(mask_center) - MASK_SIDE / 2, 0, 1 - MASK_SIDE)
    box = np.concatenate([start, start + MASK_SIDE]) * (image.size * 2)
    ImageDraw.Draw(image).rectangle(box.tolist(), tuple(round(level) for level in ImageStat.Stat(image).mean))
    output = model.infer(move_batch(model.collate([record], [images]), model.device).inputs)
    return _compute_probabilities(model, output, [record], [answer])[0]


def _compute_probabilities(
    model: VQAModel, output: ModelOutput, records: Sequence[Record], answers: Sequence[str]
) -> list[float]:
    """Return the probability of each record's entry of `answers`."""
    candidates, scores = model.score_candidates(output, records)
    is_answer = candidates.find_columns([[answer] for answer in answers]).to(scores.device)
    return ((scores.detach() / model.temperature).softmax(1) * is_answer).sum(1).tolist()


def _iterate_peaks(model: VQAModel, records: Sequence[Record]) -> Iterator[tuple[Record, Location | None, str, float]]:
    """Yield each heat map's peak (as fractions of the image, or None if empty), the answer and its probability."""
    for _, batch in iterate_record_batches(model, records):
        output, heatmaps = model.compute_heatmaps(batch)
        answers = [answer.answer for answer in model.predict_answers(output, batch.records)]
        probabilities = _compute_probabilities(model, output, batch.records, answers)
        for record, heatmap, answer, probability in zip(batch.records, heatmaps, answers, probabilities, strict=True):
            # Interpolated as in the picture, whose peak can lie between the patches' centers.
            maps = F.interpolate(heatmap.reshape(1, -1, *heatmap.shape[-2:]), side := 64, mode="bicubic")[0]
            index, row, column = map(int, np.unravel_index(int(maps.argmax()), maps.shape))
            peak = index, ((column + 0.5) / side, (row + 0.5) / side)
            yield record, peak if heatmap.any() else None, answer, probability


def _compute_mean_box_centers(training: Sequence[Record]) -> dict[str, Point]:
    """The mean center of the training boxes with each name."""
    centers = defaultdict(list)
    for (width, height), boxes in {(r.image_hash, r.boxes): (r.image_size, r.boxes) for r in training}.values():
        for name, (left, top, right, bottom) in boxes:
            centers[name].append(((left + right) / 2 / width, (top + bottom) / 2 / height))
    return {name: (fmean(x for x, _ in points), fmean(y for _, y in points)) for name, points in centers.items()}


def _is_in_box(record: Record, point: Point) -> bool:
    x, y = point[0] * record.image_size[0], point[1] * record.image_size[1]
    boxes = find_named_boxes(record, record.question)
    return any(left <= x <= right and top <= y <= bottom for left, top, right, bottom in boxes)
