"""The questions about a label, and their variation in training."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from dci_lightning.data.records import Record
from dci_lightning.utils.files import compute_hash

ANY_FINDING = "any finding"


class Wordings(NamedTuple):
    """The questions about one label. `negations` have the opposite answer."""

    plain: str
    paraphrases: Sequence[str] = ()
    negations: Sequence[str] = ()

    def substitute_name(self, name: str) -> "Wordings":
        paraphrases, negations = ([text.format(name) for text in texts] for texts in (self.paraphrases, self.negations))
        return Wordings(self.plain.format(name), paraphrases, negations)


FINDING_WORDINGS = Wordings(
    "Is there {}?",
    ("Is {} present?", "Does the image show {}?", "Is there evidence of {}?", "Can you see {}?"),
    ("Is there no {}?", "Is {} absent?", "Is the image free of {}?"),
)
CATEGORY_WORDINGS = Wordings("What is the {}?", ("Which {} is shown?", "What {} does the image show?"))
# Labels whose names are not nouns that fit FINDING_WORDINGS.
SPECIAL_WORDINGS = {
    ANY_FINDING: Wordings(
        "Is there any finding?",
        ("Is the image abnormal?", "Is there any abnormality?", "Does the image show any finding?"),
        ("Is the image normal?", "Is there no finding?", "Is the image free of findings?"),
    ),
    "malignant": Wordings(
        "Is the lesion malignant?",
        ("Is this a malignant lesion?", "Does the image show a malignancy?", "Is there evidence of malignancy?"),
        ("Is the lesion benign?", "Is there no malignancy?", "Is malignancy absent?"),
    ),
}
SYNONYMS = {"dx": "diagnosis", "abnormal": ANY_FINDING}


def create_wordings(name: str, is_category: bool) -> Wordings:
    """Return the default questions. `name` is normalized as a column name is."""
    noun = SYNONYMS.get(name, name.replace("_", " "))
    if is_category:
        return CATEGORY_WORDINGS.substitute_name(noun)
    return SPECIAL_WORDINGS.get(noun) or FINDING_WORDINGS.substitute_name(noun)


def sample_wording(record: Record, wordings: Wordings, seed: int) -> Record:
    """Return a paraphrase of a quarter of the records, and a negation of another quarter."""
    index, kind = divmod(int(compute_hash(["wording", seed, record.image_hash, record.finding]), 16), 4)
    if kind == 0 and wordings.paraphrases:
        return replace(record, question=wordings.paraphrases[index % len(wordings.paraphrases)])
    if kind == 1 and wordings.negations:
        question = wordings.negations[index % len(wordings.negations)]
        return replace(record, question=question, answer="no" if record.answer == "yes" else "yes", is_negated=True)
    return record
