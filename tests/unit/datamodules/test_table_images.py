"""Tables whose questions have several images."""

import json
from pathlib import Path

import numpy as np
import pytest
from generated_volumes import create_pair_rows, write_series, write_table
from helpers import read_jsonl, run_cli

from dci_lightning import UserError
from dci_lightning.audit.perturbations import blank_images, shuffle_images
from dci_lightning.data.patients import count_patients, separate_images
from dci_lightning.datamodules import Table
from dci_lightning.datamodules.samplers import create_evaluation_batches
from dci_lightning.evaluation.clusters import get_cluster_names
from dci_lightning.evaluation.leakage import find_leaks
from dci_lightning.evaluation.predictions import format_predictions, read_predictions
from dci_lightning.evaluation.provenance import Provenance, check_overlap

BOTH = {"image": ["current", "prior"]}


@pytest.fixture
def rows(tmp_path):
    return create_pair_rows(tmp_path, 10)[::2]


def create_table(rows, columns=BOTH, **settings):
    return Table(str(write_table(Path("pairs.csv"), rows)), columns=columns, **settings)


def list_names(record):
    return [image.path.name for image in record.images]


def test_columns_positions_and_lists_give_the_same_images(rows):
    expected = [[row["current"], row["prior"]] for row in rows]
    cells = [{"image": names, "question": "Larger?", "answer": "yes"} for names in expected]
    Path("lists.json").write_text(json.dumps(cells))
    Path("bare.csv").write_text("".join(f"{prior},{current},Larger?,yes\n" for current, prior in expected))
    positions = {"image": [2, 1], "question": 3, "answer": 4}
    padded = [row | {"image": f" {row['image']} "} for row in cells]
    for table in (Table("lists.json"), Table("bare.csv", columns=positions), create_table(padded, {})):
        assert [*map(list_names, table.get_records("predict"))] == expected
    assert [*map(list_names, create_table(rows).get_records("predict"))] == expected


def test_only_the_last_images_may_be_absent(rows):
    rows[0]["prior"] = ""
    assert [record.image_count for record in create_table(rows).get_records("predict")[:2]] == [1, 2]
    with pytest.raises(UserError, match="row 2: an image in prior is empty, but a later one is not"):
        create_table(rows, {"image": ["prior", "current"]}).get_records("predict")


@pytest.mark.parametrize("columns", [{"image": []}, {"image": ["prior", "Prior"]}, {"question": ["a", "b"]}])
def test_invalid_column_list_is_refused(columns):
    with pytest.raises(UserError, match="takes a list only for image"):
        Table("pairs.csv", columns=columns)


def test_unused_image_column_is_refused_until_the_columns_are_listed(rows):
    with pytest.raises(UserError, match=r"(?s)images in the column prior.*\[current, prior\].*\[current\]"):
        create_table(rows, {"image": "current"}).get_records("train")
    assert create_table(rows, {"image": ["current"]}).get_records("train")[0].image_count == 1
    for cell in ("absent.png", None):
        copies = [row | {"prior": cell or row["current"]} for row in rows]
        assert create_table(copies, {"image": "current"}).get_records("train")[0].image_count == 1


def test_invalid_further_images_are_reported(rows):
    rows = [row | {"box": ""} for row in rows]
    rows[1]["prior"], rows[2]["box"], rows[3]["prior"] = "absent.png", "1 1 9 9", str([rows[3]["prior"]] * 64)
    with pytest.raises(UserError, match=r"(?s)row 3: absent.png is missing.*row 4: a box.*row 5: .* 64 images, not 65"):
        create_table(rows, BOTH | {"box": "box"}).get_records("train")


