"""Tests calls in Java, Go and Rust, from Debian's packages. Their image takes long to build."""

import pytest
import requests

from libdsec import DSecFnCallArgs
from support.nodes import free_address

pytestmark = pytest.mark.slow

DOUBLERS = {
    "java": """public class Main {
    record Twice(int of) { int value() { return 2 * of; } }
    static int depth(int n) { return n == 0 ? 0 : 1 + depth(n - 1); }
    public static void main(String[] arguments) {
        depth(100000);
        System.out.println("é" + new Twice(new java.util.Scanner(System.in).nextInt()).value());
    }
}""",
    "go": """package main
import "fmt"
func main() { var n int; fmt.Scan(&n); fmt.Printf("é%d\\n", 2*n) }""",
    "rust": """fn main() {
    let mut line = String::new();
    std::io::stdin().read_line(&mut line).unwrap();
    println!("é{}", 2 * i64::try_from(line.trim().parse::<u64>().unwrap()).unwrap());
}""",
}


@pytest.fixture(scope="module")
def node(start_node, storage_with_languages):
    table = {"container_image": "debian", "address": free_address()}
    with start_node(run_code=table, **storage_with_languages) as node:
        node.url = f"http://{table['address']}/run_code"
        yield node


@pytest.mark.parametrize("language", DOUBLERS)
def test_each_language_by_its_name_in_sandbox_fusion(node, language):
    body = {"code": DOUBLERS[language], "language": language, "stdin": "21", "compile_timeout": 60}
    response = requests.post(node.url, json=body, timeout=100).json()
    assert response["status"] == "Success", response
    assert response["run_result"]["stdout"] == "é42\n"


@pytest.mark.parametrize(
    ("language", "source"), [("java", "Main.java"), ("go", "main.go"), ("rust", "main.rs")]
)
def test_a_compile_error_is_the_compilers(call, language, source):
    result = call("not a program", language)
    assert result.outcome == "compile_error" and f"{source}:1" in result.stderr


def test_java_sizes_its_heap_by_the_limit(client):
    code = """public class Main { public static void main(String[] arguments) {
        Runtime runtime = Runtime.getRuntime();
        System.out.println((runtime.maxMemory() >> 20) + " " + runtime.availableProcessors());
        byte[][] kept = new byte[150][];
        for (int i = 0; i < 3000; i++) kept[i % kept.length] = new byte[1 << 20];
        assert false : "assertions are on";
    } }"""
    args = DSecFnCallArgs("debian", code, "java", memory_limit_mb=400)
    result = client.run_fncall(args)
    heap_mb, cpus = map(int, result.stdout.split())
    assert 250 < heap_mb <= 300 and cpus == 1
    assert result.exit_code == 1 and "assertions are on" in result.stderr
