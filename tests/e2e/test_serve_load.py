"""Scheduling as clients see it: batches, pauses, the queue, disconnects, shutdown, and a soak.

SLUICE_SOAK_SECONDS  how long the soak runs (default 15)
"""

import itertools
import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from driver import ROOT
from serving import (
    APIS,
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    free_port,
    read_events,
    request_for,
    text_in,
    text_of,
    wait_until,
)
from speaking import call, function, strings

ENDLESS = request_for(COMPLETIONS, ignore_eos=True)


def ids(count, seed):
    return random.Random(seed).choices(range(3, 259), k=count)


def together(action, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(action, items))


@pytest.mark.parametrize("cache", ["--kv-unified", "--no-kv-unified"])
def test_a_full_pool_pauses_or_queues_requests_and_they_keep_their_bits(serve, cache):
    unified = cache == "--kv-unified"
    server = serve("-c", 1024 if unified else 2400, "-np", 4, "-ub", 64, cache)
    prompts = [ids(70 + 13 * seed, seed) for seed in range(8)]
    settings = {"max_tokens": 400, "ignore_eos": True, "seed": 1, "temperature": 1, "logprobs": 2}

    def complete(prompt):
        choices = server.json(COMPLETIONS, settings | {"prompt": prompt})["choices"]
        return [(choice["text"], choice["logprobs"], choice["finish_reason"]) for choice in choices]

    alone = [complete(prompt)[0] for prompt in prompts]
    assert all(len(logprobs["tokens"]) == 400 for _, logprobs, _ in alone)
    assert server.wait_idle()["sluice_pauses_total"] == 0
    assert complete(prompts) == alone  # one request, so that all are sure to run at once
    assert (server.wait_idle()["sluice_pauses_total"] > 0) == unified
    assert [choices[0] for choices in together(complete, prompts)] == alone


def test_a_long_prompt_stalls_a_stream_by_one_chunk_at_most(say):
    server = say(context=32768, parallel=2, chunk=128, prompt_us=2000, token_us=1000)
    stream = server.stream(COMPLETIONS, ENDLESS)
    next(stream)
    long = server.send(COMPLETIONS, {"prompt": ids(16000, 0), "max_tokens": 1})
    samples = []
    while not samples or samples[-1]["sluice_requests_total/completed"] == 0:
        samples.append(server.metrics())
    stream.close()
    assert long.getresponse().status == 200
    assert samples[-1]["sluice_steps_total/prompt"] >= 16000 / 128
    for before, after in itertools.pairwise(samples):
        chunks = after["sluice_steps_total/prompt"] - before["sluice_steps_total/prompt"]
        assert after["sluice_generated_tokens_total"] - before["sluice_generated_tokens_total"] >= chunks - 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_ends_a_prompt_and_the_retry_reuses_it(say, stream):
    server = say(context=32768, parallel=1, chunk=128, prompt_us=200_000)
    body = {"prompt": ids(16000, 0), "max_tokens": 1}
    connection = server.send(COMPLETIONS, body | {"stream": stream})
    wait_until(lambda: server.metrics()["sluice_steps_total/prompt"] >= 3)
    connection.close()
    metrics = server.wait_idle()
    assert (metrics["sluice_requests_total/cancelled"], metrics["sluice_generated_tokens_total"]) == (1, 0)
    server.hurry()
    usage = server.json(COMPLETIONS, body)["usage"]
    assert 128 * metrics["sluice_steps_total/prompt"] <= usage["prompt_tokens_details"]["cached_tokens"] < 15000


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_whose_client_leaves_the_queue_never_runs(say, stream):
    server = say(parallel=1, token_us=20_000)
    body = ENDLESS | {"max_tokens": 2000, "seed": 1}
    first = server.stream(COMPLETIONS, body)
    text = text_in(COMPLETIONS, next(first))
    second = server.send(CHAT, request_for(CHAT, stream=stream))
    server.wait_for(requests_waiting=1)
    second.close()
    server.wait_for(requests_waiting=0)
    server.hurry()
    text += "".join(text_in(COMPLETIONS, event) for event in first)
    metrics = server.wait_idle()
    assert (metrics["sluice_requests_total/cancelled"], metrics["sluice_steps_total/prompt"]) == (1, 1)
    assert text == text_of(COMPLETIONS, say().json(COMPLETIONS, body))


