"""`lightning serve`: a page on loopback for asking a checkpoint."""

import os
import re
import signal
import tempfile
from html import escape
from pathlib import Path
from typing import Any

import gradio as gr
from PIL import Image

from dci_lightning.imaging.volumes import is_dicom_file, is_volume, read_slices
from dci_lightning.inference.explanation import Explanation, tile_images
from dci_lightning.inference.predictor import Predictor
from dci_lightning.utils.errors import UserError, require

MAX_UPLOAD = "200mb"
HEADING = "# Ask a DCI model\n**For research, not diagnosis.** The image stays on this machine."
# An upload that replaces the image is then handled after any question about the earlier one.
QUEUE = {"concurrency_id": "model", "concurrency_limit": 1}


# One file, or a list of them for a model that was trained on several images.
Upload = str | list[str] | None


def _list_uploads(upload: Upload) -> list[Path]:
    return [Path(name) for name in ([upload] if isinstance(upload, str) else upload or [])]


def _read_uploads(predictor: Predictor, upload: Upload) -> list[Image.Image]:
    """A browser uploads files, not their directory, so a model of volumes takes several DICOM images as one series."""
    paths, slice_count = _list_uploads(upload), predictor.model.summary.slice_count
    require(paths, "Drop in an image first.")
    if slice_count and len(paths) > 1 and all(is_dicom_file(path) and not is_volume(path) for path in paths):
        return read_slices(paths, slice_count, "The upload")
    return predictor.read_images(paths)


def _show_error(error: UserError, upload: Upload) -> None:
    """As a toast, which is in view on any screen and disappears. Gradio renders it as HTML."""
    message = str(error)
    for path in _list_uploads(upload):
        message = message.replace(str(path), path.name)
    gr.Warning(escape(message), title="Error")


def _format_list(tag: str, items: list[str]) -> str:
    return f"<{tag}>{''.join(f'<li>{escape(item)}</li>' for item in items)}</{tag}>"


def _format_result(explanation: Explanation) -> str:
    parts = [f"<p>{escape(explanation.question)}</p><h2>{escape(explanation.format_answer())}</h2>"]
    if alternatives := [f"{text} ({confidence:.0%})" for text, confidence in explanation.answer.alternatives]:
        parts.append(f"<p>Alternatives</p>{_format_list('ol', alternatives)}")
    parts += [f"<p><small>{escape(line)}</small></p>" for line in explanation.describe()[bool(alternatives) :]]
    return "".join(parts)


def _format_history(history: list[str]) -> str:
    return f"<h3>Answers about this image</h3>{_format_list('ul', history[::-1])}" if history else ""


def _describe_model(predictor: Predictor) -> str:
    model = predictor.model
    text = f"Trained on {', then '.join(predictor.training_data)}, with {len(model.answers):,} distinct answers."
    if model.summary.max_image_count > 1:
        text += f" Each question had {' or '.join(map(str, model.summary.image_counts))} images."
    if not model.summary.example_questions and any(model.concepts):
        text += f" Its questions were about {', '.join([*filter(None, model.concepts)][:8])}."
    return f"<p>{escape(text)}</p>"


def build_page(predictor: Predictor, figure_directory: Path) -> Any:
    def show_image(upload: Upload) -> tuple[Any, ...]:
        try:
            image = tile_images(_read_uploads(predictor, upload)) if upload else None
        except UserError as error:
            _show_error(error, upload)
            return None, None, None, "", [], ""
        return gr.skip(), image, None, "", [], ""

    def answer_question(upload: Upload, question: str, history: list[str]) -> tuple[Any, ...]:
        try:
            explanation = predictor.explain(_read_uploads(predictor, upload), question or "")
        except UserError as error:
            _show_error(error, upload)
            return None, "", gr.skip(), gr.skip()
        history, path = [*history, f"{question} — {explanation.format_answer()}"], None
        if explanation.answer.answer and explanation.method:
            # The file's name is the download's.
            name = "-".join(re.findall(r"\w+", question.lower()))[:60] or "heatmap"
            path = Path(tempfile.mkdtemp(dir=figure_directory), f"{name}.png")
            explanation.draw_figure().save(path)
        return path, _format_result(explanation), history, _format_history(history)

    # Uploads are deleted after an hour, and when the server stops.
    with gr.Blocks(title="dci-lightning", analytics_enabled=False, delete_cache=(600, 3600)) as page:
        gr.Markdown(HEADING)
        gr.HTML(_describe_model(predictor), padding=False)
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
                result = gr.HTML(elem_id="result")
                figure = gr.Image(
                    label="Heat map", height=380, interactive=False, buttons=["download"], elem_id="figure"
                )
                history, history_view = gr.State([]), gr.HTML(elem_id="history")
        outputs = [figure, result, history, history_view]
        upload.change(
            show_image, upload, [upload, preview, *outputs], trigger_mode="multiple", show_progress_on=preview, **QUEUE
        )
        gr.on(
            [button.click, question.submit],
            answer_question,
            [upload, question, history],
            outputs,
            show_progress_on=figure,
            **QUEUE,
        )
        # In the browser, so that it cannot overtake a later question's result.
        question.change(None, None, [figure, result], js="() => [null, '']")
        for example in examples:
            example.click(None, example, question, js="(text) => text")
    return page


def serve(ckpt_path: str, port: int, abstain: bool) -> None:
    predictor = Predictor(ckpt_path, abstain=abstain)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Gradio would keep uploads in a directory that every user of the machine can read.
    with tempfile.TemporaryDirectory(prefix="dci-uploads-") as uploads:
        os.environ["GRADIO_TEMP_DIR"] = uploads
        _launch_page(build_page(predictor, Path(uploads)), port)


def _launch_page(page: Any, port: int) -> None:
    page.launch(
        server_name="127.0.0.1",
        server_port=port,
        share=False,
        max_file_size=MAX_UPLOAD,
        enable_monitoring=False,
        ssr_mode=False,
        # Gradio would keep questions, answers and file names in the browser's storage.
        run_history=False,
        footer_links=[],
        # Gradio would show a small image at its own size.
        css=".image-frame, .image-frame img { width: 100%; height: 100%; object-fit: contain !important }",
        # The default theme fetches its fonts from the internet.
        theme=gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"]),
    )