def test_shared_prior_links_records(rows):
    for index in range(3):
        rows[index + 1]["prior"] = rows[index]["current"]
    records = create_table(rows).get_records("predict")
    clusters = get_cluster_names(records)
    assert len(set(clusters[:4])) == 1 and len(set(clusters)) == 7
    assert count_patients(separate_images(records), lambda _: ["all"]) == {"all": 7}
    for seed in range(4):
        splits = create_table(rows, split_seed=seed).splits.values()
        assert sorted(sum(int(record.id) <= 4 for record in records) for records in splits) == [0, 0, 4]
    Path("predictions.jsonl").write_text(format_predictions(records, [{"prediction": "yes"}] * len(records)))
    rebuilt = read_predictions(Path("predictions.jsonl")).records
    assert get_cluster_names(rebuilt) == clusters and [*map(list_names, rebuilt)] == [*map(list_names, records)]


def test_prior_that_is_a_training_image_is_overlap(rows):
    rows = [row | {"split": split} for row, split in zip(rows, ["train"] * 7 + ["val"] + ["test"] * 2, strict=True)]
    (provenance := Provenance(0)).add_stage(create_table(rows))
    rows[-1]["prior"] = rows[0]["current"]
    with pytest.raises(UserError, match="test shares 1 of its 4 images with train"):
        create_table(rows).get_records("test")
    data = create_table(rows, allow_overlap=True)
    assert check_overlap(provenance, data, "test").images == 1
    assert find_leaks(data.splits["train"], data.splits["test"])["images_in_training"] == 1


@pytest.mark.parametrize("site_signature", [None, "marker"])
def test_blank_slices_do_not_link_volumes(tmp_path, site_signature):
    volumes = np.random.default_rng(0).integers(256, size=(6, 3, 8, 8), dtype=np.uint8)
    volumes[:, 0] = 0
    # Each directory's name is also that of a slice in the others.
    names = [write_series(tmp_path / str(index), volume).name for index, volume in enumerate(volumes)]
    rows = [{"image": name, "question": "Any lesion?", "answer": "yes"} for name in names]
    data = create_table(rows, {}, slice_count=3, site_signature=site_signature)
    assert {record.image_count for records in data.splits.values() for record in records} == {3}
    (provenance := Provenance(0)).add_stage(data)
    assert check_overlap(provenance, data, "test").images == 0


def test_perturbations_and_sites_change_every_image(rows):
    rows[0]["prior"] = rows[1]["prior"] = ""
    records = create_table(rows).get_records("predict")
    first, second = create_table(rows[2:], site_signature="intensity").splits["test"][:2]
    pairs = [*zip(records * 2, shuffle_images(records) + blank_images(records), strict=True), (first, second)]
    for original, changed in pairs:
        assert all(a.pixel_hash != b.pixel_hash for a, b in zip(original.images, changed.images, strict=True))


def test_evaluation_batches_count_every_image(rows):
    records = create_table([row | {"prior": str([row["prior"]] * 9)} for row in rows]).get_records("predict")
    assert create_evaluation_batches(records[:4] * 2) == [[0, 4, 1, 5], [2, 6, 3, 7]]


def test_default_batch_refuses_several_images(rows):
    with pytest.raises(UserError, match="A VQABatch holds one image for each question"):
        next(iter(create_table(rows).train_dataloader()))


def test_exported_splits_are_read_and_scored(rows):
    expected = create_table(rows).get_records("test")
    options = ["--config=experiments/table.yaml", "--data.table=pairs.csv", f"--data.columns={json.dumps(BOTH)}"]
    run_cli("splits", *options, "--output=splits")
    assert [r.image_hash for r in Table("splits/test.jsonl").get_records("predict")] == [r.image_hash for r in expected]
    lines = [line | {"prediction": "yes"} for line in read_jsonl("splits/test.jsonl")]
    Path("answers.jsonl").write_text("\n".join(map(json.dumps, lines)))
    run_cli("score", *options, "--predictions=answers.jsonl", "--output=scores")
    assert [line["image_hash"] for line in read_jsonl("scores/predictions.jsonl")] == [r.image_hash for r in expected]
    Path("answers.jsonl").write_text("\n".join(json.dumps(line | {"image": line["image"][::-1]}) for line in lines))
    with pytest.raises(SystemExit):
        run_cli("score", *options, "--predictions=answers.jsonl", "--output=scores")
