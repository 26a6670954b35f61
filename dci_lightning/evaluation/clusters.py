"""The independent units of a data set: records that are linked by a patient or by an image."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from dci_lightning.data.records import Record


def get_cluster_names(records: Sequence[Record]) -> list[str]:
    """Return each record's cluster. Records that share a patient or an image, transitively, share a cluster.

    A cluster is named by its smallest `image_hash`, so the name reveals nothing about a patient identifier.
    A record without hashes is identified by its image path.
    """
    images = [record.image_hash or str(record.image) for record in records]
    nodes = {("image", image): index for index, image in enumerate(sorted(set(images)))}
    edges = [
        (nodes["image", image], nodes.setdefault(key, len(nodes)))
        for image, record in zip(images, records, strict=True)
        for key in (("patient", record.patient), ("pixels", record.pixel_hash))
        if key[1]
    ]
    if not edges:
        return images
    graph = coo_array((np.ones(len(edges)), tuple(np.array(edges).T)), shape=(len(nodes), len(nodes)))
    labels = connected_components(graph, directed=False)[1].tolist()
    names: dict[int, str] = {}
    for (_, name), label in zip(nodes, labels, strict=True):
        names.setdefault(label, name)
    return [names[labels[nodes["image", image]]] for image in images]
