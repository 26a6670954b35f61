"""The DataModules and DCIModule as ordinary Lightning components."""

import csv
import importlib.util
import pickle
import sys
from pathlib import Path

import generated
import pytest
import torch
from helpers import (
    SMALL,
    TINY,
    get_only_run,
    read_code_blocks,
    read_jsonl,
    run_cli,
    run_cli_expecting_error,
    start_process,
    wait_for_process,
)
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

import dci_lightning
from dci_lightning.callbacks import Dictionaries
from dci_lightning.data.batch import VQABatch
from dci_lightning.datamodules import SLAKE, SLAKECP, VQARAD, PathVQA, Phantom, Table
from dci_lightning.models.encoders import VisionEncoder
from dci_lightning.module import DCIModule
from dci_lightning.settings import EncoderSettings, NetworkSettings

DATAMODULES = {
    "vqarad": lambda root, **options: VQARAD(root=str(generated.write_vqarad(root)), **options),
    "slake": lambda root, **options: SLAKE(root=str(generated.write_slake(root)), **options),
    "slake_cp": lambda root, **options: SLAKECP(root=str(generated.write_slake(root)), **options),
    "pathvqa": lambda root, **options: PathVQA(root=str(generated.write_pathvqa_jsonl(root)), **options),
    "table": lambda root, **options: Table(str(generated.write_table(root)), **options),
    "phantom": lambda root, **options: Phantom(images=8, **options),
}
SETTINGS = (EncoderSettings("tiny", "tiny"), NetworkSettings(width=16, prototypes=4, intervention=True))


def create_trainer(**options):
    return Trainer(**{"max_epochs": 1, "accelerator": "cpu", "logger": False, "enable_progress_bar": False} | options)


def read_metrics(directory):
    with next(Path(directory).rglob("metrics.csv")).open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("name", DATAMODULES)
def test_a_datamodule_needs_no_trainer_or_model(tmp_path, name):
    data = DATAMODULES[name](tmp_path / "data", batch_size=8)
    data.prepare_data()
    data.setup("fit")
    batch = next(iter(data.train_dataloader()))
    assert isinstance(batch, VQABatch) and (batch.images.shape, batch.images.dtype) == ((8, 3, 224, 224), torch.uint8)
    records = {record.id: record for record in data.get_records("train")}
    assert [(records[i].question, records[i].answer) for i in batch.ids] == [*zip(*batch[1:3], strict=True)]
    assert [i for batch in data.predict_dataloader() for i in batch.ids] == [r.id for r in data.get_records("predict")]


def test_the_documented_model_trains_on_every_datamodule_with_workers_and_ddp(tmp_path):
    Path("example.py").write_text(read_code_blocks("python.md", "python")[1])
    datamodules = [create(tmp_path / name, image_size=32, num_workers=1) for name, create in DATAMODULES.items()]
    Path("datamodules.pickle").write_bytes(pickle.dumps(datamodules))
    Path("train_all.py").write_text(
        "import multiprocessing, pickle\n"
        "from example import ImageOnly, Trainer\n"
        "if __name__ == '__main__':\n"
        "    multiprocessing.set_forkserver_preload(['example'])\n"
        "    exec(open('example.py').read(), {'__name__': '__main__'})\n"
        "    for data in pickle.load(open('datamodules.pickle', 'rb')):\n"
        "        trainer = Trainer(max_epochs=1, accelerator='cpu', devices=2, strategy='ddp', logger=False)\n"
        "        trainer.fit(ImageOnly(sorted({r.answer for r in data.get_records('train')})), data)\n"
        "        assert trainer.global_step > 0 and 'accuracy' in trainer.callback_metrics\n"
        "        print(f'trained on {trainer.world_size}')\n"
    )
    output = wait_for_process(start_process("train_all.py", program=[sys.executable]))
    assert output.count("trained on 2") == 2 * len(DATAMODULES)


def test_the_documented_dci_example():
    namespace = {}
    exec(read_code_blocks("python.md", "python")[0], namespace)
    data, answers = namespace["data"], namespace["answers"]
    assert [answer.id for answer in answers] == [record.id for record in data.get_records("test")]
    predictor = dci_lightning.load(namespace["trainer"].checkpoint_callback.best_model_path, "cpu")
    record = data.get_records("test")[0]
    assert predictor.ask(record.image, record.question).confidence == pytest.approx(answers[0].confidence, abs=1e-4)
    assert isinstance(next(iter(data.val_dataloader())), VQABatch)
    assert pickle.loads(pickle.dumps(namespace["module"])).model.answers.texts == predictor.model.answers.texts


