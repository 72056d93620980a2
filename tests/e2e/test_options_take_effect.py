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


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES, NATIVE, INFILL])
@pytest.mark.parametrize(
    "fields", [{"top_logprobs": 2}, {"logprobs": 2}, {"logprobs": True, "n_probs": 2}, {"n_probs": 2}], ids=str
)
def test_every_spelling_of_logprobs_counts_on_every_route(flagged, path, fields):
    reply = ask(flagged, path, logit_bias={}, temperature=0, json_schema={"const": "a"}, **fields)
    if path == COMPLETIONS:
        assert len(reply["choices"][0]["logprobs"]["top_logprobs"][0]) > 1
        return
    if path == CHAT:
        tokens = reply["choices"][0]["logprobs"]["content"]
    else:
        tokens = (
            reply["output"][0]["content"][0]["logprobs"] if path == RESPONSES else reply["completion_probabilities"]
        )
    assert len(tokens[0]["top_logprobs"]) == 2


@pytest.mark.parametrize(
    ("path", "fields"), [(COMPLETIONS, {}), (COMPLETIONS, {"suffix": "b"}), (NATIVE, {}), (INFILL, {})]
)
def test_add_special_tokens_leaves_out_bos(flagged, path, fields):
    counts = [ask(flagged, path, add_special_tokens=add, **fields)["timings"]["prompt_n"] for add in (True, False)]
    assert counts[0] == counts[1] + 1


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        (NATIVE, "echo", True),
        (NATIVE, "suffix", "b"),
        ("/apply-template", "chat_template", "{{ 1 }}"),
        (f"{CHAT}/input_tokens", "documents", [{"text": "a"}]),
        (f"{MESSAGES}/count_tokens", "chat_template", "{{ 1 }}"),
    ],
)
def test_a_route_refuses_what_it_would_drop(flagged, path, name, value):
    body = request_for(COMPLETIONS if path == NATIVE else CHAT, **{name: value})
    assert f"`{name}`" in flagged.json(path, body, status=400)["error"]["message"]


@pytest.mark.parametrize("path", CHAT_APIS)
def test_a_request_decides_where_its_reasoning_goes(serve, path):
    flags = ["--chat-template", REASONS, "-l", f"{A}+100", "-n", 9, "--reasoning-budget", 2]
    server = serve(*flags, "--reasoning-format", "none", "--reasoning-budget-message", "!?")
    assert text_of(path, ask(server, path)).startswith("<think>aa!?</think>")
    for fields, shown in [({"reasoning_format": "deepseek"}, True), ({"include_reasoning": False}, False)]:
        reply = ask(server, path, **fields)
        assert (set(text_of(path, reply)), "!?" in str(reply)) == ({"a"}, shown)


def test_a_template_variable_turns_on_what_the_flag_turned_off(serve):
    server = serve("--chat-template", REASONS, "-l", f"{A}+100", "-n", 3, "--reasoning", "off")
    message = ask(server, CHAT, chat_template_kwargs={"enable_thinking": True})["choices"][0]["message"]
    assert message.get("reasoning_content") == "aaa"


@pytest.fixture
def preset(start, binary, device, tiny, tmp_path, monkeypatch):
    """Starts a router whose model `m` has the settings `own`, over `common`."""
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))

    def route(common, own, *flags):
        (tmp_path / "models.ini").write_text(f"[*]\n{common}\n[m]\nmodel = {tiny}\n{own}\n")
        words = ["--models-preset", tmp_path / "models.ini", "--device", device, "-t", 1, "--port", 0]
        return start(binary, "serve", *words, *flags)

    return route


def test_a_section_takes_back_what_all_models_have(preset):
    common = "ignore-eos = on\nseed = 3\nreranking = on\nverbose = on\nchat-template = {{ messages }}"
    own = f"ignore-eos = off\nseed = -1\nreranking = off\nverbose = off\nchat-template =\nl = {END}+100"
    server = preset(common, own)
    reply = ask(server, NATIVE, model="m", n_predict=2)
    assert (reply["stop_type"], reply["generation_settings"]["seed"] != 3) == ("eos", True)
    assert "<|im_start|>" in server.json("/props?model=m")["chat_template"]
    assert "tokens were cached" not in server.log()


