"""The page of `lightning serve`, in a phone's browser."""

import json
import re
import shutil
import threading
from pathlib import Path

import generated
import numpy as np
import pytest
from helpers import read_jsonl
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from serving import API_KEY, run_server

import dci_lightning
from dci_lightning.models.base.answers import Alternative

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
TIMEOUT_SECONDS = 120
expect.set_options(timeout=1000 * TIMEOUT_SECONDS)


@pytest.fixture(scope="module")
def predictor(trained):
    return dci_lightning.load(trained / "best.ckpt")


@pytest.fixture(scope="module")
def upload_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("uploads")


@pytest.fixture(scope="module")
def url(predictor, upload_directory):
    with run_server(predictor, upload_directory, API_KEY) as url:
        yield url


@pytest.fixture(scope="module")
def browser(url):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def example(trained):
    return read_jsonl(trained / "predictions.jsonl")[0]


@pytest.fixture
def page(browser, url):
    """It must request no other address, and raise no error."""
    credentials, problems = {"username": "", "password": API_KEY}, []
    with browser.new_page(viewport={"width": 390, "height": 700}, http_credentials=credentials) as page:
        page.set_default_timeout(1000 * TIMEOUT_SECONDS)
        page.route(re.compile(rf"^(?!{url}/)"), lambda route: (problems.append(route.request.url), route.abort()))
        page.on("pageerror", lambda error: problems.append(error))
        page.goto(url)
        yield page
    assert problems == []


def select_file(page, path):
    page.locator("#upload input[type=file]").set_input_files(path)


def upload_image(page, path):
    select_file(page, path)
    expect(page.locator("#preview img")).to_be_visible()


def ask_question(page, text):
    page.get_by_label("Question").fill(text)
    page.get_by_role("button", name="Ask", exact=True).click()


def ask_example(page, example):
    upload_image(page, example["image"])
    ask_question(page, example["question"])
    expect(page.locator("#result h2")).to_have_text(example["prediction"])


def test_upload_ask_download_and_clear(page, example, tmp_path):
    result, history = page.locator("#result"), page.locator("#history li")
    expect(page.get_by_text("Trained on phantom")).to_be_visible()
    page.get_by_role("button", name="What shape is the mass?").click()
    expect(page.get_by_label("Question")).to_have_value("What shape is the mass?")
    page.get_by_label("Question").press("Enter")
    expect(page.get_by_text("Drop in an image first.")).to_be_in_viewport()
    select_file(page, generated.write_file(Path("<b>notes.txt"), b"text"))
    expect(page.get_by_text("not an image")).to_be_in_viewport()

    path = generated.save_image_variant(tmp_path, np.asarray(Image.open(example["image"])), "plain.dcm")
    ask_example(page, example | {"image": path})
    with page.expect_download() as download:
        page.get_by_text("Download the figure").click()
    assert download.value.suggested_filename.startswith("what-shape-is-the-")
    assert Image.open(download.value.path()).width > 1000

    page.get_by_label("Question").fill(markup := "<i>${1 + 1}</i> {{value}}")
    expect(result.locator("h2")).to_have_count(0)
    ask_question(page, markup)
    expect(history).to_contain_text([markup, example["question"]])
    page.locator("#upload").get_by_label("Clear").click()
    for locator in (result.locator("h2"), history, page.locator("#preview img")):
        expect(locator).to_have_count(0)

    storage = json.dumps([page.context.storage_state(indexed_db=True), page.evaluate("({...sessionStorage})")])
    assert example["question"] not in storage and "plain.dcm" not in storage


def test_question_asked_while_another_is_pending_is_answered(page, predictor, example, monkeypatch):
    permits, explain = threading.Semaphore(0), predictor.explain
    monkeypatch.setattr(predictor, "explain", lambda *args: permits.acquire(timeout=TIMEOUT_SECONDS) and explain(*args))
    result, second = page.locator("#result"), "What size is the mass?"
    upload_image(page, example["image"])
    ask_question(page, example["question"])
    expect(result).to_contain_text("Answering…")
    with page.expect_response("**/queue/join*"):
        ask_question(page, second)
    permits.release()
    expect(result).to_have_text(f"{second}Answering…")
    permits.release()
    expect(result.locator("h2")).to_have_text(re.compile("small|large"))
    expect(page.locator("#history li")).to_contain_text([second, example["question"]])


def test_dropped_image_replaces_the_earlier_one(page, example):
    ask_example(page, example)
    Image.new("L", (64, 64)).save(path := Path("black.png").resolve())
    (upload := page.locator("#upload")).scroll_into_view_if_needed()
    box, session = upload.bounding_box(), page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(path)], "dragOperationsMask": 1}
    for event in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": event, "x": box["x"] + 60, "y": box["y"] + 60, "data": data})
    expect(upload.locator(".filename")).to_contain_text("black")
    expect(page.locator("#history li")).to_have_count(0)
    expect(page.locator("#preview img")).to_be_visible()
    ask_question(page, example["question"])
    expect(page.locator("#result")).to_contain_text("The image is unlike the training data.")


def test_expired_image_can_be_uploaded_again(page, example, upload_directory):
    upload_image(page, example["image"])
    for path in upload_directory.glob(f"*/{Path(example['image']).name}"):
        path.unlink()
    ask_question(page, example["question"])
    expect(page.get_by_text("Upload it again.")).to_be_in_viewport()
    expect(page.locator("#preview img")).to_have_count(0)
    ask_example(page, example)


def test_answer_scrolls_into_view_with_a_wide_heat_map(page, example):
    ask_example(page, example)
    expect(page.locator("#result h2")).to_be_in_viewport()
    expect(heatmap := page.get_by_alt_text("Heat map")).to_be_in_viewport(ratio=0.9)
    assert min(heatmap.bounding_box()[side] for side in ("width", "height")) >= 300
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_every_figure_of_an_answer_is_labelled(page, predictor, example, monkeypatch):
    answer = predictor.ask(example["image"], example["question"])
    answer = answer._replace(confidence=0.75, alternatives=[Alternative("oval", 0.2), Alternative("ring", 0.004)])
    monkeypatch.setattr(predictor.model, "predict_answers", lambda *_: [answer])
    ask_example(page, example)
    expect(page.get_by_text("Confidence: 75%")).to_be_visible()
    expect(page.locator("#result ol li")).to_have_text(["oval (20%)"])
    expect(prototype := page.get_by_text(re.compile(r"prototype \d")).first).to_be_hidden()
    page.get_by_text("Confounder dictionaries").click()
    expect(prototype).to_be_visible()
    expect(page.get_by_text("clusters of training image regions")).to_be_visible()
    expect(page.locator("#result")).not_to_contain_text("(0%)")


def test_abstention_says_what_the_model_knows_and_how_to_reword(page, example):
    upload_image(page, example["image"])
    ask_question(page, "What shape is the nodle?")
    expect(page.locator("#result h2")).to_have_text("No answer")
    for text in (
        "not trained on the word 'nodle'",
        "like 'nodle': nodule",
        "Frequent words",
        "What shape is the mass?",
    ):
        expect(page.locator("#result")).to_contain_text(text)


def test_model_without_heat_maps_says_so(page, predictor, example, monkeypatch):
    monkeypatch.setattr(predictor.model, "heatmap_method", "")
    ask_example(page, example)
    expect(page.locator("#result")).to_contain_text("This model has no heat maps.")
    expect(page.locator("#figure")).to_have_count(0)
