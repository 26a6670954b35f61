"""The independent units of a data set: records that are linked by a patient or by an image."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from dci_lightning.data.records import Record


def get_cluster_names(records: Sequence[Record]) -> list[str]:
    """Return each record's cluster. Records that share a patient or an image, transitively, share a cluster.

    A cluster is named by its images' smallest file hash, so the name reveals nothing about a patient identifier.
    A record without hashes is identified by its image path.
    """
    # The questions about one image share their cluster.
    keys = [(r.patient, r.image_hash or r.image, r.pixel_hash, r.references, r.further_images) for r in records]
    distinct = dict(zip(keys, records, strict=True))
    names = dict(zip(distinct, _name_components([*distinct.values()]), strict=True))
    return [names[key] for key in keys]


def _name_components(records: Sequence[Record]) -> list[str]:
    sources = [[(source.file_hash or str(source.path), source.pixel_hash) for source in r.sources] for r in records]
    images = [pairs[0][0] for pairs in sources]
    names_in_order = sorted({image for pairs in sources for image, _ in pairs})
    nodes = {("image", image): index for index, image in enumerate(names_in_order)}
    edges = [
        (nodes["image", image], nodes.setdefault(key, len(nodes)))
        for first, pairs, record in zip(images, sources, records, strict=True)
        for image, pixel_hash in pairs
        for key in (("patient", record.patient), ("pixels", pixel_hash), ("image", first))
        if key[1] and key != ("image", image)
    ]
    if not edges:
        return images
    graph = coo_array((np.ones(len(edges)), tuple(np.array(edges).T)), shape=(len(nodes), len(nodes)))
    labels = connected_components(graph, directed=False)[1].tolist()
    names: dict[int, str] = {}
    for (_, name), label in zip(nodes, labels, strict=True):
        names.setdefault(label, name)
    return [names[labels[nodes["image", image]]] for image in images]
