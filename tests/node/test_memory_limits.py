"""Tests that a memory limit which a node could never enforce is refused, and the default fits."""

import pytest
import requests

from libdsec import DSecFnCallArgs, InvalidArgument
from support.nodes import free_address

MIB = 1 << 20


@pytest.fixture(scope="module")
def small_node(start_node):
    table = {"container_image": "debian", "address": free_address()}
    with start_node(memory_mb=300, run_code=table) as node:
        node.url = f"http://{table['address']}/run_code"
        yield node


def call(node, code="print('done')", language="python", **args):
    return node.client.run_fncall(DSecFnCallArgs("debian", code, language, **args))


@pytest.mark.parametrize("kind", ["container", "microvm", "vm", "function call"])
def test_a_limit_above_the_nodes_memory_is_refused(small_node, kind):
    start = {
        "container": small_node.run,
        "microvm": small_node.microvm,
        "vm": small_node.vm,
        "function call": lambda **args: call(small_node, **args),
    }[kind]
    for limit_mb in (301, 4096):
        with pytest.raises(InvalidArgument, match=r"has only 300 MiB for sandboxes$"):
            start(memory_limit_mb=limit_mb)
    for limit_mb in (512, 8192):
        with pytest.raises(InvalidArgument, match=f"number of bytes: did you mean {limit_mb}"):
            start(memory_limit_mb=limit_mb * MIB)
    assert small_node.client.list() == []


def test_dockers_way_to_give_a_size_is_explained(dsecctl):
    done = dsecctl("create", "-m", "536870912", "debian")
    assert done.returncode and "did you mean 512?" in done.stderr


def test_the_default_fits_a_small_node(small_node):
    bomb = "b'x' * (400 << 20)"
    with small_node.run() as sandbox:
        assert (sandbox.info().memory_limit_mb, sandbox.info().shm_size_mb) == (300, 150)
        assert sandbox.exec(["python3", "-c", bomb]).outcome == "out_of_memory"
    assert call(small_node).stdout == "done\n"
    assert call(small_node, bomb).outcome == "out_of_memory"
    small_node.run(memory_limit_mb=300).stop()


def test_run_code_fits_a_small_node(small_node, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    body = {"language": "python", "code": "print('done')"}
    answer = requests.post(small_node.url, json=body, timeout=120).json()
    assert answer["run_result"]["stdout"] == "done\n"
