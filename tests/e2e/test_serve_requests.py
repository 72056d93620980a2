"""What requests mean: text at its edges, the things that agents send, the cache, and llama.cpp's routes."""

import json
import random

import pytest
from serving import (
    APIS,
    CHAT,
    CHAT_APIS,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    assert_prompt,
    chatml,
    prompt_counts,
    request_for,
    text_in,
    text_of,
    user,
    with_history,
)
from speaking import function, strings, thought


@pytest.mark.parametrize("path", APIS)
def test_replies_are_valid_utf8(say, path):
    assert say(b"\x41\xff\x42").text(path, request_for(path)) == "A\ufffdB"
    server = say("\U0001f600")
    deltas = [text_in(path, event) for event in server.stream(path, request_for(path))]
    assert list(filter(None, deltas)) == ["\U0001f600"]
    assert server.text(path, request_for(path, max_tokens=2)) == "\ufffd"
    assert server.json(CHAT, request_for(CHAT, max_tokens=2))["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("pieces", "stop", "text", "tokens"),
    [(["ok", "?\n", "x"], ["\n"], "ok?", 2), (["ok", "EN"], ["END"], "okEN", 3), (["ok", "EN", "Dx"], "END", "ok", 3)],
)
def test_no_part_of_a_stop_string_is_sent(say, pieces, stop, text, tokens):
    server, body = say(*pieces), {"prompt": "a", "stop": stop}
    assert server.text(COMPLETIONS, body) == text
    reply = server.json(COMPLETIONS, body)
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("stop", tokens)


def test_stop_strings_leave_reasoning_alone(say):
    server = say(*thought("END"), "yes", "END", "more")
    message = server.json(CHAT, request_for(CHAT, stop=["END"]))["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("END", "yes")
    reply = server.json(MESSAGES, request_for(MESSAGES, stop_sequences=["END"]))
    assert (text_of(MESSAGES, reply), reply["stop_reason"], reply["stop_sequence"]) == ("yes", "stop_sequence", "END")


@pytest.mark.parametrize("path", CHAT_APIS)
def test_every_effort_becomes_one_that_the_template_knows(serve, path):
    server = serve()
    levels = {"none": "low", "minimal": "low", "low": "low", "medium": "medium"}
    for effort, known in (levels | dict.fromkeys(["high", "xhigh", "max"], "high")).items():
        fields = {
            CHAT: {"reasoning_effort": effort},
            RESPONSES: {"reasoning": {"effort": effort}},
            MESSAGES: {"thinking": {"type": "adaptive"}, "output_config": {"effort": effort}},
        }[path]
        expected = f"Effort: {known}\n" + chatml(("user", "hi")) + ("<think></think>" if effort == "none" else "")
        assert_prompt(server, path, request_for(path, **fields), expected)


def test_a_thinking_budget_closes_the_reasoning(say):
    server = say(*thought("0123456789"), "yes")
    reply = server.json(MESSAGES, request_for(MESSAGES, thinking={"type": "enabled", "budget_tokens": 4}))
    assert reply["content"][0]["thinking"] == "0123"


@pytest.mark.parametrize("path", CHAT_APIS)
def test_a_last_assistant_message_is_continued(say, path):
    server, body = say("c"), with_history(path, [user("a"), {"role": "assistant", "content": "b"}])
    assert_prompt(server, path, body, chatml(("user", "a")) + "b")
    assert server.text(path, body) == "c"


@pytest.mark.parametrize("path", CHAT_APIS)
def test_what_agents_send_is_taken(serve, path):
    cached = {"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}
    history = [user([cached, {"type": "input_text", "text": "\ud83d"}]), {"role": "assistant", "content": "b"}]
    history += [{"role": "developer", "content": "c"}, {"role": "assistant", "content": "d"}]
    history += [{"role": "system", "content": "<|endoftext|"}]
    body = with_history(path, history, tools=None, stop=None, metadata={"user_id": "u"}, novel={"field": [1]})
    turns = [("user", "a\n\ufffd"), ("assistant", "b"), ("user", "c"), ("assistant", "d"), ("user", "<|endoftext|")]
    server = serve()
    assert_prompt(server, path, body, chatml(*turns))
    server.json(f"{path}?beta=true", body | {"max_tokens": 1})
    server.json(path.removeprefix("/v1"), body | {"max_tokens": 1})


def test_broken_arguments_in_the_history_are_shown_to_the_model(serve):
    server = serve()
    broken = {"name": "f", "arguments": '{"s": "a'}
    called = '<tool_call>{"name": "f", "arguments": {"input": "{\\"s\\": \\"a"}}</tool_call>'
    expected = chatml(("user", "a"), ("assistant", called), ("tool", "r"))
    caller = {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "function": broken}]}
    history = [user("a"), caller, {"role": "tool", "tool_call_id": "1", "content": "r"}]
    assert_prompt(server, CHAT, with_history(CHAT, history), expected)
    history = [user("a"), {"type": "web_search_call", "id": "w"}, {"type": "function_call", "call_id": "1", **broken}]
    history += [{"type": "function_call_output", "call_id": "1", "output": [{"type": "input_text", "text": "r"}]}]
    assert_prompt(server, RESPONSES, with_history(RESPONSES, history), expected)


