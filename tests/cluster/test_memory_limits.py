"""Work with a large memory limit reaches a node that is large enough."""

import contextlib

import pytest

from libdsec import DSecContainerRunArgs, DSecFnCallArgs, InvalidArgument
from support.clusters import Cluster


def test_a_limit_chooses_a_node_that_is_large_enough(scratch, storage, importer):
    with contextlib.ExitStack() as stack:
        cluster = Cluster(scratch(), stack, [storage | {"memory_mb": mb} for mb in (300, 2000)])
        stack.enter_context(cluster.entered())
        client = stack.enter_context(cluster.client())

        def create(limit_mb):
            args = DSecContainerRunArgs("debian", memory_limit_mb=limit_mb)
            return stack.enter_context(client.run_container(args))

        def call(limit_mb):
            return client.run_fncall(DSecFnCallArgs("debian", "pass", memory_limit_mb=limit_mb))

        assert {cluster.node_of(create(1000)) for _ in range(8)} == {cluster.nodes[1]}
        assert [call(1000).exit_code for _ in range(8)] == [0] * 8
        assert create(None).info().memory_limit_mb in (300, 2000)
        for start in (create, call):
            with pytest.raises(InvalidArgument, match="the largest node has only 2000 MiB"):
                start(2001)
            with pytest.raises(InvalidArgument, match="did you mean 512"):
                start(512 << 20)
