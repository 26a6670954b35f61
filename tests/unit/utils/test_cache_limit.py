import multiprocessing
import os
import subprocess
import sys

import generated
import pytest
import torch

from dci_lightning.utils.cache_limit import LIMIT_VARIABLE
from dci_lightning.utils.errors import UserError
from dci_lightning.utils.tensor_cache import TensorCache

ENTRY_BYTES = 10_000


@pytest.fixture(autouse=True)
def limit_to_three_entries(empty_cache, monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, str(3.5 * ENTRY_BYTES / 1e9))


def request_entries(recipe, keys="k", computed=None):
    def compute(batch_keys):
        if computed is not None:
            computed.extend(batch_keys)
        return [{"value": torch.zeros(ENTRY_BYTES, dtype=torch.uint8)} for _ in batch_keys]

    (cache := TensorCache("image-features", recipe)).get_or_compute(keys, compute, 1)
    return cache


def list_shards(recipe):
    return list(TensorCache("image-features", recipe).directory.glob("*.safetensors"))


def list_stored_recipes():
    return [recipe for recipe in range(5) if list_shards(recipe)]


def test_least_recently_used_shard_is_evicted():
    for recipe in range(3):
        request_entries(recipe)
        os.utime(list_shards(recipe)[0], (recipe, recipe))
    request_entries(0)
    request_entries(3)
    assert list_stored_recipes() == [0, 2, 3]


def test_shard_in_use_and_other_kinds_are_never_evicted(empty_cache):
    others = [empty_cache / kind / "name" / "file.safetensors" for kind in ("data", "embedded", "thumbnails")]
    for path in others:
        generated.write_file(path, bytes(5 * ENTRY_BYTES))
    caches = [request_entries(0)]
    request_entries(1, "ab")
    caches += [request_entries(2), request_entries(3)]
    with pytest.raises(UserError, match="running jobs use"):
        request_entries(4)
    assert list_stored_recipes() == [0, 2, 3] and all(path.exists() for path in others)


def test_lease_of_another_process_ends_when_it_is_killed():
    request_entries(0, "abc")
    program = (
        "from dci_lightning.utils.tensor_cache import TensorCache; cache = TensorCache('image-features', 0);"
        "cache.get_or_compute('a', None, 1); print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        with pytest.raises(UserError, match="running jobs use"):
            request_entries(1)
        process.kill()
    request_entries(1)
    assert list_stored_recipes() == [1]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_worker_does_not_release_the_lease():
    caches = [request_entries(0, "abc")]
    (worker := multiprocessing.get_context("fork").Process(target=caches.clear)).start()
    worker.join()
    with pytest.raises(UserError, match="running jobs use"):
        request_entries(1)


def test_request_over_the_limit_is_refused_after_one_batch_and_evicts_nothing():
    request_entries(0)
    with pytest.raises(UserError, match=rf"need 5e-05 GB.*limit is 3.5e-05 GB.*{LIMIT_VARIABLE}"):
        request_entries(1, "abcde", computed := [])
    assert computed == ["a"] and list_stored_recipes() == [0]


@pytest.mark.parametrize("value", ["10GB", "0", "-1", "nan"])
def test_invalid_limit_is_a_user_error(monkeypatch, value):
    monkeypatch.setenv(LIMIT_VARIABLE, value)
    with pytest.raises(UserError, match=f"{LIMIT_VARIABLE} must be a positive number.*{value}"):
        request_entries(0)
