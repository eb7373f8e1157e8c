"""Tests function calls in the built-in languages, both compiled and interpreted."""

import pytest

from libdsec import DSecFnCallArgs

pytestmark = pytest.mark.slow  # Their image takes long to build.

DOUBLERS = {
    "c": '#include <stdio.h>\nint main() { int n; scanf("%d", &n); printf("%d\\n", 2 * n); }',
    "c++": "#include <iostream>\nint main() { int n; std::cin >> n; std::cout << 2 * n << '\\n'; }",
    "javascript": "console.log(String(2 * require('fs').readFileSync(0, 'utf8')))",
    "bash": "read n; echo $((2 * n))",
}


@pytest.fixture
def client(languages):
    return languages


@pytest.mark.parametrize("language", DOUBLERS)
def test_each_language(client, language):
    results = client.run_fncall_batch(
        DSecFnCallArgs("debian", DOUBLERS[language], language), ["1", "3"]
    )
    assert [each.stdout for each in results] == ["2\n", "6\n"]


def test_a_batch_is_compiled_once(client):
    code = '#warning once\n#include "n.h"\nint main() { return N; }'
    args = DSecFnCallArgs("debian", code, "c", files={"n.h": "#define N 5"})
    results = client.run_fncall_batch(args, [None] * 4)
    assert {(each.exit_code, each.stderr) for each in results} == {(5, "")}
    [compiled] = {each.compile_result for each in results}  # with its times, to the nanosecond
    assert "once" in compiled.stderr


def test_a_compile_error_is_not_a_failed_run(call):
    bad, crash = call("int main( {", "c"), call("int main() { __builtin_abort(); }", "c")
    assert (bad.outcome, bad.exit_code) == ("compile_error", 1) and "main.c:1" in bad.stderr
    assert (crash.outcome, crash.exit_code) == ("signaled", 134)
    slow = call("#include <regex>\nint main() {}", "cpp", compile_timeout=0.05)
    assert (slow.outcome, slow.compile_result.outcome) == ("compile_error", "timed_out")


def test_compiled_code_may_recurse_as_far_as_its_memory(call):
    code = """int f(int n) { volatile char a[999]; a[0] = 0; return n ? f(n - 1) + a[0] : 0; }
        int main() { return f(50000); }"""
    assert call(code, "c").exit_code == 0


def test_node_sizes_its_heap_by_the_limit(call):
    code = """console.log(require("v8").getHeapStatistics().heap_size_limit / 2 ** 20)"""
    assert 128 < float(call(code, "js", memory_limit_mb=512).stdout) < 512


def test_forks_draw_different_numbers(client):
    code = """import sys; assert "numpy" in sys.modules
import numpy, random
print(random.random(), numpy.random.rand(), numpy.eye(99).dot(numpy.eye(99)).sum())"""
    args = DSecFnCallArgs("debian", code, preload=["numpy", "numpy.random", "random"])
    rows = [each.stdout.split() for each in client.run_fncall_batch(args, [None] * 6)]
    assert [len({*column}) for column in zip(*rows, strict=True)] == [6, 6, 1]
