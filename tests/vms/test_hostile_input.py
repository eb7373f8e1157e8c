"""Disk images, and a guest's report of its changes, come from outside and are checked."""

import io
import stat
import struct
import subprocess

import pytest

from dsec.lazyfs.snapshots import guest_changes
from dsec.lazyfs.snapshots.inodes import DiskQuota, Refused, Spool
from dsec.tools.images.guests import import_disk
from libdsec import InvalidArgument


@pytest.mark.parametrize("option", ["backing_fmt=raw,backing_file", "data_file"])
def test_a_disk_that_names_another_file_is_refused(node, tmp_path, option):
    (tmp_path / "other").write_bytes(bytes(1 << 20))
    directory = tmp_path / "layer"
    directory.mkdir()
    command = ["qemu-img", "create", "-qfqcow2", f"-o{option}={tmp_path}/other"]
    subprocess.run([*command, directory / "disk.qcow2", "1M"], check=True)
    with pytest.raises(InvalidArgument, match="backing or data file"):
        import_disk(node.client, directory / "disk.qcow2", "refused")
    layer = node.client.build_layer(directory, "unchecked", at="/dsec-disk")
    with pytest.raises(InvalidArgument, match="backing or data file"):
        node.vm(layer.digest)


def change(name=b"f", mode=stat.S_IFREG, depth=0, size=1, xattr=(), data=b"x"):
    def piece(content):
        return struct.pack("<QQ", 0, len(content)) + content

    head = struct.pack("<QQQq7IHH", size, 0, 0, 0, 0, mode, 0, 0, 0, 0, 0, depth, len(name))
    return head + name + b"".join(map(piece, (*xattr, b"", data, b"")))


def read(report, directory):
    with (directory / "spool").open("w+b") as file:
        return guest_changes.read(
            io.BytesIO(report), Spool(file, 1 << 20, DiskQuota(directory, 0)), 9
        )


@pytest.mark.parametrize(
    "report",
    [
        change()[:-1],
        change(b".."),
        change(b"a/b"),
        change(depth=1),
        change(size=0),
        change(size=1 << 40),
        change(mode=stat.S_IFDIR),
        change(xattr=(b"security.capability", b"x")),
        change(xattr=(b"system.posix_acl_access", b"\2\0\0\0" + bytes(8))),
        change() * 10,
    ],
    ids=lambda report: "",
)
def test_a_bad_report_of_changes_is_refused(tmp_path, report):
    assert read(change(), tmp_path).entries[b"f"].size == 1
    with pytest.raises(Refused):
        read(report, tmp_path)
