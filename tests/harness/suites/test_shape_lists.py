import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pallas_bench.errors import UsageError
from pallas_bench.suites.shapes import parse_shape, read_sizes_file

SHAPES = [(1, 18, 32, 96), (12, 128, 32, 128)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them_read_the_same(tmp_path, encoding, newline):
    lines = ["# café", "", " 18 X 32\t× 96  # first", '"12x128x32x128",,', "18x32x96", "1x18x32x96"]
    (tmp_path / "sizes").write_bytes(newline.join(lines).encode(encoding))
    assert read_sizes_file(str(tmp_path / "sizes")) == SHAPES


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"1x1x1\r\n\r\n2x2\r\n", "line 3: '2x2' is not MxNxK"),
        (b"1x0x1", "line 1: '1x0x1' has a size outside"),
        (b"1x1,024x1", "line 1: '1x1,024x1' mixes separators"),
        (b"1x1.5x1", "mixes separators"),
        (b"4kx4kx512", "line 1"),
        ("12x34x56".encode("utf-16"), "is not UTF-8 text"),
        ("12x3".encode("utf-16-le"), "is not UTF-8 text"),
        (b"1x-1x1", "line 1"),
        (b"# nothing\n", "lists no shapes"),
        (b"\x89PNG\r\n\x1a\n\0\0", "is not UTF-8 text"),
        (b"#" * (2**20 + 1), "limit of 1 MiB"),
        (b"".join(b"1x1x%d\n" % k for k in range(1, 10_002)), "the limit is 10,000"),
    ],
    ids=range(12),
)
def test_a_bad_file_is_named(tmp_path, content, words):
    (tmp_path / "sizes").write_bytes(content)
    with pytest.raises(UsageError, match=re.escape(words)):
        read_sizes_file(str(tmp_path / "sizes"))


@given(st.tuples(*[st.integers(1, 2**31 - 1)] * 4), st.sampled_from([*"xX,;\t ", " × "]))
def test_a_written_shape_reads_back(shape, separator):
    assert parse_shape(separator.join(map(str, shape))) == shape


def test_a_file_in_mmperfs_style(tmp_path):
    (tmp_path / "sizes").write_text("#awk '{print $2}' 4x4x4\n18x32x96\n#12 times\n12x128x32x128")
    assert read_sizes_file(str(tmp_path / "sizes")) == SHAPES
