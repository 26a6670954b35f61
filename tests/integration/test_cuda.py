"""The paths that only a GPU takes."""

import pytest
import torch
import transformers
from fault_injection import Interrupted
from generated_vlms import get_vlm_options, write_vlm
from helpers import (
    SMALL,
    assert_same_weights,
    get_only_run,
    load_weights,
    read_json,
    read_jsonl,
    run_cli,
    start_process,
    wait_for_process,
)
from lightning.pytorch import Trainer
from torch.testing import assert_close

import dci_lightning
from dci_lightning.callbacks.cuda_graphs import GraphedForward
from dci_lightning.datamodules import Phantom
from dci_lightning.models import encoders
from dci_lightning.models.encoders.tokenization import train_word_tokenizer
from dci_lightning.models.encoders.transformers_text import TEXT_TYPES, TransformersText
from dci_lightning.models.encoders.transformers_vision import VISION_TYPES
from dci_lightning.models.fusion.features import encode_in_float32
from dci_lightning.module import DCIModule
from dci_lightning.settings import EncoderSettings, NetworkSettings

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

GPU = [
    *SMALL,
    "--trainer.accelerator=gpu",
    "--trainer.devices=1",
    "--data.images=64",
    "--cuda_graphs=true",
    "--trainer.deterministic=true",
]
FROZEN = ["--model.encoders.freeze_vision=true", "--model.encoders.freeze_text=true"]
# Dropout draws depend on a tensor's shape.
NO_DROPOUT = ["--model.network.dropout=0"]
QUESTIONS = ["Is there a mass in the left lung?", "Which organ?"]


def read_gradients(root):
    """AdamW's first moment is their running mean."""
    state = torch.load(get_only_run(root) / "last.ckpt", "cpu", weights_only=True)["optimizer_states"][0]["state"]
    return torch.cat([state[key]["exp_avg"].flatten() for key in sorted(state)])


def compute_relative_error(first, second):
    return float((first - second).norm() / second.norm())


@pytest.mark.parametrize(
    "options",
    [
        [],
        FROZEN,
        ["--model.network.decoder=text", "--trainer.strategy=ddp"],
        ["--config=experiments/ablations/baseline.yaml"],
        ["--trainer.strategy=ddp"],
        ["--trainer.accumulate_grad_batches=2"],
        ["--data.questions_per_image=1", "--model.network.depth=2"],
    ],
    ids=" ".join,
)
def test_graphs_give_the_same_gradients(options, capsys):
    run = (lambda *args: wait_for_process(start_process(*args))) if "--trainer.strategy=ddp" in options else run_cli
    for graphs in ("true", "false"):
        location = [f"--cuda_graphs={graphs}", f"--trainer.default_root_dir={graphs}"]
        output = run("fit", *GPU, *NO_DROPOUT, "--model.optimizer.lr=1e-5", *options, *location)
        assert "runs eagerly" not in output + capsys.readouterr().err
    assert compute_relative_error(read_gradients("true"), read_gradients("false")) < 0.01


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there are not two GPUs")
def test_two_gpus_give_the_same_gradients_as_one():
    for devices in (1, 2):
        location = [f"--trainer.devices={devices}", f"--trainer.default_root_dir={devices}"]
        wait_for_process(start_process("fit", *GPU, *NO_DROPOUT, "--model.optimizer.lr=1e-5", *location))
    assert compute_relative_error(read_gradients("2"), read_gradients("1")) < 0.01


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_a_gpu_run_learns_and_answers_the_same_on_a_cpu(precision):
    longer = ["--trainer.max_epochs=6", "--data.images=256", "--trainer.gradient_clip_val=1"]
    run_cli("fit", *GPU, *longer, f"--trainer.precision={precision}")
    best = f"--ckpt_path={get_only_run() / 'best.ckpt'}"
    for accelerator in ("gpu", "cpu"):
        run_cli(
            "validate", best, f"--trainer.accelerator={accelerator}", "--trainer.devices=1", "--output", accelerator
        )
    assert read_json("gpu/validation_metrics.json")["accuracy"]["overall"] > 60
    on_gpu, on_cpu = (read_jsonl(f"{directory}/validation_predictions.jsonl") for directory in ("gpu", "cpu"))
    assert [line["confidence"] for line in on_gpu] == pytest.approx([line["confidence"] for line in on_cpu], abs=1e-3)


