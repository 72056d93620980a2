"""The three chat APIs and completions, through the official clients with their checks of every reply turned on."""

import itertools
import json
import math

import numpy as np
import pytest
from serving import CHAT, CHAT_APIS, MESSAGES, RESPONSES, request_for
from speaking import CALLS, call, function, strings, thought

openai = pytest.importorskip("openai")
anthropic = pytest.importorskip("anthropic")
jsonschema = pytest.importorskip("jsonschema")

# The client would rather that nobody used completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

HI = [{"role": "user", "content": "hi"}]
STRICT = {"max_retries": 0, "_strict_response_validation": True}
SCHEMA = {
    "type": "object",
    "properties": {
        "unit": {"enum": ["c", "f"]},
        "days": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 40}, "maxItems": 3},
        "city": {"type": "string", "maxLength": 8},
    },
    "required": ["unit", "days", "city"],
    "additionalProperties": False,
}


def gpt(server, key="unused"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, **STRICT)


def claude(server, key="unused"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, **STRICT)


def ask_chat(server, stream, text, tools, choice, schema, max_tokens, extra):
    options = {"model": "x", "messages": [{"role": "user", "content": text}], "max_tokens": max_tokens}
    options |= {"tools": [function(*tool) for tool in tools.items()], "extra_body": extra}
    options["tool_choice"] = {"type": "function", "function": {"name": choice}} if choice in tools else choice
    if schema:
        options["response_format"] = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    if stream:
        with gpt(server).chat.completions.stream(**options) as events:
            result = events.until_done().current_completion_snapshot.choices[0]
    else:
        result = gpt(server).chat.completions.create(**options).choices[0]
    calls = [(each.function.name, json.loads(each.function.arguments)) for each in result.message.tool_calls or []]
    assert result.finish_reason in ("length", "tool_calls" if calls else "stop")
    reasoning = getattr(result.message, "reasoning_content", "")
    return reasoning, result.message.content or "", calls, result.finish_reason == "length"


