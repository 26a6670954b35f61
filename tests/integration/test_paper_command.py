"""The paper's command from empty caches, against loopback copies of the Hub and of OSF."""

import hashlib
import io
import json
import os
import sys
import zipfile
from types import SimpleNamespace
from unittest.mock import patch
from urllib.parse import urlsplit

import generated
import pytest
import torch
from generated_encoders import BERT, RESNET, PmcClipWeights, write_wordpiece_files
from helpers import get_only_run, load_weights, read_json, start_process, wait_for_process
from mirror_server import COMMIT, MirrorServer

from dci_lightning.datamodules import VQARAD
from dci_lightning.models.encoders import pmc_clip

QUESTIONS_FILE, IMAGE_DIRECTORY = "VQA_RAD Dataset Public.json", "VQA_RAD Image Folder"
TOKENIZER = "microsoft/BiomedNLP-BiomedBERT-base-uncased-abstract-fulltext"
WEIGHTS_PATH = "/datasets/axiong/pmc_oa_beta/resolve/main/checkpoint.pt"
VOCABULARY_PATH = f"/{TOKENIZER}/resolve/main/vocab.txt"
# The command line, after it applies the JSON overrides in its environment. Lightning starts other ranks from this file.
PROGRAM = """
import json, os
from dci_lightning.cli import main
from dci_lightning.datamodules import VQARAD
from dci_lightning.models.encoders import pmc_clip

for target, overrides in zip((VQARAD, pmc_clip), json.loads(os.environ["TEST_OVERRIDES"])):
    for name, value in overrides.items():
        assert hasattr(target, name), name
        setattr(target, name, value)
main()
"""


def stream_archive(directory):
    """A flat archive, as OSF writes it to a stream: each member's size follows its data."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(SimpleNamespace(write=buffer.write, flush=buffer.flush), "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(directory.iterdir()):
            archive.write(path, path.name)
    return buffer.getvalue()


class Mirror(MirrorServer):
    def __init__(self, directory):
        super().__init__({})
        self.directory = directory
        self.data_overrides, self.encoder_overrides = {}, {}
        tokenizer_files = list(write_wordpiece_files(directory / "tokenizer").iterdir())
        tree = [{"type": "file", "path": f.name, "size": f.stat().st_size, "oid": "0" * 40} for f in tokenizer_files]
        self.files = {
            f"/api/models/{TOKENIZER}": json.dumps({"id": TOKENIZER, "sha": COMMIT}).encode(),
            f"/api/models/{TOKENIZER}/tree/main": json.dumps(tree).encode(),
            **{f"/{TOKENIZER}/resolve/main/{file.name}": file.read_bytes() for file in tokenizer_files},
        }

    def add_weights(self, resnet_config, bert_config):
        weights = PmcClipWeights(resnet_config, bert_config)
        self.files[WEIGHTS_PATH] = weights.write_checkpoint(self.directory / "checkpoint.pt").read_bytes()
        self.redirected_paths.add(WEIGHTS_PATH)
        return weights

    def add_vqarad(self, directory):
        questions_url, images_url = urlsplit(VQARAD.questions_url), urlsplit(VQARAD.images_url)
        self.files[questions_url.path] = (directory / QUESTIONS_FILE).read_bytes()
        self.files[images_url.path] = stream_archive(directory / IMAGE_DIRECTORY)
        self.redirected_paths.add(questions_url.path)
        self.data_overrides["questions_url"] = self.url + questions_url.path
        self.data_overrides["images_url"] = f"{self.url}{images_url.path}?{images_url.query}"

    def start_fit(self, *options):
        (script := self.directory / "program.py").write_text(PROGRAM)
        overrides = json.dumps([self.data_overrides, self.encoder_overrides])
        with patch.dict(os.environ, TEST_OVERRIDES=overrides):
            args = ["fit", "--config", "experiments/vqarad.yaml", "--trainer.max_steps=2", *options]
            return start_process(*args, program=[sys.executable, script])


@pytest.fixture
def mirror(tmp_path, monkeypatch, empty_cache):
    for name in [name for name in os.environ if name.upper().startswith("HF_") or name.upper().endswith("_PROXY")]:
        monkeypatch.delenv(name)
    with Mirror(tmp_path / "mirror") as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
        yield server


@pytest.fixture
def small_weights(mirror):
    """Fills the mirror with generated VQA-RAD and a shrunken PMC-CLIP."""
    directory = generated.write_vqarad(mirror.directory / "vqa-rad")
    # D_v's 64 prototypes need 16 training images, so each pair of questions gets its own.
    rows = read_json(directory / QUESTIONS_FILE)
    for index, row in enumerate(rows):
        row["image_name"] = f"synpic{index // 2}.jpg"
        generated.write_file(directory / IMAGE_DIRECTORY / row["image_name"], generated.encode_image(index // 2))
    generated.write_file(directory / QUESTIONS_FILE, rows)
    mirror.add_vqarad(directory)
    mirror.data_overrides["questions_sha256"] = hashlib.sha256((directory / QUESTIONS_FILE).read_bytes()).hexdigest()
    mirror.data_overrides["published"] = {"train": 108, "test": 24}
    mirror.encoder_overrides = {"RESNET": RESNET, "BERT": BERT}
    return mirror.add_weights(RESNET, BERT)


def assert_trained_from(weights):
    state_dict = load_weights(get_only_run() / "last.ckpt")
    for key, initial in (
        ("model.vision.visual.conv1.weight", weights.visual.conv1.weight),
        ("model.text.text_projection", weights.projection),
    ):
        assert not torch.equal(state_dict[key], initial)
        torch.testing.assert_close(state_dict[key], initial, atol=1e-3, rtol=0)


def test_fit_downloads_everything_despite_rate_limits(mirror, small_weights):
    requests = [(method, path) for method in ("HEAD", "GET") for path in (WEIGHTS_PATH, VOCABULARY_PATH)]
    requests += [("GET", path) for path in mirror.files if path.startswith("/api/")]
    mirror.pending_statuses = dict.fromkeys(requests, 429)
    wait_for_process(mirror.start_fit())
    assert not mirror.pending_statuses
    assert_trained_from(small_weights)


def test_two_ranks_download_and_train(mirror, small_weights):
    wait_for_process(mirror.start_fit("--trainer.devices=2"))
    assert_trained_from(small_weights)


def test_failed_weights_download_reports_its_cause(mirror, small_weights):
    mirror.pending_statuses["HEAD", WEIGHTS_PATH] = 403
    process = mirror.start_fit()
    output = process.communicate(timeout=240)[0]
    assert process.returncode == 1 and "Traceback" not in output
    assert "403 Forbidden" in output and "--model.encoders.pmc_clip_weights" in output


@pytest.mark.skipif("DCI_TEST_FULL_SIZE" not in os.environ, reason="takes minutes; set DCI_TEST_FULL_SIZE=1")
@pytest.mark.parametrize("options", [[], ["--trainer.devices=2"]], ids=["default", "two_ranks"])
def test_fit_at_full_size_on_real_data(mirror, real_data, options):
    mirror.add_vqarad(real_data / "vqa-rad")
    weights = mirror.add_weights(pmc_clip.RESNET, pmc_clip.BERT)
    process = mirror.start_fit(*options)
    output = process.communicate(timeout=1800)[0]
    assert process.returncode == 0, output
    assert_trained_from(weights)
