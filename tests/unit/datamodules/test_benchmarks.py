"""The four public data sets: generated files of their true format, then the real ones where they are present."""

from collections import Counter

import generated
import generated_tables
import pytest
from helpers import read_json

from dci_lightning.data.answers import normalize_text
from dci_lightning.datamodules import SLAKE, SLAKECP, VQARAD, PathVQA, Phantom
from dci_lightning.evaluation.leakage import find_leaks
from dci_lightning.utils.errors import UserError


def get_sizes(splits):
    return {name: len(records) for name, records in splits.items()}


def collect_values(records, name):
    return {getattr(record, name) for record in records}


def test_vqarad_is_clean_by_default(tmp_path):
    datamodule = VQARAD(root=str(generated.write_vqarad(tmp_path)))
    assert datamodule.title == "VQA-RAD, clean split"
    assert get_sizes(datamodule.read_splits()) == {"train": 72 + 27, "test": 24}
    train, val, test = (collect_values(records, "wording_group") for records in datamodule.splits.values())
    assert val and not (train & val or train & test or val & test)
    assert collect_values(datamodule.get_records("test"), "answer_type") == {"open", "closed"}


def test_the_published_validation_mirrors_the_published_test(tmp_path):
    datamodule = VQARAD("published", root=str(generated.write_vqarad(tmp_path)), validation_share=0.3)
    train, val, test = datamodule.splits.values()
    assert len(train) + len(val) == 72 + 36
    assert Counter(record.subset for record in test) == {"": 18, "no_rewording": 6}
    assert collect_values(val, "subset") == {"", "no_rewording"}
    assert not any(record.id.endswith("frame") for record in val)
    assert not collect_values(val, "id") & (collect_values(train, "id") | collect_values(test, "id"))


def test_slake_languages_and_boxes(tmp_path):
    root = str(generated.write_slake(tmp_path))
    assert get_sizes(SLAKE(root=root).splits) == {"train": 32, "val": 8, "test": 12}
    assert get_sizes(SLAKE("both", root=root).splits) == {"train": 64, "val": 16, "test": 24}
    record = SLAKE("zh", root=root).get_records("train")[0]
    assert (record.question, record.boxes) == ("肝在哪里?", (("Liver", (12, 10, 36, 30)),))
    # The data set's own type, though the answer is neither yes nor no.
    assert SLAKE(root=root).get_records("test")[1].answer_type == "closed"


def test_slake_cp_can_validate_on_new_pairings(tmp_path):
    datamodule = SLAKECP(
        "new_pairings", root=str(generated.write_slake(tmp_path / "slake-cp", images=tmp_path / "slake"))
    )
    train, val = ({(r.question, r.answer) for r in datamodule.get_records(split)} for split in ("train", "val"))
    assert val and not train & val


def test_pathvqa_in_both_forms(tmp_path, summary):
    json_lines = PathVQA(root=str(generated.write_pathvqa_jsonl(tmp_path / "jsonl")))
    assert "Validation is held out from training, by image" in summary(json_lines)
    assert get_sizes(json_lines.splits) == {"train": 36, "val": 4, "test": 12}
    assert not collect_values(json_lines.get_records("val"), "image_hash") & collect_values(
        json_lines.get_records("train"), "image_hash"
    )
    parquet = PathVQA(root=str(generated.write_pathvqa_parquet(tmp_path / "parquet")))
    assert get_sizes(parquet.splits) == {"train": 32, "val": 8, "test": 12}
    for name in ("image_hash", "question", "answer", "answer_type"):
        assert [getattr(r, name) for r in parquet.get_records("test")] == [
            getattr(r, name) for r in json_lines.get_records("test")
        ]


def test_missing_images_are_listed_in_one_error(tmp_path):
    generated.write_slake(tmp_path)
    for image in (0, 12):
        (tmp_path / "imgs" / f"xmlab{image}" / "source.jpg").unlink()
    with pytest.raises(UserError, match=r"(?s)2 problem.*train.json row 1,.*xmlab0.*missing.*test.json.*xmlab12"):
        SLAKE(root=str(tmp_path)).get_records("train")


@pytest.mark.parametrize("benchmark_class", [VQARAD, SLAKE, SLAKECP, PathVQA])
def test_wrong_root_error_names_the_option(tmp_path, benchmark_class):
    with pytest.raises(UserError, match=r"has no .* Give --data.root"):
        benchmark_class(root=str(tmp_path)).get_records("train")


@pytest.mark.parametrize(("split", "count"), [("published", 3064), ("clean", 2780)])
def test_real_release_matches_the_split_files(real_data, split, count):
    release, split_files = (
        VQARAD(split, root=str(real_data / name)).read_splits() for name in ("vqa-rad", "vqa-rad-mevf")
    )
    assert get_sizes(release) == {"train": count, "test": 451}
    for name in release:
        release_counts, split_file_counts = (
            Counter((r.image.name, normalize_text(r.question), normalize_text(r.answer)) for r in s[name])
            for s in (release, split_files)
        )
        assert release_counts == split_file_counts


def test_the_real_leak_is_measured(real_data):
    published, clean = (VQARAD(split, root=str(real_data / "vqa-rad")).splits for split in ("published", "clean"))
    assert sum(record.subset == "no_rewording" for record in published["test"]) == 152
    assert find_leaks(published["train"], published["test"])["found"]
    assert not find_leaks(clean["train"], clean["test"])["found"]


