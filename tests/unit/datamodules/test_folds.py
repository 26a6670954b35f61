"""Cross-validation folds."""

from collections import Counter
from itertools import combinations
from pathlib import Path

import generated
import pytest
from generated_sweeps import create_site_rows, write_rows
from generated_tables import write_slake_with_modalities
from hypothesis import given
from hypothesis import strategies as st

from dci_lightning.datamodules import SLAKE, VQARAD, Phantom, Table
from dci_lightning.datamodules.folds import assign_group_folds
from dci_lightning.utils.errors import UserError


def get_values(data, split, field="id"):
    return {getattr(record, field) for record in data.get_records(split)}


def assert_disjoint(data, field):
    for first, second in combinations(("train", "val", "test"), 2):
        assert not get_values(data, first, field) & get_values(data, second, field)


def list_tested_ids(folds):
    return sorted(record.id for data in folds for record in data.get_records("test"))


@given(st.lists(st.sampled_from("abcdefghijkl"), max_size=80), st.integers(2, 5), st.randoms())
def test_folds_are_balanced_keep_groups_whole_and_ignore_row_order(groups, fold_count, generator):
    groups = [*groups, *"abcde"]
    indices = assign_group_folds(groups, fold_count, 0, "patient").indices
    sizes = Counter(indices)
    assert len(sizes) == fold_count and max(sizes.values()) - min(sizes.values()) <= max(Counter(groups).values())
    assert len(pairs := set(zip(groups, indices, strict=True))) == len(set(groups))
    generator.shuffle(groups)
    assert set(zip(groups, assign_group_folds(groups, fold_count, 0, "patient").indices, strict=True)) == pairs


@pytest.mark.parametrize("scheme", [{"folds": 3}, {"leave_out": "Site"}])
def test_each_row_of_a_table_is_tested_once(scheme):
    rows = create_site_rows()
    folds = [Table(write_rows(rows), fold=number, **scheme) for number in (1, 2, 3)]
    assert list_tested_ids(folds) == sorted(row["id"] for row in rows)
    for data in folds:
        assert sum(map(len, data.splits.values())) == len(rows)
        assert_disjoint(data, "patient")
    shuffled = Table(write_rows(rows[::-1], "reversed.csv"), fold=2, **scheme)
    assert all(get_values(shuffled, split) == get_values(folds[1], split) for split in shuffled.splits)


def test_a_patient_at_two_sites_is_tested_at_each_and_never_trained_on_then(summary):
    rows = create_site_rows()
    for row in rows[:2]:
        row["site"] = "B"
    folds = [Table(write_rows(rows), leave_out="site", fold=number) for number in (1, 2, 3)]
    assert "2 question(s) with another site are excluded" in summary(folds[0])
    assert folds[0].title == "questions.csv, fold 1 of 3, site A held out"
    assert list_tested_ids(folds) == sorted(row["id"] for row in rows)
    for data, site in zip(folds, "ABC", strict=True):
        assert_disjoint(data, "patient")
        assert {record.metadata["site"] for record in data.get_records("test")} == {site}


def test_a_tables_own_test_split_is_not_used_and_the_summary_says_so(summary):
    rows = [row | {"split": "train" if index < 36 else "test"} for index, row in enumerate(create_site_rows())]
    folds = [Table(write_rows(rows), folds=3, fold=number) for number in (1, 2, 3)]
    assert "not the test split (12 questions)" in summary(folds[0])
    assert list_tested_ids(folds) == sorted(row["id"] for row in rows[:36])
    assert {record.id for split in folds[0].splits.values() for record in split} == {row["id"] for row in rows[:36]}


@pytest.mark.parametrize(
    "create",
    [
        lambda **settings: Phantom(images=12, **settings),
        lambda **settings: SLAKE(root=generated.write_slake(Path("slake")), **settings),
        lambda **settings: SLAKE(
            root=write_slake_with_modalities(Path("slake")), held_out_modality="X-Ray", **settings
        ),
        *(
            lambda split=split, **settings: VQARAD(split, root=generated.write_vqarad(Path("rad")), **settings)
            for split in ("clean", "published", "image_disjoint")
        ),
    ],
)
def test_a_benchmark_folds_its_training_split_and_never_uses_its_test_split(create):
    original, folds = create(), [create(folds=3, fold=number) for number in (1, 2, 3)]
    tested = list_tested_ids(folds)
    assert len(tested) == len(set(tested))
    assert {name for name in get_values(original, "train") if not name.endswith("-frame")} <= set(tested)
    for data in folds:
        assert_disjoint(data, "id")
        assert not get_values(original, "test") & {record.id for split in data.splits.values() for record in split}


def test_vqarad_folds_mirror_the_test_split():
    root = generated.write_vqarad(Path("rad"))
    assert_disjoint(VQARAD("clean", root=root, folds=3, fold=1), "wording_group")
    assert_disjoint(VQARAD("image_disjoint", root=root, folds=3, fold=1), "image_hash")
    published = VQARAD("published", root=root, folds=3, fold=1)
    train_groups, test = get_values(published, "train", "wording_group"), published.get_records("test")
    assert not any(record.id.endswith("-frame") for record in test)
    assert {(r.wording_group in train_groups, r.subset) for r in test} == {(True, ""), (False, "no_rewording")}


@pytest.mark.parametrize(
    ("settings", "change", "message"),
    [
        ({"folds": 1, "fold": 1}, {}, r"folds \(1\) must be at least 2"),
        ({"folds": 13, "fold": 1}, {}, r"folds \(13\) exceeds the number of groups \(12, by patient\)"),
        ({"folds": 3}, {}, "lightning cross_validate"),
        ({"folds": 3, "fold": 4}, {}, r"fold \(4\) must be from 1 to 3"),
        ({"folds": 3, "fold": 1}, {"patient": ""}, "the patient is empty"),
        ({"leave_out": "site", "fold": 1}, {"site": ""}, r"leave_out column \(site\) is empty"),
        ({"leave_out": "scanner", "fold": 1}, {}, "scanner"),
        ({"leave_out": "question", "fold": 1}, {}, "fewer than two groups"),
    ],
)
def test_invalid_folds_are_refused(settings, change, message):
    first, *rows = create_site_rows()
    with pytest.raises(UserError, match=message):
        Table(write_rows([first | change, *rows]), **settings).setup("fit")