def ask_messages(server, stream, text, tools, choice, schema, max_tokens, extra):
    options = {"model": "x", "messages": [{"role": "user", "content": text}], "max_tokens": max_tokens}
    options |= {"tools": [{"name": name, "input_schema": each} for name, each in tools.items()], "extra_body": extra}
    mode = {"type": "any" if choice == "required" else choice}
    options["tool_choice"] = {"type": "tool", "name": choice} if choice in tools else mode
    if schema:
        options["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
    if stream:
        with claude(server).messages.stream(**options) as events:
            result = events.get_final_message()
    else:
        result = claude(server).messages.create(**options)
    calls = [(block.name, block.input) for block in result.content if block.type == "tool_use"]
    cut_short = result.stop_reason in ("max_tokens", "model_context_window_exceeded")
    assert cut_short or result.stop_reason == ("tool_use" if calls else "end_turn")
    reasoning = "".join(block.thinking for block in result.content if block.type == "thinking")
    content = "".join(block.text for block in result.content if block.type == "text")
    return reasoning, content, calls, cut_short


def ask_responses(server, stream, text, tools, choice, schema, max_tokens, extra):
    options = {"model": "x", "input": text, "max_output_tokens": max_tokens, "extra_body": extra}
    options["tools"] = [{"type": "function", "name": name, "parameters": each} for name, each in tools.items()]
    options["tool_choice"] = {"type": "function", "name": choice} if choice in tools else choice
    if schema:
        options["text"] = {"format": {"type": "json_schema", "name": "s", "schema": schema}}
    if stream:
        with gpt(server).responses.stream(**options) as events:
            result = list(events)[-1].response
    else:
        result = gpt(server).responses.create(**options)
    calls = [(item.name, json.loads(item.arguments)) for item in result.output if item.type == "function_call"]
    reasoning = "".join(item.content[0].text for item in result.output if item.type == "reasoning")
    assert result.status in ("completed", "incomplete")
    return reasoning, result.output_text, calls, result.status == "incomplete"


@pytest.fixture(params=[ask_chat, ask_messages, ask_responses])
def ask(request):
    """Returns (reasoning, content, calls, whether it was cut short), which must be the same streamed and not."""

    def both_ways(server, text="hi", tools=None, choice="auto", schema=None, max_tokens=1000, **extra):
        whole, streamed = (
            request.param(server, stream, text, tools or {}, choice, schema, max_tokens, extra)
            for stream in (False, True)
        )
        assert streamed == whole
        return whole

    return both_ways


def test_reasoning_text_and_calls_come_apart(say, ask):
    server = say(*thought("hm"), 'a "b"\\\n\u2028é', *call("f", s="007"), *call("g", s="\n"))
    calls = [("f", {"s": "007"}), ("g", {"s": "\n"})]
    assert ask(server, tools={"f": strings("s"), "g": strings("s")}) == ("hm", 'a "b"\\\n\u2028é', calls, False)
    assert ask(server, max_tokens=2) == ("h", "", [], True)


def test_a_call_in_reasoning_counts_only_if_the_reply_ends_with_it(say, ask):
    tools = {"f": strings("s")}
    assert ask(say("<think>", "x", *call("f", s="a")), tools=tools) == ("x", "", [("f", {"s": "a"})], False)
    mention = say("<think>", "use ", "<tool_call>", " later", "</think>", "ok")
    assert ask(mention, tools=tools) == ("use <tool_call> later", "ok", [], False)


def test_xml_calls_keep_their_strings_exact(say, ask):
    def xml(members):
        return ["<tool_call>", f"\n<function=f>\n{members}</function>\n", "</tool_call>"]

    server = say(*xml("<parameter=s>\na</parameter>\n"), "\n", *xml("<parameter=s>\nb\n</parameter>\n"), calls="xml")
    assert ask(server, tools={"f": strings("s")})[2] == [("f", {"s": "a"}), ("f", {"s": "b"})]
    server = say(*xml("<parameter=b>\n007\n</parameter>\n<parameter=a>\n  x\n\n</parameter>\n"), calls="xml")
    [(_, arguments)] = ask(server, tools={"f": strings("a", "b")})[2]
    assert list(arguments.items()) == [("b", "007"), ("a", "  x\n")]


def test_llama3_calls(say, ask):
    server = say('{"name": "f", "parameters": {"s": "a"}}', calls="llama3")
    assert ask(server, tools={"f": strings("s")}) == ("", "", [("f", {"s": "a"})], False)


def test_harmony_channels(say, ask):
    messages = ["analysis<|message|>hm", "commentary<|message|>yes", 'commentary to=functions.f<|message|>{"s": "a"}']
    server = say("<|end|><|start|>assistant".join(f"<|channel|>{each}" for each in messages), calls="harmony")
    assert ask(server, tools={"f": strings("s")}) == ("hm", "yes", [("f", {"s": "a"})], False)


def test_a_random_model_is_held_to_a_schema(serve, ask):
    server = serve()
    for seed in range(3):
        jsonschema.validate(json.loads(ask(server, schema=SCHEMA, seed=seed, reasoning_budget=8)[1]), SCHEMA)


@pytest.mark.parametrize("calls", CALLS)
def test_a_random_model_is_held_to_the_tool_choice(serve, speaker, ask, calls):
    server = serve("--reasoning-budget", 8, model=speaker(calls))
    tools = {"f": SCHEMA, "g": {"type": "object", "properties": {}, "additionalProperties": False}}
    for seed, choice in enumerate(["required", "f", "g"]):
        _, content, made, cut = ask(server, tools=tools, choice=choice, seed=seed, parallel_tool_calls=False)
        [(name, arguments)] = made
        assert (content, cut) == ("", False)
        assert choice in ("required", name)
        jsonschema.validate(arguments, tools[name])


def test_tool_choice_none_allows_no_call(say, ask):
    assert ask(say(*call("f")), tools={"f": strings()}, choice="none")[2] == []


def test_a_schema_applies_after_reasoning_and_what_cannot_be_enforced_is_logged(say, ask):
    server = say(*thought("not JSON"), "[1]")
    schema = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    assert ask(server, schema=schema) == ("not JSON", "[1]", [], False)
    assert "uniqueItems" in server.log()


def test_a_prompt_that_is_too_long_is_refused_in_each_apis_words(serve, ask):
    server = serve("-c", 128)
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError)) as refusal:
        ask(server, "1" * 500)
    count = claude(server).messages.count_tokens(model="x", messages=[{"role": "user", "content": "1" * 500}])
    if isinstance(refusal.value, openai.BadRequestError):
        assert refusal.value.code == "context_length_exceeded"
        assert "128 tokens" in refusal.value.message
        assert f"{count.input_tokens} tokens" in refusal.value.message
        assert (refusal.value.body["n_prompt_tokens"], refusal.value.body["n_ctx"]) == (count.input_tokens, 128)
    else:
        message = f"prompt is too long: {count.input_tokens} tokens > 128 maximum"
        assert refusal.value.body["error"] == {"type": "invalid_request_error", "message": message}
    assert ask(server, max_tokens=10_000, ignore_eos=True, seed=1)[3]  # more than the room left is no fault