def test_the_real_counts(real_data):
    assert get_sizes(SLAKE(root=str(real_data / "slake")).read_splits()) == {"train": 4919, "val": 1053, "test": 1061}
    assert get_sizes(SLAKECP(root=str(real_data / "slake-cp")).read_splits()) == {
        "train": 4919,
        "val": 1045,
        "test": 1069,
    }
    assert get_sizes(PathVQA(root=str(real_data / "pathvqa")).read_splits()) == {"train": 19654, "test": 6719}


def test_an_empty_answer_is_named_and_still_counts_at_test(tmp_path, summary):
    generated.write_slake(tmp_path)
    for name in ("train.json", "test.json"):
        rows = read_json(tmp_path / name)
        generated.write_file(tmp_path / name, [rows[0] | {"answer": ""}, *rows[1:]])
    datamodule = SLAKE(root=str(tmp_path))
    assert "the answer is empty: train.json row 1." in summary(datamodule)
    assert get_sizes(datamodule.splits) == {"train": 31, "val": 8, "test": 12}


def test_image_disjoint_vqarad_shares_no_image_and_scores_no_frame(tmp_path):
    datamodule = VQARAD("image_disjoint", root=str(generated.write_vqarad(tmp_path)))
    train, val, test = datamodule.splits.values()
    assert datamodule.variant == "VQA-RAD, image-disjoint split"
    assert sum(len(collect_values(records, "pixel_hash")) for records in (train, val, test)) == 12
    assert any(record.id.endswith("frame") for record in train)
    assert not any(record.id.endswith("frame") or record.subset for record in val + test)
    assert sum(not record.id.endswith("frame") for record in train + val + test) == 96


def test_slake_holds_out_a_modality(tmp_path):
    root = str(generated_tables.write_slake_with_modalities(tmp_path))
    datamodule = SLAKE(root=root, held_out_modality="xray", group_columns=["Modality"])
    assert datamodule.variant == "SLAKE, en, X-Ray held out"
    assert get_sizes(datamodule.splits) == {"train": 20, "val": 4, "test": 16}
    modalities = {name: {r.metadata["modality"] for r in records} for name, records in datamodule.splits.items()}
    assert modalities == {"train": {"CT", "MRI"}, "val": {"MRI"}, "test": {"X-Ray"}}
    assert get_sizes(SLAKE(root=root, held_out_modality="X-Ray").splits) == get_sizes(datamodule.splits)
    with pytest.raises(UserError, match=r"held_out_modality \(PET\) must be one of CT, MRI, X-Ray"):
        SLAKE(held_out_modality="PET")


def test_derived_splits_verify_a_download_against_the_published_sizes():
    assert VQARAD("image_disjoint").expected_sizes == {"train": 3064, "test": 451}
    assert SLAKE(held_out_modality="CT").expected_sizes == SLAKE().published


def test_prepare_data_downloads(tmp_path, empty_cache, monkeypatch):
    monkeypatch.setattr(VQARAD, "download", lambda self, directory: generated.write_vqarad(directory))
    monkeypatch.setattr(VQARAD, "expected_sizes", {"train": 108, "test": 24})
    VQARAD("image_disjoint").prepare_data()
    assert (empty_cache / "data" / "vqa-rad" / "VQA_RAD Dataset Public.json").exists()


def test_split_groups_are_those_that_hold_out_validation(tmp_path):
    vqarad_root = str(generated.write_vqarad(tmp_path / "vqa-rad"))
    slake_cp_root = str(generated.write_slake(tmp_path / "slake-cp"))
    for datamodule in (
        VQARAD(root=vqarad_root),
        VQARAD("image_disjoint", root=vqarad_root),
        SLAKECP("new_pairings", root=slake_cp_root),
        SLAKECP(root=slake_cp_root),
    ):
        train, val = datamodule.get_records("train"), datamodule.get_records("val")
        groups = datamodule.get_split_groups(train + val)
        assert len(set(groups)) < len(groups) == len(train + val)
        assert set(groups[: len(train)]).isdisjoint(groups[len(train) :])


@pytest.mark.parametrize(
    ("benchmark_class", "write_files", "column", "expected_values"),
    [
        (VQARAD, generated.write_vqarad, "question_type", {"count"}),
        (SLAKE, generated_tables.write_slake_with_modalities, "organ", {"Abdomen"}),
        (SLAKECP, generated_tables.write_slake_with_modalities, "modality", {"CT", "MRI", "X-Ray"}),
        (PathVQA, generated.write_pathvqa_jsonl, "question_type", {"yes or no", "other"}),
    ],
)
def test_metadata_is_filled_only_when_declared(tmp_path, benchmark_class, write_files, column, expected_values):
    root = str(write_files(tmp_path))
    assert not any(record.metadata for record in benchmark_class(root=root).get_records("train"))
    records = benchmark_class(root=root, group_columns=[column]).get_records("train")
    assert {item for r in records for item in r.metadata.items()} == {(column, value) for value in expected_values}
    with pytest.raises(UserError, match=f"group_columns names site, .* Its columns are: .*{column}"):
        benchmark_class(group_columns=["site"])


def test_phantom_metadata_matches_its_confounders():
    assert not any(record.metadata for record in Phantom(images=8).get_records("train"))
    records = Phantom(images=16, agreement=1, group_columns=["site", "scanner"]).get_records("train")
    for finding, column, expected_pairs in (
        ("shape", "site", {("round", "A"), ("square", "B")}),
        ("size", "scanner", {("small", "A"), ("large", "B")}),
    ):
        assert {(r.answer, r.metadata[column]) for r in records if r.id.endswith(f"{finding}-open")} == expected_pairs
