"""A resumed run equals an uninterrupted one, or is refused."""

import os
import shutil
import signal
import stat
import time
from pathlib import Path

import generated
import pytest
import torch
import yaml
from fault_injection import Interrupted, InterruptSecondEpoch
from helpers import (
    SMALL,
    TINY,
    assert_same_weights,
    find_free_port,
    get_only_run,
    read_jsonl,
    run_cli,
    run_cli_expecting_error,
    start_process,
    wait_for_process,
    wait_until,
)

from dci_lightning.callbacks import checkpoints

# Six batches in an epoch.
RUN = [*SMALL, "--data.batch_size=16", "--trainer.max_epochs=3"]
SIGNAL_CALLBACK = "--trainer.callbacks+=fault_injection.SignalSecondEpoch"


def assert_equals_uninterrupted(directory, *args):
    run_cli("fit", *args, "--trainer.default_root_dir=uninterrupted")
    for name in ("last.ckpt", "best.ckpt"):
        assert_same_weights(directory / name, get_only_run("uninterrupted") / name)


def read_step(directory):
    return torch.load(directory / "last.ckpt", weights_only=True)["global_step"]


@pytest.mark.parametrize(
    ("limits", "options"),
    [
        ([2, 6, 9, 12, 17], []),
        ([1, 3], ["--trainer.accumulate_grad_batches=4"]),
        ([3, 10], ["--trainer.val_check_interval=0.5"]),
        ([8], ["--data.num_workers=1", "--model.encoders.freeze_text=true"]),
    ],
)
def test_resuming_after_max_steps_loses_no_step(limits, options):
    run_cli("fit", *RUN, *options, f"--trainer.max_steps={limits[0]}")
    for previous_limit, limit in zip(limits, [*limits[1:], -1], strict=True):
        assert read_step(get_only_run()) == previous_limit
        run_cli("fit", "--ckpt_path", get_only_run() / "last.ckpt", f"--trainer.max_steps={limit}")
    assert_equals_uninterrupted(get_only_run(), *RUN, *options, "--data.num_workers=0")


@pytest.mark.parametrize(("ratio", "expected_steps"), [(0, [6, 12, 18]), (10**9, [6, 18])])
def test_short_epochs_share_a_checkpoint_but_the_first_and_the_last_have_one(ratio, expected_steps, monkeypatch):
    steps, save_checkpoint = [], checkpoints.AtomicCheckpointIO.save_checkpoint

    def record_step(self, checkpoint, path, storage_options):
        steps.extend([checkpoint["global_step"]] * (Path(path).name == "last.ckpt"))
        save_checkpoint(self, checkpoint, path, storage_options)

    monkeypatch.setattr(checkpoints, "TRAINING_TO_WRITING_RATIO", ratio)
    monkeypatch.setattr(checkpoints.AtomicCheckpointIO, "save_checkpoint", record_step)
    run_cli("fit", *RUN)
    assert steps == expected_steps


def test_resuming_after_an_epoch_that_was_not_saved_gives_the_same_checkpoints(monkeypatch):
    monkeypatch.setattr(checkpoints, "TRAINING_TO_WRITING_RATIO", 10**9)
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(InterruptSecondEpoch, "epoch_index", 2)
        run_cli("fit", *RUN, "--trainer.callbacks+=fault_injection.InterruptSecondEpoch")
    assert read_step(get_only_run()) == 6
    run_cli("fit", *RUN, "--ckpt_path", get_only_run() / "last.ckpt")
    assert_equals_uninterrupted(get_only_run(), *RUN)


def test_a_length_in_steps_decays_to_zero_and_validates_the_final_weights():
    run_cli("fit", *RUN, "--trainer.max_epochs=-1", "--trainer.max_steps=4")
    last = torch.load(get_only_run() / "last.ckpt", weights_only=True)
    assert last["optimizer_states"][0]["param_groups"][0]["lr"] == 0
    assert last["callbacks"]["RunCheckpoint"]["best_accuracy"] is not None


def test_each_invocation_gets_its_own_max_time():
    run_cli("fit", *RUN, "--trainer.max_time=00:00:00:01", "--trainer.max_steps=2")
    contents = torch.load(last := get_only_run() / "last.ckpt", weights_only=True)
    contents["callbacks"]["Timer"]["time_elapsed"]["train"] = 7200
    torch.save(contents, last)
    run_cli("fit", "--ckpt_path", last, "--trainer.max_time=00:01:00:00", "--trainer.max_steps=-1")
    assert_equals_uninterrupted(get_only_run(), *RUN)


