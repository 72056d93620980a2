"""Input is used or refused: each API's items, tools and fields, and those of llama.cpp and vLLM."""

import json

import openai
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
    request_for,
    text_of,
    user,
    with_history,
)
from speaking import call, strings, thought
from tiny import CONTROL_TOKENS

IMAGES = {
    CHAT: {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
    MESSAGES: {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
    RESPONSES: {"type": "input_image", "image_url": "data:image/png;base64,AAAA"},
}
NOTE = "[There was an image here. It is left out, because you can only read text.]"


def assistant(content):
    return {"role": "assistant", "content": content}


def called(name, arguments):
    return ("assistant", f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>")


def call_and_result(path, content, **fields):
    """The history of a call to f without arguments."""
    if path == MESSAGES:
        result = {"type": "tool_result", "tool_use_id": "1", "content": content, **fields}
        return [assistant([{"type": "tool_use", "id": "1", "name": "f", "input": {}}]), user([result])]
    made = {"name": "f", "arguments": "{}"}
    if path == RESPONSES:
        result = {"type": "function_call_output", "call_id": "1", "output": content}
        return [{"type": "function_call", "call_id": "1", **made}, result]
    result = {"role": "tool", "tool_call_id": "1", "content": content, **fields}
    return [{"role": "assistant", "tool_calls": [{"id": "1", "function": made}]}, result]


def refusal(server, path, body):
    return server.json(path, body, status=400)["error"]["message"]


def test_a_users_message_needs_its_content(serve):
    server = serve()
    for path in CHAT_APIS:
        misnamed = {"role": "user", "parts": [{"type": "text", "text": "Hi"}]}
        assert "[0].content` is required" in refusal(server, path, with_history(path, [misnamed]))


def test_an_image_is_refused_when_it_is_sent_and_noted_afterwards(serve):
    server = serve()
    for path, image in IMAGES.items():
        assert "[0].content[0]` is an image" in refusal(server, path, with_history(path, [user([image])]))
        history = [user([image]), *call_and_result(path, [image]), assistant("a"), user("b")]
        turns = [("user", NOTE), called("f", {}), ("tool", NOTE), ("assistant", "a"), ("user", "b")]
        assert_prompt(server, path, with_history(path, history), chatml(*turns))


def test_the_model_is_told_of_a_failed_call(serve):
    server = serve()

    def shown(**fields):
        body = with_history(CHAT, [user("a"), *call_and_result(CHAT, "r", **fields)])
        return server.json("/apply-template", body)["prompt"]

    assert "error" in shown(is_error=True).lower() and "error" not in shown().lower()
    body = with_history(MESSAGES, [user("a"), *call_and_result(MESSAGES, "r", is_error=True)])
    assert_prompt(server, MESSAGES, body, shown(is_error=True))


def test_responses_items_reach_the_model(serve):
    server = serve()
    patch = {"type": "delete_file", "path": "p"}
    outputs = [{"stdout": "o", "stderr": "e", "outcome": {"type": "exit", "exit_code": 2}}]
    for items, turns in [
        (
            [
                {
                    "type": "agent_message",
                    "author": "x",
                    "recipient": "y",
                    "content": [{"type": "input_text", "text": "t"}],
                }
            ],
            [("user", "Message from x to y:\nt")],
        ),
        (
            [{"type": "shell_call", "action": {"commands": ["ls"]}}, {"type": "shell_call_output", "output": outputs}],
            [called("shell", {"commands": ["ls"]}), ("tool", "o\nstderr: e\nExit code: 2")],
        ),
        (
            [
                {"type": "apply_patch_call", "operation": patch},
                {"type": "apply_patch_call_output", "status": "completed"},
            ],
            [called("apply_patch", patch), ("tool", "completed")],
        ),
        (
            [
                {"type": "local_shell_call", "action": {"command": ["ls"]}},
                {"type": "local_shell_call_output", "output": "o"},
            ],
            [called("local_shell", {"command": ["ls"]}), ("tool", "o")],
        ),
        (
            [{"type": "file_search_call", "id": "1", "queries": ["q"], "results": [{"text": "t"}]}],
            [called("file_search", {"queries": ["q"]}), ("tool", '[{"text":"t"}]')],
        ),
    ]:
        assert_prompt(server, RESPONSES, with_history(RESPONSES, [user("a"), *items]), chatml(("user", "a"), *turns))

    found = {"type": "function", "name": "g", "parameters": strings("s")}
    items = [
        {"type": "tool_search_call", "arguments": {"query": "q"}},
        {"type": "tool_search_output", "tools": [found]},
    ]
    items.append({"type": "configuration_update", "reasoning": {"effort": "high"}})
    shown = json.dumps({"name": "g", "description": "", "parameters": strings("s")})
    turns = [("user", "a"), called("tool_search", {"query": "q"}), ("tool", "These tools can now be called:\ng")]
    body = with_history(RESPONSES, [user("a"), *items], reasoning={"effort": "low"})
    assert_prompt(server, RESPONSES, body, f"Effort: high\nTool: {shown}\n" + chatml(*turns))

    for kind in ("compaction", "compaction_trigger", "computer_call", "image_generation_call", "novel"):
        assert f"`input[1]` is of type {kind}" in refusal(server, RESPONSES, {"input": [user("a"), {"type": kind}]})


def test_anthropics_blocks_reach_the_model(serve):
    document = {"type": "document", "title": "T", "context": "C", "source": {"type": "text", "data": "D"}}
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "q"}}
    found = {"type": "web_search_tool_result", "tool_use_id": "s", "content": [{"url": "u", "encrypted_content": "x"}]}
    history = [user([document]), {"role": "system", "content": "gone", "clear_at": "next_user_message"}]
    history += [assistant([search, found, {"type": "text", "text": "a"}]), user("b")]
    turns = [("user", "T\nC\nD"), called("web_search", {"query": "q"}), ("tool", '[{"url":"u"}]')]
    expected = chatml(*turns, ("assistant", "a"), ("user", "b"))
    assert_prompt(serve(), MESSAGES, with_history(MESSAGES, history), expected)


def test_tools_that_the_client_runs_are_called_in_their_own_shape(say):
    patch = {"type": "update_file", "path": "p", "diff": "@@"}
    made = [*call("shell", commands=["ls"]), *call("apply_patch", **patch), *call("tool_search", query="q")]
    server = say(*made, *call("local_shell", command=["ls"]))
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="k", max_retries=0, _strict_response_validation=True)
    tools = [{"type": kind} for kind in ("shell", "apply_patch", "local_shell")]
    body = request_for(RESPONSES, tools=[*tools, {"type": "tool_search", "execution": "client"}])
    events = list(client.responses.create(**body, stream=True))
    streamed = [event.item for event in events if event.type == "response.output_item.done"]
    for shell, patched, search, local in (client.responses.create(**body).output, streamed):
        assert (shell.type, shell.action.commands, shell.status) == ("shell_call", ["ls"], "completed")
        assert (patched.type, patched.operation.model_dump()) == ("apply_patch_call", patch)
        assert (search.type, search.execution, search.arguments) == ("tool_search_call", "client", {"query": "q"})
        assert (local.type, local.action.type, local.action.command) == ("local_shell_call", "exec", ["ls"])


