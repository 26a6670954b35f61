"""The wall time of commands that are mostly start-up, beside that of importing their libraries."""

import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

PROGRAM = ("-m", "dci_lightning")
REPEAT_COUNT = 3


def measure_startup(checkpoint: Path, image: Path, data_options: list[str], output_directory: Path) -> dict[str, float]:
    """`checkpoint` has the `quick` overlay's encoders. Each time is the shortest of `REPEAT_COUNT`."""
    # The arguments of Python, and its expected exit status.
    commands = {
        "help": ([*PROGRAM, "--help"], 0),
        "mistyped_option": ([*PROGRAM, "fit", *data_options, "--model.network.widht=64"], 1),
        "splits": ([*PROGRAM, "splits", *data_options, f"--output={output_directory}"], 0),
        "lightning_import": (["-c", "import lightning"], 0),
        "ask": ([*PROGRAM, "ask", f"--ckpt_path={checkpoint}", f"--image={image}", "--question=Is this a CT?"], 0),
        "encoder_import": (["-c", "import torch; from transformers import BertModel, Dinov2Model"], 0),
    }
    durations = defaultdict(list)
    for name, (args, expected_status) in [*commands.items()] * REPEAT_COUNT:
        start_time = time.perf_counter()
        process = subprocess.run([sys.executable, *args], capture_output=True, text=True, check=False)
        durations[f"{name}_seconds"].append(time.perf_counter() - start_time)
        if process.returncode != expected_status:
            raise RuntimeError(f"{name} exited with status {process.returncode}: {process.stderr}")
    seconds = {name: min(values) for name, values in durations.items()}
    return seconds | {"ask_to_import_ratio": seconds["ask_seconds"] / seconds["encoder_import_seconds"]}
