"""Batch composition and held-out splits, for any data."""

from collections import Counter
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dci_lightning.data.records import Record
from dci_lightning.datamodules.samplers import EvaluationSampler, ImageGroupedSampler, choose_batch_size
from dci_lightning.datamodules.splits import reverse_priors, split_by_group

QUESTIONS_PER_IMAGE = st.lists(st.integers(1, 300), min_size=2, max_size=30)


def create_record(number=0, answer="yes", image=0):
    return Record(str(number), Path(), "Which side?", answer, "closed", image_hash=str(image))


def create_records(counts):
    return [create_record(f"{image}-{n}", image=image) for image, count in enumerate(counts) for n in range(count)]


def sample_on_ranks(world_size, sampler_class, *args):
    batches_by_rank = []
    for rank in range(world_size):
        group = {"is_initialized": lambda: True, "get_world_size": lambda: world_size, "get_rank": lambda r=rank: r}
        with patch.multiple("torch.distributed", **group):
            sampler = sampler_class(*args)
        batches_by_rank.append(list(sampler))
        assert len(sampler) == len(batches_by_rank[-1])
    return batches_by_rank


@pytest.mark.parametrize(("record_count", "size"), [(10, 32), (1023, 32), (1024, 64), (2048, 128), (10**6, 128)])
def test_batch_size_grows_with_the_data(record_count, size):
    assert choose_batch_size(record_count) == size


@given(QUESTIONS_PER_IMAGE, st.integers(1, 5))
def test_evaluation_batches_cover_each_record_once_on_equally_loaded_ranks(counts, world_size):
    ranks = sample_on_ranks(world_size, EvaluationSampler, create_records(counts), None, 256)
    indices = sorted(index for batches in ranks for batch in batches for index in batch)
    assert sorted(set(indices)) == list(range(sum(counts))) and len(indices) == max(sum(counts), world_size)
    assert len({len(batches) for batches in ranks}) == 1
    assert all(0 < len(batch) <= 256 for batches in ranks for batch in batches)


@given(QUESTIONS_PER_IMAGE, st.sampled_from([2, 4]))
def test_ranks_partition_each_global_batch(counts, world_size):
    batches = list(ImageGroupedSampler(records := create_records(counts), 32, 4, 0))
    assert {index for batch in batches for index in batch} == set(range(sum(counts)))
    assert {len(batch) for batch in batches} == {32} and len(batches) == -(-sum(counts) // 32)
    steps = zip(*sample_on_ranks(world_size, ImageGroupedSampler, records, 32, 4, 0), strict=True)
    assert [[index for batch in step for index in batch] for step in steps] == batches


def test_batches_group_questions_by_image_and_are_reshuffled_each_epoch():
    sampler = ImageGroupedSampler(records := create_records([8] * 40), 32, 4, 0)
    first, second = list(sampler), list(sampler)
    sampler.set_epoch(0)
    assert second != first == list(sampler)
    assert max(len({records[index].image_hash for index in batch}) for batch in first) == 8


@given(QUESTIONS_PER_IMAGE, st.floats(0.01, 0.99))
def test_split_by_group_keeps_groups_whole_and_ignores_row_order(counts, share):
    records = create_records(counts)
    (kept, held_out), (_, reversed_held_out) = (
        split_by_group(rows, [r.image_hash for r in rows], share, 0) for rows in (records, records[::-1])
    )
    assert kept and held_out and len(kept) + len(held_out) == len(records)
    assert not {r.image_hash for r in kept} & {r.image_hash for r in held_out}
    assert held_out == reversed_held_out[::-1]


def test_reversed_priors():
    records = [create_record(number, "left" if number % 2 else "right") for number in range(1000)]
    splits = reverse_priors({"train": records, "test": records}, 0)
    train, test = (Counter(r.answer for r in split) for split in splits.values())
    assert train["left"] == test["right"] == 500
    assert 70 < train["right"] < 130 and 70 < test["left"] < 130