def test_adding_the_dictionaries_callback_by_hand_changes_nothing():
    dictionaries = []
    for options in ({}, {"callbacks": [Dictionaries()], "use_distributed_sampler": False}):
        torch.manual_seed(0)
        create_trainer(**options).fit(module := DCIModule(*SETTINGS), Phantom(images=16))
        dictionaries.append(module.model.network.visual_dictionary())
    assert torch.equal(*dictionaries)


def test_losses_and_hyperparameters_reach_any_logger():
    create_trainer(logger=CSVLogger("logs"), log_every_n_steps=2).fit(DCIModule(*SETTINGS), Phantom(images=16))
    logged = {name for row in read_metrics("logs") for name, value in row.items() if value}
    assert {"loss/total", "loss/total_step", "information/I_C", "learning_rate", "val/overall"} <= logged
    hyperparameters = next(Path("logs").rglob("hparams.yaml")).read_text()
    assert "network.width: 16" in hyperparameters and "data: phantom" in hyperparameters


def test_an_epochs_loss_is_the_mean_over_its_own_questions():
    losses = {0: [], 1: []}

    class RecordingModule(DCIModule):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            losses[self.current_epoch] += [outputs["terms"]["loss/total"].item()] * len(batch.targets)

    create_trainer(logger=CSVLogger("logs"), max_epochs=2).fit(RecordingModule(*SETTINGS), Phantom(images=17))
    logged = [float(row["loss/total"]) for row in read_metrics("logs") if row["loss/total"]]
    assert logged == pytest.approx([sum(values) / len(values) for values in losses.values()], rel=1e-5)


def test_several_validation_loaders_are_scored_separately():
    class TwoLoaders(Phantom):
        def val_dataloader(self):
            return [super().val_dataloader(), self.test_dataloader()]

    trainer, module, data = create_trainer(), DCIModule(*SETTINGS), TwoLoaders(images=32)
    trainer.fit(module, data)
    first, second = (trainer.callback_metrics[name] for name in ("val/overall", "val_1/overall"))
    assert first == trainer.validate(module, Phantom(images=32))[0]["val/overall"]
    assert first != second == trainer.test(module, data)[0]["test/overall"]


def test_plain_dataloaders_and_forward_agree_with_the_datamodule():
    trainer, module, data = create_trainer(), DCIModule(*SETTINGS), Phantom(images=16, image_size=64)
    with pytest.raises(dci_lightning.UserError, match=r"module\.build"):
        create_trainer().fit(module, data.train_dataloader())
    module.build(data)
    loaders = data.train_dataloader(), [data.val_dataloader(), data.test_dataloader()]
    trainer.fit(module, *loaders)
    from_loader = [answer for batch in create_trainer().predict(module, data.predict_dataloader()) for answer in batch]
    expected = [answer for batch in create_trainer().predict(module, data) for answer in batch]
    assert [a.confidence for a in from_loader] == pytest.approx([a.confidence for a in expected], abs=1e-4)
    indices = module.eval()(next(iter(data.predict_dataloader()))).logits.argmax(1)
    assert [module.model.answers.texts[index] for index in indices] == [answer.answer for answer in expected[:32]]


def test_ckpt_path_brings_its_own_answers_and_settings(trained):
    batches = create_trainer().predict(DCIModule(), Phantom(images=128), ckpt_path=trained / "best.ckpt")
    expected = [line["prediction"] for line in read_jsonl(trained / "predictions.jsonl")]
    assert [answer.answer for batch in batches for answer in batch] == expected


@pytest.mark.parametrize(
    "map_location", [None, "cpu", torch.device("cpu"), {"cuda:0": "cpu"}, lambda storage, _: storage]
)
def test_load_from_checkpoint_takes_map_location(trained, map_location):
    module = DCIModule.load_from_checkpoint(trained / "best.ckpt", map_location=map_location)
    assert module.device.type == "cpu" and module.hparams["network.width"] == 32