def test_the_audit_finds_a_leak_on_a_gpu():
    run_cli("fit", *GPU, "--data.leak=0.5", "--data.images=256")
    run_cli("audit", f"--ckpt_path={get_only_run() / 'best.ckpt'}")
    assert read_json(get_only_run() / "audit.json")["leak"]["found"]


def test_a_resumed_run_ends_like_an_uninterrupted_one():
    args = [*GPU, "--trainer.max_epochs=3", "--trainer.precision=bf16-mixed"]
    with pytest.raises(Interrupted):
        run_cli(
            "fit",
            *args,
            "--trainer.callbacks+=fault_injection.InterruptSecondEpoch",
            "--trainer.default_root_dir=interrupted",
        )
    run_cli("fit", *args, f"--ckpt_path={get_only_run('interrupted') / 'last.ckpt'}")
    run_cli("fit", *args, "--trainer.default_root_dir=uninterrupted")
    assert_close(
        *(load_weights(get_only_run(root) / "last.ckpt") for root in ("interrupted", "uninterrupted")), atol=0, rtol=0
    )


def test_resuming_within_an_epoch_restores_the_devices_random_state():
    args = [*GPU, "--trainer.max_epochs=2", "--trainer.precision=bf16-mixed"]
    run_cli("fit", *args, "--trainer.max_steps=17", "--trainer.default_root_dir=interrupted")
    run_cli("fit", f"--ckpt_path={get_only_run('interrupted') / 'last.ckpt'}", "--trainer.max_steps=-1")
    run_cli("fit", *args, "--trainer.default_root_dir=uninterrupted")
    assert_same_weights(*(get_only_run(root) / "last.ckpt" for root in ("interrupted", "uninterrupted")))


def test_convolutional_features_equal_the_cpus():
    encoder = encoders.load_vision(EncoderSettings(vision="timm:resnet18", pretrained=False)).eval()
    pixels = torch.randint(256, (4, 224, 224, 3), dtype=torch.uint8)
    expected = encode_in_float32(encoder, pixels).tokens
    assert compute_relative_error(encode_in_float32(encoder.cuda(), pixels).tokens.cpu(), expected) < 2e-5


def test_a_plain_trainer_and_the_predictor_agree_on_a_gpu():
    module = DCIModule(EncoderSettings("tiny", "tiny", freeze_text=True), NetworkSettings(width=16, intervention=True))
    trainer, data = Trainer(max_epochs=1, devices=1, logger=False), Phantom(images=32, num_workers=1, image_size=64)
    trainer.fit(module, data)
    path, record = trainer.checkpoint_callback.best_model_path, data.get_records("test")[0]
    assert DCIModule.load_from_checkpoint(path).device.type == "cpu"
    assert (restored := DCIModule.load_from_checkpoint(path, map_location="cuda")).device.type == "cuda"
    batch, predictor = next(iter(data.predict_dataloader())), dci_lightning.load(path)
    expected = trainer.predict(module, data)[0][0]
    assert restored.model.answers.texts[restored.eval()(batch).logits[0].argmax()] == expected.answer
    assert predictor.ask(batch.images[0].cuda(), record.question).confidence == pytest.approx(
        expected.confidence, abs=1e-4
    )
    assert predictor.explain(record.image, record.question, ["oval", "round"]).answer.answer in ("oval", "round")


def assert_replays(encoder, *inputs):
    encoder.cuda().eval()
    expected = encoder(*inputs).pooled_output.detach()
    # Only the outer module's mode decides whether it is replayed.
    encoder.training = True
    encoder.forward = replayed = GraphedForward(encoder)
    assert compute_relative_error(encoder(*inputs).pooled_output.detach(), expected) < 0.01
    assert len(replayed.graphs) == 1


