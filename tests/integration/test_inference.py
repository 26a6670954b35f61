import json
import shutil
from pathlib import Path

import generated
import numpy as np
import pytest
import torch
from helpers import (
    SMALL,
    TINY,
    get_only_run,
    read_json,
    read_jsonl,
    run_cli,
    run_cli_expecting_error,
)
from PIL import Image

import dci_lightning
from dci_lightning.models.fusion.batch import EncoderOutput
from dci_lightning.models.fusion.model import DCI


@pytest.fixture
def example(trained):
    return read_jsonl(trained / "predictions.jsonl")[0]


def test_load_ask_and_predict_agree_with_test(trained, tmp_path, empty_cache):
    tested = read_jsonl(trained / "predictions.jsonl")[::7]
    # Alone, with no run directory and no cache.
    checkpoint = shutil.copy(trained / "best.ckpt", "alone.ckpt")
    table = generated.write_table(tmp_path, [{"image": line["image"], "question": line["question"]} for line in tested])
    run_cli("predict", "--ckpt_path", checkpoint, "--data.table", table, "--abstain=false")
    predictor = dci_lightning.load(checkpoint, abstain=False)
    for line, predicted in zip(tested, read_jsonl("predict-0/predictions.jsonl"), strict=True):
        answer = predictor.ask(line["image"], line["question"])
        assert answer.answer == predicted["prediction"] == line["prediction"]
        assert [answer.confidence, predicted["confidence"]] == pytest.approx([line["confidence"]] * 2, abs=1e-4)
    asked = json.loads(
        run_cli("ask", "--ckpt_path", checkpoint, "--image", line["image"], "--question", line["question"], "--json")
    )
    assert (asked["answer"], len(asked["alternatives"])) == (line["prediction"], 4)
    assert asked["confidence"] == pytest.approx(line["confidence"], abs=1e-4)
    assert asked["prototypes"] and set(asked["concepts"]) <= set(predictor.model.concepts)


def test_an_image_is_encoded_once_for_many_questions(trained, example):
    predictor, calls = dci_lightning.load(trained / "best.ckpt"), []
    predictor.model.vision.register_forward_hook(lambda *_: calls.append(1))
    predictor.ask_many(example["image"], ["What size?", "What shape?"])
    predictor.explain(example["image"], "Which side?")
    assert len(calls) == 1
    predictor.ask(generated.create_image(0), "Which side?")
    assert len(calls) == 2


def test_ask_computes_no_heat_map_unless_it_saves_one(trained, example, monkeypatch):
    args = ["ask", "--ckpt_path", trained / "best.ckpt", "--image", example["image"], "--question", example["question"]]
    expected = run_cli(*args, "--heatmap=heat.png")
    monkeypatch.setattr(DCI, "compute_heatmaps", lambda *_: pytest.fail("compute_heatmaps was called"))
    assert run_cli(*args) == expected


def test_one_image_gets_one_answer_however_it_is_saved(trained, tmp_path, example):
    predictor, grey = dci_lightning.load(trained / "best.ckpt"), np.asarray(Image.open(example["image"]))
    for name in generated.SAVED_AS:
        answer = predictor.ask(generated.save_image_variant(tmp_path, grey, name), example["question"])
        assert answer.answer == example["prediction"]
        assert answer.confidence == pytest.approx(example["confidence"], abs=0.01)


def test_the_heat_map_peaks_on_what_raises_the_answer(trained, example, monkeypatch):
    predictor = dci_lightning.load(trained / "best.ckpt", abstain=False)
    tokens = torch.zeros(1, 64, 64)
    tokens[0, 8 * 2 + 5, 0], tokens[0, 8 * 6 + 1, 1] = 1, 1
    monkeypatch.setattr(predictor.model.vision, "forward", lambda _: EncoderOutput(torch.zeros(1, 64), tokens))
    network = predictor.model.network.forward

    def read_channel_0(images, *rest):
        output = network(images, *rest)
        return output._replace(
            logits=output.logits.detach() + images.tokens[..., 0].sum() - images.tokens[..., 1].sum()
        )

    monkeypatch.setattr(predictor.model.network, "forward", read_channel_0)
    heat = predictor.explain(example["image"], example["question"]).heatmap
    assert np.argwhere(heat > 0.5).tolist() == [[2, 5]]


