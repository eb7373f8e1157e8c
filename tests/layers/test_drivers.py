"""Stores in S3, on a simulated 3FS, and on a mount that goes away."""

import datetime
import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from dsec.lazyfs.store import s3_credentials
from dsec.lazyfs.store.urls import open_objects
from dsec.tools.harness import servers
from libdsec import DSecContainerRunArgs, Unavailable
from support import simulated_3fs
from support.nodes import BIN, write_config
from support.stores import MIB, checksums, noise_layer


def refusal(scratch, store, *prefix):
    command = [*prefix, BIN / "dsecd", "--config", write_config(directory := scratch())]
    command += ["--socket", directory / "socket", "--store", store]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode and "Traceback" not in done.stderr
    return done.stderr


def test_a_node_that_has_nothing_runs_from_s3(s3_node, s3_publisher, link, tmp_path):
    data = noise_layer(s3_publisher, tmp_path)
    client = s3_node(cache_dir=None).client
    assert checksums(client.run_container(data.args), [4]) == [data.sums[4]]
    assert link.received < sum(n.stored_bytes for n in client.inspect_image("debian").layers) / 4


def test_a_node_uses_a_profile(s3_node, s3_publisher, tmp_path, monkeypatch):
    data = noise_layer(s3_publisher, tmp_path / "data")
    lines = [f"{name.lower()} = {value}" for name, value in servers.CREDENTIALS.items()]
    (tmp_path / "credentials").write_text("\n".join(["[mine]", *lines]))
    for name in servers.CREDENTIALS:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_PROFILE", "mine")
    assert checksums(s3_node().client.run_container(data.args), [4]) == [data.sums[4]]


def test_credentials_that_expire_are_renewed(s3_port, tmp_path, monkeypatch):
    def issue(secret):
        soon = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=8)
        keys = {"AccessKeyId": servers.CREDENTIALS["AWS_ACCESS_KEY_ID"], "SecretAccessKey": secret}
        issued = {"Version": 1, "Expiration": soon.isoformat(), **keys}
        (tmp_path / "issued").write_text(json.dumps(issued))

    (tmp_path / "config").write_text(f"[default]\ncredential_process = cat {tmp_path}/issued")
    for name in servers.CREDENTIALS:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setattr(s3_credentials, "_STATED_LIFE", datetime.timedelta(seconds=0.2))
    bucket = open_objects(servers.s3_url(s3_port, "renewed"))
    issue("one that the server has withdrawn")
    with pytest.raises(PermissionError):
        bucket.write("key", b"")
    issue(servers.CREDENTIALS["AWS_SECRET_ACCESS_KEY"])
    time.sleep(0.3)
    bucket.write("key", b"written")
    assert bucket.read("key") == b"written"


def test_a_bucket_that_cannot_be_used_is_named(scratch, s3_port):
    url = servers.s3_url(s3_port, "refused")
    assert "403" in refusal(scratch, url, "env", "AWS_SECRET_ACCESS_KEY=wrong")
    assert "AWS_ACCESS_KEY_ID" in refusal(scratch, url, "env", "-u", "AWS_ACCESS_KEY_ID")
    assert "not a DSec store" in refusal(scratch, servers.s3_url(s3_port, "probe"))


def test_a_whole_life_on_a_simulated_3fs(new_node, scratch, tmp_path):
    with simulated_3fs.mounted(scratch()) as fs:
        # In place of the 30 s that gc waits for other clients' caches.
        quick = "import dsec.lazyfs.store.directory as f; f.ThreeFs.stale_s = 0\n"
        quick += "from dsec.dsecd.main import main; main()"
        command = [*fs.enter, BIN / "python", "-Pc", quick]
        node = new_node(command=command, store=f"3fs://{fs.path}", cache_dir=None, lazy_load=True)
        data = noise_layer(node.client, tmp_path, (300_000,) * 40)
        with node.client.run_container(DSecContainerRunArgs(data.name)) as sandbox:
            for name in ("031", "002", "017"):
                assert sandbox.read_file(f"/data/{name}") == (tmp_path / name).read_bytes()
        [pack] = fs.backing.glob("packs/*/*")
        reads = [e for e in fs.events() if e.get("read", "").startswith("packs/")]
        # The kernel may split a read, so look at where the runs of them start and end.
        starts = {each["offset"] for each in reads}
        ends = {each["offset"] + each["size"] for each in reads}
        assert reads and all(n % MIB == 0 for n in starts ^ ends if n < pack.stat().st_size)
        node.client.remove_image(data.name)
        assert node.client.gc_images().packs == 1 and not pack.exists()
        assert [each for each in fs.events() if "refused" in each] == []
        node.stop()


def test_3fs_must_be_mounted(scratch):
    assert "not 3FS; mount it" in refusal(scratch, f"3fs://{scratch()}/store")


def test_a_mount_that_has_gone_is_no_empty_store(store_node, own_store, tmp_path):
    node = store_node(store_patience_s=3)  # This limits the sound calls too.
    client = node.client
    data = noise_layer(client, tmp_path, [10])
    own_store.rename(away := own_store.with_name("away"))
    own_store.mkdir()
    with ThreadPoolExecutor() as pool:
        calls = [
            pool.submit(client.run_container, DSecContainerRunArgs(data.name)),
            pool.submit(client.build_layer, tmp_path, "other"),
            pool.submit(client.list_layers),
            pool.submit(client.gc_images),
        ]
    for call in calls:
        with pytest.raises(Unavailable, match="no longer holds the store"):
            call.result()
    node.stop()
    node.launch()
    assert node.process.wait(60) and "it has gone. Mount it" in node.log.read_text()
    away.rename(own_store)
    node.start()
    assert node.client.run_container(DSecContainerRunArgs(data.name)).stat("/data/000").size == 10
