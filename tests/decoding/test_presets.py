"""What the presets decode with."""

from unittest import mock

import pytest

from asr_core.errors import Refused
from tests.support import ROOT, Run


@pytest.mark.parametrize("preset", ["tiny_transducer", "tiny_zipformer"])
@pytest.mark.parametrize(("recipe", "lexicon"), [("an4", "lm"), ("custom", None)])
def test_only_an4_restricts_the_words_to_those_of_the_training_text(
    tmp_path, corpus, preset, recipe, lexicon
):
    with mock.patch("asr_core.trainer.start_training", side_effect=Refused("Seen.")) as start:
        Run(tmp_path, corpus, **{"+exp": preset}).here(recipe=ROOT / "recipes" / recipe, expect=2)
    (cfg,) = start.call_args.args
    assert (cfg.decode.lm, cfg.decode.lexicon) == ("train", lexicon)
