from dataclasses import replace
from pathlib import Path

import pytest
from generated_predictions import create_record

from dci_lightning import UserError
from dci_lightning.datamodules.readers.predictions import join_predictions
from dci_lightning.datamodules.readers.schema import Row

QUESTIONS = ["Is there a mass", "Is there a mass in the left lung?", "Is it <5 mm?", "Is it >5 mm?", "这是CT吗?"]
RECORDS = [
    replace(create_record(index, question=question), image=Path(f"/data/patient{index}/view1.png"))
    for index, question in enumerate(QUESTIONS)
]
TEMPLATES = ["{}", "<image>\n{}\nAnswer the question using a single word or phrase.", "USER: {} ASSISTANT:", "请回答{}"]


def join_columns(**columns):
    ids = [record.id for record in RECORDS]
    columns = {"id": ids, "question_id": ids, "prediction": ["yes"] * len(RECORDS)} | columns
    rows = [Row(f"row {i + 1}", {name: cells[i] for name, cells in columns.items()}) for i in range(len(RECORDS))]
    return join_predictions(RECORDS, rows, Path("p.jsonl"), "the data").texts


@pytest.mark.parametrize("column", ["prompt", "question"])
@pytest.mark.parametrize("template", TEMPLATES)
def test_a_wrapped_question_is_accepted_only_for_its_own_id(column, template):
    prompts = [template.format(question.upper()) for question in QUESTIONS]
    assert join_columns(**{column: prompts}) == ["yes"] * 5
    for index in range(5):
        for other in {*prompts, template.format("Which organ is it?")} - {prompts[index]}:
            with pytest.raises(UserError, match=f"id '{index}' has the {column}"):
                join_columns(**{column: [*prompts[:index], other, *prompts[index + 1 :]]})


def test_chat_messages_are_checked():
    prompts = [[{"role": "user", "content": [{"type": "text", "text": question}]}] for question in QUESTIONS]
    assert join_columns(prompt=prompts) == ["yes"] * 5
    with pytest.raises(UserError, match="has the prompt"):
        join_columns(prompt=prompts[::-1])


def test_a_constant_prompt_is_ignored_unless_it_is_a_question():
    assert join_columns(prompt=["You are a radiologist."] * 5) == ["yes"] * 5
    with pytest.raises(UserError, match="has the prompt"):
        join_columns(prompt=[QUESTIONS[0]] * 5)


@pytest.mark.parametrize("template", ["/other/patient{}/view1.png", "C:\\scans\\patient{}\\view1.jpg"])
def test_another_records_image_is_refused(template):
    paths = [template.format(index) for index in range(5)]
    for images in (paths, ["view1.png"] * 5, [f"renamed{index}.png" for index in range(5)]):
        assert join_columns(image=images) == ["yes"] * 5
    with pytest.raises(UserError, match="has the image"):
        join_columns(image=paths[::-1])


def test_two_id_columns_that_join_differently_are_refused():
    assert join_columns(id=list(range(5)), question_id=[7] * 5) == join_columns(id=list(range(5))) == ["yes"] * 5
    with pytest.raises(UserError, match="columns id and question_id"):
        join_columns(id=[4, 3, 2, 1, 0])
