"""A flag or a field that is accepted takes effect on every route, or a notice says why it has none."""

import pytest
import speaking
from encoders import TinyBert
from serving import APIS, CHAT, CHAT_APIS, COMPLETIONS, MESSAGES, RESPONSES, Server, request_for, text_of
from tiny import VOCABULARY

NATIVE, INFILL = "/completion", "/infill"
ROUTES = [*APIS, NATIVE, INFILL]
FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]
A, B, END = speaking.spell("ab")
# The prompt opens the reasoning, unless that is turned off.
REASONS = speaking.template("hermes") + "{% if enable_thinking is not false %}<think>{% endif %}"


def ask(server, path, text="hi", **fields):
    own = {NATIVE: {"prompt": text}, INFILL: {"input_prefix": text, "input_suffix": ""}}
    return server.json(path, own.get(path, request_for(path, text)) | fields)


def content(path, reply):
    return reply["content"] if path in (NATIVE, INFILL) else text_of(path, reply)


def cached(path, reply):
    if path == MESSAGES:
        return reply["usage"]["cache_read_input_tokens"]
    if path == RESPONSES:
        return reply["usage"]["input_tokens_details"]["cached_tokens"]
    return reply["timings"]["cache_n"]


@pytest.fixture(scope="module")
def coder(make_gguf):
    return make_gguf(
        added_tokens=FIM, settings={"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": 0}
    )


@pytest.fixture(scope="module")
def flagged(binary, device, coder):
    flags = ["--no-cache-prompt", "-l", f"{A}+100", "--ignore-eos", "--seed", 3, "-n", 3, "-v"]
    server = Server([binary, "serve", "-m", coder, "--device", device, "-t", 1, "--port", 0, *flags])
    yield server
    server.stop()


@pytest.mark.parametrize("path", ROUTES)
def test_no_cache_prompt_is_the_default_of_cache_prompt(flagged, path):
    def cached_the_second_time(**fields):
        return [cached(path, ask(flagged, path, "1" * 200, **fields)) for _ in range(2)][1]

    assert cached_the_second_time() == 0
    assert "--no-cache-prompt" in flagged.log()
    assert cached_the_second_time(cache_prompt=True) >= 199


@pytest.mark.parametrize("path", ROUTES)
def test_a_requests_biases_replace_the_flags(flagged, path):
    assert content(path, ask(flagged, path)) == "aaa"
    assert content(path, ask(flagged, path, logit_bias={B: 50})) == "bbb"
    assert content(path, ask(flagged, path, logit_bias={})) != "aaa"


@pytest.mark.parametrize(("bias", "complaint"), [(f"{VOCABULARY}+1", "vocabulary"), ("5+inf", "finite")])
def test_a_bad_bias_keeps_the_server_from_starting(sluice, tiny, bias, complaint):
    assert complaint in sluice.fails(
        "serve", "-m", tiny, "--device", sluice.device, "--port", 0, "-l", bias, timeout=20
    )


@pytest.mark.parametrize(("path", "end"), [(NATIVE, "<|im_end|>"), (INFILL, "<|im_end|>"), (INFILL, "<|file_sep|>")])
def test_ignore_eos_is_a_default_for_every_end_token(flagged, path, end):
    assert ask(flagged, path, logit_bias=[[end, 100]])["stop_type"] == "limit"
    assert ask(flagged, path, logit_bias=[[end, 100]], ignore_eos=False)["stop_type"] == "eos"


def test_a_seed_of_minus_one_is_random_in_spite_of_the_flag(flagged):
    seeds = [ask(flagged, NATIVE, **fields)["generation_settings"]["seed"] for fields in ({}, {"seed": -1})]
    assert seeds[0] == 3 != seeds[1]
