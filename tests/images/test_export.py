"""Snapshots with settings of their own, and images that are written for other runtimes."""

import json
import subprocess

import pytest

from libdsec import InvalidArgument, NotFound
from support.builds import busybox_root, files_of
from support.registry import Registry
from support.trees import shell

LIST = "find /srv /usr /home | sort | xargs stat -c '%N %a %u:%g %Y'; stat -c %h /srv/a; cat /srv/a"
SETTINGS = {
    "env": {"WORD": "a b"},
    "workdir": "/srv",
    "user": "1000:50",
    "entrypoint": ["sh", "-c"],
}


@pytest.fixture(scope="module")
def image(node, scratch):
    (root := scratch() / "root.tar").write_bytes(busybox_root())
    node.client.import_image(root, "to-export:base")
    with node.run("to-export:base") as sandbox:
        shell(sandbox, "mkdir /srv; echo a > /srv/a; ln /srv/a /srv/b; chown 70:9 /srv/a")
        shell(sandbox, "rm /usr/bin/yes; chmod 755 /home")
        command = [f"id -u; pwd; echo $WORD; {LIST}"]
        return sandbox.pack_diff("to-export", **SETTINGS, command=command).name


def test_a_snapshot_can_have_its_own_settings(client, create, image):
    sandbox = create(image, entrypoint=True)
    assert sandbox.attach_process("main").wait().stdout.startswith("1000\n/srv\na b\n")
    again = sandbox.pack_diff("to-export:2", env={"MORE": ""}, entrypoint="true", workdir="x")
    assert client.inspect_image(again.name).image.config == {
        "Env": ["WORD=a b", "MORE="],
        "WorkingDir": "/srv/x",
        "User": "1000:50",
        "Entrypoint": ["true"],
    }
    with pytest.raises(InvalidArgument, match="command must be"):
        sandbox.pack_diff("to-export:3", command=3)


def test_an_exported_image_runs_the_same_under_runc(create, dsecctl, image, tmp_path):
    assert dsecctl("image", "export", image, f"oci:{tmp_path}/layout:it").returncode == 0
    bundle = tmp_path / "bundle"
    subprocess.run(["umoci", "unpack", f"--image={tmp_path}/layout:it", bundle], check=True)
    config = json.loads((bundle / "config.json").read_text())
    config["process"]["terminal"] = False
    (bundle / "config.json").write_text(json.dumps(config))
    command = ["runc", f"--root={tmp_path}/state", "run", f"--bundle={bundle}", tmp_path.name]
    under_runc = subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True)
    assert under_runc == create(image, entrypoint=True).attach_process("main").wait().stdout
    assert under_runc.endswith("2\na\n") and "bin/yes" not in under_runc


@pytest.mark.parametrize("kind", ["docker-archive", "oci-archive"])
def test_an_exported_archive_imports_unchanged(client, image, tmp_path, kind):
    client.export_image(image, f"{kind}:{tmp_path}/it.tar")
    back = client.import_image(f"{kind}:{tmp_path}/it.tar", f"to-export:{kind}")
    assert back.config == client.inspect_image(image).image.config
    assert files_of(client, back.name, tmp_path) == files_of(client, image, tmp_path)


def test_an_image_is_pushed_to_a_registry(client, image, tmp_path, monkeypatch):
    registry = Registry(tmp_path / "registry")
    try:
        host = f"127.0.0.1:{registry.port}"
        (settings := tmp_path / ".config/containers/registries.conf").parent.mkdir(parents=True)
        settings.write_text(f'[[registry]]\nlocation = "{host}"\ninsecure = true')
        monkeypatch.setenv("HOME", str(tmp_path))
        client.export_image(image, f"docker://{host}/mine:v1")
        about = subprocess.check_output(["skopeo", "inspect", f"docker://{host}/mine:v1"])
    finally:
        registry.close()
    assert json.loads(about)["Env"] == ["WORD=a b"]


def test_a_bad_export_says_why(client, image, tmp_path):
    with pytest.raises(InvalidArgument, match="destination starts with"):
        client.export_image(image, str(tmp_path / "it.tar"))
    with pytest.raises(InvalidArgument, match="cannot write"):
        client.export_image(image, f"docker-archive:{tmp_path}/missing/it.tar")
    with pytest.raises(NotFound):
        client.export_image("absent", f"oci:{tmp_path}/layout:it")
