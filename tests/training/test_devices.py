"""How the scripts join other processes, and what they keep between launches."""

import jax
import numpy as np
import pytest
from jax.experimental.custom_partitioning import custom_partitioning

from nnx_fp8 import UserError, processes
from nnx_fp8.scripts.common import devices
from nnx_fp8.scripts.common.flags import Cluster, Flags
from nnx_fp8.sharding import make_mesh

pytestmark = pytest.mark.own_cache


def test_the_host_of_a_pod_is_told_which_flags_it_lacks(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    with pytest.raises(UserError, match="--processes 4, --coordinator"):
        devices.find_mesh(Flags({}, {}))


def test_processes_that_share_no_devices_are_refused(monkeypatch):
    """Each would take itself for the only one, and write to the same folder."""
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **__: None)
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    with pytest.raises(UserError, match="--processes is 2, but the cpu devices span 1"):
        devices.find_mesh(Flags({"processes": 2, "coordinator": "127.0.0.1:1"}, {}))


def test_processes_meet_as_soon_as_they_have_joined(monkeypatch):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **__: calls.append("join"))
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(processes, "gather", lambda _: calls.append("meet"))
    devices.find_mesh(Flags({"processes": 2, "coordinator": "127.0.0.1:1", "batch_size": 8}, {}))
    assert calls == ["join", "meet"]


def test_processes_that_their_own_program_joined_get_no_cache(monkeypatch):
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    with devices.cached_compiles(Cluster()):
        assert not jax.config.jax_compilation_cache_dir


def test_a_program_that_is_partitioned_as_cudnn_is_compiles_once(tmp_path, monkeypatch):
    monkeypatch.setenv("NNX_FP8_CACHE", str(tmp_path))
    layout = jax.NamedSharding(make_mesh("data=2"), jax.P("data"))

    def launch():
        def double(x):
            return 2 * x

        call = custom_partitioning(double)
        call.def_partition(lambda mesh, *_: (mesh, double, layout, (layout,)), sharding_rule="i->i")
        return jax.jit(lambda x: call(x)).lower(jax.device_put(np.ones(4), layout))

    with devices.cached_compiles(Cluster()):
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        for program in [launch(), launch()]:
            program.compile()
    assert len(list((tmp_path / "compiled").glob("*lambda*-cache"))) == 1
