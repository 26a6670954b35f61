"""The page's HTML fragments. Every text from a user or a checkpoint is escaped here."""

import base64
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

from PIL import Image

from dci_lightning.inference.advice import list_topics, suggest_changes
from dci_lightning.inference.explanation import Explanation
from dci_lightning.inference.predictor import Predictor

# A smaller share would be displayed as 0%.
MIN_DISPLAYED_SHARE = 0.0051
DICTIONARY_NOTE = (
    "The backdoor adjustment attends to prototypes (numbered clusters of training image regions, shown in TensorBoard) "
    "and to concepts (words of the training questions). These got the largest shares of its attention."
)


def format_model(predictor: Predictor) -> str:
    model = predictor.model
    text = f"Trained on {', then '.join(predictor.training_data)}, with {len(model.answers):,} distinct answers."
    if model.summary.max_image_count > 1:
        text += f" Each question had {' or '.join(map(str, model.summary.image_counts))} images."
    if not model.summary.example_questions and (topics := list_topics(model)):
        text += f" Its questions were about {', '.join(topics)}."
    return _create_element("p", text)


def format_pending(question: str) -> str:
    return _create_element("p", question) + '<p role="status"><b>Answering…</b></p>'


def format_result(predictor: Predictor, explanation: Explanation) -> str:
    body = _format_answer(explanation) if explanation.answer.answer else _format_abstention(predictor, explanation)
    return _create_element("p", explanation.question) + body


def format_history(history: Sequence[str]) -> str:
    return f"<h3>Answers about this image</h3>{_create_list('ul', reversed(history))}" if history else ""


def summarize_result(explanation: Explanation) -> str:
    answer = explanation.answer
    text = f"{answer.answer} (confidence {answer.confidence:.0%})" if answer.answer else "No answer"
    return f"{explanation.question} — {text}"


def _format_answer(explanation: Explanation) -> str:
    answer = explanation.answer
    parts = [
        _create_element("h2", answer.answer),
        f"<p><b>Confidence: {answer.confidence:.0%}</b><br><small>The estimated probability that this answer is "
        "correct, for data like the model's validation data.</small></p>",
    ]
    if answer.reason:
        parts.append(_create_element("p", f"Warning: {answer.reason}"))
    if alternatives := _format_shares(dict(answer.alternatives)):
        parts.append(f"<p>Other answers, with their confidence:</p>{_create_list('ol', alternatives)}")
    parts.append(_format_heatmap(explanation) if explanation.method else "<p>This model has no heat maps.</p>")
    entries = _format_shares({f"prototype {index}": share for index, share in explanation.prototypes.items()})
    entries += _format_shares({f"concept {name!r}": share for name, share in explanation.concepts.items()})
    if entries:
        contents = _create_element("p", DICTIONARY_NOTE) + _create_list("ul", entries)
        parts.append(f"<details><summary>Confounder dictionaries</summary>{contents}</details>")
    return "".join(parts)


def _format_heatmap(explanation: Explanation) -> str:
    """The overlay alone is legible on a phone. The download is the figure of `ask --heatmap`."""
    name = "-".join(re.findall(r"\w+", explanation.question.lower()))[:60] or "heatmap"
    return (
        f'<figure id="figure"><img alt="Heat map" src="{_create_data_url(explanation.picture())}">'
        f"<figcaption>Heat map ({escape(explanation.method)}): red is highest, blue is low. "
        f'<a download="{name}.png" href="{_create_data_url(explanation.draw_figure())}">Download the figure</a>'
        "</figcaption></figure>"
    )


def _format_abstention(predictor: Predictor, explanation: Explanation) -> str:
    model, reason = predictor.model, explanation.answer.reason or ""
    parts = ["<h2>No answer</h2>", _create_element("p", reason)]
    if suggestions := suggest_changes(model, explanation.question, reason):
        parts += ["<h3>What to try</h3>", _create_list("ul", suggestions)]
    parts += ["<h3>What the model knows</h3>", _create_element("p", f"Data: {', '.join(predictor.training_data)}.")]
    if topics := list_topics(model):
        parts.append(_create_element("p", f"Frequent words: {', '.join(topics)}."))
    if questions := model.summary.example_questions:
        parts += ["<p>Frequent questions:</p>", _create_list("ul", questions)]
    return "".join(parts)


def _format_shares(shares: Mapping[Any, float]) -> list[str]:
    return [f"{name} ({share:.0%})" for name, share in shares.items() if share >= MIN_DISPLAYED_SHARE]


def _create_element(tag: str, text: str) -> str:
    return f"<{tag}>{escape(text)}</{tag}>"


def _create_list(tag: str, items: Iterable[str]) -> str:
    return f"<{tag}>{''.join(_create_element('li', item) for item in items)}</{tag}>"


def _create_data_url(image: Image.Image) -> str:
    image.save(buffer := io.BytesIO(), "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