@pytest.mark.parametrize("path", APIS)
def test_the_queue_is_bounded(say, path):
    server = say(parallel=1, queue=1, token_us=10_000)
    held = [server.send(COMPLETIONS, ENDLESS) for _ in range(2)]
    metrics = server.wait_for(requests_running=1, requests_waiting=1)
    assert (metrics["vllm:num_requests_running"], metrics["vllm:num_requests_waiting"]) == (1, 1)
    assert 0 < metrics["vllm:kv_cache_usage_perc"] < 1
    response = server.fetch(path, request_for(path, stream=True))
    assert (response.status, response.headers["Retry-After"]) == (429, "1")
    assert json.loads(response.data)["error"]["type"] == "rate_limit_error"
    for connection in held:
        connection.close()
    server.wait_idle()
    server.json(path, request_for(path, max_tokens=1))


def is_keep_alive(event):
    if "choices" in event:
        return event["choices"][0]["finish_reason"] is None and event["choices"][0]["delta"] == {}
    return event["type"] in ("ping", "response.in_progress")


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
def test_typed_events_keep_a_stream_alive_in_the_queue_and_in_the_prompt(say, path):
    server = say("ok", parallel=1, ping_ms=20, prompt_us=400_000, token_us=10_000)
    first = server.send(COMPLETIONS, ENDLESS)
    server.wait_for(requests_running=1)
    stream = server.stream(path, request_for(path))
    assert len(list(itertools.islice(filter(is_keep_alive, stream), 3))) == 3
    assert server.metrics()["sluice_requests_waiting"] == 1
    first.close()
    server.wait_for(requests_waiting=0)
    assert any(map(is_keep_alive, itertools.takewhile(lambda event: not text_in(path, event), stream)))
    stream.close()


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
def test_typed_events_keep_a_stream_alive_while_a_call_is_held_back(say, path):
    name = "f" * 3000
    server = say("ok", *call(name), ping_ms=20, token_us=5000)
    tool = {"name": name, "input_schema": strings()} if path == MESSAGES else function(name, strings())
    stream = server.stream(path, request_for(path, tools=[tool]))
    next(event for event in stream if text_in(path, event))
    assert is_keep_alive(next(stream))
    server.hurry()
    assert name in json.dumps(list(stream))


def test_health_is_503_until_the_model_is_loaded(say):
    server = say(port=free_port(), load_ms=600_000)

    def status():
        try:
            return server.fetch("/health").status
        except ConnectionRefusedError:
            return None

    assert wait_until(status) == 503
    assert "loading" in server.json(CHAT, request_for(CHAT), status=503)["error"]["message"]
    server.hurry()
    wait_until(lambda: status() == 200)


def test_sigterm_finishes_what_was_accepted_and_refuses_the_rest(say):
    server = say(parallel=1, token_us=200_000)
    body = ENDLESS | {"max_tokens": 400}
    accepted = [server.send(COMPLETIONS, body) for _ in range(2)]
    server.wait_for(requests_running=1, requests_waiting=1)
    with server.connect():  # an idle connection holds nothing up
        server.process.terminate()
        wait_until(lambda: server.fetch("/health").status == 503)
        assert "shutting down" in server.json(COMPLETIONS, body, status=503)["error"]["message"]
        server.hurry()
        assert [json.load(each.getresponse())["usage"]["completion_tokens"] for each in accepted] == [400, 400]
        assert server.process.wait(60) == 0


def test_a_second_signal_stops_at_once(say):
    server = say(token_us=100_000)
    connection = server.send(COMPLETIONS, ENDLESS)
    server.wait_for(requests_running=1)
    server.process.send_signal(signal.SIGINT)
    wait_until(lambda: "finishing" in server.log())
    server.process.send_signal(signal.SIGINT)
    assert server.process.wait(60) == 130
    connection.close()


@pytest.mark.parametrize("path", APIS)
def test_a_lost_device_fails_its_requests_and_the_health_check(say, path):
    server = say("a long reply", fail_at=4)
    last = list(server.stream(path, request_for(path)))[-1]
    assert "the device is lost" in last.get("response", last)["error"]["message"]
    assert "the device is lost" in server.json("/health", status=503)["error"]["message"]
    server.json(path, request_for(path), status=503)


