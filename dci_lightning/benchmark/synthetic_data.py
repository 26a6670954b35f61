"""Synthetic data for timing, with the counts and sizes of the public benchmarks."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image

# Images and questions: VQA-RAD's training split, and SLAKE's test split.
SIZES = {"train": (315, 3064), "test": (96, 1061)}
IMAGE_SIDE = 800
ANSWER_COUNT = 476
WORDS = ("lung", "liver", "mass", "heart", "brain", "kidney", "lesion", "is", "the", "what", "where", "in", "this")


def write_table(directory: Path) -> Path:
    generator = np.random.default_rng(0)
    with (directory / "generated.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "question", "answer", "split"])
        for split, (images, questions) in SIZES.items():
            for number in range(images):
                coarse = Image.fromarray(generator.integers(256, size=(50, 50), dtype=np.uint8))
                coarse.resize((IMAGE_SIDE, IMAGE_SIDE)).convert("RGB").save(directory / f"{split}-{number}.jpg")
            for number in range(questions):
                question = " ".join(generator.choice(WORDS, generator.integers(4, 12))) + "?"
                writer.writerow([f"{split}-{number % images}.jpg", question, generator.integers(ANSWER_COUNT), split])
    return directory / "generated.csv"