def test_a_module_that_synchronizes_continues_eagerly():
    class Synchronizing(torch.nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs) * inputs.max().item()

    module, inputs = Synchronizing(4, 4).cuda(), torch.ones(2, 4, device="cuda")
    expected = module(inputs)
    with torch.random.fork_rng([inputs.device]):
        expected_draws = torch.rand(8, device="cuda")
    module.forward = GraphedForward(module)
    assert_close(module(inputs), expected)
    assert_close(module(inputs), expected)
    assert module.forward.is_eager
    # The random generator is unusable after a capture that did not end.
    assert torch.equal(torch.rand(8, device="cuda"), expected_draws)


@pytest.fixture(params=[*VISION_TYPES, "pmc-clip", "timm:resnet18", "open_clip:ViT-B-32"])
def vision_name(request):
    if request.param in VISION_TYPES:
        # DINOv2's published size, from which its position embeddings are interpolated.
        options = {"image_size": 518} if "dinov2" in request.param else {}
        transformers.AutoConfig.for_model(request.param, **options).save_pretrained(request.param)
        transformers.ViTImageProcessor().save_pretrained(request.param)
    return request.param


def test_every_vision_encoder_can_be_replayed(vision_name):
    encoder = encoders.load_vision(EncoderSettings(vision=vision_name, pretrained=False))
    assert_replays(encoder, torch.randint(256, (2, 224, 224, 3), dtype=torch.uint8, device="cuda"))


def test_deterministic_kernels_fine_tune_a_vision_encoder_to_identical_weights(vision_name):
    if "dinov2" in vision_name:
        pytest.skip("bicubic interpolation of position embeddings has no deterministic backward pass")
    args = [*GPU, "--cuda_graphs=false", "--trainer.precision=bf16-mixed", "--trainer.max_steps=2", "--data.images=16"]
    args += [f"--model.encoders.vision={vision_name}", "--model.encoders.pretrained=false", "--model.encoders.grid=3"]
    args += ["--model.network.decoder=text", *(["--model.encoders.text=pmc-clip"] if vision_name == "pmc-clip" else [])]
    for root in ("first", "second"):
        run_cli("fit", *args, f"--trainer.default_root_dir={root}")
    assert_same_weights(*(get_only_run(root) / "last.ckpt" for root in ("first", "second")))


@pytest.mark.parametrize("kind", [*TEXT_TYPES, "pmc-clip", "open_clip:ViT-B-32"])
def test_every_text_encoder_can_be_replayed(kind):
    if kind in TEXT_TYPES:
        config = {"model_type": kind, "num_hidden_layers": 1, "vocab_size": 100}
        tokenizer = train_word_tokenizer(QUESTIONS, 100)
        encoder = TransformersText({"config": config, "tokenizer": tokenizer, "max_tokens": 32})
    else:
        encoder = encoders.load_text(EncoderSettings(text=kind, pretrained=False), QUESTIONS)
    assert_replays(encoder, *encoder.cuda().prepare_inputs(QUESTIONS))


@pytest.mark.parametrize("architecture", ["smolvlm", "qwen3_vl", "gemma3", "qwen3_5"])
@pytest.mark.parametrize("overlay", ["vlm_small", "vlm"])
def test_a_generative_model_trains_and_scores_as_on_the_cpu(tmp_path, architecture, overlay):
    configs = [
        f"--config=experiments/{name}.yaml" for name in ("phantom", f"overlays/{overlay}", "overlays/site_declared")
    ]
    options = [*get_vlm_options(write_vlm(tmp_path / "vlm", architecture)), "--data.images=64"]
    run_cli("fit", *configs, *options, "--trainer.devices=1", "--trainer.max_epochs=1")
    probabilities = []
    for accelerator in ("gpu", "cpu"):
        checkpoint = f"--ckpt_path={get_only_run() / 'best.ckpt'}"
        run_cli(
            "test", checkpoint, f"--trainer.accelerator={accelerator}", "--trainer.devices=1", f"--output={accelerator}"
        )
        probabilities.append([line["yes_probability"] for line in read_jsonl(f"{accelerator}/predictions.jsonl")])
    assert probabilities[0] == pytest.approx(probabilities[1], abs=0.05 if overlay == "vlm" else 1e-3)
