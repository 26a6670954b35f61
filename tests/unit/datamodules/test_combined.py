import generated
import pytest

from dci_lightning.datamodules import SLAKE, Combined, Phantom, Table
from dci_lightning.utils.errors import UserError


def test_sources_keep_their_splits_and_are_reported_separately(tmp_path):
    sources = [Phantom(images=8, group_columns=["site"]), Table(str(generated.write_table(tmp_path)))]
    data = Combined(sources)
    for split, records in data.splits.items():
        expected = [(source.title, record.question) for source in sources for record in source.get_records(split)]
        assert [(record.metadata["data"], record.question) for record in records] == expected
    records = [record for records in data.splits.values() for record in records]
    assert len({record.id for record in records}) == len(records)
    assert "(missing)" in next(iter(data.train_dataloader())).metadata["site"]


def test_one_sources_training_images_may_not_be_anothers_test_images(tmp_path):
    rows = [row | {"split": "test"} for row in generated.create_table_rows(tmp_path, images=1)]
    generated.write_file(tmp_path / "scan 0.png", generated.encode_image(0))

    def combine(**options):
        slake = SLAKE(root=str(generated.write_slake(tmp_path / "slake")))
        return Combined([slake, Table(str(generated.write_table(tmp_path, rows)))], **options).splits

    with pytest.raises(UserError, match=r"questions\.json, test shares 1 of its 1 images with train of SLAKE"):
        combine()
    assert len(combine(allow_overlap=True)["test"]) == 12 + 4
