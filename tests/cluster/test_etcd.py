"""A worker's copy of the records follows an etcd of three real members."""

import contextlib
import signal
import subprocess

import pytest
import trio

from dsec.cluster import bootstrap
from dsec.cluster.etcd import Etcd
from dsec.tools.harness.local_cluster import etcd_command, free_addresses
from libdsec import Unavailable, tls


@pytest.mark.slow
@pytest.mark.usefixtures("own_loopback")
def test_the_copy_leaves_a_member_that_has_gone_silent(tmp_path):
    coordinator, *addresses = free_addresses(4)
    directories, _ = bootstrap.create_cluster(tmp_path / "authority", [coordinator], [], addresses)
    own = directories.pop()
    settings = tls.context(own / "etcd-ca.pem", own / "etcd-client.pem")

    async def put(etcd, key):
        while True:
            with contextlib.suppress(Unavailable):  # An election may be under way.
                return await etcd.put(key, {})

    async def main(members):
        etcd = Etcd(addresses, "/dsec/", settings, tmp_path / "saved")
        async with etcd._http, trio.open_nursery() as nursery:
            nursery.start_soon(etcd.follow)
            await etcd.has_records.wait()
            await put(etcd, "before")
            watched = next(n for n, address in enumerate(addresses) if address in etcd._url)
            members[watched].send_signal(signal.SIGSTOP)
            await put(etcd, "after")
            assert etcd.records.keys() == {"before", "after"}
            nursery.cancel_scope.cancel()

    with contextlib.ExitStack() as stack:
        members = []
        for number, directory in enumerate(directories):
            command = etcd_command(directory, tmp_path / f"data-{number}")
            members.append(stack.enter_context(subprocess.Popen(command, cwd=directory)))
            stack.callback(members[-1].kill)
        trio.run(main, members)
