"""A benchmark of confounding on real images: two simulated sites, of which each has its usual answers."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from dci_lightning.data.answers import normalize_text
from dci_lightning.data.records import ImageReference, Record, Splits
from dci_lightning.datamodules.references import load_references
from dci_lightning.evaluation.clusters import get_cluster_names
from dci_lightning.imaging.loading import create_decoding_pool, read_image
from dci_lightning.imaging.signatures import SIGNATURE_VERSION, Signature, apply_signature
from dci_lightning.utils.errors import raise_if_problems
from dci_lightning.utils.files import compute_hash, get_cache_directory, guard_cache_write, write_atomically

SITE_COLUMN = "site"
USUAL_SITE_COLUMN = "site_is_usual"
# Site A has the original images.
SITES = ("A", "B")


def simulate_sites(splits: Splits, signature: Signature, agreement: float, seed: int) -> Splits:
    """Place each training and validation question at one site, and each test question at both.

    `no` is usually at site A and `yes` at B. The other answers alternate, by descending training frequency.

    Site B's images have the signature. A test question's id gains `@A` or `@B`, and results gain the groups `site` and
    `site_is_usual`.
    """
    counts = Counter(normalize_text(record.answer) for record in splits.get("train", []))
    ranked = sorted(counts.keys() - {"no", "yes"}, key=lambda answer: (-counts[answer], answer))
    usual_sites = {answer: rank % 2 for rank, answer in enumerate(["no", "yes", *ranked])}

    def place_record(record: Record, site: int) -> Record:
        usual_site = usual_sites.get(normalize_text(record.answer), 0)
        metadata = {SITE_COLUMN: SITES[site], USUAL_SITE_COLUMN: "yes" if site == usual_site else "no"}
        return replace(record, metadata=record.metadata | metadata)

    def draw_site(record: Record) -> int:
        is_usual = int(compute_hash([seed, SITE_COLUMN, record.id]), 16) % 1000 < 1000 * agreement
        return usual_sites.get(normalize_text(record.answer), 0) ^ (not is_usual)

    results = {name: [place_record(record, draw_site(record)) for record in splits[name]] for name in splits}
    if test := splits.get("test"):
        # Both renderings of a scan have one `patient`, so that intervals resample them together.
        results["test"] = [
            replace(place_record(record, site), id=f"{record.id}@{SITES[site]}", patient=record.patient or cluster)
            for record, cluster in zip(test, get_cluster_names(test), strict=True)
            for site in range(len(SITES))
        ]
    changed = [record for records in results.values() for record in records if record.metadata[SITE_COLUMN] == SITES[1]]
    originals = {image.pixel_hash: image.path for record in changed for image in record.images}
    with create_decoding_pool() as pool:
        paths = dict(
            zip(originals, pool.map(lambda key: _render(originals[key], key, signature), originals), strict=True)
        )
    references, errors = load_references(paths.values(), slice_count=1)
    raise_if_problems([*errors.values()], f"Site {SITES[1]}")

    def get_rendering(source: ImageReference) -> ImageReference:
        if not source.slices:
            return references[paths[source.pixel_hash]]
        slices = [*map(get_rendering, source.slices)]
        return ImageReference.from_slices(source.path, compute_hash([source.file_hash, signature]), slices)

    for record in changed:
        record.set_sources([*map(get_rendering, record.sources)])
    return results


def _render(source: Path, pixel_hash: str, signature: Signature) -> Path:
    path = get_cache_directory() / "sites" / f"{signature}-{SIGNATURE_VERSION}" / f"{pixel_hash}.png"
    if not path.exists():
        image = apply_signature(read_image(source), signature, int(pixel_hash, 16))
        with guard_cache_write(), write_atomically(path, durable=True) as temporary_path:
            image.save(temporary_path, "PNG", compress_level=1)
    return path
