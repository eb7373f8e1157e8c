"""What a sandbox finds in an imported image, checked case by case and against `umoci unpack`."""

import itertools
import os
import struct
import subprocess
import tarfile

import pytest
from hypothesis import HealthCheck, given, reject, settings
from hypothesis import strategies as st

from dsec.dsecd._native import remove_tree
from libdsec import DSecContainerRunArgs, InvalidArgument
from support import images
from support.images import directory, file, hard_link, symlink, tar
from support.stores import new_name

# Prints a tree, the same way inside a sandbox and on the host.
LISTER = r"""
#define _GNU_SOURCE
#include <ftw.h>
#include <stdio.h>
#include <string.h>
#include <sys/xattr.h>
#include <unistd.h>
static int show(const char *path, const struct stat *s, int type, struct FTW *at) {
    char text[4096] = "", names[4096], value[256];
    if (S_ISLNK(s->st_mode) && readlink(path, text, 4095) < 0) return 1;
    if (S_ISREG(s->st_mode)) { FILE *f = fopen(path, "r"); fread(text, 1, 4095, f); fclose(f); }
    printf("%s %o %d:%d", path, s->st_mode, s->st_uid, s->st_gid);
    if (!S_ISDIR(s->st_mode))
        printf(" links=%d time=%ld [%s]", (int)s->st_nlink, s->st_mtime, text);
    ssize_t length = llistxattr(path, names, sizeof names);
    for (char *name = names; name < names + length; name += strlen(name) + 1) {
        printf(" %s=", name);
        ssize_t size = lgetxattr(path, name, value, sizeof value);
        for (ssize_t i = 0; i < size; i++) printf("%02hhx", value[i]);
    }
    return puts("") < 0;
}
int main(void) { return nftw("t", show, 20, FTW_PHYS); }
"""
TIME = "time=1600000000"


@pytest.fixture(scope="module")
def base(scratch):
    return tar(file("list", images.static_program(scratch(), LISTER), mode=0o755), directory("t"))


@pytest.fixture(scope="module")
def listing(importer, scratch, base):
    def listing(*layers, compression="", layout=None):
        source = images.oci_layout(layout or scratch(), [base, *layers], compression=compression)
        name = importer.import_image(source, new_name()).name
        with importer.run_container(DSecContainerRunArgs(name)) as sandbox:
            result = sandbox.exec(["/list"])
        assert result.exit_code == 0, result
        return sorted(result.stdout.splitlines())[1:]

    return listing


def names(lines):
    return [line.split()[0] for line in lines]


@pytest.mark.parametrize("compression", ["", "+gzip", "+zstd"])
def test_whiteouts_delete_from_lower_layers(listing, compression):
    lower = tar(file("t/a"), file("t/d/x"))
    upper = tar(file("t/.wh.a"), file("t/d/.wh..wh..opq"), file("t/d/y"))
    assert names(listing(lower, upper, compression=compression)) == ["t/d", "t/d/y"]


def test_a_layer_may_end_with_its_last_files_content(listing):
    assert "[hello]" in listing(tar(file("t/a", b"hello"))[:517])[0]
    with pytest.raises(InvalidArgument, match="truncated"):
        listing(tar(file("t/a", b"hello"))[:516])


def test_gnu_tars_times_are_no_part_of_a_name(listing, tmp_path):
    (tmp_path / "t").mkdir()
    (tmp_path / "t/a").touch()
    (tmp_path / "t/b").symlink_to("x" * 200)
    layer = subprocess.check_output(["tar", "-Gc", "--format=gnu", "t/a", "t/b"], cwd=tmp_path)
    assert names(listing(layer)) == ["t/a", "t/b"]


def test_a_whiteout_spares_its_own_layer_whatever_the_order(listing):
    lower = tar(file("t/d/old"), file("t/d/sub/old"))
    upper = tar(file("t/d/sub/new"), file("t/d/.wh..wh..opq"), file("t/f"), file("t/.wh.f"))
    assert names(listing(lower, upper)) == ["t/d", "t/d/sub", "t/d/sub/new", "t/f"]


def test_file_metadata_survives_an_import(listing):
    capability = struct.pack("<5I", 0x02000001, 1 << 10, 0, 0, 0)
    layer = tar(
        file("t/a", b"shared", mode=0o4755),
        hard_link("t/b", "t/a"),
        file("t/c", mode=0o2755, gid=42, xattrs={"user.note": "hi"}),
        file("t/d", mode=0o755, xattrs={"security.capability": capability.decode()}),
        directory("t/home", uid=1000, gid=1000, mode=0o750),
        symlink("t/link", "/no/where", uid=5),
        images.entry("t/pipe", tarfile.FIFOTYPE),
        directory("t/tmp", mode=0o1777),
        file("t/wide", uid=1_000_000),
        file("t/wider", uid=2**31),
    )
    assert listing(layer) == [
        f"t/a 104755 0:0 links=2 {TIME} [shared]",
        f"t/b 104755 0:0 links=2 {TIME} [shared]",
        f"t/c 102755 0:42 links=1 {TIME} [] user.note=6869",
        f"t/d 100755 0:0 links=1 {TIME} [] security.capability={capability.hex()}",
        "t/home 40750 1000:1000",
        f"t/link 120777 5:0 links=1 {TIME} [/no/where]",
        f"t/pipe 10644 0:0 links=1 {TIME} []",
        "t/tmp 41777 0:0",
        f"t/wide 100644 1000000:0 links=1 {TIME} []",
        f"t/wider 100644 65534:0 links=1 {TIME} []",
    ]


