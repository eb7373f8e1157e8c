"""Reading Dockerfiles, their words and their ignore files, with no node."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from libdsec import DSecError, InvalidArgument, Unsupported
from libdsec.building import dockerfile, permissions, words
from libdsec.building.ignore import Ignore

VARIABLES = {"A": "foobarbaz", "EMPTY": "", "SPACED": "x  y"}


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("$A-${A}_$A_", "foobarbaz-foobarbaz_"),
        ("'$A' \"$A\" \\$A $ a$", "$A foobarbaz $A $ a$"),
        (r'"a\"b\c\\"', 'a"b\\c\\'),
        ("${EMPTY:-d}|${EMPTY-d}|${NO-d}|${NO:-${A}}", "d||d|foobarbaz"),
        ("${EMPTY:+s}|${EMPTY+s}|${NO+s}|${A:+s}", "|s||s"),
        ("${A#f*b}|${A##f*b}|${A%b*}|${A%%b*}|${A#x}", "arbaz|az|foobar|foo|foobarbaz"),
        ("${A/ba/fo}|${A//ba/fo}|${A/o?/}|${A//?a/-}", "fooforbaz|fooforfoz|fbarbaz|foo-r-z"),
        ("$SPACED", "x  y"),
    ],
)
def test_variables_are_filled_in(word, expected):
    assert words.expand(word, "\\", VARIABLES) == expected


@pytest.mark.parametrize("word", ["${A", "${}", "${A!}", "'a", '"a', "${NO:?why}", "${A:-" * 99])
def test_a_bad_word_is_refused(word):
    with pytest.raises(InvalidArgument):
        words.expand(word, "\\", VARIABLES)


def test_a_file_from_windows_reads_like_a_clean_one():
    text = "\N{BYTE ORDER MARK}# escape=`\r\nfrom a As B\r\nrun c:\\x `  \r\n\r\n# note\r\n  y\r\n"
    [stage] = dockerfile.parse(text).stages
    [run] = stage.instructions
    assert (stage.base, stage.name, run.line, run.text) == ("a", "b", 3, "c:\\x   y")


def test_only_a_word_of_its_own_starts_a_here_document():
    text = (
        "FROM a\nRUN echo '<<A' $((1 << 2)) <<<x\nRUN cat << 'B' <<-C\n# kept\nB\n\tc\n\tC\nUSER u"
    )
    first, second, user = dockerfile.parse(text).stages[0].instructions
    assert first.heredocs == []
    assert [(x.content, x.is_quoted) for x in second.heredocs] == [
        ("# kept\n", True),
        ("c\n", False),
    ]
    assert user.line == 8


@pytest.mark.parametrize(
    ("text", "kind", "message"),
    [
        ("FROM a\n\nFETCH b", InvalidArgument, "line 3: 'FETCH' is not an instruction"),
        ("RUN a", InvalidArgument, "line 1: RUN cannot come before"),
        ("FROM a\nRUN --device=x b", Unsupported, "line 2: .*RUN --device"),
        ("FROM a\nRUN <<END\nb", InvalidArgument, "line 2: .*'END' has no end"),
        ("FROM a AS b\nFROM a AS B", InvalidArgument, "line 2: there is a stage 'b'"),
        ("FROM a\nONBUILD FROM b", InvalidArgument, "line 2: FROM cannot follow"),
        ("# syntax=someone/else\nFROM a", Unsupported, "line 1: "),
        ("FROM a" + "\nENV a=b" * 1000, InvalidArgument, "line 1001: .* 1000 instructions"),
        ("# nothing", InvalidArgument, "no FROM"),
        ("F\0R\0", InvalidArgument, "UTF-8"),
    ],
)
def test_anything_else_is_refused_by_its_line(text, kind, message):
    with pytest.raises(kind, match=message):
        dockerfile.parse(text)


PIECES = [
    "FROM a",
    "RUN ",
    "COPY ",
    "ONBUILD ",
    "\n",
    " ",
    "<<",
    "-",
    "A",
    "--from",
    *"\\'\"[]${}#=`",
]


@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_any_text_is_read_or_gets_a_clear_error(text):
    for read in (dockerfile.parse, lambda it: words.expand(it, "\\", VARIABLES)):
        try:
            assert read(f"FROM a\n{text}")
        except DSecError as error:
            assert str(error)  # noqa: PT017


@pytest.mark.parametrize(
    ("patterns", "left_out", "kept"),
    [
        (["*/temp*", "temp?"], ["/a/temp.txt", "/a/temp/b", "/tempa"], ["/temp", "/a/b/temp", ""]),
        (["**/*.go", "**.log"], ["/a.go", "/a/b/c.go", "/a/b.log"], ["/a.goo"]),
        (["*.md", "!README*.md", "README-x.md"], ["/a.md", "/README-x.md"], ["/README.md"]),
        (["/a/../b/", "#c", " d "], ["/b", "/b/x", "/d"], ["/a", "/#c"]),
        (["a/**"], ["/a/b", "/a/b/c"], ["/a"]),
        (["[^a]x", "\\*"], ["/bx", "/*"], ["/ax", "/c"]),
    ],
)
def test_ignore_patterns(patterns, left_out, kept):
    assert [*filter(Ignore(patterns).leaves_out, left_out + kept)] == left_out


@pytest.mark.parametrize(
    ("text", "expected"), [("0750", 0o750), ("u+x,go-r", 0o700), ("a=rX", 0o444), ("+x", 0o755)]
)
def test_modes(text, expected):
    assert permissions.changed_mode(text, 0o644, is_directory=False) == expected
