"""The web page of `lightning serve`: its components and events."""

from collections.abc import Iterator
from concurrent.futures import Executor
from html import escape
from pathlib import Path
from typing import Any

import gradio as gr
from fastapi import FastAPI

from dci_lightning.inference import page_html
from dci_lightning.inference.explanation import tile_images
from dci_lightning.inference.predictor import Predictor
from dci_lightning.inference.uploads import read_uploads
from dci_lightning.utils.errors import UserError, require

MAX_UPLOAD = "200mb"
HEADING = "# Ask a DCI model\n**For research, not diagnosis.** Images go only to this server, which keeps them an hour."
# Events run in order and none is dropped, so a new image clears the answer to an earlier question.
EVENT_OPTIONS = {"concurrency_id": "model", "concurrency_limit": 1, "trigger_mode": "multiple"}
CSS = """
#preview .image-frame, #preview img { width: 100%; height: 100%; object-fit: contain !important }
#figure { margin: 1em 0 }
#figure img { width: 100%; height: min(420px, 100vw); margin: 0; object-fit: contain; object-position: left }
#result, #history { overflow-wrap: anywhere }
#result h2 { margin-top: 0 }
"""
# gr.File accepts a drop only while it is empty. A drop replaces a single file, and extends a list of several.
REPLACE_ON_DROP_JS = """() => {
    const hasFiles = (event) => event.dataTransfer?.types.includes("Files");
    document.addEventListener("dragover", (event) => hasFiles(event) && event.preventDefault(), true);
    document.addEventListener("drop", async (event) => {
        if (!hasFiles(event) || !event.dataTransfer.files.length) return;
        event.preventDefault();
        const upload = document.getElementById("upload");
        const getInput = () => upload.querySelector("button[aria-dropeffect] input[type=file]");
        if (getInput()?.parentElement.contains(event.target)) return;
        const transfer = new DataTransfer();
        for (const file of event.dataTransfer.files) transfer.items.add(file);
        while (!getInput()) {
            // The last button is Clear, whose label depends on the language.
            [...upload.querySelectorAll(".icon-button-wrapper button")].at(-1)?.click();
            await new Promise(requestAnimationFrame);
        }
        getInput().files = transfer.files;
        getInput().dispatchEvent(new Event("change", {bubbles: true}));
    }, true);
}"""
SCROLL_TO_RESULT_JS = "watch('value', () => props.value && element.scrollIntoView({block: 'nearest'}))"

# One file, or a list of them for a model that was trained on several images.
Upload = str | list[str] | None


def mount_page(app: FastAPI, predictor: Predictor, executor: Executor) -> None:
    """`executor` runs every call to the model."""
    gr.mount_gradio_app(
        app,
        _build_page(predictor, executor),
        "/",
        max_file_size=MAX_UPLOAD,
        enable_monitoring=False,
        show_error=False,
        ssr_mode=False,
        # Gradio would keep questions, answers and file names in the browser's storage.
        run_history=False,
        footer_links=[],
        css=CSS,
        js=REPLACE_ON_DROP_JS,
        # The default theme fetches its fonts from the internet.
        theme=gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"]),
    )


def _list_uploads(upload: Upload) -> list[Path]:
    return [Path(name) for name in ([upload] if isinstance(upload, str) else upload or [])]


def _show_error(message: object) -> None:
    """As a toast, which is in view on any screen and disappears. Gradio renders it as HTML."""
    gr.Warning(escape(str(message)), title="Error")


def _build_page(predictor: Predictor, executor: Executor) -> Any:
    def show_image(files: Upload) -> dict[Any, Any]:
        cleared: dict[Any, Any] = {preview: None, result: "", history: [], history_view: ""}
        try:
            return cleared | {preview: tile_images(read_uploads(predictor, _list_uploads(files))) if files else None}
        except UserError as error:
            _show_error(error)
            return cleared | {upload: None}

    def answer_question(files: Upload, text: str, answers: list[str]) -> Iterator[dict[Any, Any]]:
        paths = _list_uploads(files)
        if not all(path.is_file() for path in paths):
            _show_error("The image has expired. Upload it again.")
            yield {upload: None, preview: None, result: ""}
            return
        try:
            require(paths, "Drop in an image first.")
            images = read_uploads(predictor, paths)
            yield {result: page_html.format_pending(text or "")}
            explanation = executor.submit(predictor.explain, images, text or "").result()
        except UserError as error:
            _show_error(error)
            yield {result: ""}
            return
        answers = [*answers, page_html.summarize_result(explanation)]
        yield {
            result: page_html.format_result(predictor, explanation),
            history: answers,
            history_view: page_html.format_history(answers),
        }

    def report_failure() -> str:
        """Gradio itself refuses a file that was uploaded before the server restarted."""
        _show_error("The request failed. If the server was restarted, upload the image again.")
        return ""

    # Uploads are deleted after an hour, and when the server stops.
    with gr.Blocks(title="dci-lightning", analytics_enabled=False, delete_cache=(600, 3600)) as page:
        gr.Markdown(HEADING)
        gr.HTML(page_html.format_model(predictor))
        with gr.Row():
            with gr.Column(scale=2):
                # A file, not gr.Image, which would decode it in its own way and refuse DICOM.
                takes_several = predictor.model.summary.max_image_count > 1
                upload = gr.File(
                    label="Images or volumes, in order" if takes_several else "Image or DICOM file",
                    file_count="multiple" if takes_several else "single",
                    allow_reordering=takes_several,
                    height=120,
                    elem_id="upload",
                )
                preview = gr.Image(
                    label="Decoded image", format="png", height=260, interactive=False, buttons=[], elem_id="preview"
                )
                question = gr.Textbox(label="Question")
                button = gr.Button("Ask", variant="primary")
                with gr.Row():
                    examples = [gr.Button(text, size="sm") for text in predictor.model.summary.example_questions]
            with gr.Column(scale=3):
                result = gr.HTML(elem_id="result", js_on_load=SCROLL_TO_RESULT_JS)
                history, history_view = gr.State([]), gr.HTML(elem_id="history")
        outputs = [upload, preview, result, history, history_view]
        upload.change(show_image, upload, outputs, show_progress_on=preview, **EVENT_OPTIONS)
        gr.on(
            [button.click, question.submit],
            answer_question,
            [upload, question, history],
            outputs,
            show_progress="hidden",
            **EVENT_OPTIONS,
        ).failure(report_failure, None, result)
        # In the browser, so that it cannot overtake a later question's result.
        question.change(None, None, result, js="() => ''")
        for example in examples:
            example.click(None, example, question, js="(text) => text")
    return page
