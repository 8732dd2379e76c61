import gzip

import pytest

from asr_core.errors import Refused
from asr_core.storage.lines import numbered_blocks, read_lines, read_text

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le"]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(("name", "pack"), [("a", bytes), ("a", gzip.compress), ("a.gz", bytes)])
def test_a_file_opens_by_its_contents_whatever_its_name(tmp_path, encoding, name, pack):
    (tmp_path / name).write_bytes(pack("id é\r\n\r\n\ufeff你好\n\x1a".encode(encoding)))
    assert [(x[-1], line) for x, line in read_lines(tmp_path / name)] == [
        ("1", "id é"),
        ("3", "你好"),
    ]


@pytest.mark.parametrize("read", [read_lines, numbered_blocks, read_text])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a\nb\n\xe9\n", "a:3 is not valid Unicode"),
        ("a\nb\n".encode("utf-16")[:-1], "a is not valid Unicode"),
        (gzip.compress(b"ab" * 99, mtime=0)[:-9], "Cannot read"),
    ],
)
def test_what_is_no_text_is_refused(tmp_path, read, content, message):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(Refused, match=message):
        list(read(tmp_path / "a"))
