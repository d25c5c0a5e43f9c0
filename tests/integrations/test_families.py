"""transformers' families with `tp_plan="auto"`. See families.py for what is compared."""

import json
import os

import pytest
from support.jobs import families

MECHANISMS = {
    "deepseek_v3": "latent attention, whole experts and a shared one",
    "llama4": "experts cut by named parameters, and an image tower",
    "qwen3_vl_moe": "head norms, and a tower whose tokens have no batch",
    "apertus": "an activation with parameters",
    "gemma3n_text": "a mean over all features",
    "gemma4_text": "keys and values that one layer leaves for others",
    "cohere": "norms with a row for each head",
    "bert": "a tied bias",
    "t5": "a position bias for each head",
    "whisper": "audio, and a remembered number of heads",
    "embedding_gemma2_text": "a config that refuses to tell a setting which varies by layer",
    "mlcd": "a trained rotary table",
}


def test_one_family_of_each_mechanism_works():
    verdicts = dict(families.check({family: (family, {}) for family in MECHANISMS}))
    assert {family: verdict for family, verdict in verdicts.items() if verdict.result != families.WORKS} == {}
    assert [family for family, verdict in verdicts.items() if not verdict.meets_target] == ["gemma3n_text"]


@pytest.mark.slow
@pytest.mark.traced
@pytest.mark.timeout(1800)
def test_one_family_of_each_mechanism_works_with_all_options_at_once():
    options = dict.fromkeys(("sequence_parallel", "loss_parallel", "activation_checkpointing"), True)
    options |= {"fsdp_size": 2, "compile": {"backend": "aot_eager"}}
    verdicts = dict(families.check({family: (family, {}) for family in MECHANISMS}, **options))
    assert {family: verdict for family, verdict in verdicts.items() if verdict.result != families.WORKS} == {}


@pytest.mark.slow
@pytest.mark.timeout(7200)
def test_nearly_all_families_are_cut_and_none_is_wrong():
    options = json.loads(os.environ.get("FAMILY_OPTIONS", "{}"))
    verdicts = families.sweep(os.environ.get("FAMILIES", "").split(), **options).values()
    tested = [verdict for verdict in verdicts if verdict.result != families.UNTESTED]
    assert families.WRONG not in [verdict.result for verdict in tested]
    assert sum(verdict.meets_target for verdict in tested) >= 0.9 * len(tested)
