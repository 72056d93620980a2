"""Conversations resume where they part from earlier ones, in every kind of cache, with the bits of a cold run."""

import functools
import json
import random

import pytest
from serving import CHAT, MESSAGES, request_for, text_of
from tiny_families import family_model

KINDS = {"dense": "llama", "sliding": "gemma3", "latent": "deepseek2", "recurrent": "qwen35"}
# As Qwen3.5's: it opens the reply's reasoning, and shows none of an earlier turn's.
THINKING = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content | trim + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n<think>\\n' }}{% endif %}"
)


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @functools.cache
    def make(kind, **options):
        model = family_model(KINDS[kind], added_tokens=("<think>", "</think>"), **options)
        return model.write(tmp_path_factory.mktemp(kind) / "model.gguf")

    return make


def digits(count, seed):
    """Each is a token. The first tells texts apart."""
    return chr(ord("A") + seed % 26) + "".join(random.Random(seed).choices("0123456789", k=count - 1))


def message(role, content):
    return {"role": role, "content": content}


def body_for(messages, **fields):
    settings = {"max_tokens": 12, "ignore_eos": True, "seed": 1, "temperature": 1, "logprobs": True, "top_logprobs": 3}
    return {"messages": messages} | settings | fields


def ask(server, messages, **fields):
    return server.json(CHAT, body_for(messages, **fields))


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def tokens_in(server, messages):
    """ChatML's text of whole messages, counted apart from the chat codec."""
    text = "".join(f"<|im_start|>{each['role']}\n{each['content']}<|im_end|>\n" for each in messages)
    return len(server.json("/tokenize", {"content": text})["tokens"])


def usable(kind, position):
    return position // 64 * 64 if kind == "recurrent" else position


@pytest.mark.parametrize("turn_by_turn", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_editing_turn_four_of_six_resumes_there(serve, model_of, kind, turn_by_turn):
    server = serve("-np", 1, "-ub", 128, model=model_of(kind))
    history = []
    for turn in range(6):
        history.append(message("user", digits(150 + 20 * turn, turn)))
        said = text_of(CHAT, ask(server, history)) if turn_by_turn or turn == 5 else ""
        history.append(message("assistant", said + digits(70, 10 + turn)))
    ask(server, [message("user", digits(700, 20))])  # a side request

    edited = [*history[:6], message("user", digits(100, 21))]
    warm = ask(server, edited)
    turn_four = tokens_in(server, history[:6])
    assert usable(kind, turn_four) <= cached(warm) < turn_four + 10
    cold = ask(serve(model=model_of(kind)), edited)
    assert cached(cold) == 0
    assert warm["choices"] == cold["choices"]


@pytest.mark.parametrize("kind", ["sliding", "recurrent"])
def test_a_template_that_drops_reasoning_keeps_the_turn_before_it(serve, model_of, kind):
    server = serve("-np", 1, model=model_of(kind, template=THINKING))
    # At some of these lengths a page's edge falls between the user's turn and the end of the prompt.
    for length in (1000, *range(106, 114)):
        history = [message("user", digits(length, length))]
        first_turn = tokens_in(server, history)
        ask(server, history, max_tokens=300)
        history += [message("assistant", "123"), message("user", "456")]
        warm = ask(server, history)
        assert cached(warm) >= usable(kind, first_turn)
        assert warm["choices"] == ask(server, history, cache_prompt=False)["choices"]


def test_a_recurrent_model_keeps_the_system_prompt_behind_a_billing_line(serve, model_of):
    server = serve("-np", 1, model=model_of("recurrent"))
    system = digits(950, 0)

    def read_from_cache(version, hash, question):
        blocks = [f"x-anthropic-billing-header: cc_version={version}; cch={hash};", system]
        body = request_for(MESSAGES, question, 1, system=[{"type": "text", "text": text} for text in blocks])
        return server.json(MESSAGES, body)["usage"]["cache_read_input_tokens"]

    assert read_from_cache("1.A", "aaaaa", digits(600, 1)) == 0
    assert read_from_cache("1.B", "bbbbb", digits(600, 2)) >= len(system)


@pytest.mark.parametrize("kind", ["sliding", "recurrent"])
def test_aborted_requests_leave_nothing_in_later_ones(serve, model_of, kind):
    server = serve("-np", 2, "-ub", 48, "--draft-min", 3, model=model_of(kind))
    fresh = serve("--draft", "none", "--cache-ram", 0, model=model_of(kind))
    system = message("system", digits(300, 0))
    for number, events in enumerate((1, 2, 40)):  # in the prompt, at its end, and well into the reply
        history = [system, message("user", digits(500, 1 + number))]
        stream = server.stream(CHAT, body_for(history, max_tokens=2000, top_k=2))
        for _ in range(events):
            next(stream)
        stream.close()
        server.wait_idle()
        for later in (history, [system, message("user", "hi")], [message("user", "hi")]):
            assert ask(server, later)["choices"] == ask(fresh, later, cache_prompt=False)["choices"]
    assert server.metrics()["sluice_requests_total/cancelled"] > 0


def test_resume_points_stay_within_cache_ram(serve, make_gguf):
    # Every layer slides, so resume points are all that can grow. A page takes 256 KiB, and the chats fill over 250.
    server = serve("-np", 1, "-ub", 128, "--cache-ram", 16, model=make_gguf(window=80, heads=8, kv_heads=8))
    ask(server, [message("user", digits(2000, 25))], cache_prompt=False)
    before = server.memory_mib()
    chats = [[] for _ in range(10)]
    for turn in range(300):
        history = chats[turn % 10]
        earlier_turns = tokens_in(server, history[:-1])
        history.append(message("user", digits(30, turn)))
        assert cached(ask(server, history, max_tokens=1)) >= earlier_turns
        history.append(message("assistant", digits(12, turn)))
    assert 15 << 20 < server.metrics()["sluice_cache_ram_bytes"] <= 16 << 20
    assert server.memory_mib() - before < 16 + 8


def test_a_budget_too_small_for_one_point_is_reported(serve, make_gguf):
    server = serve("--cache-ram", 1, model=make_gguf(window=1024, heads=8, kv_heads=8))
    assert "one takes at least 5 MiB, and --cache-ram leaves 1" in server.log()


def test_a_sliding_layer_takes_no_more_memory_in_a_longer_context(sluice, device, model_of):
    def cache_bytes(context):
        flags = ["--device", device, "-c", context, "-ub", 128, "--json"]
        return json.loads(sluice("inspect", "-m", model_of("sliding"), *flags).stdout)["memory"]["cache"]

    row = 2 * 2 * 64 * 2  # keys and values of two heads in F16, in the global layer and in the sliding one
    for context in (2048, 65536):
        sliding_rows = cache_bytes(context) / row - context
        assert 80 + 128 <= sliding_rows <= 80 + 128 + 4 * 64
