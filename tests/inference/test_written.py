import pytest

from asr_core.errors import Refused
from asr_core.inference.align import read_transcript


def read(given):
    return [(line.speaker, line.speech) for line in read_transcript(given).lines]


@pytest.mark.parametrize(
    ("line", "speaker"),
    [
        ("JOHN: Go on.", "JOHN"),
        ("JOHN:Go on.", "JOHN"),
        ("Dr. Mary O'Neil:\tGo on.", "Dr. Mary O'Neil"),
        ("[SPEAKER_00]: Go on.", "SPEAKER_00"),
        ("Speaker 1 (00:01:02): Go on.", "Speaker 1"),
        ("[00:01:02] interviewer: Go on.", "interviewer"),
        ("00:01:02 **John:** Go on.", "John"),
        ("**John**: Go [laughs] on.", "John"),
        (">> JOHN (V.O.): Go on.", "JOHN"),
        ("JOHN [on the phone]: Go on.", "JOHN"),
        ("*CHI:\tGo on.", "CHI"),
        ("\u7530\u4e2d\uff1aGo on.", "\u7530\u4e2d"),
        ("[00:00.000 --> 00:05.000]  Go on.", None),
        ("00:00:01,000 - 00:00:02,500 Go on.", None),
        ("Go on. #00:01:02-3#", None),
        ("Go (1:02) on. (laughs)", None),
        ("1.250\t3.500\tGo on.", None),
        ("talk\t1.25\t3.50\tGo on.", None),
        ("- \u266a <i>Go on.</i> <noise> \u266a", None),
    ],
)
def test_labels_time_stamps_and_markers_are_no_speech(line, speaker):
    assert read([line]) == [(speaker, "Go on.")]
    assert read_transcript([line]).lines[0].text == line


@pytest.mark.parametrize(
    "line",
    [
        "He said: go on.",
        "10:30 is too late.",
        "See you at 10:30",
        "Read John 3:16 first.",
        "-5 is cold.",
        "Open https://example.org now.",
        "It was (as we had all feared) too late.",
    ],
)
def test_what_only_looks_like_a_label_or_a_stamp_stays(line):
    assert read([line, "Yes.", "No."])[0] == (None, line)


def test_short_stamps_and_lower_case_labels_are_known_by_recurring():
    lines = ["0:01 Speaker one: Yes.", "0:05 Speaker one: No.", "1:10", "Well."]
    expected = [("Speaker one", "Yes."), ("Speaker one", "No."), (None, ""), (None, "Well.")]
    assert read(lines) == expected


def test_stamps_may_be_few_but_times_of_day_are_in_no_order():
    assert read(["0:01 Yes.", *["Well."] * 20, "0:50 No.", "1:10 Go."])[-1] == (None, "Go.")
    lines = ["See you at 10:30", "Or at 9:15", "11:00 is too late."]
    assert read(lines) == [(None, line) for line in lines]


def test_a_name_and_a_time_above_each_turn_are_a_label():
    lines = ["Mary Smith  0:05", "Yes.", "John  0:09", "No.", "Mary Smith  1:02:03", "Well."]
    speakers = ["Mary Smith", None, "John", None, "Mary Smith", None]
    assert read(lines) == list(zip(speakers, ["", "Yes.", "", "No.", "", "Well."], strict=True))


SRT = """1
00:00:00,500 --> 00:00:01,500 X1:1 X2:2
{\\an8}<font color="red">Go</font>
<i>on</i> &amp; on.

2
00:00:02,000 --> 00:00:03,000

3
00:00:04,000 --> 00:00:05,000
- JOHN: Yes. [laughs]
- Enter
45821
"""
VTT = """WEBVTT - made by hand

NOTE Nobody says this.

STYLE
::cue { color: red }

first-cue
00:00.500 --> 00:01.500 align:start
<c.red>Go</c>
on &amp; on.

NOTE Nor this.

00:04.000 --> 00:05.000
<v.loud JOHN>Yes. [laughs]</v>
<v Mary>Enter 45821
"""
ASS = """[Script Info]
ScriptType: v4.00+

[V4+ Styles]

[Events]
Format: Layer, Start, End, Style, Name, MarginL, MarginR, MarginV, Effect, Text
Dialogue: 0,0:00:04.00,0:00:05.00,Default,JOHN,0,0,0,,Yes.
Dialogue: 0,0:00:00.50,0:00:01.50,Default,,0,0,0,,{\\i1}Go\\Non & on.
Comment: 0,0:00:02.00,0:00:03.00,Default,,0,0,0,,Nobody says this.
Dialogue: 0,0:00:05.00,0:00:06.00,Default,Mary,0,0,0,,Enter 45821
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("content", "last"), [(SRT, None), (VTT, "Mary"), (ASS, "Mary")])
def test_subtitles_give_a_line_for_each_turn_whatever_the_file_is_called(
    tmp_path, content, last, encoding
):
    (tmp_path / "a.txt").write_text(content, encoding, newline="\r\n")
    expected = [(None, "Go on & on."), ("JOHN", "Yes."), (last, "Enter 45821")]
    assert read(tmp_path / "a.txt") == expected


def test_automatic_captions_that_scroll_give_each_line_once(tmp_path):
    cues = [" \ngo<00:00:00.400><c> on</c><00:00:00.800><c> now</c>", "go on now\n "]
    cues += ["go on now\nyes<00:00:02.400><c> yes</c>", "yes yes\n "]
    blocks = [f"00:00:0{n}.000 --> 00:00:0{n + 1}.000\n{x}\n" for n, x in enumerate(cues)]
    (tmp_path / "a.vtt").write_text("\n".join(["WEBVTT\nKind: captions\n", *blocks]))
    assert read(tmp_path / "a.vtt") == [(None, "go on now"), (None, "yes yes")]


def test_subtitles_with_a_cue_that_would_be_lost_are_refused(tmp_path):
    (tmp_path / "a.vtt").write_text(VTT.replace("00:04.000 --> 00:05.000", "00:04,0 --> 00:05,0"))
    with pytest.raises(Refused, match="1 cues were understood, and it has 2"):
        read(tmp_path / "a.vtt")