def test_messages_tells_a_full_context_from_the_limit_on_tokens(say):
    client = claude(say("a" * 500, context=256, parallel=1))
    reasons = [client.messages.create(model="x", messages=HI, max_tokens=most).stop_reason for most in (5, 1000)]
    assert reasons == ["max_tokens", "model_context_window_exceeded"]


def test_each_client_knows_a_wrong_key_and_lists_the_model(serve):
    server = serve("--api-key", "right", "--alias", "org/name")
    for make, module in ((gpt, openai), (claude, anthropic)):
        with pytest.raises(module.AuthenticationError):
            make(server, "wrong").models.list()
        assert [model.id for model in make(server, "right").models.list()] == ["org/name"]
        assert make(server, "right").models.retrieve("any").id == "org/name"


def test_a_failure_in_a_stream_raises_in_each_client(say):
    with pytest.raises(openai.APIError, match="the device is lost"):
        list(gpt(say("hello", fail_at=3)).chat.completions.create(model="x", messages=HI, stream=True))
    with pytest.raises(anthropic.APIError, match="the device is lost"):
        list(claude(say("hello", fail_at=3)).messages.create(model="x", messages=HI, max_tokens=9, stream=True))
    assert list(gpt(say("hello", fail_at=3)).responses.create(model="x", input="hi", stream=True))[-1].response.error


def test_the_clients_pass_over_keep_alive_events(say, ask):
    server = say(*thought("a"), "b", *call("f"), ping_ms=1, prompt_us=20_000, token_us=3000)
    assert ask(server, tools={"f": strings()}) == ("a", "b", [("f", {})], False)


def test_chat_streams_calls_as_openai_does(say):
    server = say(*call("first", s="a"), *call("second", s="b"))
    tools = [function("first", strings("s")), function("second", strings("s"))]
    body = request_for(CHAT, tools=tools, stream=True, stream_options={"include_usage": True})
    assert server.fetch(CHAT, body).data.endswith(b"\n\ndata: [DONE]\n\n")
    *chunks, usage = (chunk.to_dict() for chunk in gpt(server).chat.completions.create(**body))
    assert usage["choices"] == []
    assert [chunk["usage"] for chunk in chunks] == [None] * len(chunks)
    assert usage["usage"]["completion_tokens"] == usage["timings"]["predicted_n"] > 0
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + ["tool_calls"]
    deltas = [delta for chunk in chunks for delta in chunk["choices"][0]["delta"].get("tool_calls", [])]
    for index, (name, value) in enumerate([("first", "a"), ("second", "b")]):
        first, *rest = (delta for delta in deltas if delta["index"] == index)
        assert first.pop("id").startswith("call_")
        assert first == {"index": index, "type": "function", "function": {"name": name, "arguments": ""}}
        assert len(rest) > 1
        assert all(set(delta) == {"index", "function"} and set(delta["function"]) == {"arguments"} for delta in rest)
        assert json.loads("".join(delta["function"]["arguments"] for delta in rest)) == {"s": value}


@pytest.mark.parametrize("wanted", list(itertools.product([False, True], repeat=3)))
def test_messages_streams_blocks_in_order(say, wanted):
    parts = [(thought("hm"), "thinking"), (["yes"], "text"), (call("f", s="a"), "tool_use")]
    parts = list(itertools.compress(parts, wanted))
    server = say("", *(piece for pieces, _ in parts for piece in pieces))
    body = request_for(MESSAGES, max_tokens=64, tools=[{"name": "f", "input_schema": strings("s")}])
    events = claude(server).messages.create(**body, stream=True)

    def summary(event):
        inner = getattr(event, "content_block", None) or getattr(event, "delta", None)
        return event.type, getattr(event, "index", None), getattr(inner, "type", None)

    deltas = {"thinking": ["thinking", "signature"], "text": ["text"], "tool_use": ["input_json"]}
    expected = [("message_start", None, None)]
    for index, (_, kind) in enumerate(parts):
        expected.append(("content_block_start", index, kind))
        expected += [("content_block_delta", index, f"{delta}_delta") for delta in deltas[kind]]
        expected.append(("content_block_stop", index, None))
    expected += [("message_delta", None, None), ("message_stop", None, None)]
    assert [key for key, _ in itertools.groupby(events, summary)] == expected