def test_anthropics_own_tools_are_shown_and_hosted_ones_are_reported(say):
    server = say(*call("bash", command="ls"))
    tools = [{"type": "bash_20250124", "name": "bash"}, {"type": "web_search_20250305", "name": "web_search"}]
    body = request_for(MESSAGES, tools=tools)
    reply = server.json(MESSAGES, body)
    assert [(block["name"], block["input"]) for block in reply["content"]] == [("bash", {"command": "ls"})]
    assert "web_search_20250305 is left out" in reply["warnings"][0]
    assert next(server.stream(MESSAGES, body))["message"]["warnings"] == reply["warnings"]
    for path in CHAT_APIS:
        assert "`tools[0]` is of type computer" in refusal(
            server, path, request_for(path, tools=[{"type": "computer"}])
        )


def test_a_long_number_in_a_call_is_not_rounded(say):
    server = say(*call("f", wei=10**25 + 1, input={}), *call("f", s='"input":{}'))
    reply = server.json(MESSAGES, request_for(MESSAGES, tools=[{"name": "f", "input_schema": {"type": "object"}}]))
    assert [block["input"] for block in reply["content"]] == [{"wei": 10**25 + 1, "input": {}}, {"s": '"input":{}'}]


def test_a_call_that_breaks_off_is_nothing_that_a_client_could_run(say):
    server = say(*call("f", s="a"), *call("f", s="/srv/app/" + "x" * 99))
    schema = strings("s")
    chat = request_for(
        CHAT, max_tokens=110, tools=[{"type": "function", "function": {"name": "f", "parameters": schema}}]
    )
    [choice] = server.json(CHAT, chat)["choices"]
    assert [json.loads(each["function"]["arguments"]) for each in choice["message"]["tool_calls"]] == [{"s": "a"}]
    assert choice["finish_reason"] == "length"
    deltas = [
        each for event in server.stream(CHAT, chat) for each in event["choices"][0]["delta"].get("tool_calls", [])
    ]
    streamed = "".join(each["function"]["arguments"] for each in deltas if each["index"] == 1)
    assert "/srv/app/" in streamed
    with pytest.raises(json.JSONDecodeError):
        json.loads(streamed)

    reply = server.json(MESSAGES, request_for(MESSAGES, max_tokens=110, tools=[{"name": "f", "input_schema": schema}]))
    assert ([block["input"] for block in reply["content"]], reply["stop_reason"]) == ([{"s": "a"}], "max_tokens")

    body = request_for(RESPONSES, max_tokens=110, tools=[{"type": "function", "name": "f", "parameters": schema}])
    events = list(server.stream(RESPONSES, body))
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    for output in (done, events[-1]["response"]["output"], server.json(RESPONSES, body)["output"]):
        assert [(json.loads(item["arguments"]), item["status"]) for item in output] == [({"s": "a"}, "completed")]
    assert events[-1]["type"] == "response.incomplete"


