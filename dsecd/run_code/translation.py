"""Turns SandboxFusion's requests into function calls, and their results into its responses."""

import base64
import binascii
import json
from typing import Any

from dsec.dsecd.config.languages import Languages
from dsec.dsecd.config.run_code import RunCodeSettings
from libdsec import checks
from libdsec.args import DSecFnCallArgs
from libdsec.errors import InvalidArgument, Unsupported
from libdsec.results import FnCallResult, Result

_DEFAULT_TIMEOUT_S = 10
_MAX_ANSWER_BYTES = 16 << 20
"""The limit on a successful run's standard output, which the caller compares with its answer."""
_MAX_OTHER_OUTPUT_BYTES = 1 << 20
_KILLED_FOR_MEMORY = "killed for exceeding the memory limit"


def _text(name: str, value: object) -> bytes:
    if not isinstance(value, str):
        raise InvalidArgument(f"{name} must be text")
    return value.encode(errors="surrogatepass")


def _files(given: object) -> dict[str, bytes]:
    if not isinstance(given, dict):
        raise InvalidArgument("files must map paths to base64")
    try:
        return {
            path: base64.b64decode(_text("a file", content))
            for path, content in given.items()
            if content is not None
        }
    except binascii.Error as error:
        raise InvalidArgument(f"a file is not in base64: {error}") from None


def parse_request(body: bytes, settings: RunCodeSettings, languages: Languages) -> DSecFnCallArgs:
    """Return the call that a request asks for, or raise InvalidArgument."""
    try:
        request = json.loads(body)
    except (ValueError, RecursionError):
        request = None
    if not isinstance(request, dict):
        raise InvalidArgument("the body must be a JSON object")

    asked_language = checks.text("language", request.get("language"), 64)
    language = "python" if asked_language == "python_gpu" else asked_language
    try:
        languages.find(language)
    except Unsupported as error:
        raise InvalidArgument(str(error)) from None

    memory_mb = request.get("memory_limit_MB") or -1
    checks.number("memory_limit_MB", memory_mb, -(1 << 30), 1 << 30)
    timeouts = {
        name: checks.seconds(name, request.get(name, _DEFAULT_TIMEOUT_S))
        for name in ("run_timeout", "compile_timeout")
    }
    return DSecFnCallArgs(
        settings.container_image,
        _text("code", request.get("code")),
        language,
        stdin=_text("stdin", request.get("stdin") or ""),
        files=_files(request.get("files") or {}),
        fetch_files=request.get("fetch_files"),
        layers=settings.layers,
        preload=settings.preload if language == "python" else None,
        gpus=1 if asked_language in ("python_gpu", "cuda") else 0,
        timeout=timeouts["run_timeout"],
        compile_timeout=timeouts["compile_timeout"],
        memory_limit_mb=max(8, int(memory_mb)) if memory_mb > 0 else None,
        max_output_bytes=_MAX_ANSWER_BYTES,
    )


def _shortened(output: bytes) -> str:
    """Keep the first and the last part of an output that nobody will compare with an answer."""
    if len(output) > _MAX_OTHER_OUTPUT_BYTES:
        half = _MAX_OTHER_OUTPUT_BYTES // 2
        output = output[:half] + output[-half:]
    return output.decode(errors="replace")


def _memory_kill(result: Result) -> str:
    """Return a sentence that says so if the step failed from an OOM kill, or else nothing."""
    if result.outcome == "out_of_memory":
        return f"The process was {_KILLED_FOR_MEMORY}."
    if result.exit_code and result.oom_kills:
        return f"A child process was {_KILLED_FOR_MEMORY}."
    return ""


def _step(result: Result, exit_code: int) -> dict[str, Any]:
    """Describe the compiler's run or the program's."""
    return_code: int | None = exit_code
    if result.outcome == "timed_out":
        return_code = None
    elif result.outcome != "exited":
        return_code = 128 - exit_code  # minus the signal's number, as in Python's subprocess
    stderr = _shortened(result.stderr_bytes)
    if kill := _memory_kill(result):  # callers such as verl keep this text, and not the message
        separator = "\n" if stderr and not stderr.endswith("\n") else ""
        stderr += f"{separator}{kill}\n"
    return {
        "status": "TimeLimitExceeded" if result.outcome == "timed_out" else "Finished",
        "execution_time": result.duration_s,
        "return_code": return_code,
        "stdout": result.stdout if exit_code == 0 else _shortened(result.stdout_bytes),
        "stderr": stderr,
    }


def _response(status: str, message: str) -> dict[str, Any]:
    return {
        "status": status,
        "message": message,
        "compile_result": None,
        "run_result": None,
        "executor_pod_name": None,
        "files": {},
    }


def error_response(message: str) -> dict[str, Any]:
    """Return the response for a program that could not be run."""
    return _response("SandboxError", message)


def result_response(result: FnCallResult) -> dict[str, Any]:
    """Return the response for a program that ran, or that failed to compile."""
    has_run = result.outcome != "compile_error"
    last_step = result if has_run else result.compile_result or result
    response = _response("Failed" if result.exit_code else "Success", _memory_kill(last_step))
    if compiled := result.compile_result:
        # A compiler that exits with 0 and writes no program has failed too.
        exit_code = compiled.exit_code if has_run else result.exit_code
        response["compile_result"] = _step(compiled, exit_code)
    if has_run:
        response["run_result"] = _step(result, result.exit_code)
    for path, content in result.files.items():
        response["files"][path] = base64.b64encode(content).decode()
    return response