def test_responses_numbers_and_places_its_events(say):
    client = gpt(say("yes", *call("f", s="a")))
    body = request_for(RESPONSES, tools=[{"type": "function", "name": "f", "parameters": strings("s")}])
    with client.responses.stream(**body) as stream:
        events, final = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert " ".join(key.removeprefix("response.") for key, _ in itertools.groupby(e.type for e in events)) == (
        "created in_progress output_item.added content_part.added output_text.delta output_text.done content_part.done "
        "output_item.done output_item.added function_call_arguments.delta function_call_arguments.done "
        "output_item.done completed"
    )
    for event in events[2:-1]:
        assert final.output[event.output_index].id == (event.item.id if "output_item" in event.type else event.item_id)
    assert (final.output[1].id[:3], final.output[1].call_id[:5]) == ("fc_", "call_")
    assert (events[0].response.usage, events[0].response.completed_at) == (None, None)
    assert final.completed_at >= final.created_at

    with client.responses.stream(**body, max_output_tokens=1) as stream:
        last = list(stream)[-1]
    assert (last.type, last.response.status, last.response.output_text) == ("response.incomplete", "incomplete", "y")
    assert (last.response.incomplete_details.reason, last.response.completed_at) == ("max_output_tokens", None)


def test_namespaced_and_free_form_tools(say):
    def space(name, *tools):
        members = [{"type": "function", "name": tool, "parameters": strings()} for tool in tools]
        return {"type": "namespace", "name": name, "description": "d", "tools": members}

    server = say(*call("f"), *call("b__g"), *call("patch", input='*** "a"\n'))
    tools = [{"type": "web_search"}, space("mcp__s", "f", "g"), space("b", "g"), {"type": "custom", "name": "patch"}]
    with gpt(server).responses.stream(model="x", input="hi", tools=tools) as stream:
        events = list(stream)
    output = events[-1].response.output
    assert [(item.namespace, item.name) for item in output] == [("mcp__s", "f"), ("b", "g"), (None, "patch")]
    assert (output[2].type, output[2].input) == ("custom_tool_call", '*** "a"\n')
    assert [event.delta for event in events if event.type == "response.custom_tool_call_input.delta"] == ['*** "a"\n']
    prompt = server.json("/apply-template", request_for(CHAT, tools=tools))["prompt"]
    assert all(f'"name": "{name}"' in prompt for name in ("f", "mcp__s__g", "b__g", "patch"))

    functions = [{"type": "function", "function": {"name": name}} for name in ("f", "b__g")]
    body = request_for(CHAT, tools=[*functions, {"type": "custom", "custom": {"name": "patch"}}])
    assert gpt(server).chat.completions.create(**body).choices[0].message.tool_calls[2].custom.input == '*** "a"\n'
    assert list(server.stream(CHAT, body))[-1]["choices"][0]["delta"]["tool_calls"][0]["custom"]["input"] == '*** "a"\n'


@pytest.mark.parametrize("path", CHAT_APIS)
def test_a_reply_sent_back_with_its_result_finds_the_conversation_cached(say, path):
    server = say(*thought("hm"), "yes", *call("f", s="a"))
    history = [{"role": "user", "content": "1" * 300}]
    if path == MESSAGES:
        body = {"model": "x", "max_tokens": 99, "tools": [{"name": "f", "input_schema": strings("s")}]}
        first = claude(server).messages.create(**body, messages=history)
        result = {"type": "tool_result", "tool_use_id": first.content[2].id, "content": "r"}
        history += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
        usage = claude(server).messages.create(**body, messages=history).usage
        cached = usage.cache_read_input_tokens
        counts = first.usage.input_tokens, cached, usage.input_tokens + cached
    elif path == RESPONSES:
        body = {"model": "x", "tools": [{"type": "function", "name": "f", "parameters": strings("s")}]}
        first = gpt(server).responses.create(**body, input=history)
        history += [*first.output, {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "r"}]
        usage = gpt(server).responses.create(**body, input=history).usage
        counts = first.usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.input_tokens
        assert gpt(server).responses.input_tokens.count(**body, input=history).input_tokens == usage.input_tokens
    else:
        body = {"model": "x", "tools": [function("f", strings("s"))]}
        first = gpt(server).chat.completions.create(**body, messages=history)
        message = first.choices[0].message
        history += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "r"}]
        usage = gpt(server).chat.completions.create(**body, messages=history).usage
        counts = first.usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.prompt_tokens

    turn = (
        '<think>hm</think>yes<tool_call>{"name": "f", "arguments": {"s": "a"}}</tool_call><|im_end|>\n'
        "<|im_start|>tool\nr<|im_end|>\n<|im_start|>assistant\n"
    )
    assert counts[1:] == (counts[0], counts[0] + len(server.json("/tokenize", {"content": turn})["tokens"]))


