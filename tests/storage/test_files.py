import hashlib
import zlib

from asr_core.storage import files


def test_the_digests_of_a_file_cover_all_its_chunks(tmp_path):
    content = bytes(range(251)) * 3000
    path = tmp_path / "a"
    path.write_bytes(content)
    assert files.sha256(path) == hashlib.sha256(content).hexdigest()
    assert files.hex_digest(path, "md5") == hashlib.md5(content).hexdigest()
    assert files.crc32(path) == zlib.crc32(content)
