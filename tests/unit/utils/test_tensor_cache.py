import pickle
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from threading import Event

import generated
import numpy as np
import pandas as pd
import pytest
import torch
from filelock import FileLock
from helpers import TINY, run_cli, wait_until
from safetensors.torch import load_file
from torch.testing import assert_close

from dci_lightning.datamodules import Table
from dci_lightning.models.fusion.collator import BatchCollator
from dci_lightning.models.fusion.features import read_pixels
from dci_lightning.models.fusion.model import DCI
from dci_lightning.settings import EncoderSettings, Settings
from dci_lightning.utils.errors import UserError
from dci_lightning.utils.tensor_cache import CLAIM_BATCH_COUNT, TensorCache

FROZEN = EncoderSettings("tiny", "tiny", freeze_vision=True, freeze_text=True)


def get_values(keys, computed):
    def compute(batch_keys):
        computed.extend(batch_keys)
        return [{"value": torch.tensor([int(key)])} for key in batch_keys]

    return {
        key: entry["value"].item() for key, entry in TensorCache("numbers", 1).get_or_compute(keys, compute, 2).items()
    }


def test_an_entry_is_computed_once_by_concurrent_users(empty_cache):
    computed = []
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: get_values("123", computed), range(4)))
    assert results == [{"1": 1, "2": 2, "3": 3}] * 4
    assert get_values("34", computed) == {"3": 3, "4": 4} and computed == list("1234")


def test_stored_entries_are_read_without_the_lock(empty_cache):
    get_values("12", [])
    with ThreadPoolExecutor(1) as pool, FileLock(TensorCache("numbers", 1).directory / "claims.lock"):
        assert pool.submit(get_values, "12", []).result(timeout=30) == {"1": 1, "2": 2}


@contextmanager
def block_computation(keys, error=None):
    """Request `keys` in a thread, whose first batch lasts until the block ends. Yield the request's future."""
    has_started, can_finish = Event(), Event()

    def compute(batch_keys):
        has_started.set()
        can_finish.wait()
        if error:
            raise error
        return [{"value": torch.tensor([int(key)])} for key in batch_keys]

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(TensorCache("numbers", 1).get_or_compute, keys, compute, 2)
        try:
            assert has_started.wait(30)
            yield future
        finally:
            can_finish.set()


def test_a_request_does_not_wait_for_other_keys(empty_cache):
    get_values("1", [])
    with ThreadPoolExecutor(1) as pool, block_computation("34"):
        assert pool.submit(get_values, "12", []).result(timeout=30) == {"1": 1, "2": 2}


def test_a_long_request_is_divided_between_its_users(empty_cache):
    keys = [*map(str, range(5 * CLAIM_BATCH_COUNT))]
    unclaimed_keys = keys[2 * CLAIM_BATCH_COUNT :]
    with ThreadPoolExecutor(1) as pool, block_computation(keys) as future:
        pool.submit(get_values, unclaimed_keys, computed := []).result(timeout=30)
    assert computed == unclaimed_keys
    assert {key: entry["value"].item() for key, entry in future.result().items()} == {key: int(key) for key in keys}
    assert sum(len(load_file(shard)) for shard in empty_cache.rglob("*.safetensors")) == len(keys)


def test_the_keys_of_a_failed_user_are_computed_by_one_that_waits(empty_cache):
    with ThreadPoolExecutor(1) as pool:
        with block_computation("12", ValueError()):
            future = pool.submit(get_values, "123", computed := [])
            wait_until(lambda: computed)
        assert future.result(timeout=30) == {"1": 1, "2": 2, "3": 3} and computed == list("312")


def test_a_truncated_shard_is_computed_again(empty_cache):
    get_values("12", [])
    (shard,) = empty_cache.rglob("*.safetensors")
    shard.write_bytes(shard.read_bytes()[:-4])
    assert get_values("12", computed := []) == {"1": 1, "2": 2} and computed == ["1", "2"]


def test_no_single_byte_error_in_a_shard_changes_a_value(empty_cache):
    def compute(keys):
        return [{"a": torch.tensor([1.5, 2.5]), "b": torch.tensor(3, dtype=torch.bfloat16)} for _ in keys]

    cache = TensorCache("numbers", 1)
    cache.get_or_compute("k", compute, 1)
    (shard,) = cache.directory.glob("*.safetensors")
    original = shard.read_bytes()
    for index in range(len(original)):
        shutil.rmtree(cache.directory)
        generated.write_file(shard, original[:index] + bytes([original[index] ^ 1]) + original[index + 1 :])
        assert_close(cache.get_or_compute("k", compute, 1)["k"], compute("k")[0], atol=0, rtol=0)


def test_cache_is_picklable(empty_cache):
    get_values("1", [])
    assert pickle.loads(pickle.dumps(TensorCache("numbers", 1))).get_or_compute("1", None, 1)["1"]["value"] == 1


def test_unusable_cache_directory_is_a_user_error(empty_cache):
    generated.write_file(empty_cache.parent, b"")
    with pytest.raises(UserError, match=r"Cannot write to the cache directory.*XDG_CACHE_HOME"):
        get_values("1", [])


def test_failed_shard_write_is_a_user_error_and_leaves_no_file(empty_cache):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(UserError, match="File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (16, limits[1]))
        try:
            get_values("1", [])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path.name for path in TensorCache("numbers", 1).directory.iterdir()} <= {"claims.lock"}


def test_error_in_compute_is_not_reported_as_a_write_failure(empty_cache, tmp_path):
    with pytest.raises(FileNotFoundError):
        TensorCache("numbers", 1).get_or_compute("1", lambda _: (tmp_path / "absent").read_bytes(), 1)


@pytest.mark.parametrize("change", ["nothing", "image", "weights", "grid"])
def test_cached_features_are_never_stale(tmp_path, empty_cache, change):
    path = generated.write_table(tmp_path)
    for changed in (False, True):
        if changed and change == "image":
            generated.create_image(99).save(tmp_path / "scan 0.png")
        torch.manual_seed(changed and change == "weights")
        records = Table(str(path)).get_records("predict")
        model = DCI.from_records(Settings(replace(FROZEN, grid=2 if changed and change == "grid" else None)), records)
        batch = BatchCollator(model, records)(records[:1]).inputs
        assert_close(batch.images, model.vision(read_pixels([records[0].image], 64)), atol=1e-4, rtol=0)
        assert_close(batch.questions, model.text(*model.text.prepare_inputs([records[0].question])), atol=1e-4, rtol=0)


def test_a_trainable_encoder_is_never_cached(tmp_path, empty_cache):
    run_cli("fit", "--data.table", generated.write_table(tmp_path), *TINY)
    assert {path.name for path in empty_cache.iterdir()} == {"leases", "pixels", "thumbnails"}


def test_no_dicom_header_field_is_stored(tmp_path, empty_cache, capfd):
    rows = generated.create_table_rows(tmp_path)
    for number, row in enumerate(rows):
        row["image"] = generated.write_dicom(
            tmp_path / "scan.dcm", np.asarray(generated.create_image(number // 4))
        ).read_bytes()
    pd.DataFrame(rows).to_parquet(tmp_path / "scans.parquet")
    run_cli("fit", "--data.table", tmp_path / "scans.parquet", *TINY)
    written = [
        path for directory in (empty_cache, tmp_path / "runs") for path in directory.rglob("*") if path.is_file()
    ]
    assert len(written) > 12 and not any(generated.PATIENT.encode() in path.read_bytes() for path in written)
    assert generated.PATIENT not in "".join(capfd.readouterr())
