"""Which dialogues must stay together, and the split that each such cluster goes to."""

import numpy as np
from numpy.typing import NDArray

SPLITS = ("train", "validation", "test")
Hashes = NDArray[np.uint64]
_CLUSTER_SALT, _SPLIT_SALT = 0x9E3779B97F4A7C15, 0xD1B54A32D192ED03


def find_clusters(names: Hashes, grouped: NDArray[np.bool_], owners: NDArray[np.int64], ties: Hashes) -> Hashes:
    """One hash for each dialogue, shared by all that are linked through common ties.

    Dialogue `owners[i]` holds `ties[i]`. A cluster is called after the least of its dialogues' `names`, those of
    groups first, so that it keeps its hash when the logs are reordered and when a group grows.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    count = len(names)
    distinct, tie_nodes = np.unique(ties, return_inverse=True)
    nodes = count + len(distinct)
    graph = coo_array((np.ones(len(ties), dtype=bool), (owners, count + tie_nodes)), shape=(nodes, nodes))
    components = connected_components(graph, directed=False)[1][:count]
    ranked = np.lexsort((names, ~grouped))
    labels, leaders = np.unique(components[ranked], return_index=True)
    return _mix(names[ranked[leaders]], _CLUSTER_SALT)[np.searchsorted(labels, components)]


def assign_splits(clusters: Hashes, given: NDArray[np.int8], validation: float, test: float) -> NDArray[np.str_]:
    """Each dialogue's split: the `given` index into SPLITS, else (at -1) its cluster's, else by its cluster's hash."""
    distinct, members, sizes = np.unique(clusters, return_inverse=True, return_counts=True)
    draw = _mix(distinct, _SPLIT_SALT) / 2.0**64
    codes = np.where(draw < test, 2, np.where(draw >= 1 - validation, 1, 0))
    # Holding out the cluster that is most of the logs, or every cluster, would leave nothing to train on.
    if 2 * sizes.max() > len(clusters) or not (codes == 0).any():
        codes[sizes.argmax()] = 0
    for code in (2, 1, 0):
        codes[members[given == code]] = code
    return np.array(SPLITS)[np.where(given >= 0, given, codes[members])]


def _mix(values: Hashes, salt: int) -> Hashes:
    """SplitMix64's finaliser: the least of several hashes is small, and this spreads it evenly again."""
    mixed = values + np.uint64(salt)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> np.uint64(31))