def test_a_keyword_that_is_not_enforced_is_reported_or_under_strict_refused(serve):
    server = serve("-n", 1)
    schema = {"type": "object", "properties": {"s": {"type": "string", "pattern": "^(a+)\\1$"}}}
    for strict in (False, True):
        format = {"type": "json_schema", "name": "n", "schema": schema, "strict": strict}
        for path, fields in [
            (CHAT, {"response_format": {"type": "json_schema", "json_schema": format}}),
            (RESPONSES, {"text": {"format": format}}),
            (RESPONSES, {"tools": [{"type": "function", "name": "f", "parameters": schema, "strict": strict}]}),
            (MESSAGES, {"tools": [{"name": "f", "input_schema": schema, "strict": strict}]}),
        ]:
            body = request_for(path) | fields
            assert "pattern" in (refusal(server, path, body) if strict else server.json(path, body)["warnings"][0])


def test_results_follow_the_order_of_their_calls(serve):
    calls = [{"type": "function_call", "call_id": id, "name": "f", "arguments": "{}"} for id in "ab"]
    results = [{"type": "function_call_output", "call_id": id, "output": id.upper()} for id in "ba"]
    expected = chatml(("user", "a"), ("assistant", called("f", {})[1] * 2), ("tool", "A"), ("tool", "B"))
    assert_prompt(serve(), RESPONSES, with_history(RESPONSES, [user("a"), *calls, *results]), expected)


def test_the_billing_line_is_dropped_in_every_api(serve):
    server = serve()
    for path in CHAT_APIS:
        for end in ("\n", "", "\n\n"):
            system = {
                "role": "system",
                "content": f"x-anthropic-billing-header: cc_version=2.1; cch=ab12;{end}Be brief",
            }
            assert_prompt(
                server, path, with_history(path, [system, user("a")]), chatml(("system", "Be brief"), ("user", "a"))
            )


def test_a_field_that_is_not_obeyed_is_refused_unless_it_is_neutral(serve):
    server = serve("-n", 1)
    fields = {
        "mirostat": (0, 2),
        "adaptive_target": (-1, 0.5),
        "min_keep": (1, 5),
        "lora": ([], [{"id": 0, "scale": 1}]),
        "samplers": (["top_k", "temperature"], ["temperature", "top_k"]),
        "min_tokens": (0, 5),
        "bad_words": ([], ["a"]),
        "guided_regex": (None, "a+"),
        "guided_choice": (None, ["a"]),
        "use_beam_search": (False, True),
        "skip_special_tokens": (True, False),
        "truncate_prompt_tokens": (None, 5),
        "modalities": (["text"], ["text", "audio"]),
    }
    for path in APIS:
        assert "warnings" not in server.json(
            path, request_for(path, **{name: pair[0] for name, pair in fields.items()})
        )
        for name, (_, value) in fields.items():
            assert f"`{name}`" in refusal(server, path, request_for(path, **{name: value}))
    for path, name, value in [(MESSAGES, "n", 2), (RESPONSES, "n", 2), (MESSAGES, "n_probs", 2), (CHAT, "echo", True)]:
        assert f"`{name}`" in refusal(server, path, request_for(path, **{name: value}))


