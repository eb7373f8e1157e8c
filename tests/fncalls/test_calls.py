"""Tests the limits, files, batches and arguments of function calls."""

import json
import os

import pytest

from libdsec import DSecFnCallArgs, InvalidArgument, NotFound, Unsupported
from support import images
from support.nodes import SLOWNESS

SOON = 0.7 * SLOWNESS**0.5
BOTH = pytest.mark.parametrize("language", ["python", "bash"])


@pytest.fixture
def shell(call, language):
    """Return a function that runs shell text by way of a warm fork server, or of a cold one."""

    def run(text, **args):
        code = f"import os; os.execlp('bash', 'bash', '-c', {text!r})"
        return call(code if language == "python" else text, language, **args)

    return run


@BOTH
def test_files_go_in_and_come_back(shell):
    large = os.urandom(9 << 20)
    files = {"data/in put": large, "é": "text"}
    script = "cat - 'data/in put' é >out; echo up >../up; mkfifo fifo; ln -s /etc/passwd link"
    wanted = [
        "out",
        "/tmp/up",
        "missing",
        "data",
        "fifo",
        "link",
        "/etc/passwd",
        "/tmp//etc/passwd",
    ]
    result = shell(script, stdin=large, files=files, fetch_files=wanted)
    assert result.files == {"out": large * 2 + b"text", "/tmp/up": b"up\n"}


@BOTH
def test_the_limits(shell):
    late = shell("echo early; setsid sleep 99 & sleep 99", timeout=SOON)
    assert (late.outcome, late.exit_code, late.stdout) == ("timed_out", 137, "early\n")
    busy = shell("yes >/dev/null & yes >/dev/null", cpu_timeout=0.2)
    assert busy.outcome == "timed_out" and 0.2 <= busy.cpu_time_s < 5
    assert shell(f"sleep {SOON * 1.2}", cpu_timeout=SOON).exit_code == 0
    for hog in ("exec tail /dev/zero", "exec cat /dev/zero >/dev/shm/fill"):
        assert shell(hog, memory_limit_mb=32).outcome == "out_of_memory"
    fits = shell("head -c 64M /dev/zero | tail >/dev/null", memory_limit_mb=256)
    assert fits.exit_code == 0 and 64 << 20 < fits.memory_peak_bytes < 256 << 20
    long = shell("seq 999999; seq 3 >&2", max_output_bytes=14)
    assert (long.stdout, long.stderr, long.truncated) == ("1\n2\n3\n4999999\n", "1\n2\n3\n", True)
    assert shell("yes", timeout=SOON, max_output_bytes=4).stdout == "y\ny\n"
    assert shell("f() { f | f & }; f 2>&-; sleep 99", timeout=0.5).exit_code
    assert shell("head -c 200M /dev/zero >left").exit_code == shell("", memory_limit_mb=8).exit_code
    last = shell("sleep 99 & echo fine")
    assert (last.stdout, last.oom_kills, last.outcome) == ("fine\n", 0, "exited")
    assert last.memory_peak_bytes < 32 << 20 and last.cpu_time_s < 3 * last.duration_s


def test_a_batch_is_in_order_and_each_run_is_clean(client):
    code = """import os, time
n = int(input()); time.sleep(0.3 * (n == 0)); open("mark", "x")
print("x" * n * 9999); exit(n % 3)"""
    results = client.run_fncall_batch(DSecFnCallArgs("debian", code), map(str, range(50)))
    seen = [(each.exit_code, len(each.stdout)) for each in results]
    assert seen == [(n % 3, n * 9999 + 1) for n in range(50)]
    assert client.run_fncall_batch(DSecFnCallArgs("debian", code), []) == []


def test_a_language_by_a_recipe(call):
    assert call("s/a/b/", "sed", stdin="cat").stdout == "cbt"


def test_the_images_user_and_variables_apply(client, importer, tmp_path):
    config = {"User": "nobody", "Env": ["FROM=image", "PATH=/usr/bin"]}
    layers = [images.tar(images.file("marker"))]
    importer.import_image(images.oci_layout(tmp_path / "oci", layers, config), "as-nobody")
    code = "import os; open('x', 'w'); print(os.getuid(), os.environ['FROM'], os.environ['TOO'])"
    args = DSecFnCallArgs("as-nobody", code, env={"TOO": "call"}, layers=["debian"])
    result = client.run_fncall(args)
    assert result.stdout == "65534 image call\n"
    client.remove_image("as-nobody")


def test_a_python_without_ctypes_starts_cold(importer, call, tmp_path):
    (tmp_path / "ctypes.py").write_text("raise ImportError")
    layer = importer.build_layer(tmp_path, "no-ctypes", at="/shadow").name
    code = "print(open('/proc/self/cmdline').read().split(chr(0))[1])"
    assert call(code, layers=[layer], env={"PYTHONPATH": "/shadow"}).stdout == "/tmp/work/main.py\n"


@pytest.mark.parametrize(
    ("args", "error", "cause"),
    [
        ({"language": "cobol"}, Unsupported, "it has python"),
        ({"language": "c"}, Unsupported, "cannot run the image's gcc"),
        ({"language": "java"}, Unsupported, "javac: not found"),
        ({"env": {"PATH": "/none"}}, Unsupported, "cannot run the image's python3"),
        ({"preload": ["missing"]}, InvalidArgument, "No module named 'missing'"),
        ({"preload": ["os; x"]}, InvalidArgument, "not a module's name"),
        ({"preload": "numpy"}, InvalidArgument, "preload must be a list"),
        ({"preload": ["os"], "language": "bash"}, InvalidArgument, "only for Python"),
        ({"files": {"../x": ""}}, InvalidArgument, "not a file below"),
        ({"files": {"main.py": ""}}, InvalidArgument, "own name"),
        ({"files": {"a": "", "a/b": ""}}, InvalidArgument, "both as a file"),
        ({"stdin": 3}, InvalidArgument, "stdin"),
        ({"timeout": 0}, InvalidArgument, "timeout"),
        ({"layers": ["missing"]}, NotFound, "missing"),
    ],
    ids=str,
)
def test_a_bad_argument_is_named(call, args, error, cause):
    with pytest.raises(error, match=cause):
        call("", **args)


def test_the_command_line(dsecctl, tmp_path):
    (script := tmp_path / "a b.py").write_text("print(input(), open('data').read()); exit(3)")
    (data := tmp_path / "data").write_text("beside")
    done = dsecctl("fn", "-i", "--file", data, script, input="in")
    assert (done.returncode, done.stdout) == (3, "in beside\n")
    done = dsecctl("fn", "--json", "--language", "bash", "--timeout", ".1", "-", input="sleep 9")
    assert json.loads(done.stdout)["outcome"] == "timed_out"
    assert "--language" in dsecctl("fn", data).stderr
