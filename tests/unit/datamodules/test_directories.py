from pathlib import Path

import pytest

from dci_lightning.datamodules.readers.directories import find_images


def test_images_are_found_by_suffix_or_content_and_a_link_cycle_ends():
    Path("root/b/.cache").mkdir(parents=True)
    for name in ("a.PNG", "b/c.gif", "b/d.nii.gz", "b/notes.txt", "b/._a.png", "b/.cache/e.png"):
        Path("root", name).touch()
    for name in ("IM0001", "DICOMDIR"):
        Path("root", name).write_bytes(bytes(128) + b"DICM")
    Path("root/b/cycle").symlink_to("..")
    Path("root/missing.jpg").symlink_to("absent")
    images, others = ([str(path.relative_to("root")) for path in paths] for paths in find_images(Path("root"), False))
    assert images == ["IM0001", "a.PNG", "b/c.gif", "b/d.nii.gz", "missing.jpg"]
    assert others == ["DICOMDIR", "b/notes.txt"]


@pytest.mark.parametrize(("group_series", "expected"), [(True, ["series"]), (False, ["0.dcm", "1.dcm"])])
def test_a_series_is_one_volume_only_on_request(group_series, expected):
    Path("root/series").mkdir(parents=True)
    for index in range(2):
        Path(f"root/series/{index}.dcm").write_bytes(bytes(128) + b"DICM")
    assert [path.name for path in find_images(Path("root"), group_series).images] == expected
