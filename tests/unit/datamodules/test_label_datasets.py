"""HAM10000, ChestX-ray14 and CheXpert, in the layouts of their downloads."""

import shutil
from collections import Counter

import pytest
from generated_tables import write_chestxray14, write_chexpert, write_ham10000

from dci_lightning.cli.data_options import load_data
from dci_lightning.datamodules import HAM10000, ChestXray14, CheXpert, Table
from dci_lightning.utils.errors import UserError


@pytest.fixture(scope="module")
def ham_root(tmp_path_factory):
    return write_ham10000(tmp_path_factory.mktemp("ham"))


def get_all_records(data):
    patients = [{record.patient for record in records} for records in data.splits.values()]
    assert len(patients) == 3 and sum(map(len, patients)) == len(set().union(*patients) - {""})
    return [record for records in data.splits.values() for record in records]


def count_subgroups(records):
    return Counter((record.metadata["site"], (record.answer == "yes") != record.is_negated) for record in records)


def test_ham10000_asks_for_the_diagnosis_and_declares_the_source(ham_root):
    data = load_data("splits", ["--config=experiments/ham10000.yaml", f"--data.root={ham_root}"])
    records = get_all_records(data)
    assert Counter(r.answer for r in records) == {"melanocytic nevus": 80, "melanoma": 80, "benign keratosis": 80}
    assert all(record.confounders == record.metadata and record.metadata["dataset"] for record in records)
    assert data.get_records("predict") == data.get_records("test")


def test_ham10000_leaves_out_a_source(ham_root):
    splits = HAM10000(str(ham_root), leave_out="dataset", fold=1).splits
    assert Counter(record.metadata["dataset"] for record in splits["test"]) == {"rosendahl": 96}
    assert {record.metadata["dataset"] for record in splits["train"]} == {"vidir_modern", "vienna_dias"}


def test_ham10000_as_a_plain_table_is_split_by_lesion(tmp_path):
    root = write_ham10000(tmp_path, 40)
    # One published copy has each directory twice.
    shutil.copytree(root / "HAM10000_images_part_1", root / "copy")
    records = get_all_records(Table(str(root / "HAM10000_metadata.csv"), label_columns=["dx"]))
    assert len(records) == 40 and len({record.patient for record in records}) == 20


def test_subsample_is_confounded_except_at_test(ham_root):
    def get_splits(**settings):
        data = HAM10000(str(ham_root), subsample_sizes=[20, 20, 8], group_columns=["site"], **settings)
        get_all_records(data)
        return data.splits

    splits, balanced = get_splits(site_agreement=0.8), get_splits(site_agreement=0.5)
    expected = {("rosendahl", True): 8, ("rosendahl", False): 2, ("vidir_modern", True): 2, ("vidir_modern", False): 8}
    assert count_subgroups(splits["train"]) == count_subgroups(splits["val"]) == expected
    assert count_subgroups(balanced["train"]) == dict.fromkeys(expected, 5)
    assert count_subgroups(splits["test"]) == dict.fromkeys(expected, 2)
    assert splits["test"] == balanced["test"] != get_splits(split_seed=1)["test"]
    for name, records in get_splits(site_agreement=0.8, each_finding=True).items():
        assert [record for record in records if record.finding == "malignant"] == splits[name]
        assert len(records) == 8 * len(splits[name])
    with pytest.raises(UserError, match=r"train split needs .* Reduce subsample_sizes"):
        HAM10000(str(ham_root), subsample_sizes=[800, 200, 500]).get_records("train")


def test_subsample_reads_only_its_own_images(tmp_path):
    root = write_ham10000(tmp_path, 120)
    images = {record.image for record in get_all_records(HAM10000(str(root), subsample_sizes=[8, 4, 4]))}
    for path in set(root.rglob("*.jpg")) - images:
        path.write_bytes(b"not an image")
    assert {record.image for record in get_all_records(HAM10000(str(root), subsample_sizes=[8, 4, 4]))} == images


def test_chestxray14_agrees_with_its_plain_table(tmp_path):
    root = write_chestxray14(tmp_path)
    options = ["--data.label_columns", "[Finding Labels]", "--data.label_separator", "|"]
    table = load_data("splits", ["--data.table", str(root / "Data_Entry_2017.csv"), *options])
    data = load_data("splits", ["--config=experiments/chestxray14.yaml", f"--data.root={root}"])
    expected, actual = ({(r.image, r.question, r.answer) for r in get_all_records(d)} for d in (table, data))
    assert expected < actual and (len(expected), len(actual)) == (48 * 3, 48 * 15)
    positives = Counter(r.finding for r in get_all_records(data) if (r.answer == "yes") != r.is_negated)
    assert positives == {"any finding": 24, "Mass": 24, "Effusion": 12}


def test_chestxray14_uses_the_published_test_list(tmp_path):
    names = [f"00000002_00{index}.png" for index in range(3)]
    (write_chestxray14(tmp_path) / "test_list.txt").write_text("\n".join(names))
    assert [record.image.name for record in ChestXray14(str(tmp_path)).get_records("test")] == names


def test_chexpert_is_split_by_the_patient_in_its_paths(tmp_path):
    root = write_chexpert(tmp_path, CheXpert.findings)
    with pytest.raises(UserError, match="uncertain_labels"):
        CheXpert(str(root)).get_records("train")
    data = load_data("splits", ["--config=experiments/chexpert.yaml", f"--data.root={root}"])
    assert len(get_all_records(data)) == 24 * 13
    assert {(r.answer, r.metadata["view"]) for r in data.get_records("test")} == {("yes", "AP"), ("no", "Lateral")}
    assert {record.patient for record in data.get_records("test")} == {"patient10", "patient11"}
    table = Table(str(root / "train.csv"), label_columns=["Edema"], uncertain_labels="yes")
    assert len(get_all_records(table)) == 30


@pytest.mark.parametrize("data_class", [HAM10000, ChestXray14, CheXpert])
def test_missing_root_names_the_download(tmp_path, data_class):
    for root in (None, str(tmp_path)):
        with pytest.raises(UserError, match=r"--data\.root .* Download the data set from https"):
            data_class(root)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("experiment", "directory", "expected"),
    [
        ("ham10000", "ham10000", [[40, 40, 360, 360], [10, 10, 90, 90], [125] * 4]),
        ("chestxray14", "nih", [[24, 24, 216, 216], [6, 6, 54, 54], [60] * 4]),
    ],
)
def test_real_confounded_subsamples(real_data, experiment, directory, expected):
    options = [f"--config=experiments/{experiment}_confounded.yaml", f"--data.root={real_data / directory}"]
    data = load_data("splits", options)
    get_all_records(data)
    assert [sorted(count_subgroups(records).values()) for records in data.splits.values()] == expected
