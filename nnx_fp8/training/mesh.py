"""The names of `nnx_fp8.sharding`, at the place where programs already import them from."""

from nnx_fp8.sharding import LOGICAL_AXES as LOGICAL_AXES
from nnx_fp8.sharding import abstract as abstract
from nnx_fp8.sharding import annotate as annotate
from nnx_fp8.sharding import constrain as constrain
from nnx_fp8.sharding import create as create
from nnx_fp8.sharding import make_mesh as make_mesh
from nnx_fp8.sharding import mesh_of as mesh_of
from nnx_fp8.sharding import partition_spec as partition_spec
from nnx_fp8.sharding import place as place
from nnx_fp8.sharding import splits as splits
from nnx_fp8.sharding import using as using
