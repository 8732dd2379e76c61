import argparse
import collections
import os
import pathlib

import numpy as np
import pytest
import torch

from asr_core.checkpoint.foreign import load_foreign
from asr_core.errors import Refused
from tests.speech import write_part
from tests.trainer.direct import DirectRun


class Payload:
    def __init__(self, function, argument):
        self.call = function, (argument,)

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("zipped", [True, False])
def test_weights_load_beside_the_settings_that_trainers_keep(tmp_path, zipped):
    source = torch.nn.Linear(3, 2)
    model = torch.nn.Linear(3, 2)
    saved = {"model": {f"module.{k}": v.half() for k, v in source.state_dict().items()}}
    saved |= {"args": argparse.Namespace(dir=pathlib.Path("x")), "best": np.float64(1)}
    torch.save(saved, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    assert load_foreign(tmp_path / "a.pt", model) == (["weight", "bias"], [], [])
    assert model.weight.equal(source.weight.half().float())


def test_tensors_of_any_type_and_layout_load_from_a_subclass_of_dict(tmp_path):
    kinds = (torch.bool, torch.int8, torch.int16, torch.uint16, torch.complex64, torch.float8_e5m2)
    weights = {f"type{n}": torch.arange(4.0).to(kind) for n, kind in enumerate(kinds)}
    weights["view"] = torch.arange(12.0).view(3, 4).T[1:]
    weights["scalar"] = torch.tensor(3)
    weights["parameter"] = torch.nn.Parameter(torch.ones(2))
    weights["parameter"].note = weights["view"].note = "an attribute"
    model = torch.nn.Module()
    for name, tensor in weights.items():
        model.register_buffer(name, torch.zeros(tensor.shape, dtype=tensor.dtype))
    saved = {"model": collections.defaultdict(list, weights), "dtype": torch.bfloat16}
    torch.save(saved, tmp_path / "a.pt")
    assert load_foreign(tmp_path / "a.pt", model).loaded == list(weights)
    for name, tensor in weights.items():
        assert model.get_buffer(name).tolist() == tensor.tolist()


@pytest.mark.parametrize(
    ("function", "code"), [(os.system, "touch ran"), (exec, "open('ran', 'w')")]
)
def test_a_files_code_is_never_run(tmp_path, monkeypatch, function, code):
    monkeypatch.chdir(tmp_path)
    torch.save({"bias": torch.zeros(2), "extra": Payload(function, code)}, "a.pt")
    with pytest.raises(Refused, match="holds code"):
        load_foreign(tmp_path / "a.pt", torch.nn.Linear(3, 2))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        ({"weight": torch.zeros(5), "other": torch.zeros(2)}, "Not one tensor"),
        ({"epoch": 3}, "has no tensors"),
        ({"bias": torch.full((2,), torch.nan)}, "not finite"),
        (b"half a file", "cannot be read"),
    ],
)
def test_a_file_that_gives_nothing_is_refused(tmp_path, saved, words):
    path = tmp_path / "a.pt"
    path.write_bytes(saved) if isinstance(saved, bytes) else torch.save(saved, path)
    with pytest.raises(Refused, match=words):
        load_foreign(path, torch.nn.Linear(3, 2))


def test_a_run_starts_from_a_state_dict_once_and_reports_each_tensor(tmp_path, corpus, unbroken):
    weights = unbroken.tensors() | {"extra": torch.ones(1), "norm.bias": torch.ones(1)}
    torch.save(weights, tmp_path / "a.pt")
    run = DirectRun(tmp_path, corpus, checkpoint__finetune_from_model="a.pt").here(
        train__max_steps=0
    )
    (event,) = run.events("finetune")
    assert (sorted(event["skipped"]), event["fresh"]) == (["extra", "norm.bias"], ["norm.bias"])
    assert all(run.tensors()[name].equal(weights[name]) for name in event["loaded"])
    (tmp_path / "a.pt").unlink()
    assert len(run.here().events("finetune")) == 1 and run.steps[-1] == 8


@pytest.mark.parametrize("foreign", [False, True])
def test_a_new_vocabulary_replaces_the_output_layers_on_request(
    tmp_path, corpus, unbroken, foreign
):
    for name, speaker in (("train", 1), ("dev", 2)):
        write_part(tmp_path / "corpus" / name, [1.0 + n / 9 for n in range(9)], speaker)
    for path in tmp_path.glob("corpus/*/*/*/*.txt"):
        path.write_text(path.read_text().replace("O", "Ö"))  # as many tokens, but other ones
    torch.save(unbroken.tensors(), tmp_path / "a.pt")
    source = {"checkpoint__finetune_from_model": "a.pt" if foreign else unbroken.exp_dir}
    run = DirectRun(tmp_path, tmp_path / "corpus", checkpoint__new_vocabulary=True, **source)
    weights = run.here(train__max_steps=0).tensors()
    source_weights = unbroken.tensors()
    changed = {
        name.rpartition(".")[0] for name in weights if not weights[name].equal(source_weights[name])
    }
    assert changed == {"ctc_output", "decoder.embedding", "decoder.output"}
    assert "Ö".encode() in (run.checkpoint() / "tokenizer.model").read_bytes()