def test_a_subclasss_parameters_are_trained_and_restored():
    class Scaled(DCIModule):
        def __init__(self, *args, initial_scale=1.0, **kwargs):
            super().__init__(*args, **kwargs)
            self.scale = torch.nn.Parameter(torch.tensor(initial_scale))

        def forward(self, batch):
            output = super().forward(batch)
            return output._replace(logits=output.logits * self.scale)

    trainer = create_trainer(callbacks=[checkpoint := ModelCheckpoint()])
    trainer.fit(module := Scaled(*SETTINGS), Phantom(images=16))
    assert 1 != module.scale == Scaled.load_from_checkpoint(checkpoint.best_model_path, initial_scale=5.0).scale


def test_a_user_defined_encoder_trains_and_reloads():
    class OneConvolution(VisionEncoder):
        def __init__(self):
            super().__init__(image_size=32)
            self.convolution = torch.nn.Conv2d(3, 8, 8, stride=8)

        def encode(self, images):
            feature_map = self.convolution(images)
            return feature_map.mean((2, 3)), feature_map

    trainer, data, encoder = create_trainer(), Phantom(images=16), OneConvolution()
    initial_weight = encoder.convolution.weight.detach().clone()
    trainer.fit(module := DCIModule(*SETTINGS, vision_encoder=encoder), data)
    assert not encoder.convolution.weight.equal(initial_weight)
    assert module.hparams["encoders.vision"] == "custom:OneConvolution"
    path, record = trainer.checkpoint_callback.best_model_path, data.get_records("test")[0]
    with pytest.raises(dci_lightning.UserError, match="vision_encoder=INSTANCE"):
        dci_lightning.load(path)
    restored = DCIModule.load_from_checkpoint(path, vision_encoder=OneConvolution())
    answer = dci_lightning.load(path, "cpu", vision_encoder=OneConvolution()).ask(record.image, record.question)
    assert answer.confidence == pytest.approx(trainer.predict(restored, data)[0][0].confidence, abs=1e-4)


@pytest.mark.parametrize("monitor", ["val/closed", "loss/total", "information/I_C", "dictionary/drift"])
def test_stock_callbacks_and_loggers_from_the_command_line(monitor):
    Path("stock.yaml").write_text(
        "trainer:\n"
        "  logger: {class_path: CSVLogger, init_args: {save_dir: logs}}\n"
        "  log_every_n_steps: 1\n"
        "  callbacks:\n"
        f"    - {{class_path: EarlyStopping, init_args: {{monitor: {monitor}, patience: 1, min_delta: 1000}}}}\n"
        f"    - {{class_path: ModelCheckpoint, init_args: {{monitor: {monitor}, save_top_k: -1}}}}\n"
        "    - {class_path: LearningRateMonitor}\n"
    )
    run_cli("fit", *SMALL, "--config=stock.yaml", "--trainer.max_epochs=5")
    first, _ = sorted((get_only_run() / "checkpoints").glob("*.ckpt"))
    assert {monitor, "lr-AdamW/pg1"} <= read_metrics("logs")[0].keys()
    assert "phantom: test" in run_cli("test", "--ckpt_path", first)
    assert "phantom: test" in run_cli("test", *SMALL, "--config=stock.yaml")
    run_cli("fit", "--ckpt_path", get_only_run() / "last.ckpt")


def test_the_wandb_logger_runs_offline_or_names_its_package(monkeypatch):
    args = ["fit", *SMALL, "--trainer.logger=WandbLogger", "--trainer.logger.offline=true"]
    if importlib.util.find_spec("wandb") is None:
        assert "wandb" in run_cli_expecting_error(*args).partition("not installed")[2]
    else:
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        wait_for_process(start_process(*args))
        assert b"loss/total" in next(Path("wandb").glob("offline-run-*/*.wandb")).read_bytes()


def test_the_documented_data_set_trains_from_the_command_line(tmp_path, monkeypatch):
    (code,) = (code for code in read_code_blocks("extending.md", "python") if "ClassDirectories" in code)
    Path("my_module.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    for seed in range(12):
        path = Path("scans", "train" if seed < 9 else "test", generated.ORGANS[seed % 2], f"{seed}.png")
        generated.write_file(path, generated.encode_image(seed, "PNG"))
    Path("own.yaml").write_text("data: {class_path: my_module.ClassDirectories, init_args: {root: scans}}")
    run_cli("fit", "--config=own.yaml", *TINY)
    assert "scans: test" in run_cli("test", "--config=own.yaml", *TINY)
    assert len(read_jsonl(get_only_run() / "predictions.jsonl")) == 3