def test_allowed_tools_narrow_the_list(serve):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [function("g", None)]}}
    body = request_for(CHAT, tools=[function("f", strings()), function("g", strings("z", "a"))], tool_choice=choice)
    shown = json.dumps({"name": "g", "description": "", "parameters": strings("z", "a")})
    assert serve().json("/apply-template", body)["prompt"] == f"Tool: {shown}\n" + chatml(("user", "hi"))


def test_a_bad_field_is_named(serve):
    server = serve()
    for path, fields, complaint in [
        (CHAT, {"messages": []}, "`messages` must have at least one"),
        (CHAT, {"messages": [{"role": "robot"}]}, "`messages[0].role` must be"),
        (CHAT, {"temperature": "hot"}, "`temperature` must be a number"),
        (CHAT, {"temperature": -1}, "temperature must be 0 or more"),
        (CHAT, {"n": 0}, "`n` must be an integer from 1 to 128"),
        (CHAT, {"max_tokens": 1.5}, "`max_tokens` must be an integer"),
        (CHAT, {"logit_bias": {"512": 1}}, "outside the model's vocabulary"),
        (CHAT, {"reasoning_effort": "heroic"}, "`reasoning_effort` must be"),
        (CHAT, {"tool_choice": {"function": {"name": "f"}}}, "not among the tools"),
        (CHAT, {"grammar": 'root ::= "a"'}, "`grammar` is not supported"),
        (COMPLETIONS, {"prompt": [512]}, "outside the model's vocabulary"),
        (COMPLETIONS, {"prompt": None}, "`prompt` is required"),
        (MESSAGES, {"tools": [{"input_schema": {}}]}, "`tools[0].name` is required"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "stores nothing"),
        (RESPONSES, {"prompt": {"id": "pmpt_1"}}, "stores nothing"),
        (CHAT, {"audio": {"voice": "ash", "format": "wav"}}, "writes text only"),
    ]:
        assert complaint in server.json(path, request_for(path, **fields), status=400)["error"]["message"]


def test_no_mutation_of_a_request_is_the_servers_fault(serve):
    schema = {"type": "object", "properties": {"a": {"type": "array", "items": {"$ref": "#"}, "minItems": 0}}}
    made = {"id": "1", "name": "f", "arguments": "{}", "input": {}}
    common = {"stop": ["a"], "logit_bias": [[5, 1]], "seed": 1, "top_k": 3, "top_p": 0.5, "repeat_last_n": 4}
    bodies = {
        CHAT: {
            "messages": [
                user([{"type": "text", "text": "a"}]),
                {"role": "assistant", "tool_calls": [{"function": made}]},
            ],
            "tools": [function("f", schema)],
            "tool_choice": {"type": "function", "function": {"name": "f"}},
            "chat_template_kwargs": {"enable_thinking": True},
        },
        MESSAGES: {
            "messages": [user("a"), {"role": "assistant", "content": [{"type": "tool_use", **made}]}],
            "tools": [{"name": "f", "input_schema": schema}],
            "output_config": {"format": {"type": "json_schema", "schema": schema}},
            "thinking": {"type": "enabled", "budget_tokens": 1},
        },
        RESPONSES: {
            "input": [user("a"), {"type": "function_call", **made}, {"type": "function_call_output", "output": "r"}],
            "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "f"}]}],
            "text": {"format": {"type": "json_schema", "schema": schema}},
        },
        COMPLETIONS: {"prompt": [[5, 6], "a"], "echo": True, "logprobs": 2, "n": 2},
    }
    rng = random.Random(0)

    def mutated(value):
        if not isinstance(value, dict | list) or rng.random() < 0.1:
            return rng.choice([None, True, -1, 0, 2**63, 1e300, 1e-40, "", "\0", [], [None], [[]], {}, {"": {}}])
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value))) if value else None
        changed = value.copy()
        if key is not None:
            changed[key] = mutated(value[key])
        return changed

    server = serve("-n", 2)
    statuses = set()
    for path, body in bodies.items():
        server.json(path, common | body)
        for _ in range(250):
            response = server.fetch(path, mutant := mutated(common | body) or {})
            assert response.status in (200, 400), (mutant, response.data)
            json.loads(response.data.decode())
            statuses.add(response.status)
    assert statuses == {200, 400}