@pytest.mark.parametrize("frozen", ["true", "false"])
def test_a_saved_heat_map_is_a_figure(tmp_path, frozen):
    run_cli("fit", *SMALL, f"--model.encoders.freeze_vision={frozen}", f"--model.encoders.freeze_text={frozen}")
    generated.create_image(0, (90, 60)).save("scan.png")
    run_cli(
        "ask",
        "--ckpt_path",
        get_only_run() / "best.ckpt",
        "--image=scan.png",
        "--question=What size?",
        "--heatmap=heat.png",
        "--abstain=false",
    )
    assert Image.open("heat.png").width > 1000
    explanation = dci_lightning.load(get_only_run() / "best.ckpt", abstain=False).explain(
        "scan.png", r"$\nosuch{ size$?"
    )
    assert explanation.draw_figure([(5, 5, 30, 30)]) != explanation.draw_figure()
    heat = np.asarray(explanation.picture())
    assert heat.shape == (60, 90, 3) and (heat[..., 0] != heat[..., 2]).any()


def test_bad_questions_and_images_get_one_error(trained, example):
    ask = ["ask", "--ckpt_path", trained / "best.ckpt"]
    assert "question is empty" in run_cli_expecting_error(*ask, "--image", example["image"], "--question", " ")
    assert "not an image" in run_cli_expecting_error(*ask, "--image", trained / "config.yaml", "--question=Why?")
    generated.create_image(0).save("scan.png")
    assert "overwrite" in run_cli_expecting_error(*ask, "--image=scan.png", "--question=Why?", "--heatmap=./scan.png")


def test_ask_takes_arrays_and_tensors(trained, example):
    predictor, pixels = dci_lightning.load(trained / "best.ckpt"), np.array(Image.open(example["image"]).convert("RGB"))
    expected = predictor.ask(example["image"], example["question"])
    for image in (pixels, pixels[..., 0], torch.from_numpy(pixels).permute(2, 0, 1)):
        assert predictor.ask(image, example["question"]) == expected


def test_the_answer_is_one_of_the_choices(trained, example):
    predictor, question = dci_lightning.load(trained / "best.ckpt"), example["question"]
    free = predictor.ask(example["image"], question)
    choices = [free.alternatives[1].answer.upper(), free.alternatives[0].answer]
    restricted, unrestricted = predictor.ask_many(example["image"], [question] * 2, [choices, None])
    assert (restricted.answer, restricted.alternatives[0].answer, unrestricted.answer) == (*choices[::-1], free.answer)
    assert restricted.confidence + restricted.alternatives[0].confidence == pytest.approx(1)
    args = ["ask", "--ckpt_path", trained / "best.ckpt", "--image", example["image"], "--question", question]
    assert run_cli(*args, "--choice=T1", "--choice=T2").startswith("T1 (50%)")
    assert "distinct" in run_cli_expecting_error(*args, "--choice=oval", "--choice=Oval")


def test_a_heat_map_replaces_only_another_heat_map(trained, example):
    args = ["ask", "--ckpt_path", trained / "best.ckpt", "--image", example["image"], "--question=What size?"]
    generated.create_image(1).save("other_scan.png")
    contents = Path("other_scan.png").read_bytes()
    assert "not a heat map" in run_cli_expecting_error(*args, "--heatmap=other_scan.png")
    assert Path("other_scan.png").read_bytes() == contents
    assert run_cli(*args, "--heatmap=heat.png") == run_cli(*args, "--heatmap=heat.png")


