import re
import subprocess
from dataclasses import fields
from pathlib import Path

import pytest

from dsec.dsecd.config import node_config
from libdsec import DSecError
from support.nodes import BIN

MANUAL = (Path(__file__).parents[2] / "docs/configuration.md").read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_manuals_example_parses(encoding):
    example = re.search(r"```toml\n(.*?)```", MANUAL, re.DOTALL)[1].replace("\n", "\r\n")
    parsed = node_config.parse(example.encode(encoding))
    assert (parsed.state_dir, parsed.max_sandboxes) == (Path("/data/dsec"), 3200)


def test_the_manual_has_every_key():
    documented = re.findall(r"(?m)^\| `(\w+)` \|", MANUAL)
    assert documented == [field.name for field in fields(node_config.Config)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('state_dri = "/x"', "unknown key 'state_dri'; did you mean 'state_dir'"),
        ("[node]\nx = 1", "unknown key 'node'"),
        ('state_dir = "relative"', "state_dir must be an absolute path"),
        ('max_sandboxes = "9"', "max_sandboxes must be a whole number"),
        ("max_sandboxes = true", "max_sandboxes must be a whole number"),
        ("first_id = 100000", "first_id must be a multiple"),
        ('group = "no-such-group"', "group is 'no-such-group'"),
        ('log_level = "loud"', "log_level must be one of"),
        ('registries = "ghcr.io"', "registries must be a list"),
        ('registries = ["https://ghcr.io"]', "registries takes HOST"),
        ('store = "ftp://host"', "must start with file://, 3fs:// or s3://"),
        ('store = "3fs://relative"', "store must be an absolute path"),
        ('store = "s3://key:secret@bucket"', "with no user, password or port$"),
        ('store = "s3://bucket/../up"', "has the prefix"),
        ('store = "s3://bucket?endpont=http://host"', "has the option 'endpont'"),
        ('store = "s3://bucket?endpoint=host:9000"', "endpoint must be http"),
        ('lazy_load = "yes"', "lazy_load must be true or false"),
        ("socket =", "line 1|end of document"),
        ("a = " + "[" * 5000, "not valid TOML"),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(DSecError, match=message):
        node_config.parse(text.encode())


def test_dsecd_names_the_file_and_starts_nothing(tmp_path):
    (tmp_path / "bad.toml").write_text("sockett = 1")
    for name, cause in (("bad.toml", "bad.toml: unknown key"), ("none.toml", "cannot read")):
        command = [BIN / "dsecd", "--config", tmp_path / name, "--state-dir", tmp_path / "state"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert done.returncode == 1 and cause in done.stderr and "Traceback" not in done.stderr
    assert not (tmp_path / "state").exists()
