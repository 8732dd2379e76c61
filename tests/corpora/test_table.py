import csv
import io
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asr_core.corpora import ReadOptions, read_corpus
from asr_core.errors import Refused
from asr_core.tokenizer import TextConfig

KEEP = TextConfig("keep")
TEXTS = st.text(
    st.sampled_from([*'ab ,;|\t\n""\'é你ع', "e\u0301"]).map(lambda x: x[-1]), max_size=12
)


def read(folder, content, **options):
    path = folder / "list.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_corpus([path], KEEP, ReadOptions(**options)))


def pairs(folder, content, **options):
    return [(each.audio.name, each.text) for each in read(folder, content, **options)]


@settings(max_examples=100)
@given(
    texts=st.lists(TEXTS, min_size=1, max_size=5),
    columns=st.permutations(["Path", "SENTENCE ", "up_votes"]),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    newline=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]),
    title=st.sampled_from(["", "sep=;\n", 'My "recordings, take 2\n\n']),
    gaps=st.sampled_from([[], [[]], [["", "", ""]]]),
)
def test_whatever_a_csv_writer_saves_is_read_back(
    tmp_path_factory, texts, columns, delimiter, quoting, newline, encoding, title, gaps
):
    content = io.StringIO()
    names = [f"my é {n}.wav" for n in range(len(texts))]
    writer = csv.writer(content, delimiter=delimiter, quoting=quoting, lineterminator=newline)
    writer.writerow(columns)
    for name, text in zip(names, texts, strict=True):
        cells = {"Path": name, "SENTENCE ": text, "up_votes": 2}
        writer.writerows([[cells[column] for column in columns], *gaps])
    saved = (title + content.getvalue()).encode(encoding)
    expected = list(zip(names, map(KEEP.normalize, texts), strict=True))
    assert pairs(tmp_path_factory.getbasetemp(), saved) == expected


@pytest.mark.parametrize("delimiter", ["\t", ";"])
def test_quotes_that_nobody_escaped_swallow_no_row(tmp_path, delimiter):
    texts = ['"Stop, he said', "plain", 'the end"', '"Go" she said', 'a 5" disk', '"open']
    rows = [f"s1{delimiter}{n}.mp3{delimiter}{text}{delimiter}2" for n, text in enumerate(texts)]
    content = "\n".join([delimiter.join(["client_id", "path", "sentence", "votes"]), *rows])
    assert [text for _, text in pairs(tmp_path, content)] == texts


def test_common_voices_quoted_sentence_keeps_its_quotes_and_its_clip_is_found(tmp_path):
    (tmp_path / "clips").mkdir()
    (tmp_path / "clips/a.mp3").touch()
    (found,) = read(tmp_path, 'client_id\tpath\tsentence_id\tsentence\nx\ta.mp3\t7\t"Hello."\n')
    assert (found.audio, found.text, found.speaker) == (tmp_path / "clips/a.mp3", '"Hello."', "x")


@pytest.mark.parametrize(("on_disk", "listed"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_a_path_is_found_in_either_normal_form_and_with_backslashes(
    tmp_path, monkeypatch, on_disk, listed
):
    path = tmp_path / unicodedata.normalize(on_disk, "my clips/été 1.wav")
    path.parent.mkdir()
    path.touch()
    monkeypatch.chdir("/")
    (found,) = read(tmp_path, unicodedata.normalize(listed, "path,text\nmy clips\\été 1.wav,été"))
    assert (found.audio, found.id, found.text) == (path, "été_1", "été")


def test_ids_tell_files_of_one_name_apart_and_a_repeat_is_left_out(tmp_path):
    rows = ["path,text", "a/1.wav,x", "b/1.wav,", "path,text", "a/1.wav,z"]
    first, second, repeat = read(tmp_path, "\n".join(rows))
    assert (first.id, second.id, second.text) == ("1", "b-1", "")
    assert "list.csv:5 repeats the id and the audio of" in repeat.reason and repeat.reason.endswith(
        ":2"
    )


def test_times_and_columns_of_other_names_are_read(tmp_path):
    content = "Datei;Start;End;Wortlaut;text\na.wav;1,5;4;ja;no"
    (found,) = read(tmp_path, content, audio_column="datei", text_column="Wortlaut")
    assert (found.id, found.start, found.duration, found.text) == ("a-00001500", 1.5, 2.5, "ja")


def table_of_times(delimiter, start, duration):
    rows = [("path", "start", "duration", "text")]
    rows += [("a.wav", "0", duration, "A"), ("a.wav", start, duration, "B")]
    content = io.StringIO()
    csv.writer(content, delimiter=delimiter).writerows(rows)
    return content.getvalue()


@pytest.mark.parametrize(
    ("delimiter", "start", "duration", "expected"),
    [
        (",", "1,200", "0,8", 1.2),
        ("\t", "1,200", "0,800", 1.2),
        (";", "1,200", "1,500", 1.2),
        (",", "1.200", "0.8", 1.2),
        (",", "1.200", "1", 1.2),
        (",", "1,200.5", "1", 1200.5),
        (";", "1.200,5", "1", 1200.5),
        (",", "1\u202f200", "1", 1200),
        (",", "0:20:00,5", "1", 1200.5),
    ],
)
def test_decimal_commas_and_numbers_with_one_reading_are_read(
    tmp_path, delimiter, start, duration, expected
):
    assert read(tmp_path, table_of_times(delimiter, start, duration))[1].start == expected


@pytest.mark.parametrize(
    ("delimiter", "start", "duration"),
    [
        (",", "1,200", "0.8"),
        (";", "1.200", "0,8"),
        (";", "1,200", "1"),
        (",", "1,200", "1,500"),
        (",", "1.200", "1.200.000"),
    ],
)
def test_a_mark_that_may_separate_thousands_is_refused(tmp_path, delimiter, start, duration):
    with pytest.raises(Refused, match=r"list.csv:\d: .* is ambiguous.*may separate thousands"):
        read(tmp_path, table_of_times(delimiter, start, duration))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path,text\na.wav,yes\n\nb.wav", r"list.csv:4 has no transcript"),
        ("path,text\na.wav,well, yes", r"list.csv:2 has 3 cells.*quotes"),
        ("path,text\n,yes", r"list.csv:2 names no audio"),
        ("Title\npath,text,sentence\n", r"list.csv:2: the columns text and sentence"),
        ("\na.wav,yes", r"list.csv:2 .* is no header"),
        ("", r"is no header"),
        ("path,text,start\na.wav,x,soon", r"list.csv:2: the start 'soon'"),
        ("path,text,start,end\na.wav,x,3,2", r"list.csv:2: the end, 2 s, is before"),
        ("path,text,start,end\na.wav,x,,2", r"list.csv:2 has an end, and no start"),
        ("path,text\na.wav,café".encode("cp1252"), r"list.csv:2 is not valid Unicode"),
        (b"path,text\n" + b"a" * 3_000_000, r"list.csv:2 is longer than the limit"),
        (b"PK\x03\x04\x14\x00\x06\x00", r"list.csv seems to be a spreadsheet"),
        (b"path,text\x00", r"list.csv:1 holds NUL bytes"),
    ],
    ids=range(13),
)
def test_an_ambiguous_table_is_refused_with_file_line_and_cause(tmp_path, content, message):
    with pytest.raises(Refused, match=message):
        read(tmp_path, content)