def test_a_second_turn_reuses_the_first_and_equals_a_cold_run(serve):
    server = serve()
    history = [user("1" * 1000)]
    settings = {"max_tokens": 16, "seed": 1, "logprobs": True}
    first = server.json(CHAT, with_history(CHAT, history, **settings))
    history += [{"role": "assistant", "content": text_of(CHAT, first)}, user("more")]
    warm = server.json(CHAT, with_history(CHAT, history, **settings))
    cold = server.json(CHAT, with_history(CHAT, history, **settings, cache_prompt=False))
    assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] == warm["timings"]["cache_n"] >= 1000
    assert cold["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert warm["choices"] == cold["choices"]


def test_claude_codes_billing_line_does_not_spoil_the_cache(serve):
    server = serve()

    def body(version, hash):
        line = f"x-anthropic-billing-header: cc_version={version}; cch={hash};"
        return request_for(
            MESSAGES, max_tokens=1, system=[{"type": "text", "text": text} for text in (line, "1" * 900)]
        )

    assert prompt_counts(server, MESSAGES, body("1.A", "aaaaa"))[1] == 0
    assert prompt_counts(server, MESSAGES, body("1.B", "bbbbb"))[1] > 900
    assert next(server.stream(MESSAGES, body("1.C", "ccccc")))["message"]["usage"]["cache_read_input_tokens"] > 900


def test_tokenize_normalizes_only_where_the_vocabulary_does(serve, make_gguf):
    for pre, same in (("qwen35", True), ("llama-bpe", False)):
        server = serve(model=make_gguf(pre=pre))
        apart, composed = (server.json("/tokenize", {"content": text}) for text in ("cafe\u0301", "caf\u00e9"))
        assert (apart == composed) == same
        assert server.json("/detokenize", composed) == {"content": "caf\u00e9"}
    pieces = server.json("/tokenize", {"content": "<|im_end|>é", "with_pieces": True})["tokens"]
    assert pieces == [{"id": 2, "piece": "<|im_end|>"}, {"id": 198, "piece": [195]}, {"id": 172, "piece": [169]}]


def test_flags_are_the_defaults_of_requests_and_props_shows_them(serve, device):
    server = serve("-c", 512, "-np", 2, "--no-kv-unified", "--temp", 0.5, "--seed", 3, "-n", 7, "--ignore-eos")
    props = server.json("/props")
    settings = props["default_generation_settings"]
    assert (props["total_slots"], settings["n_ctx"], settings["params"]["temperature"]) == (2, 256, 0.5)
    assert props["device"].startswith(device)
    reply = server.json(COMPLETIONS, {"prompt": "a"})
    assert reply["usage"]["completion_tokens"] == 7
    explicit = {"prompt": "a", "temperature": 0.5, "seed": 3, "max_tokens": 7, "ignore_eos": True}
    assert serve().text(COMPLETIONS, explicit) == text_of(COMPLETIONS, reply)


def test_a_missing_gpu_is_an_error_if_named_and_shown_if_not(sluice, start, binary, tiny, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for drivers in ("VK_DRIVER_FILES", "VK_ICD_FILENAMES"):
        monkeypatch.setenv(drivers, "/dev/null")
    assert "cuda" in sluice.fails("serve", "-m", tiny, "--port", 0, "--device", "cuda").lower()
    assert start(binary, "serve", "-m", tiny, "--port", 0).json("/props")["device"] == "cpu"
