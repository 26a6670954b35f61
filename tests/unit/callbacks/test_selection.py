from types import SimpleNamespace

import pytest
import torch

from dci_lightning.callbacks import Evaluator, RunCheckpoint


class RecordingCheckpoint(RunCheckpoint):
    """Writes the epoch's index in place of its weights."""

    def _save(self, trainer, name):
        (self.directory / name).write_text(str(trainer.current_epoch))


def select_epoch(directory, scores, metric="val/overall", question_count=100, tolerance=1.0):
    """Return the index of the selected epoch. The callback is restored from its state before each one."""
    evaluator, state = Evaluator(), RecordingCheckpoint(directory).state_dict()
    evaluator.answers = dict.fromkeys(range(question_count))
    trainer = SimpleNamespace(sanity_checking=False, progress_bar_callback=None, callbacks=[evaluator])
    for epoch, score in enumerate(scores):
        trainer.current_epoch, trainer.callback_metrics = epoch, {metric: torch.tensor(score)}
        (callback := RecordingCheckpoint(directory, tolerance=tolerance)).load_state_dict(state)
        callback.on_validation_end(trainer, None)
        state = callback.state_dict()
    return int((directory / "best.ckpt").read_text())


# With 100 questions, the standard error of 80% is 4 points.
@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        pytest.param([60.0, 80.0, 78.0, 76.0], 3, id="plateau"),
        pytest.param([60.0, 80.0, 75.0, 70.0], 1, id="overfitting"),
        pytest.param([80.0, 77.0, 74.0, 71.0], 1, id="gradual decline"),
        pytest.param([80.0, 70.0, 79.0], 2, id="recovery"),
        pytest.param([100.0, 100.0, 99.0], 1, id="no error"),
        pytest.param([0.0, 0.0], 1, id="no correct answer"),
    ],
)
def test_last_epoch_within_one_standard_error_of_the_peak_is_selected(tmp_path, scores, expected):
    assert select_epoch(tmp_path, scores) == expected


def test_without_a_tolerance_the_last_peak_is_selected(tmp_path):
    assert select_epoch(tmp_path, [80.1, 70.0, 80.1, 80.0], tolerance=0.0) == 2


def test_tolerance_shrinks_with_the_question_count(tmp_path):
    assert select_epoch(tmp_path, [80.0, 79.7, 79.0], question_count=10_000) == 1


@pytest.mark.parametrize("metric", ["val/selection", "val/balanced"])
def test_weighted_scores_select_the_last_peak(tmp_path, metric):
    assert select_epoch(tmp_path, [80.1, 70.0, 80.1, 80.0], metric) == 2
