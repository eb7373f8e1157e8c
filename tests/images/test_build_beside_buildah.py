"""The same Dockerfiles, built by DSec and by buildah, must give the same files and settings."""

import contextlib
import gzip
import os

import pytest

from support import images
from support.builds import Builder, busybox_root, files_of
from support.trees import write_files

pytestmark = pytest.mark.slow

BASE = "someone/busybox"
DOCKERFILES = {
    "settings": r"""
        ARG OUTER=outer
        FROM someone/busybox
        ARG OUTER
        ARG GIVEN=default UNSET
        ENV A="two words" B=back\ slash C='$literal' D=${OUTER}-$GIVEN
        ENV OLD the rest of the "line"
        ENV A=new E=$A F=${UNSET:-fallback} G=${A:+set} H="\$A \"q\""
        LABEL "a key"="a value" other=$B
        EXPOSE 80 53/udp 7000-7002
        STOPSIGNAL SIGINT
        HEALTHCHECK --interval=1m30s --retries=2 CMD test -e /etc
        SHELL ["/bin/sh", "-ec"]
        ENTRYPOINT ["/bin/echo", "a"]
        CMD the text
        RUN echo "$A|$GIVEN|$OUTER|${UNSET-none}" > /said
        USER ann:wheel
    """,
    "copies": r"""
        FROM someone/busybox
        COPY one /renamed
        COPY one two.txt /several/
        COPY tree /merged
        COPY tree/ /home
        COPY *.txt sub?ir/[a-b]* /matched/
        COPY ["with space", "/json/"]
        COPY one /bin/
        COPY one /tmp
        COPY link /followed
        COPY --chown=ann:wheel tree /owned/deep
        COPY --chown=12 --chmod=741 one /numbers
        WORKDIR /work
        WORKDIR inner
        COPY one .
        COPY one ../up
        COPY . /all
    """,
    "archives": """
        FROM someone/busybox
        ADD archive.tar.gz /unpacked
        ADD archive.tar.gz /
        ADD plain.gz one /as-they-are/
        COPY archive.tar.gz /
    """,
    "runs": """
        FROM someone/busybox
        RUN mkdir -p /a/b /root/.ssh && echo x > /a/b/c && ln /a/b/c /a/d && ln -s b /a/e \\
        # a comment within the command

            && echo key > /root/.ssh/id_rsa && echo t > /tmp/kept && echo h > /root/.bash_history
        RUN ["/bin/sh", "-c", "rm -r /var /usr/bin/yes; mv /a /moved; chmod 4711 /moved/d"]
        RUN mkdir /var && mkfifo /var/fifo && chown 70000:5 /var
        USER ann
        RUN { id -u; id -g; pwd; echo $HOME; } > /tmp/who
    """,
    "stages": """
        FROM someone/busybox AS first
        RUN mkdir -p /out/d && echo 1 > /out/a.txt && echo 2 > /out/d/b && chown -R 5:6 /out/d
        ENV FROM_FIRST=yes
        ONBUILD RUN echo $FROM_FIRST > /triggered
        FROM someone/busybox
        RUN echo second > /second
        FROM first
        COPY --from=first /out /copied
        COPY --from=0 /out/*.txt /out/d/b /picked/
        COPY --from=1 /second /
        COPY --from=someone/busybox /bin/sh /a-shell
    """,
    "scratch": 'FROM scratch\nCOPY one /manifest.json\nCMD ["/x"]',
}
# By Docker's reference, SHELL applies to CMD too. Docker also spells out a range of ports.
AS_DOCKER_HAS_THEM = {
    "settings": {
        "Cmd": ["/bin/sh", "-ec", "the text"],
        "ExposedPorts": {x: {} for x in ("80/tcp", "53/udp", "7000/tcp", "7001/tcp", "7002/tcp")},
    }
}
MOUNT_POINTS = ("/dev", "/proc", "/sys", "/etc/hosts", "/etc/hostname", "/etc/resolv.conf")
SETTINGS = (
    *("Cmd", "Entrypoint", "Env", "ExposedPorts", "Healthcheck", "Labels", "OnBuild", "Shell"),
    *("StopSignal", "User", "Volumes", "WorkingDir"),
)


@pytest.fixture(scope="module")
def buildah(scratch, node):
    with contextlib.closing(Builder(scratch())) as builder:
        builder.offer(BASE, busybox_root())
        (root := scratch() / "root.tar").write_bytes(busybox_root())
        node.client.import_image(root, BASE)
        yield builder


def write_context(directory, text):
    names = ["one", "two.txt", "three.txt", "with space", "tree/a", "tree/d/b", "tree/d/x.pyc"]
    names += ["subdir/apple", "subdir/cherry", "logs/old", "logs/keep", "logs/deep/keep"]
    ignored = "# comment\n**/*.pyc\nlogs\n!logs/keep\n/Dockerfile\n"
    write_files(directory, {x: x for x in names} | {"Dockerfile": text, ".dockerignore": ignored})
    (directory / "tree/a").chmod(0o700)
    (directory / "link").symlink_to("tree/a")
    (directory / "tree/dangling").symlink_to("/nowhere")
    archive = images.tar(
        images.file("tmp/inside", b"inside", uid=3, gid=4),
        images.hard_link("tmp/again", "tmp/inside", uid=3, gid=4),
        images.file("bin/tool", b"tool", mode=0o755),
    )
    (directory / "archive.tar.gz").write_bytes(gzip.compress(archive))
    (directory / "plain.gz").write_bytes(gzip.compress(os.urandom(2000)))
    return directory


def settings_of(image):
    config = {name: image.config[name] for name in SETTINGS if image.config.get(name)}
    config["Labels"] = {k: v for k, v in config.get("Labels", {}).items() if "buildah" not in k}
    return config | {"Env": sorted(config["Env"])}


@pytest.mark.parametrize("name", DOCKERFILES)
def test_both_give_the_same_image(client, buildah, tmp_path, name):
    directory = write_context(tmp_path / "context", DOCKERFILES[name])
    ours = client.build_image(directory, build_args={"GIVEN": "given"})
    buildah.build(directory, tmp_path / "theirs.tar", "--build-arg=GIVEN=given")
    theirs = client.import_image(f"docker-archive:{tmp_path}/theirs.tar", f"theirs/{name}")
    assert settings_of(ours) == settings_of(theirs) | AS_DOCKER_HAS_THEM.get(name, {})
    expected = files_of(client, theirs.name, tmp_path)
    # buildah leaves its mount points in the image, and Docker does not.
    expected = {path: facts for path, facts in expected.items() if path not in MOUNT_POINTS}
    found = files_of(client, ours.name, tmp_path)
    assert {
        x: (found.get(x), expected.get(x))
        for x in found | expected
        if found.get(x) != expected.get(x)
    } == {}