def test_the_benchmark_runs(binary, device, tiny):
    flags = ["--binary", binary, "-m", tiny, "--device", device, "-np", "2", "-d", "70", "-r", "2", "--compare"]
    result = json.loads(subprocess.check_output([sys.executable, ROOT / "bench/serve.py", *flags, "--threads", "1"]))
    assert result["test"] == "tg128@70x2"
    assert min(*result["samples_ts"], result["bench_ts"]) > 0


def soak_requests(rng):
    """On every API, with shared prefixes, log-probabilities, stop strings and constraints."""
    words = ["the", "rain", "in", "spain", "stays", "on", "plain", "é", "\n"]
    prefixes = [" ".join(rng.choices(words, k=count)) for count in (0, 30, 90)]
    for seed in range(48):
        path = APIS[seed % len(APIS)]
        text = rng.choice(prefixes) + " ".join(rng.choices(words, k=rng.randint(1, 30)))
        extras = [{}, {"stop": ["e"]}, {"ignore_eos": True, "repeat_penalty": 1.2}]
        if path == CHAT:
            extras += [{"response_format": {"type": "json_object"}}] * 2
        logprobs = {CHAT: {"logprobs": True}, COMPLETIONS: {"logprobs": 1}}.get(path, {})
        yield path, request_for(path, text, rng.randint(1, 96), seed=seed, **logprobs, **rng.choice(extras))


def logprobs_in(reply):
    """Of a whole reply, or of an event."""
    logprobs = (reply.get("choices") or [{}])[0].get("logprobs") or {}
    return logprobs.get("token_logprobs") or [entry["logprob"] for entry in logprobs.get("content", [])]


def outcome(server, path, body, stream):
    if not stream:
        reply = server.json(path, body)
        return text_of(path, reply), logprobs_in(reply)
    events = list(server.stream(path, body))
    return "".join(text_in(path, event) for event in events), [each for event in events for each in logprobs_in(event)]


def hang_up(server, rng, path, body):
    connection = server.send(path, body | {"stream": (stream := rng.random() < 0.5)})
    if stream:
        with connection.getresponse() as response:
            assert response.status == 200
            list(itertools.islice(read_events(response), rng.randrange(8)))
    else:
        time.sleep(rng.random() / 10)
    connection.close()


def misbehave(server, rng, path, body):
    data = json.dumps(body).encode()
    kind = rng.randrange(4)
    if kind == 0:
        with server.connect() as connection:
            whole = f"POST {path} HTTP/1.1\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data
            connection.sendall(rng.choice([whole[: rng.randrange(len(whole))], rng.randbytes(100)]))
    elif kind == 1:
        server.json(path, data[: rng.randrange(len(data))], status=400)
    elif kind == 2:
        server.json(path, request_for(path, "\0" * 5000), status=400)
    else:
        wrong = {rng.choice(list(body)): rng.choice([[], {}, [[{}]], -7, 0.5, "", True])}
        assert server.fetch(path, body | wrong).status in (200, 400)


def test_soak(serve):
    server = serve("-c", 1536, "-np", 16, "-ub", 64)
    requests = list(soak_requests(random.Random(0)))
    alone = [outcome(server, path, body | {"cache_prompt": False}, stream=False) for path, body in requests]

    def client(seed, deadline):
        rng, counts = random.Random(seed), Counter()
        while time.monotonic() < deadline:
            index = rng.randrange(len(requests))
            action = rng.choice([outcome, outcome, hang_up, misbehave])
            if action is outcome:
                assert outcome(server, *requests[index], stream=rng.random() < 0.5) == alone[index]
            else:
                action(server, rng, *requests[index])
            counts[action.__name__] += 1
        return counts

    counts, memory = Counter(), []
    for part in range(3):
        deadline = time.monotonic() + float(os.environ.get("SLUICE_SOAK_SECONDS", "15")) / 3
        counts += sum(together(lambda seed: client(seed, deadline), range(32 * part, 32 * (part + 1))), Counter())  # noqa: B023
        metrics = server.wait_idle()
        memory.append(server.memory_mib())

    print(f"{dict(counts)}, {metrics['sluice_pauses_total']:.0f} pauses, resident MiB {memory}")
    assert len(counts) == 3
    assert (metrics["sluice_http_responses_total/5xx"], metrics["sluice_requests_total/failed"]) == (0, 0)
    assert metrics["sluice_requests_total/cancelled"] > 0
    assert memory[2] - memory[0] < 8 + memory[0] / 10
    server.wait_for(http_connections=1)
