"""`lightning serve`, in a browser."""

import json
import shutil
import signal
import time
import urllib.request
from pathlib import Path

import generated
import numpy as np
import pytest
from helpers import find_free_port, read_jsonl, start_process
from PIL import Image
from playwright.sync_api import expect, sync_playwright

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
expect.set_options(timeout=30000)


def wait_for_server(url, server):
    while server.poll() is None:
        try:
            return urllib.request.urlopen(url).close()
        except OSError:
            time.sleep(0.2)
    pytest.fail(server.stdout.read())


@pytest.fixture
def page(trained, tmp_path, monkeypatch):
    """The page on a phone. It must request no other address, and its uploads must be deleted with the server."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    url = f"http://127.0.0.1:{(port := find_free_port())}/"
    server = start_process("serve", "--ckpt_path", trained / "best.ckpt", "--port", port)
    # Chromium puts a socket there, and a socket's path must be short.
    monkeypatch.delenv("TMPDIR")
    external_urls = []
    try:
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 390, "height": 700})
            page.route(
                lambda address: not address.startswith(url),
                lambda route: (external_urls.append(route.request.url), route.abort()),
            )
            wait_for_server(url, server)
            page.goto(url)
            yield page
    finally:
        server.send_signal(signal.SIGTERM)
        server.communicate(timeout=60)
    assert external_urls == [] and not list(Path().glob("dci-uploads-*"))


def test_upload_ask_and_replace(page, trained, tmp_path):
    example = read_jsonl(trained / "predictions.jsonl")[0]
    result, history, question = page.locator("#result"), page.locator("#history li"), page.get_by_label("Question")
    figure, preview = page.locator("#figure img"), page.locator("#preview img")
    ask = page.get_by_role("button", name="Ask", exact=True).click

    def upload(path):
        page.locator("#upload input[type=file]").set_input_files(path)

    expect(page.get_by_text("Trained on phantom")).to_be_visible()
    page.get_by_role("button", name="What shape is the mass?").click()
    expect(question).to_have_value("What shape is the mass?")
    ask()
    expect(page.get_by_text("Drop in an image first.")).to_be_in_viewport()
    upload(generated.write_file(Path("<b>notes.txt"), b"text"))
    expect(page.get_by_text("not an image")).to_be_in_viewport()

    upload(generated.save_image_variant(tmp_path, np.asarray(Image.open(example["image"])), "plain.dcm"))
    expect(preview).to_be_visible()
    assert list(tmp_path.glob("dci-uploads-*/*/plain.dcm"))
    question.fill(example["question"])
    ask()
    expect(result.locator("h2")).to_contain_text(example["prediction"])
    expect(result.locator("ol li")).to_have_count(4)
    with page.expect_download() as download:
        page.locator("#figure a[download]").click()
    assert download.value.suggested_filename.startswith("what-shape-is-the-")

    question.fill(markup := "<i>${1 + 1}</i> {{value}}")
    expect(result.locator("h2")).to_have_count(0)
    expect(figure).to_have_count(0)
    ask()
    expect(history).to_contain_text([markup, example["question"]])

    page.locator("#upload").get_by_label("Clear").click()
    for locator in (result.locator("h2"), history, preview):
        expect(locator).to_have_count(0)
    Image.new("L", (64, 64)).save("black.png")
    upload("black.png")
    expect(preview).to_be_visible()
    question.fill(example["question"])
    ask()
    expect(result.locator("h2")).to_have_text("No answer. The image is unlike the training data.")
    question.fill("Is there a pacemaker?")
    ask()
    expect(result.locator("h2")).to_contain_text("No answer. The model was not trained on the word 'pacemaker'.")

    storage = json.dumps([page.context.storage_state(indexed_db=True), page.evaluate("({...sessionStorage})")])
    assert [text for text in (example["question"], "pacemaker", "plain.dcm", "black.png") if text in storage] == []
