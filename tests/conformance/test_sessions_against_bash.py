"""Tests that generated commands give the same results in a session as in a plain bash."""

import re
import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from libdsec import SessionEnded

pytestmark = pytest.mark.critical

NAMES = st.sampled_from(["a", "b"])
TEXTS = st.text("ab '\"\\\n\t$!#%é;&`{*", max_size=6).map(shlex.quote)
WORDS = TEXTS | st.sampled_from(['"$?"', '"${a-}"', "${b-}", '"$PWD"', '"$#"', '"${1-}"', "*"])


def shaped(form, *parts):
    return st.builds(form.format, *parts)


SIMPLE = st.one_of(
    shaped("printf %s {}", WORDS),
    shaped("echo {} >&2", WORDS),
    shaped("{}={}", NAMES, WORDS),
    shaped("export {}={}", NAMES, TEXTS),
    shaped("set -- {} {}", WORDS, WORDS),
    shaped("(exit {})", st.integers(0, 255)),
    shaped("{} {}", st.sampled_from(["unset", "printenv", "read", "declare -p"]), NAMES),
    shaped("set {}{}", st.sampled_from("-+"), st.sampled_from(["e", "u", "f", "a", "o pipefail"])),
    st.sampled_from(
        [
            *(
                "true",
                "false",
                "cat",
                "f",
                "shift",
                "cd /usr/lib/dpkg",
                "cd /var",
                "cd -",
                "umask 027",
            ),
            *("umask", "no-such-program", "exec 2>&1", "exec 3>&1", "echo three >&3", "IFS=b"),
            *("trap 'echo failed' ERR", "trap - ERR", "echo $b", "sh -c 'kill -INT $$'", "exit 6"),
        ]
    ),
)
NESTED = st.recursive(
    SIMPLE,
    lambda inner: st.one_of(
        shaped("{} {} {}", inner, st.sampled_from([";", "&&", "||", "\n"]), inner),
        shaped("{{ {}; }} 2>&1 | cat", inner),
        shaped("( {} )", inner),
        shaped("! {{ {}; }}", inner),
        shaped('echo "$( {} )"', inner),
        shaped("if {}; then {}; fi", inner, inner),
        shaped("for a in 1 2; do {}; done", inner),
        shaped(
            "f() {{ {}; }}", inner.filter(lambda text: not re.search(r"\bf\b(?! \w)|\bf \W", text))
        ),
    ),
    max_leaves=4,
)
COMMANDS = shaped("{}{}", NESTED, st.sampled_from(["", " # note", "\n", "\ncat <<E\n${a-}\nE"]))
END = "\x1e"


def plain(text):
    """Remove the line numbers from messages, since a session counts from each command's start."""
    return re.sub(r"(bash|main|environment): line \d+: ", "", text)


def in_plain_bash(sandbox, commands):
    """Run the commands one after another in a plain bash, and return the result of each.

    After each command, a mark and its status go to copies of the outputs, and $? is put back.
    """
    mark = f"(s=$?; printf '{END}%s{END}' $s >&8; printf '{END}' >&9; exit $s) && :"
    # As a session does, it outlives a substitution that SIGINT has ended.
    script = "exec 8>&1 9>&2; trap : INT\n" + "".join(f"{text}\n{mark}\n" for text in commands)
    whole = sandbox.exec(["bash", "-c", script])
    parts, errors = whole.stdout.split(END), whole.stderr.split(END)
    codes = [*map(int, parts[1::2]), whole.exit_code]
    return [*zip(codes, map(plain, parts[::2]), map(plain, errors), strict=True)][: len(commands)]


def check(sandbox, commands):
    got = []
    with sandbox.session() as session:
        for text in commands:
            try:
                result = session.run_shell(text, timeout=30)
            except SessionEnded:
                break
            got.append((result.exit_code, plain(result.stdout), plain(result.stderr)))
    assert got == in_plain_bash(sandbox, commands)


@pytest.mark.shares_microvm
def test_a_session_agrees_with_a_plain_bash(request, sandbox, slowness):
    count = 300 if request.config.getoption("thorough") else 100
    examples = settings(max_examples=count // slowness)
    examples(given(st.lists(COMMANDS, min_size=1, max_size=8))(lambda x: check(sandbox, x)))()
