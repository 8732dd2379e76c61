"""A model family outside the library: the attention model of examples/, and edits of it."""

import shutil

import pytest
import soundfile

from asr_core.errors import Refused
from asr_core.inference import Recognizer, export_model
from tests.inference.beeping import RATE, say
from tests.support import MICRO, ROOT, Run, asr, assert_identical

EXAMPLE = ROOT / "examples" / "attention_model"
TEXTS = ["DO", "RE", "MI", "FA", "DO MI", "RE FA", "FA DO", "MI RE"]
# A tokenizer that SentencePiece cannot stand in for: it writes each word's letters backwards.
BACKWARDS = """

class Backwards(TextCodec):
    def __init__(self, letters):
        super().__init__([WORD_START, *letters])
        self.letters = letters

    def encode(self, text):
        spelt = " ".join(word[::-1] for word in text.split())
        return [FIRST_PIECE + f" {self.letters}".index(each) for each in spelt]

    def decode(self, tokens):
        spelt = "".join(f"??? {self.letters}"[token] for token in tokens)
        return " ".join(word[::-1] for word in spelt.split())

    def serialize(self):
        return self.letters.encode()


def build_tokenizer(cfg, text):
    return Backwards((saved_tokenizer() or b"DOREMIFA").decode())
"""


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notes")
    for number, text in enumerate(TEXTS):
        soundfile.write(folder / f"{number}.wav", say(text), RATE)
    rows = [f"{number}.wav,{text}\n" for number, text in enumerate(TEXTS)]
    (folder / "notes.csv").write_text("path,text\n" + "".join(rows))
    return folder / "notes.csv"


def run_of(recipe, folder, table, **overrides):
    settings = {key: None for key in MICRO if key.startswith(("model.", "+exp", "data.test"))}
    settings |= {"data.train": f"[{table}]", "data.dev": f"[{table}]", "data.augment": False}
    settings |= {"model.dim": 32, "model.layers": 1, "optim.lr": 1e-2, "features.num_bins": 40}
    settings |= {"schedule.warmup_steps": 20, "train.max_epochs": "null", "train.max_steps": 60}
    settings |= {"train.validate_every_epochs": "null"}
    return Run(folder, table.parent, recipe / "train.py", **settings | overrides)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture(scope="module")
def learnt(tmp_path_factory, table):
    return run_of(EXAMPLE, tmp_path_factory.mktemp("attention"), table).here()


def test_it_resumes_exactly_after_kill_9(tmp_path, table):
    options = {"checkpoint.every_steps": 3, "data.augment": True}
    run = run_of(EXAMPLE, tmp_path / "run", table, **options).killed_and_resumed(after=3)
    reference = run_of(EXAMPLE, tmp_path / "reference", table, **options)
    assert_identical(run, reference.here(train__max_steps=len(run.metrics)))


def test_validation_decoding_and_transcription_all_use_its_search(learnt, table):
    assert learnt.state()["dev"]["wer"] == 0
    learnt.here("decode.py", recipe=EXAMPLE)
    assert sorted(learnt.hypotheses("greedy").values()) == sorted(TEXTS)
    audio = table.with_name("5.wav")
    assert "RE FA" in asr("transcribe", learnt.exp_dir, audio, "--trust-code")
    first, second = Recognizer(learnt.exp_dir, trust_code=True).recognize(audio).words
    assert (first.text, second.text) == ("RE", "FA")
    assert 0 <= first.start < first.end <= second.start < second.end <= 1
    assert 0.5 < first.confidence <= 1


def test_what_it_does_not_implement_is_refused(learnt, table, tmp_path):
    recognizer = Recognizer(learnt.exp_dir, trust_code=True)
    attempts = {
        "no CTC output": lambda: recognizer.align(table.with_name("0.wav"), ["DO"]),
        "the audit": lambda: recognizer.audit(table),
        "cannot stream|no CTC output": lambda: recognizer.stream(RATE),
        "decode.method": lambda: Recognizer(learnt.exp_dir, trust_code=True, hotwords=["DO"]),
        "ONNX": lambda: export_model(
            learnt.exp_dir, tmp_path / "x", format="onnx", trust_code=True
        ),
    }
    for cause, attempt in attempts.items():
        with pytest.raises(Refused, match=cause):
            attempt()


def test_weights_are_never_given_other_features_than_they_were_trained_on(learnt, table, tmp_path):
    recipe = shutil.copytree(EXAMPLE, tmp_path / "recipe")
    run = learnt.copy(tmp_path / "run")
    run.script = recipe / "train.py"
    edit(recipe / "decode.py", "build_features=partial(", "# (")
    assert "features (" in run.here("decode.py", recipe=recipe, expect=2).output
    edit(recipe / "model.py", "+ 1e-4", "+ 1e-1")
    assert "features (" in run.here(expect=2, train__max_steps=61).output


def test_a_model_whose_file_lacks_its_features_is_not_transcribed(table, tmp_path):
    recipe = shutil.copytree(EXAMPLE, tmp_path / "recipe")
    edit(recipe / "model.py", "build_features(", "make_features(")
    edit(recipe / "train.py", "build_features, ", "make_features, ")
    run = run_of(recipe, tmp_path / "run", table).here(train__max_steps=1)
    with pytest.raises(Refused, match="define the build_features"):
        Recognizer(run.exp_dir, trust_code=True)


def test_a_tokenizer_of_its_own_is_stored_and_built_again(table, tmp_path):
    recipe = shutil.copytree(EXAMPLE, tmp_path / "recipe")
    edit(
        recipe / "model.py",
        "SOS_EOS, Tokenizer",
        "FIRST_PIECE, SOS_EOS, WORD_START, TextCodec, Tokenizer",
    )
    edit(recipe / "model.py", "Candidate, Search,", "saved_tokenizer, Candidate, Search,")
    edit(recipe / "model.py", "\n\ndef build_model", BACKWARDS + "\n\ndef build_model")
    seam = "build_tokenizer=partial(build_tokenizer, cfg.model, cfg.text), build_model="
    edit(
        recipe / "train.py",
        "build_features, build_model",
        "build_model, build_tokenizer, build_features",
    )
    edit(recipe / "train.py", "build_model=", seam)
    run = run_of(recipe, tmp_path / "run", table).here(train__max_steps=2)

    edit(recipe / "model.py", "DOREMIFA", "AFIMEROD")  # The checkpoint's letters must win.
    run.here()
    assert (run.checkpoint() / "tokenizer.bin").read_bytes() == b"DOREMIFA"
    assert run.state()["dev"]["wer"] == 0
    assert "build_tokenizer" in run.here("decode.py", recipe=recipe, expect=2).output
    edit(
        recipe / "decode.py",
        "build_features, build_model",
        "build_model, build_tokenizer, build_features",
    )
    edit(recipe / "decode.py", "build_model=", seam)
    run.here("decode.py", recipe=recipe)
    assert sorted(run.hypotheses("greedy").values()) == sorted(TEXTS)

    export_model(run.exp_dir, tmp_path / "export", trust_code=True)
    recognizer = Recognizer(tmp_path / "export", trust_code=True)
    assert recognizer.transcribe(table.with_name("5.wav")) == "RE FA"