def test_an_unfamiliar_image_or_question_gets_no_answer(trained, tmp_path, example):
    Image.new("L", (64, 64)).save("black.png")
    rows = [
        {"image": example["image"], "question": example["question"]},
        {"image": "black.png", "question": example["question"]},
        {"image": example["image"], "question": "Who won the cup last year?"},
    ]
    run_cli(
        "predict",
        "--ckpt_path",
        trained / "best.ckpt",
        "--data.table",
        generated.write_table(tmp_path, rows),
        "--output=out",
    )
    lines = read_jsonl("out/predictions.jsonl")
    assert [(line["prediction"], line["abstained"]) for line in lines] == [
        (example["prediction"], False),
        ("", True),
        ("", True),
    ]
    assert lines[1]["reason"] == "The image is unlike the training data."
    assert "'cup'" in lines[2]["reason"] and lines[2]["reason"].endswith("The question is unlike the training data.")
    ask = ["ask", "--ckpt_path", trained / "best.ckpt", "--image=black.png", "--question", example["question"]]
    assert run_cli(*ask) == "No answer. The image is unlike the training data.\n"
    forced = json.loads(run_cli(*ask, "--json", "--abstain=false"))
    assert forced["answer"] and forced["abstained"]
    coverage = read_json(trained / "metrics.json")["coverage"]
    assert (
        coverage["answered"] > 95 and coverage["accuracy_by_coverage"]["50"] > coverage["accuracy_by_coverage"]["100"]
    )


def test_unknown_wording_gets_no_answer(trained, example):
    predictor, question = dci_lightning.load(trained / "best.ckpt"), example["question"]
    for word in ("splenic", "not"):
        answer = predictor.ask(example["image"], changed := question.replace(" the ", f" the {word} "))
        assert (answer.answer, answer.abstained) == ("", True) and repr(word) in answer.reason
        assert dci_lightning.load(trained / "best.ckpt", abstain=False).ask(example["image"], changed).answer


def test_localization_loss_raises_pointing_accuracy():
    generator, rows = np.random.default_rng(0), []
    for index in range(160):
        pixels, (left, top) = generator.integers(60, size=(64, 64), dtype=np.uint8), generator.integers(48, size=2)
        pixels[top : top + 16, left : left + 16] = 255
        Image.fromarray(pixels).save(f"{index}.png")
        box = f"{left} {top} {left + 16} {top + 16}"
        rows.append(
            {
                "image": f"{index}.png",
                "question": "Is it malignant?",
                "answer": "yes" if index % 2 else "no",
                "box": box,
            }
        )
    data = [f"--data.table={generated.write_table(Path(), rows)}", "--data.columns={box: box}"]
    settings = [
        "--trainer.max_epochs=8",
        "--model.optimizer.lr=3e-3",
        "--model.encoders.freeze_vision=true",
        "--model.encoders.views=2",
    ]
    for root, weight in (("plain", 0), ("supervised", 2)):
        run_cli(
            "fit", *data, *TINY, *settings, f"--model.loss.localization={weight}", f"--trainer.default_root_dir={root}"
        )
        run_cli("test", "--ckpt_path", get_only_run(root) / "best.ckpt")
    # The answers are noise, so the selected epoch is arbitrary.
    run_cli("audit", "--ckpt_path", (run := get_only_run("supervised")) / "last.ckpt")
    pointing = read_json(run / "audit.json")["grad_cam"]
    assert pointing["method"] == "Attention" and pointing["peak_in_box"] > 90 > 50 > pointing["usual_position_in_box"]

    compare = ["compare", get_only_run("plain"), run, "--output=comparison"]
    run_cli(*compare, "--heatmap", identifier := read_jsonl(run / "predictions.jsonl")[0]["id"])
    figure = np.asarray(Image.open(f"comparison/heatmap-{identifier}.png"))
    assert figure.shape[1] > 1500 and (figure == [0, 255, 0]).all(2).any()
    assert "data:image/png" in Path("comparison/report.html").read_text()
    assert "not an id" in run_cli_expecting_error(*compare, "--heatmap=../other")