def test_a_layer_over_a_linked_directory_adds_to_it(listing):
    lower = tar(file("t/usr/bin/old"), symlink("t/bin", "usr/bin"))
    found = names(listing(lower, tar(file("t/bin/new"))))
    assert found == ["t/bin", "t/usr", "t/usr/bin", "t/usr/bin/new", "t/usr/bin/old"]


def test_an_image_cannot_steer_the_overlay(listing):
    layer = tar(directory("t/d", xattrs={"trusted.overlay.redirect": "/"}), file("t/d/own"))
    steered = file("t/f", b"own", xattrs={"trusted.overlay.metacopy": ""})
    assert names(listing(layer, tar(steered))) == ["t/d", "t/d/own", "t/f"]


def test_an_image_may_have_hundreds_of_layers(listing):
    assert len(listing(*(tar(file(f"t/{number}")) for number in range(200)))) == 200


PATHS = st.lists(st.sampled_from("abé"), min_size=1, max_size=3).map(lambda p: "/".join(["t", *p]))
METADATA = {
    "uid": st.sampled_from([0, 1000, 65535]),
    "gid": st.sampled_from([0, 50]),
    "mtime": st.sampled_from([1, 1_700_000_000, 2**31 + 5]),
}
MODES = st.sampled_from([0, 0o644, 0o755, 0o4755, 0o1777])
XATTRS = st.dictionaries(st.sampled_from(["user.a", "user.b"]), st.just("value"), max_size=1)


@st.composite
def layer_stacks(draw):
    """Layers as a builder makes them: parents before children, and each path once."""
    layers, files = [], set()
    for _ in range(draw(st.integers(1, 3))):
        entries, directories, leaves = [], {"t"}, set()
        for path in sorted(draw(st.sets(PATHS, min_size=1, max_size=6))):
            parents = [*itertools.accumulate(path.split("/")[:-1], lambda a, b: f"{a}/{b}")]
            if leaves & {*parents}:
                continue
            kind = draw(
                st.sampled_from(["file", "directory", "symlink", "link", "whiteout", "opaque"])
            )
            for name in [*parents, *([path] if kind in ("directory", "opaque") else [])]:
                if name not in directories:
                    directories.add(name)
                    files.discard(name)
                    entries.append(
                        draw(
                            st.builds(
                                directory, st.just(name), mode=MODES, xattrs=XATTRS, **METADATA
                            )
                        )
                    )
            if kind != "directory":
                files -= {name for name in files if f"{name}/".startswith(f"{path}/")}
            if kind == "opaque":
                entries.append(file(f"{path}/.wh..wh..opq"))
            elif kind != "directory":
                leaves.add(path)
            if kind == "whiteout":
                entries.append(file("/.wh.".join(path.rsplit("/", 1))))
            elif kind == "symlink":
                targets = st.sampled_from(["a", "../b", "/t/é", "/"])
                entries.append(draw(st.builds(symlink, st.just(path), targets, **METADATA)))
            elif kind == "link" and files:
                entries.append(hard_link(path, draw(st.sampled_from(sorted(files)))))
                files.add(path)
            elif kind in ("file", "link"):
                data = st.sampled_from([b"", b"one", b"two" * 2000])
                entries.append(
                    draw(
                        st.builds(file, st.just(path), data, mode=MODES, xattrs=XATTRS, **METADATA)
                    )
                )
                files.add(path)
        layers.append(entries)
    return layers


@pytest.mark.timeout(600)
@settings(
    max_examples=int(os.environ.get("LAYER_EXAMPLES", 30)),
    suppress_health_check=[HealthCheck.too_slow],
)
@given(layer_stacks(), st.sets(st.integers(0, 2)))
@pytest.mark.slow
def test_any_stack_of_layers_unpacks_as_with_umoci(listing, scratch, layers, large):
    """A large layer is not merged with its neighbours, so the kernel has to stack it."""
    work = scratch()
    ballast = file("ballast", bytes(8 << 20))
    archives = (tar(*each, *[ballast] * (n in large)) for n, each in enumerate(layers))
    ours = listing(*archives, compression="+gzip", layout=work)
    unpack = ["umoci", "raw", "unpack", "--image", f"{work}:v1", work / "root"]
    if subprocess.run(unpack, capture_output=True).returncode:
        reject()
    theirs = subprocess.check_output(["./list"], cwd=work / "root", text=True)
    assert ours == sorted(theirs.splitlines())[1:]
    remove_tree(work)