def test_the_fields_of_llama_cpp_and_vllm_are_obeyed(say, serve):
    server = say(*thought("0123456789"), "yes")
    for name in ("reasoning_budget_tokens", "thinking_token_budget"):
        message = server.json(CHAT, request_for(CHAT, **{name: 4}))["choices"][0]["message"]
        assert message["reasoning_content"] == "0123"
    assert (
        "reasoning_content"
        not in server.json(CHAT, request_for(CHAT, include_reasoning=False))["choices"][0]["message"]
    )
    first = server.json(CHAT, request_for(CHAT, n_probs=3))["choices"][0]["logprobs"]["content"][0]
    assert len(first["top_logprobs"]) == 3
    five = server.json("/tokenize", {"prompt": "5"})["tokens"]
    assert server.text(COMPLETIONS, request_for(COMPLETIONS, stop_token_ids=five)) == "<think>01234"

    server = serve()
    history = [user("a"), assistant("b")]
    body = with_history(CHAT, history, continue_final_message=True, add_generation_prompt=False)
    assert_prompt(server, CHAT, body, chatml(("user", "a")) + "b")
    body = with_history(CHAT, history, continue_final_message=False)
    assert_prompt(server, CHAT, body, chatml(("user", "a"), ("assistant", "b")))

    def text(**fields):
        return text_of(COMPLETIONS, server.json(COMPLETIONS, {"prompt": "a", "seed": 1, "max_tokens": 24} | fields))

    # Each of these leaves only the likeliest token, or steers away from it.
    assert text(top_n_sigma=1e-6) == text(top_k=1) != text()
    assert text(typical_p=0.1) != text() != text(xtc_probability=1, xtc_threshold=0.001)
    stuck = {"temperature": 0, "logit_bias": [["7", 30]]}
    assert text(**stuck) == "7" * 24 != text(**stuck, dry_multiplier=100)
    assert text(top_k=1, samplers=["temperature"]) == text(top_k=0, top_p=1, min_p=0) != text(top_k=1)


SCHEMA = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}


@pytest.mark.parametrize("path", APIS)
def test_a_schema_is_obeyed_however_it_is_spelled_and_no_stop_cuts_it(say, path):
    server = say('{"a":2}')
    for fields in [
        {"guided_json": json.dumps(SCHEMA)},
        {"structured_outputs": {"json": SCHEMA}},
        {"json_schema": SCHEMA},
        {"response_format": {"type": "json_schema", "json_schema": SCHEMA}},
    ]:
        reply = server.json(path, request_for(path, max_tokens=60, stop=":", reasoning_effort="none", **fields))
        assert json.loads(text_of(path, reply)) == {"a": 1}
        assert "stop strings have no effect" in reply["warnings"][0]
    empty = {"type": "json_schema", "json_schema": {"name": "n"}}
    assert "has no `schema`" in refusal(server, path, request_for(path, response_format=empty))


def test_penalties_count_the_whole_reply_and_not_the_prompt(serve):
    server = serve()
    # Each letter is drawn once, from the most favoured down, and only then is one repeated.
    letters = [chr(code) for code in range(48, 48 + 70)]
    ids = [len(CONTROL_TOKENS) + ord(letter) for letter in letters]
    biases = [[token, 10000 - 100 * rank] for rank, token in enumerate(ids)]
    for path in APIS:
        body = request_for(path, "0123", 70, temperature=0, presence_penalty=9000, logit_bias=biases)
        assert text_of(path, server.json(path, body)) == "".join(letters)


def test_a_prefill_that_is_too_long_is_refused_before_its_schema_reads_it(serve):
    schema = {"type": "string", "maxLength": 1_000_000}
    body = with_history(CHAT, [user("a"), assistant('"' + "1" * 300_000)], json_schema=schema)
    assert serve().json(CHAT, body, status=400)["error"]["code"] == "context_length_exceeded"


def test_the_pieces_of_a_long_text_are_not_held_at_once(serve):
    server = serve()
    before = server.memory_mib("VmHWM")
    response = server.fetch("/tokenize", {"content": "1" * 400_000, "with_pieces": True})
    assert response.headers["Transfer-Encoding"] == "chunked"
    assert [each["piece"] for each in json.loads(response.data)["tokens"]] == ["1"] * 400_000
    assert server.memory_mib("VmHWM") - before < 20
