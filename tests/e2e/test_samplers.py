"""The further samplers reach a reply from flags and from requests alike, and keep its bits."""

import pytest
from serving import COMPLETIONS

PROMPT = "12345678" * 6
SETTINGS = [
    {"top_n_sigma": 0.5},
    {"typical_p": 0.2},
    {"xtc_probability": 0.5, "xtc_threshold": 0},
    {"dry_multiplier": 5, "dry_allowed_length": 0, "dry_penalty_last_n": -1},
]


def reply(server, **fields):
    body = {"prompt": PROMPT, "max_tokens": 40, "ignore_eos": True, "seed": 1, "temperature": 1, "top_k": 20} | fields
    return server.json(COMPLETIONS, body)["choices"]


@pytest.mark.parametrize("fields", SETTINGS, ids=lambda fields: next(iter(fields)))
def test_a_flag_and_a_field_give_one_reply_with_and_without_drafts(serve, tiny, fields):
    flags = [word for name, value in fields.items() for word in ("--" + name.replace("_", "-"), value)]
    plain = serve("--draft", "none", model=tiny)
    drafting = serve("--draft-min", 3, *flags, model=tiny)
    assert reply(drafting) == reply(plain, **fields) != reply(plain)
