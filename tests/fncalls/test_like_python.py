"""Tests that a call gives what `python3 main.py` gives in a container of the same image."""

import pytest

from libdsec import DSecContainerRunArgs

POOL = """import multiprocessing as mp
def square(n): return n * n
if __name__ == "__main__":
    with mp.get_context({!r}).Pool(2) as pool: print(pool.map(square, range(5)))"""
PROGRAMS = [
    "",
    "import sys; print(sys.argv, sys.flags, sys.executable, sys.getrecursionlimit())",
    "print(sorted(globals()), __name__, __file__, __spec__, __doc__, type(__builtins__))",
    "import sys; print(sys.orig_argv, sys.path, sorted({*sys.modules, 'atexit'}))",
    "import sys; print(sys.stdout, sys.stderr.errors, sys.stdout.line_buffering)",
    "import os; print(os.listdir(), os.listdir('/proc/self/fd'), os.umask(0), os.getuid())",
    "print(input(), open(0, closefd=False).name); import sys; print(sys.stdin.buffer.read())",
    "print(open('/dev/stdin').read(), file=open('/dev/stdout', 'w'))",
    "while True: input()",
    "def f(): raise KeyError(1)\ntry: f()\nexcept KeyError as e: raise ValueError('é') from e",
    "def f(: pass",
    "if 1:\nprint(1)",
    "print(1 is 1); return",
    b"# coding: latin-1\nprint('\xe9')",
    b"\xef\xbb\xbfprint(1)\r\nprint(2)",
    *(
        f"import sys; print(1); sys.exit({each})"
        for each in ("", "3", "-1", "256", "'text'", "2**70")
    ),
    "print(1); exit(True)",
    "import os; print('lost'); os._exit(4)",
    "print('kept'); raise KeyboardInterrupt",
    "import os; os.abort()",
    "import os, time; os.kill(os.getpid(), 15); time.sleep(9)",
    "import ctypes; ctypes.CDLL(None).printf(b'from C'); print(ctypes.c_int(1))",
    "import ctypes; ctypes.string_at(0)",
    "import sys; sys.excepthook = lambda *a: print(a[0], sys.exc_info()); 1 / 0",
    "import sys; sys.excepthook = lambda *a: sys.exit(9); 1 / 0",
    "import atexit; atexit.register(print, 1); atexit.register(lambda: 1 / 0 if 0 else 0); exit(2)",
    "import threading, time; threading.Thread(target=lambda: (time.sleep(.1), print(2))).start()",
    "import threading, time; threading.Thread(target=time.sleep, args=[99], daemon=True).start()",
    "from concurrent.futures import ThreadPoolExecutor as P; P().submit(print, 'in a pool')",
    "out = open(1, 'w'); out.write('never closed')",
    "import gzip; out = gzip.GzipFile('', 'w', 9, open(1, 'wb'), 0); out.write(b'x')",
    "import io, sys; sys.stdout = io.TextIOWrapper(sys.stdout.buffer); print('wrapped')",
    "out = open(1, 'w'); out.write('never closed'); raise SystemExit(2)",
    "def f(out): out.write('never closed'); 1 / 0\nf(open(1, 'w'))",
    "import atexit, os; print('first'); atexit.register(os.write, 1, b'second')",
    "import os; print('nowhere'); os.close(1)",
    "class A:\n def __del__(self): print('deleted')\nclass B(A): pass\nb = B()",
    "def g():\n try: yield\n finally: print('finished')\nit = g(); next(it)",
    *(POOL.format(method) for method in ("fork", "spawn", "forkserver")),
    "import os; print('twice'); pid = os.fork(); pid and os.wait()",
    "import subprocess; print(subprocess.run('echo out; exit 3', shell=True).returncode)",
    "import asyncio; print(asyncio.run(asyncio.sleep(0.01, 'slept')))",
    "import pickle, dataclasses as d\n@d.dataclass\nclass A: n: int\n"
    "print(pickle.loads(pickle.dumps(A(1))), A.__annotations__)",
    "import inspect, warnings\ndef f(): warnings.warn('w')\nf(); print(inspect.getsource(f))",
    "import unittest\nclass T(unittest.TestCase):\n def test(self): assert 0\n"
    "unittest.main(testRunner=unittest.TextTestRunner(open('/dev/null', 'w')))",
    "import signal; print(*map(signal.getsignal, (2, 13, 17)), signal.pthread_sigmask(0, []))",
    "import sys; sys.setrecursionlimit(10**6)\nf = lambda n: n and 1 + f(n - 1)\nprint(f(10**5))",
    "import sys; sys.setrecursionlimit(5002)\nf = lambda n: n and f(n - 1)\nf(5000); f(5001)",
    "def f(): f()\nf()",
    "import threading\ndef f(): f()\nthreading.Thread(target=f).start()",
    "x = 1\nclass A: y = x\nprint(locals() is globals(), eval('x'), dir()); del x; x",
    "from socket import *; s = create_server(a := ('localhost', 8000)); create_connection(a)",
    "import tempfile; f = tempfile.TemporaryFile(); f.write(b'x'); f.seek(0); print(f.read())",
    "import logging, sys; logging.warning('said'); sys.stdout.buffer.write(bytes(range(256)))",
]


@pytest.fixture(scope="module")
def plain(node):
    with node.client.run_container(DSecContainerRunArgs("debian", workdir="/tmp/work")) as sandbox:
        yield sandbox


@pytest.mark.parametrize("code", PROGRAMS)
def test_a_program_ends_as_under_plain_python(call, plain, code):
    def seen(result):
        return result.exit_code, result.outcome, result.stdout_bytes, result.stderr

    plain.write_file("main.py", code)
    expected = plain.exec(["python3", "/tmp/work/main.py"], stdin="a\nb")
    assert seen(call(code, stdin="a\nb")) == seen(expected)


def test_the_comparison_is_of_a_fork(call):
    assert call("print(b'-c' in open('/proc/self/cmdline', 'rb').read())").stdout == "True\n"


def test_a_preload_does_not_show(call):
    code = """import multiprocessing as mp, own
class Answer: pass
def work(): return Answer()
if __name__ == "__main__":
    with mp.get_context("spawn").Pool(1) as pool: print(type(pool.apply(work)))"""
    args = {"files": {"lib/own.py": ""}, "env": {"PYTHONPATH": "/tmp/work/lib"}}
    assert call(code, preload=["multiprocessing"], **args).stdout == "<class '__main__.Answer'>\n"