def test_a_section_replaces_rival_options_and_lists(preset, tmp_path):
    (tmp_path / "own.jinja").write_text("own {{ messages }}")
    server = preset(
        f"chat-template = chatml\nl = {END}-inf", f"chat-template-file = {tmp_path}/own.jinja\nl = {END}+100"
    )
    assert ask(server, NATIVE, model="m", n_predict=2)["stop_type"] == "eos"
    assert server.json("/props?model=m")["chat_template"] == "own {{ messages }}"


def test_a_key_in_a_faulty_section_keeps_the_server_from_starting(sluice, tiny, tmp_path):
    (tmp_path / "models.ini").write_text(f"[m]\nmodel = {tiny}\nbogus = 1\napi-key = k\n")
    result = sluice("serve", "--models-preset", tmp_path / "models.ini", "--port", 0, status=1)
    assert "sets an API key" in result.stderr


def test_repeated_keys_and_template_variables_add_up(serve):
    server = serve(
        *("--api-key", "one", "--api-key", "two", "--chat-template", "{{ a }}{{ b }}{{ messages[0].content }}"),
        *("--chat-template-kwargs", '{"a": "A", "b": 1}', "--chat-template-kwargs", '{"b": "B"}'),
    )
    body = {"messages": [{"role": "user", "content": "!"}]}
    for key in ("one", "two"):
        assert server.json("/apply-template", body, headers={"x-api-key": key})["prompt"] == "AB!"


def test_a_template_that_shows_no_message_is_refused(sluice, tiny):
    assert "never reads" in sluice("run", "-m", tiny, "-p", "hi", "--chat-template", "{{ prompt }}", status=1).stderr


def test_a_presets_memory_cap_holds_within_the_servers(preset):
    response = preset("", "vram = 1", "--vram", 4096).fetch(COMPLETIONS, request_for(COMPLETIONS, "a", 1, model="m"))
    assert b"does not fit" in response.data


@pytest.mark.parametrize(
    ("line", "idle"),
    [
        ("run -p a -n 1 --raw", "--reasoning=off --chat-template=chatml"),
        ("run -p a -n 1", "--embd-normalize=2 --image-max-tokens=64"),
        ("run -p a -n 1 --no-mmproj", "--mmproj=absent"),
        ("run -p a -n 1 --draft none --rope-scaling none", "--draft-max=4 --rope-scale=4"),
        ("logits --tokens-file IDS -o OUT", "--cache-ram=1 --cache-dir=absent --model-draft=absent --mmproj=absent"),
        ("perplexity -f IDS -c 8", "--parallel=2 --cache-disk=1 --draft=lookup --image-min-tokens=4"),
        ("bench -p 4 -n 2 -r 1", "--cache-prompt --ignore-eos=off --cache-dir=absent --mmproj=absent"),
    ],
)
def test_a_command_names_each_flag_that_it_does_not_read(sluice, tiny, tmp_path, line, idle):
    (tmp_path / "ids").write_text("1 2 3 4 5 6")
    words = [{"IDS": tmp_path / "ids", "OUT": tmp_path / "out.npy"}.get(word, word) for word in line.split()]
    words += ["-m", tiny, "--device", sluice.device, "-t", 1]
    assert "no effect" not in sluice(*words).stderr
    log = sluice(*words, *idle.split()).stderr
    assert [flag for flag in idle.split() if f"{flag.split('=')[0]} ha" not in log] == []


def test_a_server_names_the_flags_that_its_model_does_not_read(serve, tmp_path):
    model = TinyBert().gguf().write(tmp_path / "bert.gguf")
    assert "no effect" not in serve(model=model).log()
    log = serve("--temp", 1, "--reasoning", "off", "--models-max", 2, model=model).log()
    assert all(notice in log for notice in ("sampling flags have no", "chat flags have no", "--models-max has no"))


def test_flags_that_cannot_be_followed_are_refused(sluice, tiny, tmp_path):
    assert "-hff needs" in sluice.fails("tokenize", "-m", tiny, "-p", "a", "-hff", "m.gguf")
    assert "--rope-scaling yarn" in sluice.fails("inspect", "-m", tiny, "--rope-scale", 4, "--yarn-orig-ctx", 256)
    (tmp_path / "ids").write_text("1 2")
    words = ["logits", "-m", tiny, "--tokens-file", tmp_path / "ids", "-o", tmp_path / "out.npy"]
    assert "--no-mmproj" in sluice.fails(*words, "--image", "a.png", "--no-mmproj")
