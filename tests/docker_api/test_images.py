"""Images, through docker-py: pulling, tagging, committing and building."""

import contextlib
import io

import pytest
from docker.errors import APIError, BuildError, ImageNotFound

from support import images
from support.docker_api import docker_client
from support.registry import Registry


def test_commit_tag_and_remove(engine):
    options = {"environment": {"A": "1"}, "working_dir": "/tmp", "detach": True}
    container = engine.containers.run("debian", "touch made .bash_history", **options)
    container.wait()
    image = container.commit("saved", changes=['CMD ["sh", "-c", "echo $A; ls -A"]'])
    assert image.attrs["Parent"] == engine.images.get("debian").id
    assert engine.containers.run("saved") == b"1\n.bash_history\nmade\n"

    image.tag("docker.io/library/saved", "two")
    [listed] = engine.images.list("saved")
    assert listed.tags == ["saved:latest", "saved:two"]
    assert engine.images.get(image.short_id) == image and image.history()[0]["Id"] == image.id
    with pytest.raises(APIError, match="409"):
        engine.images.remove(image.id)
    assert engine.api.remove_image("saved") == [{"Untagged": "saved:latest"}]
    assert engine.api.remove_image(image.id) == [{"Untagged": "saved:two"}, {"Deleted": image.id}]
    with pytest.raises(ImageNotFound):
        engine.images.get("saved:two")


def test_a_build_and_its_failure(engine, client, tmp_path):
    (tmp_path / "data").write_text("copied\n")
    text = "FROM debian\nARG WORD\nCOPY data /\nRUN echo $WORD | tee -a /data\nCMD cat /data\n"
    (tmp_path / "Recipe").write_text(text + "LABEL dsec.job=images")
    options = {"dockerfile": "Recipe", "buildargs": {"WORD": "built"}, "labels": {"a": "b"}}
    image, log = engine.images.build(path=str(tmp_path), tag="built:1", nocache=True, **options)
    assert {"stream": "built\n"} in list(log) and image.labels["a"] == "b"
    container = engine.containers.run("built:1", detach=True)
    assert list(container.logs(stream=True)) == [b"copied\n", b"built\n"]
    assert client.inspect(container.id).job is None
    engine.images.remove("built:1")
    with pytest.raises(BuildError, match="'/bin/sh -c exit 4' returned a non-zero code: 4"):
        engine.images.build(fileobj=io.BytesIO(b"FROM debian\nRUN exit 4"))


@pytest.mark.parametrize("name", ["Dockerfile", "../../../../../../../etc/passwd"])
def test_a_build_reads_no_file_of_the_servers(engine, name):
    context = io.BytesIO(images.tar(images.symlink("Dockerfile", "/etc/passwd")))
    with pytest.raises(APIError, match="Cannot locate specified Dockerfile"):
        engine.images.build(fileobj=context, custom_context=True, dockerfile=name)


@pytest.mark.slow
def test_an_import_and_a_pull(new_node, scratch, hello_layer, tmp_path):
    with contextlib.closing(Registry(scratch())) as registry:
        host = f"127.0.0.1:{registry.port}"
        settings = {"registries": [host], "insecure_registries": [host]}
        node = new_node(docker_socket=(path := scratch() / "docker.sock"), **settings)
        with docker_client(path) as engine:
            changes = ['ENTRYPOINT ["/hello"]']
            engine.api.import_image_from_data(hello_layer, "imported", changes=changes)
            node.client.export_image("imported", f"oci:{tmp_path}:1")
            reference = registry.push(f"oci:{tmp_path}:1", "hello:1")
            container = engine.containers.run(reference, "world", detach=True)  # It is pulled.
            assert (container.wait()["StatusCode"], container.logs()) == (7, b"hello world")
            with pytest.raises(ImageNotFound):
                engine.api.pull(f"{host}/absent")
            for name in ("imported", reference):
                engine.images.remove(name)