def test_log_probabilities_are_those_of_the_logits(serve, sluice, speaker):
    server = serve()
    client = gpt(server)
    prompt = server.json("/tokenize", {"content": server.json("/apply-template", request_for(CHAT))["prompt"]})[
        "tokens"
    ]
    letters = {str(3 + letter): 100 for letter in b"abcdefgh"}
    options = {"model": "x", "max_tokens": 6, "seed": 1, "logit_bias": letters}
    chat = options | {"messages": HI, "logprobs": True, "top_logprobs": 3}
    choice = client.chat.completions.create(**chat).choices[0]
    entries = choice.logprobs.content
    assert (choice.message.to_dict()["refusal"], choice.logprobs.to_dict()["refusal"]) == (None, None)
    assert set(choice.message.content) <= set("abcdefgh")
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == choice.message.content

    tokens = prompt + [entry.id for entry in entries]
    logits = sluice.logits(speaker(), tokens, "--decode-from", len(prompt)).astype(np.float64)
    logprobs = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    expected = [logprobs[position, token] for position, token in enumerate(tokens[1:])]
    drawn = [entry.logprob for entry in entries]
    assert drawn == pytest.approx(expected[-6:], abs=1e-5)
    assert [top.id for top in entries[0].top_logprobs] == list(np.argsort(-logprobs[len(prompt) - 1])[:3])

    chunks = [chunk.choices[0] for chunk in client.chat.completions.create(**chat, stream=True)]
    assert [entry for chunk in chunks if chunk.logprobs for entry in chunk.logprobs.content] == entries
    extra = {"seed": 1, "logit_bias": letters}
    response = client.responses.create(model="x", input="hi", max_output_tokens=6, top_logprobs=3, extra_body=extra)
    assert [entry.logprob for entry in response.output[0].content[0].logprobs] == drawn
    columns = client.completions.create(**options, prompt=prompt, logprobs=1).choices[0].logprobs
    assert (columns.token_logprobs, columns.text_offset) == (drawn, list(range(6)))
    # The drawn token is listed beside the likeliest, as OpenAI documents.
    assert [top[token] for token, top in zip(columns.tokens, columns.top_logprobs, strict=True)] == drawn
    echoed = server.json("/v1/completions", options | {"prompt": prompt, "logprobs": 1, "echo": True})["choices"][0]
    assert echoed["text"] == server.json("/detokenize", {"tokens": tokens})["content"]
    assert echoed["logprobs"]["token_logprobs"] == pytest.approx([None, *expected], abs=1e-5)
    assert math.fsum(math.exp(top.logprob) for top in entries[0].top_logprobs) < 1


def test_n_choices_are_the_replies_of_successive_seeds(serve):
    client = gpt(serve())
    options = {"model": "x", "messages": HI, "max_tokens": 12, "temperature": 1}
    alone = [client.chat.completions.create(**options, seed=7 + index) for index in range(3)]
    contents = [each.choices[0].message.content for each in alone]
    assert len(set(contents)) == 3
    together = client.chat.completions.create(**options, seed=7, n=3)
    assert [choice.message.content for choice in together.choices] == contents
    assert together.usage.prompt_tokens == alone[0].usage.prompt_tokens
    assert together.usage.completion_tokens == sum(each.usage.completion_tokens for each in alone)
    with client.chat.completions.stream(**options, seed=7, n=3) as stream:
        assert [
            choice.message.content for choice in stream.until_done().current_completion_snapshot.choices
        ] == contents

    options = {"model": "x", "max_tokens": 5, "temperature": 0}
    texts = [client.completions.create(**options, prompt=prompt).choices[0].text for prompt in "aabb"]
    assert [choice.text for choice in client.completions.create(**options, prompt=["a", "b"], n=2).choices] == texts


def test_the_real_model_answers_on_each_api(serve, real_model, ask):
    server = serve("-c", 1024, model=real_model)
    assert "Paris" in ask(server, "What is the capital of France?", max_tokens=12, temperature=0)[1]


@pytest.mark.parametrize("stream", [False, True])
def test_anthropics_tool_runner(say, stream):
    heard = []

    @anthropic.beta_tool
    def note(text: str) -> str:
        """Notes a text."""
        heard.append(text)
        return "noted"

    server = say(*call("note", text="a"))
    client = anthropic.Anthropic(base_url=server.url, api_key="none", **STRICT)
    options = {"model": "x", "max_tokens": 99, "max_iterations": 3, "stream": stream}
    client.beta.messages.tool_runner(tools=[note], messages=HI, **options).until_done()
    assert heard[:2] == ["a", "a"]
