"""The kind of an answer, and the kinds that a question accepts: "CT" does not answer "Which organ is this?"."""

import re
from functools import lru_cache
from typing import Literal

from dci_lightning.evaluation.mentions import tokenize_text

type Kind = Literal["modality", "weighting", "plane", "color", "number", "position", "anatomy"]

_WORDS: dict[Kind, str] = {
    "modality": "ct mri xray ultrasound pet",
    "weighting": "t1 t2 flair dwi weighted",
    "plane": "transverse coronal sagittal plane",
    "color": "black white gray red blue green yellow brown pink purple",
    "position": "left right upper lower top bottom center anterior posterior bilateral side lobe",
    "anatomy": (
        "head neck chest abdomen pelvis cavity brain cerebellum brainstem frontal parietal temporal occipital eye ear "
        "tooth mandible larynx thyroid trachea bronchus lung heart ventricle aorta artery vein breast esophagus "
        "stomach duodenum small large bowel colon rectum liver gallbladder pancreas spleen kidney bladder uterus "
        "prostate spine spinal cord vertebra rib bone skin"
    ),
}
_KINDS_BY_STEM = {stem: kind for kind, words in _WORDS.items() for stem in tokenize_text(words).stems}
# The first match decides. No listed kind answers a request for a diagnosis or an explanation.
_QUESTION_PATTERNS: tuple[tuple[str, tuple[Kind, ...]], ...] = (
    (r"\bhow many\b", ("number",)),
    (r"^where\b|\b(?:what|which) (?:side|part|lobe|region|area)\b", ("position", "anatomy")),
    (r"\b(?:what|which) (?:is the (?:\w+ )?)?organ", ("anatomy",)),
    (r"\bweighting\b", ("weighting",)),
    (r"\bplane\b", ("plane",)),
    (r"\bwhat (?:is the )?colou?r\b", ("color",)),
    (r"\b(?:function|effect|symptom|cause|treat|prevent)s?\b|\bused for\b|\bwhat (?:disease|diagnos)|^why\b", ()),
    (r"\bhow much\b", ("number",)),
    (r"modalit|techni|\b(?:type|kind) of (?:\w+ )?(?:imag|scan|study)|\btaken\b|\bacquired", ("modality",)),
)


def get_accepted_kinds(question: str) -> tuple[Kind, ...] | None:
    """Return None if the wording of `question` does not restrict the kind."""
    return next((kinds for pattern, kinds in _QUESTION_PATTERNS if re.search(pattern, question.casefold())), None)


@lru_cache(2**16)
def get_answer_kind(answer: str) -> Kind | None:
    """Return None for any other answer, such as "lung cancer", which every question accepts."""
    kinds = {"number" if stem.isdigit() else _KINDS_BY_STEM.get(stem) for stem in tokenize_text(answer).stems}
    if "modality" in kinds:
        return "modality"
    if kinds == {"position", "anatomy"}:
        return "anatomy"
    return kinds.pop() if len(kinds) == 1 else None
