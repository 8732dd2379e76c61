"""The pages of the Python interface, from signatures and docstrings.

A name on these pages is a promise to users, so only those listed here or in a module's `__all__`
are shown.
"""

import griffe

from tools.manual.markdown import ROOT, escape, fence, join, paragraphs

# The modules, with the public names of those that have no `__all__`.
MODULES = {
    "trainer": "",
    "launcher": "",
    "losses": "",
    "layers": "",
    "models": "",
    "models.conformer": "",
    "models.whisper": "",
    "features": "",
    "data": "",
    "corpora": "",
    "tokenizer": "TextConfig TokenizerConfig Tokenizer TextCodec BLANK SOS_EOS UNKNOWN FIRST_PIECE "
    "WORD_START",
    "inference": "",
    "optim": "",
    "errors": "Ended Refused Stopped Failed require require_choice require_positive "
    "require_not_negative require_fraction",
}
# The public methods and properties of each class. A torch module's `forward` is always shown.
MEMBERS = {
    "Trainer": "updates step validate save validation_due checkpoint_due scores best_score "
    "best_wer model state",
    "Loss": "mean_with",
    "Batch": "is_probe",
    "CodeUsage": "update",
    "SpeechModel": "output_lengths frames_needed utterance_cost token_cost set_step "
    "waiting_parameters search with_languages stream can_stream export",
    "ConvSubsampling": "output_lengths",
    "Transducer": "floats",
    "Chunking": "chunks",
    "ModelConfig": "build_pretrained own_tokenizer fit_to own_features is_whisper needs_language",
    "PretrainingConfig": "build",
    "ConformerOptions": "check_against check_installed",
    "LossOptions": "check_against check_installed",
    "ConformerBase": "add_options current_chunks",
    "FeatureExtractor": "compute",
    "Manifest": "__len__ hours texts identity id text speaker cut about",
    "SpecAugmentConfig": "apply",
    "TwoViews": "__call__",
    "TextConfig": "normalize description",
    "Tokenizer": "__len__ pieces encode decode",
    "TextCodec": "encode decode serialize",
    "Recognizer": "transcribe segments recognize recognize_all can_stream stream align audit",
    "Transcript": "text format",
    "Stream": "feed finish seconds",
    "Partial": "text",
    "Alignment": "rows json textgrid",
}
# The library makes these, so their constructors are not public.
_MADE_BY_THE_LIBRARY = {"Trainer", "Batch", "Stream", "Alignment", "SearchContext", "ExportRequest"}
_INTRODUCTION = """# Python interface

The names on these pages keep working in later releases. All others are internal. For examples, see
[Add a loss, an optimizer or a teacher](../../guides/research.md).

In shapes, `batch` counts utterances, `time` feature frames, `frames` encoder frames and `length`
tokens. Tensors of lengths have the shape (batch,), and stay on the CPU."""
_LINE_WIDTH = 80


def render() -> dict[str, str]:
    """Return the index and a page for each module, by file name."""
    package = griffe.load("asr_core", search_paths=[ROOT], docstring_parser="google")
    pages = {}
    index = []
    for name, listed in MODULES.items():
        module = package[name]
        names = listed.split() or [str(each) for each in module.exports]
        blocks = [_render_member(each, module[each]) for each in sorted(names, key=str.lower)]
        summary = escape(module.docstring.lines[0])
        file_name = f"{name.replace('.', '-')}.md"
        pages[file_name] = join(f"# asr_core.{name}", summary, *blocks)
        index.append(f"- [`asr_core.{name}`]({file_name}): {summary}")
    return {"README.md": join(_INTRODUCTION, "\n".join(index))} | pages


def _render_member(name: str, member: griffe.Object | griffe.Alias) -> str:
    heading = f"{'###' if '.' in name else '##'} `{name}`"
    target = member.final_target if isinstance(member, griffe.Alias) else member
    if not target.docstring:
        raise ValueError(f"{name} is public, so it needs a docstring.")
    if not isinstance(target, griffe.Class):
        return join(heading, _render_signature(name, target), _render_docstring(target))
    if name.endswith("Config") or name in ("ConformerOptions", "LossOptions"):
        text = target.docstring.value.partition("\n\nAttributes:")[0]
        blocks = [paragraphs(text), "This dataclass's fields are [keys](../keys.md)."]
    elif name == "Manifest":  # Its attributes are for the library's own use.
        blocks = [escape(target.docstring.lines[0])]
    else:
        signature = "" if name in _MADE_BY_THE_LIBRARY else _render_signature(name, target)
        blocks = [signature, _render_docstring(target)]
    members = MEMBERS.get(name, "").split()
    if "forward" in target.members:
        members.insert(0, "forward")
    blocks += [_render_member(f"{name}.{each}", target[each]) for each in members]
    return join(heading, *blocks)


def _render_signature(name: str, target: griffe.Object) -> str:
    if isinstance(target, griffe.Attribute):
        is_property = "property" in target.labels
        text = f"{name}: {target.annotation}" if is_property else f"{name} = {target.value}"
        return fence("python", text)
    words: list[str] = []
    for parameter in _list_parameters(target):
        is_keyword_only = parameter.kind is griffe.ParameterKind.keyword_only
        if is_keyword_only and not any(word.startswith("*") for word in words):
            words.append("*")
        words.append(_format_parameter(parameter))
    if isinstance(target, griffe.Class) and not words:
        return ""
    returns = f" -> {target.returns}" if isinstance(target, griffe.Function) else ""
    text = f"{name}({', '.join(words)}){returns}"
    if len(text) > _LINE_WIDTH:
        text = "\n".join([f"{name}(", *(f"    {word}," for word in words), f"){returns}"])
    return fence("python", text)


def _list_parameters(target: griffe.Object) -> list[griffe.Parameter]:
    assert isinstance(target, griffe.Class | griffe.Function)
    parameters = list(target.parameters)
    if isinstance(target, griffe.Class) and "NamedTuple" in map(str, target.bases):
        fields = [each for each in target.attributes.values() if "property" not in each.labels]
        parameters = [
            griffe.Parameter(each.name, annotation=each.annotation, default=each.value)
            for each in fields
        ]
    return [each for each in parameters if each.name != "self" and not each.name.startswith("_")]


def _format_parameter(parameter: griffe.Parameter) -> str:
    stars = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}
    if parameter.kind in stars:
        return f"{stars[parameter.kind]}{parameter.name}: {parameter.annotation}"
    default = "" if parameter.default is None else f" = {parameter.default}"
    return f"{parameter.name}: {parameter.annotation}{default}"


def _render_docstring(target: griffe.Object) -> str:
    assert target.docstring
    blocks = []
    for section in target.docstring.parse("google", warnings=False, returns_multiple_items=False):
        if isinstance(section, griffe.DocstringSectionText):
            blocks.append(paragraphs(section.value))
        elif section.kind in ("parameters", "attributes"):
            public = [each for each in section.value if not each.name.startswith("_")]
            items = [f"- `{each.name}`: {escape(each.description)}" for each in public]
            blocks.append("\n".join(items))
        elif section.kind == "raises":
            blocks += [f"Raises `{x.annotation}`: {escape(x.description)}" for x in section.value]
        elif section.kind in ("returns", "yields"):
            title = section.kind.value.title()
            blocks += [f"{title}: {escape(each.description)}" for each in section.value]
        else:
            raise ValueError(f"The docstring of {target.path} has a section {section.kind.value}.")
    return join(*blocks)
