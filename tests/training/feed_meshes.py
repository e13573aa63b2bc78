"""One of two processes, with four devices each, that feed meshes of their own.

Its arguments are the coordinator's address and its number.
"""

import sys

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from nnx_fp8 import UserError
from nnx_fp8.training.batches import data_shard, to_mesh


def mesh_of(numbers, *axes):
    return Mesh(np.array(jax.devices())[np.array(numbers)], axes)


def main(address, number):
    jax.distributed.initialize(address, 2, int(number), cluster_detection_method="deactivate")
    rows = np.arange(16)
    for mesh, feeders in [
        (mesh_of([[0, 1, 2, 3], [4, 5, 6, 7]], "data", "fsdp"), 2),
        (mesh_of([[0, 1, 2, 3], [4, 5, 6, 7]], "fsdp", "data"), 2),
        (mesh_of([4, 0, 1, 5, 6, 2, 7, 3], "data"), 2),
        (mesh_of([[0, 4, 1, 5], [2, 6, 3, 7]], "tensor", "fsdp"), 2),
        (mesh_of([[0, 1, 2, 3], [4, 5, 6, 7]], "tensor", "data"), 1),
    ]:
        index, count = data_shard(mesh)
        batch = to_mesh(np.split(rows, count)[index], mesh)
        whole = multihost_utils.process_allgather(batch, tiled=True)
        assert (count, sorted(whole)) == (feeders, list(rows)), (mesh, whole)

    with pytest.raises(UserError, match="unevenly"):
        data_shard(mesh_of([0, 1, 2, 4], "data"))
    with pytest.raises(UserError, match="only 1 of the 2 processes"):
        data_shard(mesh_of([0, 1], "data"))


if __name__ == "__main__":
    main(*sys.argv[1:])
