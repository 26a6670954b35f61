"""A benchmark of confounding by a real site: subsamples in which the site predicts a yes/no label."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dci_lightning.utils.errors import require
from dci_lightning.utils.files import compute_hash

# Patients are divided so that every split can be filled at each of these values of `site_agreement`.
PLANNED_AGREEMENTS = (0.5, 0.9)


class Subgroup(NamedTuple):
    """One of the four combinations of site and label."""

    is_positive: bool
    is_usual_site: bool


class Candidate(NamedTuple):
    """An image that may be sampled."""

    name: str
    patient: str
    subgroup: Subgroup


SUBGROUPS = [Subgroup(is_positive, is_usual) for is_positive in (False, True) for is_usual in (False, True)]


def subsample_sites(
    candidates: Sequence[Candidate], sizes: Mapping[str, int], agreement: float, seed: int
) -> dict[str, str]:
    """Return the split of each sampled image, by name.

    Half of a split is positive. `agreement` of the training and validation images, and half of the test images, are at
    their label's usual site. Neither a patient's split nor the test images depend on `agreement`.
    """
    patient_splits = _divide_patients(candidates, sizes, seed)
    pools = defaultdict(list)
    for candidate in sorted(candidates, key=lambda candidate: compute_hash(["images", seed, candidate.name])):
        pools[patient_splits[candidate.patient], candidate.subgroup].append(candidate.name)
    splits: dict[str, str] = {}
    for split, size in sizes.items():
        for subgroup in SUBGROUPS:
            count, pool = _count_images(split, size, subgroup, agreement), pools[split, subgroup]
            require(
                count <= len(pool),
                f"The {split} split needs {count:,} {'positive' if subgroup.is_positive else 'negative'} images at "
                f"their {'usual' if subgroup.is_usual_site else 'other'} site, but its patients have {len(pool):,}. "
                f"Reduce subsample_sizes ({list(sizes.values())}), or change site_agreement ({agreement}).",
            )
            splits |= dict.fromkeys(pool[:count], split)
    return splits


def _count_images(split: str, size: int, subgroup: Subgroup, agreement: float) -> int:
    usual_count = round(size // 2 * (0.5 if split == "test" else agreement))
    return usual_count if subgroup.is_usual_site else size // 2 - usual_count


def _divide_patients(candidates: Sequence[Candidate], sizes: Mapping[str, int], seed: int) -> dict[str, str]:
    """Iterative stratification: in random order, each patient joins the split that most lacks their subgroups."""
    patients: dict[str, Counter[Subgroup]] = defaultdict(Counter)
    for candidate in candidates:
        patients[candidate.patient][candidate.subgroup] += 1
    demands = {
        (split, subgroup): max(_count_images(split, size, subgroup, agreement) for agreement in PLANNED_AGREEMENTS)
        for split, size in sizes.items()
        for subgroup in SUBGROUPS
    }
    totals = Counter(candidate.subgroup for candidate in candidates)
    filled, splits = dict.fromkeys(demands, 0.0), {}
    for patient in sorted(patients, key=lambda patient: compute_hash(["patients", seed, patient])):
        counts = patients[patient]
        costs = {split: sum(filled[split, key] * n / totals[key] for key, n in counts.items()) for split in sizes}
        split = splits[patient] = min(costs, key=costs.__getitem__)
        for subgroup, count in counts.items():
            filled[split, subgroup] += count / demands[split, subgroup]
    return splits
