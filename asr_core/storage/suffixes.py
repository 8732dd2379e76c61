"""The suffixes of recordings, in a module that can be imported without torch or any decoder."""

# Reading goes by a file's contents. These tell audio from other things where only a name is known.
SUFFIXES = tuple(
    f".{name}"
    for name in "wav flac mp3 ogg oga opus m4a m4b aac webm mka mkv mp4 mov 3gp amr wma aif aiff "  # noqa: SIM905
    "aifc caf au sph w64 wv mp2 ac3 gsm g722 avi ts".split()
)