@pytest.mark.parametrize("batch_count", [3, 6, 9])
def test_a_stop_request_during_gradient_accumulation_loses_no_gradient(batch_count):
    args = [*RUN, "--trainer.accumulate_grad_batches=2"]
    stop = ["--trainer.callbacks+=fault_injection.StopAfterBatch", f"--trainer.callbacks.batch_count={batch_count}"]
    run_cli("fit", *args, *stop)
    assert read_step(get_only_run()) == -(-batch_count // 2)
    run_cli("fit", *args, "--ckpt_path", get_only_run() / "last.ckpt")
    assert_equals_uninterrupted(get_only_run(), *args)


def test_two_ranks_resume_within_an_epoch():
    args = [*RUN, "--trainer.devices=2", "--trainer.max_epochs=2"]
    wait_for_process(start_process("fit", *args, "--trainer.max_steps=8"))
    wait_for_process(start_process("fit", "--ckpt_path", get_only_run() / "last.ckpt", "--trainer.max_steps=-1"))
    wait_for_process(start_process("fit", *args, "--trainer.default_root_dir=uninterrupted"))
    assert_same_weights(get_only_run() / "last.ckpt", get_only_run("uninterrupted") / "last.ckpt")


def test_an_extended_run_is_reproduced_by_its_config():
    run_cli("fit", *RUN, "--trainer.max_epochs=1")
    for epoch_count in (2, 3):
        run_cli("fit", "--ckpt_path", get_only_run() / "last.ckpt", f"--trainer.max_epochs={epoch_count}")
    config = get_only_run() / "config.yaml"
    assert yaml.safe_load(config.read_text())["model"]["optimizer"]["previous_schedules"] == [[6, 1, -1], [12, 2, -1]]
    assert_equals_uninterrupted(get_only_run(), f"--config={config}")


def test_resuming_a_finished_run_changes_nothing(trained):
    directory = Path(shutil.copytree(trained, "copy"))
    run_cli("fit", "--ckpt_path", directory / "last.ckpt")
    assert all((directory / name).read_bytes() == (trained / name).read_bytes() for name in ("best.ckpt", "last.ckpt"))


@pytest.mark.parametrize(
    "option",
    [
        "data.batch_size=64",
        "data.questions_per_image=1",
        "trainer.accumulate_grad_batches=2",
        "trainer.limit_train_batches=2",
        "trainer.gradient_clip_val=1",
        "trainer.precision=bf16-mixed",
        "seed_everything=5",
    ],
)
def test_a_changed_setting_is_refused_by_name(trained, option):
    config = (trained / "config.yaml").read_text()
    assert option.partition("=")[0] in run_cli_expecting_error(
        "fit", "--ckpt_path", trained / "last.ckpt", f"--{option}"
    )
    assert (trained / "config.yaml").read_text() == config


def test_resuming_with_a_moved_table_keeps_the_other_settings(tmp_path):
    args = [*TINY, "--data.batch_size=8", "--data.split_seed=3", "--trainer.max_epochs=2"]
    run_cli("fit", "--data.table", generated.write_table(tmp_path / "old"), *args, "--trainer.max_steps=5")
    table = Path("old").rename("new") / "questions.json"
    run_cli("fit", "--ckpt_path", get_only_run() / "last.ckpt", "--data.table", table, "--trainer.max_steps=-1")
    assert_equals_uninterrupted(get_only_run(), "--data.table", table, *args)


def test_resuming_imports_no_class_from_the_config_unless_it_is_passed(trained, tmp_path, monkeypatch):
    Path("own_callback.py").write_text("import lightning\nopen('imported', 'w')\nclass Own(lightning.Callback): pass")
    monkeypatch.syspath_prepend(tmp_path)
    config = Path(shutil.copytree(trained, "copy"), "config.yaml")
    config.write_text(config.read_text().replace("callbacks: null", "callbacks: [own_callback.Own]"))
    assert "own_callback.Own" in run_cli_expecting_error("fit", "--ckpt_path=copy/last.ckpt")
    assert not list(Path().rglob("imported"))
    run_cli("fit", "--ckpt_path=copy/last.ckpt", "--config", config)
    assert list(Path().rglob("imported"))


@pytest.mark.parametrize("device_count", [1, 2])
def test_sigterm_gives_a_failing_exit_status(monkeypatch, device_count):
    monkeypatch.setenv("TEST_SIGNALS", "SIGTERM")
    process = start_process("fit", *RUN, SIGNAL_CALLBACK, f"--trainer.devices={device_count}")
    output = process.communicate(timeout=240)[0]
    assert process.returncode == 143 and "Next:" not in output
    assert read_step(get_only_run()) == 6


@pytest.fixture
def slurm_job(tmp_path):
    """The environment of a job with one task, and an `scontrol` that records its arguments."""
    scontrol = generated.write_file(tmp_path / "bin" / "scontrol", b'#!/bin/sh\necho "$@" >> call\nmv call requeued')
    scontrol.chmod(stat.S_IRWXU)
    slurm = {"JOB_ID": "41", "JOB_NAME": "job", "NTASKS": "1", "PROCID": "0", "LOCALID": "0", "NODEID": "0"}
    with pytest.MonkeyPatch.context() as job:
        for name, value in slurm.items():
            job.setenv(f"SLURM_{name}", value)
        job.setenv("PATH", f"{scontrol.parent}{os.pathsep}{os.environ['PATH']}")
        previous_handler = signal.getsignal(signal.SIGUSR1)
        yield job
        signal.signal(signal.SIGUSR1, previous_handler)


def test_a_requeued_slurm_job_continues_its_own_run_and_no_other_sees_it(trained, slurm_job):
    slurm_job.setenv("TEST_SIGNALS", "SIGUSR1 SIGTERM")
    process = start_process("fit", *RUN, SIGNAL_CALLBACK)
    process.communicate(timeout=240)
    assert process.returncode == 143 and Path("requeued").read_text() == "requeue 41\n"
    slurm_job.delenv("TEST_SIGNALS")
    preempted = get_only_run()
    # Where earlier releases left Lightning's own checkpoint, which must not be loaded.
    for directory in (preempted, Path("runs")):
        shutil.copy(trained / "last.ckpt", directory / "hpc_ckpt_1.ckpt")

    slurm_job.setenv("SLURM_JOB_ID", "42")
    run_cli("fit", *RUN, SIGNAL_CALLBACK, "--trainer.max_steps=1")
    assert read_step(Path("runs/phantom-1")) == 1 and read_step(preempted) == 6
    run_cli("test", "--ckpt_path", trained / "best.ckpt", "--output=results")
    assert read_jsonl("results/predictions.jsonl") == read_jsonl(trained / "predictions.jsonl")

    slurm_job.setenv("SLURM_JOB_ID", "41")
    slurm_job.setenv("SLURM_RESTART_COUNT", "1")
    run_cli("fit", *RUN, SIGNAL_CALLBACK)
    slurm_job.undo()
    assert not Path("runs/phantom-2").exists()
    assert_equals_uninterrupted(preempted, *RUN)


def test_slurm_tasks_without_ntasks_per_node_get_one_error(slurm_job):
    slurm_job.setenv("SLURM_NTASKS", "2")
    assert "--ntasks-per-node=2" in run_cli_expecting_error("fit", *RUN)


def wait_for_files(processes, *names, timeout):
    def has_files():
        if all(Path(name).exists() for name in names):
            return True
        for process in processes:
            assert process.poll() is None, process.stdout.read()
        return False

    wait_until(has_files, timeout)


def test_two_slurm_tasks_requeue_while_one_lags_and_resume_exactly(slurm_job):
    args = [
        *RUN,
        "--trainer.max_epochs=2",
        "--trainer.devices=2",
        "--trainer.callbacks+=fault_injection.WaitForRequeue",
    ]
    slurm = {"NTASKS": "2", "NTASKS_PER_NODE": "2", "NODELIST": "127.0.0.1", "ARRAY_JOB_ID": "40", "ARRAY_TASK_ID": "1"}
    for name, value in slurm.items():
        slurm_job.setenv(f"SLURM_{name}", value)

    def start_tasks(*options):
        slurm_job.setenv("MASTER_PORT", str(find_free_port()))
        for rank in "01":
            slurm_job.setenv("SLURM_PROCID", rank)
            slurm_job.setenv("SLURM_LOCALID", rank)
            yield start_process("fit", *args, *options)

    tasks = list(start_tasks())
    try:
        wait_for_files(tasks, "waiting-0", "waiting-1", timeout=240)
        time.sleep(1)
        for task in tasks:
            task.send_signal(signal.SIGUSR1)
        wait_for_files(tasks, "requeued", timeout=20)
        assert Path("requeued").read_text() == "requeue 40_1\n"
        for task in tasks:
            task.terminate()
        assert [task.wait(60) != 0 for task in tasks] == [True, True]
    finally:
        for task in tasks:
            task.kill()
            task.communicate()

    slurm_job.setenv("SLURM_RESTART_COUNT", "1")
    for options in ([], ["--trainer.default_root_dir=uninterrupted"]):
        for task in list(start_tasks(*options)):
            wait_for_process(task)
    assert_same_weights(get_only_run() / "last.ckpt", get_only_run("uninterrupted") / "last.ckpt")


def test_a_run_that_early_stopping_ended_trains_no_further():
    stopping = "{class_path: EarlyStopping, init_args: {monitor: val/overall, mode: max, stopping_threshold: -1}}"
    run_cli("fit", *SMALL, "--trainer.max_epochs=3", f"--trainer.callbacks=[{stopping}]")
    last = get_only_run() / "last.ckpt"
    for options, epoch in (([], 0), (["--trainer.callbacks=[]"], 2)):
        run_cli("fit", "--ckpt_path", last, *options)
        assert torch.load(last, weights_only=True)["epoch"] == epoch
