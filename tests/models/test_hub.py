"""A pretrained model's files without the hub: from a cache, a folder or a failing local server."""

import json
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from asr_core import layers
from asr_core.errors import Refused
from asr_core.inference import load_model
from asr_core.models.loading import find_model
from asr_core.tokenizer import TextConfig
from tests.models.small_wav2vec2 import write_wav2vec2

NAME = "example/model"
COMMIT = "a" * 40


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = write_wav2vec2(tmp_path_factory.mktemp("saved"))
    (folder / "preprocessor_config.json").write_text('{"do_normalize": false}')
    return folder


@pytest.fixture
def snapshot(saved, tmp_path, monkeypatch):
    """The model's folder in a cache, with the hub turned off."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    home = tmp_path / "models--example--model"
    (home / "refs").mkdir(parents=True)
    (home / "refs/main").write_text(COMMIT)
    return shutil.copytree(saved, home / "snapshots" / COMMIT)


@contextmanager
def serving(handler, monkeypatch):
    """Put a server on the loopback address in the hub's place."""
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        try:
            yield
        finally:
            server.shutdown()


def with_own_head(name):
    size = len(layers.pretrained_tokenizer(name, TextConfig()))
    return layers.Wav2Vec2(name, size, own_head=True)


def test_a_cached_model_needs_no_hub(snapshot):
    assert with_own_head(NAME).description["normalize"] is False


def test_a_name_on_the_hub_is_loaded_for_use_and_identified_by_its_commit(snapshot):
    assert load_model(NAME).ctc_output.weight.equal(with_own_head(NAME).ctc_output.weight)
    before = find_model(NAME).digest
    snapshot.rename(snapshot.with_name("b" * 40))
    (snapshot.parent.parent / "refs/main").write_text("b" * 40)
    assert find_model(NAME).digest != before


def test_a_mistyped_path_is_named_after_one_request_at_most(snapshot, tmp_path, monkeypatch):
    requests = []

    class Unavailable(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append(self.path)
            self.send_error(503)

    monkeypatch.chdir(tmp_path)
    (tmp_path / "exp").mkdir()
    with serving(Unavailable, monkeypatch):
        for path in ("exp/mien", "mien", "./epx/mine", "epx/an4/mine"):
            with pytest.raises(Refused, match="no such file or folder"):
                find_model(path)
        assert not requests
        with pytest.raises(Refused, match=f"no file or folder {tmp_path}/epx/mine.*503"):
            find_model("epx/mine")
    assert len(requests) == 1


@pytest.mark.parametrize(
    "file",
    [
        "config.json",
        "preprocessor_config.json",
        "vocab.json",
        "tokenizer_config.json",
        "model.safetensors",
    ],
)
def test_a_file_that_is_not_cached_is_named_with_the_hub_as_the_cause(snapshot, file):
    (snapshot / file).unlink()
    with pytest.raises(Refused, match=f"HF_HUB_OFFLINE.* {file} is not in the cache"):
        with_own_head(NAME)


def test_a_file_that_the_cache_knows_the_model_to_lack_is_not_blamed_on_the_hub(snapshot):
    (snapshot / "vocab.json").unlink()
    absent = snapshot.parent.parent / ".no_exist" / COMMIT
    absent.mkdir(parents=True)
    (absent / "vocab.json").touch()
    with pytest.raises(Refused, match=r"model\.head=new"):
        with_own_head(NAME)


def test_a_processor_s_file_serves_in_place_of_the_preprocessor_s(snapshot):
    (snapshot / "preprocessor_config.json").unlink()
    settings = {"feature_extractor": {"do_normalize": False, "sampling_rate": 8000}}
    (snapshot / "processor_config.json").write_text(json.dumps(settings))
    description = layers.Wav2Vec2(NAME, 7).description
    assert (description["normalize"], description["sampling_rate"]) == (False, 8000)


def test_a_hub_that_answers_with_errors_is_named_as_the_cause(snapshot, monkeypatch):
    class Blocked(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(403)

    (snapshot / "preprocessor_config.json").unlink()
    cause = r"reached \(403.*preprocessor_config\.json is not"
    with serving(Blocked, monkeypatch), pytest.raises(Refused, match=cause):
        layers.Wav2Vec2(NAME, 7)


def test_a_folder_that_does_not_say_how_its_audio_is_normalised_is_refused(snapshot):
    (snapshot / "preprocessor_config.json").write_text('{"do_normalize": "false"}')
    with pytest.raises(Refused, match="do_normalize='false'"):
        layers.Wav2Vec2(str(snapshot), 7)
    (snapshot / "preprocessor_config.json").unlink()
    with pytest.raises(Refused, match=r"has no preprocessor_config\.json"):
        layers.Wav2Vec2(str(snapshot), 7)


def test_a_folder_that_is_replaced_under_its_name_is_read_anew(snapshot):
    before = with_own_head(str(snapshot))
    shutil.rmtree(snapshot)
    after = with_own_head(str(write_wav2vec2(snapshot, hidden_size=8)))
    assert (before.ctc_output.in_features, after.ctc_output.in_features) == (16, 8)
    assert (before.description["normalize"], after.description["normalize"]) == (False, True)


def test_a_revision_follows_the_name(snapshot):
    home = snapshot.parent.parent
    other = write_wav2vec2(home / "snapshots" / ("b" * 40), num_hidden_layers=1)
    (home / "refs/pr").mkdir()
    (home / "refs/pr/1").write_text(other.name)
    names = [NAME, f"{NAME}@{COMMIT}", f"{NAME}@{other.name}", f"{NAME}@pr/1"]
    assert [len(load_model(name).wav2vec2.encoder.layers) for name in names] == [3, 3, 1, 1]
    assert find_model(names[2]).digest != find_model(NAME).digest
    with pytest.raises(Refused, match=f"hf download {NAME} --revision v2"):
        layers.Wav2Vec2(f"{NAME}@v2", 12)
