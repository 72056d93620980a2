"""Several models behind one port, and models that sleep.

SLUICE_SOAK_SECONDS  how long the soak runs (default 6)
"""

import contextlib
import http.client
import json
import os
import random
import re
import shutil
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from encoders import TinyBert, vectors_of
from mock_hub import MockHub
from serving import APIS, CHAT, COMPLETIONS, MESSAGES, free_port, prompt_counts, request_for, text_of, wait_until
from tiny import tiny_model

ENDLESS = {"prompt": "a", "ignore_eos": True, "n": 128}  # a tiny model fills one context within a second


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Three models of one size, a file that is none, and what lies beside models."""
    folder = tmp_path_factory.mktemp("router")
    (folder / "c").mkdir()
    for seed, name in enumerate(["a.gguf", "b.gguf", "c/any-name.gguf"]):
        tiny_model(seed=seed).write(folder / name)
    for name in ("broken.gguf", "c/mmproj-F16.gguf", "mtp-a.gguf", "notes.txt"):
        (folder / name).write_text("not a model")
    return folder


@pytest.fixture
def route(start, binary, device, folder, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))

    def route_these(*flags, port=None):
        common = ["--models-dir", folder, "--device", device, "-t", 1, "--port", port or 0]
        return start(binary, "serve", *common, *flags)

    return route_these


def states(server):
    return {model["id"]: model["status"]["value"] for model in server.json("/v1/models")["data"]}


def loaded(server):
    return "".join(name for name, state in states(server).items() if state == "loaded")


def ask(server, model, **options):
    return server.json(COMPLETIONS, {"model": model, "prompt": "a", "max_tokens": 8, "seed": 1}, **options)


def workers(server):
    """The process id of each, by its model's name."""
    children = []
    for task in Path(f"/proc/{server.process.pid}/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # a connection's thread has ended
            children += (task / "children").read_text().split()
    return {Path(f"/proc/{child}/cmdline").read_text().split("=")[-1].rstrip("\0"): int(child) for child in children}


def has_ended(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().split()[2] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def room_for(models, sluice, folder, device, *flags):
    """The flags, and a --vram that holds this many models."""
    memory = json.loads(sluice("inspect", "-m", folder / "a.gguf", "--device", device, "--json", *flags).stdout)[
        "memory"
    ]
    return *flags, "--vram", round(models * (memory["total"] + memory["driver"]) / 2**20)


def test_a_request_loads_its_model_and_gets_what_that_model_alone_gives(route, serve, folder):
    server = route("--api-key", "one,two")
    key = {"x-api-key": "one"}
    models = server.json("/v1/models", headers=key)["data"]
    assert [(model["id"], model["status"]["value"]) for model in models] == [
        (name, "unloaded") for name in ("a", "b", "broken", "c")
    ]
    ask(server, "b", status=401)
    assert not workers(server)

    alone = serve(model=folder / "b.gguf")
    for path in APIS:
        body = request_for(path, "hello " * 20, max_tokens=8, seed=1, model="b")
        reply = server.json(path, body, key)
        assert (reply["model"], text_of(path, reply)) == ("b", text_of(path, alone.json(path, body)))
    assert [prompt_counts(server, path, body, {"x-api-key": name})[1] > 0 for name in ("one", "two")] == [True, False]
    assert text_of(COMPLETIONS, ask(server, "a", headers=key)) != text_of(COMPLETIONS, ask(server, "b", headers=key))

    error = server.json(MESSAGES, request_for(MESSAGES, model="b", temperature="hot"), key, status=400)
    assert (error["type"], error["error"]["message"]) == ("error", "`temperature` must be a number")
    error = ask(server, "gpt-5", headers=key, status=404)["error"]
    assert (error["code"], error["message"]) == (
        "model_not_found",
        "there is no model 'gpt-5'; there are: a, b, broken, c",
    )
    assert server.json("/props", headers=key)["role"] == "router"
    assert server.json("/props?model=%62", headers=key)["model_alias"] == "b"
    assert server.json("/v1/models/b", headers=key)["max_model_len"] == 4096


def test_the_oldest_model_gives_way_but_not_to_one_that_cannot_load(route):
    server = route("--models-max", 2)
    # A use counts from its end, just after the reply. On one connection, that is before the next begins.
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)) as connection:
        for name in "aba":
            connection.request("POST", COMPLETIONS, json.dumps({"model": name, "prompt": "a", "max_tokens": 8}))
            assert json.load(connection.getresponse())["model"] == name
    assert "broken.gguf" in ask(server, "broken", status=500)["error"]["message"]
    assert loaded(server) == "ab"
    assert server.json("/v1/models/broken")["status"]["failed"]
    assert server.json("/models/load", {"model": "c"}) == {"success": True}
    assert loaded(server) == "ac"
    assert server.json("/models/unload", {"model": "a"}) == {"success": True}
    assert (loaded(server), list(workers(server))) == ("c", ["c"])
    server.json("/models/unload", {"model": "a"}, status=400)
    server.json("/tokenize?autoload=false", {"model": "a"}, status=400)


def test_models_share_the_memory(route, sluice, folder, device, tmp_path):
    (tmp_path / "presets.ini").write_text(f"[huge]\nmodel = {folder / 'a.gguf'}\nc = 4000000\n[*]\nc = 4096\n")
    *_, flag, room = room_for(2.5, sluice, folder, device, "-c", 4096, "-np", 4)
    server = route(flag, room, "--models-preset", tmp_path / "presets.ini")
    for name in "abc":
        ask(server, name)
    assert loaded(server) == "bc"
    assert "does not fit" in ask(server, "huge", status=500)["error"]["message"]
    assert loaded(server) == "bc"


def test_an_embedding_model_stays_beside_a_chat_model_that_takes_what_is_free(route, sluice, folder, device, tmp_path):
    if device != "cpu":
        pytest.skip("a GPU driver's share of each process is more than all that such small models leave free")
    TinyBert().gguf().write(tmp_path / "bert.gguf")
    tiny_model(context=1 << 20).write(tmp_path / "long.gguf")
    (tmp_path / "presets.ini").write_text(
        "".join(f"[{name}]\nmodel = {tmp_path / name}.gguf\n" for name in ("bert", "long"))
    )
    *_, flag, room = room_for(1, sluice, folder, device, "-c", 131072, "-np", 4)
    server = route(flag, room, "--models-preset", tmp_path / "presets.ini")
    ask(server, "long")
    first = workers(server)["long"]
    for _ in range(2):
        assert len(vectors_of(server, ["a", "b"], model="bert")) == 2
        ask(server, "long")
    assert (loaded(server), workers(server)["long"]) == ("bertlong", first)


def test_a_busy_model_is_not_unloaded_and_does_not_keep_others_waiting_for_ever(route):
    server = route("--models-max", 1)
    stream = server.stream(COMPLETIONS, ENDLESS | {"model": "a"})
    next(stream)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(ask, server, "b")
        wait_until(lambda: states(server)["b"] == "loading")
        for _ in range(20):
            next(stream)
        assert loaded(server) == "a"
        stream.close()
        assert waiting.result()["model"] == "b"
    assert loaded(server) == "b"


def test_a_worker_that_is_told_to_stop_twice_still_ends_in_order(route):
    """By systemd, which signals every process of a service, and by the router."""
    server = route()
    with contextlib.closing(server.send(COMPLETIONS, ENDLESS | {"model": "a", "stream": True})) as connection:
        response = connection.getresponse()
        worker = workers(server)["a"]
        os.kill(worker, signal.SIGTERM)
        wait_until(lambda: "finishing" in server.log())
        os.kill(worker, signal.SIGTERM)
        response.close()
    assert wait_until(lambda: re.search(r"ended with status (\d+)", server.log()))[1] == "0"


def test_a_long_answer_passes_through_whole(route, serve, folder):
    body = {"model": "a", "content": "12345 " * 20_000, "with_pieces": True}
    assert route().json("/tokenize", body) == serve(model=folder / "a.gguf").json("/tokenize", body)


def test_a_model_loads_when_the_log_has_gone(route, tmp_path):
    (tmp_path / "logs").mkdir()
    server = route("--log-file", tmp_path / "logs/log")
    (tmp_path / "logs").rename(tmp_path / "old")
    assert ask(server, "a")["model"] == "a"


def test_a_model_loads_when_the_logs_reader_has_gone(route, tmp_path):
    os.mkfifo(tmp_path / "log")
    reader = os.open(tmp_path / "log", os.O_RDONLY | os.O_NONBLOCK)
    server = route("--log-file", tmp_path / "log")
    os.close(reader)
    assert ask(server, "a")["model"] == "a"


def test_a_changed_preset_is_obeyed_or_refused(route, tmp_path):
    presets = tmp_path / "presets.ini"
    presets.write_text("[a]\nctx-sise = 1\n[b]\nmodels-max = 1")
    server = route("--models-preset", presets)
    assert "the preset of b has options of the whole server" in server.log()
    ask(server, "a", status=500)
    presets.write_text(f"[a]\nlog-file = {tmp_path / 'log'}")
    assert server.json("/v1/models/a")["status"] == {"value": "unloaded"}
    ask(server, "a")
    assert "[a] loaded" in (tmp_path / "log").read_text()
    presets.write_text("[*]\napi-key = secret")
    assert "sets an API key" in ask(server, "a", status=500)["error"]["message"]


@pytest.mark.parametrize(("put", "key"), [(shutil.copyfile, "model"), (os.replace, "LLAMA_ARG_MODEL")])
def test_a_new_file_is_loaded_by_the_next_request(route, folder, tmp_path, put, key):
    shutil.copy2(folder / "a.gguf", tmp_path / "a.gguf")
    os.utime(tmp_path / "a.gguf", (1e9, 1e9))
    (tmp_path / "presets.ini").write_text(f"[preset]\n{key} = {tmp_path / 'a.gguf'}")
    server = route("--models-dir", tmp_path, "--models-preset", tmp_path / "presets.ini")
    manual = route("--models-dir", tmp_path, "--no-models-autoload")
    manual.json("/models/load", {"model": "a"})
    old = text_of(COMPLETIONS, ask(server, "a"))
    assert text_of(COMPLETIONS, ask(server, "preset")) == old
    shutil.copyfile(folder / "b.gguf", tmp_path / "b.gguf")
    new = text_of(COMPLETIONS, ask(server, "b"))
    put(tmp_path / "b.gguf", tmp_path / "a.gguf")
    assert text_of(COMPLETIONS, ask(server, "a")) == new != old
    assert text_of(COMPLETIONS, ask(server, "preset")) == new
    if put is os.replace:
        assert text_of(COMPLETIONS, ask(manual, "a")) == old


def test_presets_from_a_pipe_are_refused(sluice):
    assert "must be a file" in sluice.fails("serve", "--port", 0, "--models-preset", "/dev/stdin", stdin="[x]\n")


def test_a_crash_fails_only_that_models_requests(route):
    server = route()
    expected = text_of(COMPLETIONS, ask(server, "a"))
    ask(server, "b")
    stream = server.stream(COMPLETIONS, ENDLESS | {"model": "a"})
    next(stream)
    before = workers(server)
    os.kill(before["a"], signal.SIGKILL)
    assert "has ended" in list(stream)[-1]["error"]["message"]
    wait_until(lambda: loaded(server) == "b")
    assert server.json("/v1/models/a")["status"]["exit_code"] == 137
    assert text_of(COMPLETIONS, ask(server, "a")) == expected
    after = workers(server)
    assert after["b"] == before["b"]

    server.process.kill()
    server.process.wait()
    wait_until(lambda: all(map(has_ended, after.values())))


def test_presets_lie_under_the_command_line_and_can_be_reloaded(route, sluice, folder, tmp_path):
    file = tmp_path / "presets.ini"
    lines = [
        "\ufeffversion = 1",
        "[*]",
        "c = 512 ; for all",
        "temp = 0.25",
        "[ a ]",
        "LLAMA_ARG_CTX_SIZE=768",
        "top-k = 7",
    ]
    lines += ["alias = first,one", "load-on-startup = true", "# another", "[mine]", f"model = {folder / 'b.gguf'}"]
    file.write_bytes("\r\n".join([*lines, "[typo]", "ctx-sise = 1"]).encode())
    server = route("--models-preset", file, "--top-k", 3)
    wait_until(lambda: loaded(server) == "a")

    def settings(name):
        own = server.json(f"/props?model={name}")["default_generation_settings"]
        return own["n_ctx"], own["params"]["temperature"], own["params"]["top_k"]

    assert (settings("one"), settings("mine")) == ((768, 0.25, 3), (512, 0.25, 3))
    assert "ctx-sise" in ask(server, "typo", status=500)["error"]["message"]
    file.write_text("\n".join([*lines, "-c = 256"]))
    server.json("/models?reload=1")
    assert settings("mine")[0] == 256 and "typo" not in states(server)

    for text, complaint in [
        ("[a]\nc 512", "line 2"),
        ("c = 512", "in no section"),
        ("[a]\napi-key = k", "API key"),
        ("[a]\nalias = b", "already names b"),
        ("[a]\nalias = x\n[b]\nalias = x", "already names a"),
    ]:
        file.write_text(text)
        assert complaint in sluice.fails("serve", "--port", 0, "--models-dir", folder, "--models-preset", file)


def test_a_folder_shows_every_model_and_nothing_else(start, binary, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    clashing = ["one/Q8_0.gguf", "two/Q8_0.gguf"]
    beside = ["imatrix.gguf", "big-eagle3-Q8_0.gguf", "three/m-DFlash-Q8_0.gguf"]
    odd = ["small-MTP-Q8_0.gguf", "m_Q4_K_M-imatrix.gguf"]
    for name in [*clashing, *beside, "one/Q4_0.gguf", "two/F16.gguf", "three/m.gguf", *odd]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    server = start(binary, "serve", "--models-dir", f"{tmp_path}/", "--port", 0)
    assert states(server).keys() == {*clashing, "Q4_0", "F16", "three", *(Path(name).stem for name in odd)}


def test_the_hubs_cache_is_served_and_a_request_downloads_nothing(route, sluice, folder, tmp_path, monkeypatch):
    hub = MockHub()
    try:
        hub.files = {"model-UD-Q8_0.gguf": (folder / "a.gguf").read_bytes()}
        monkeypatch.setenv("HF_ENDPOINT", hub.urls[0])
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        (tmp_path / "presets.ini").write_text(f"[remote]\nhf-repo = {hub.repository}\n")
        server = route("--models-preset", tmp_path / "presets.ini")
        ask(server, hub.repository, status=404)
        ask(server, "remote", status=500)
        assert not hub.tokens_seen["hub"]
        sluice("pull", hub.repository)
    finally:
        hub.close()
    assert ask(server, hub.repository.upper())["model"] == f"{hub.repository}:Q8_0"
    assert text_of(COMPLETIONS, ask(server, "remote")) == text_of(COMPLETIONS, ask(server, "a"))
    (tmp_path / "presets.ini").write_text(f"[{hub.repository}:ud-q8_0]\nalias = own\n")
    for name in ("own", f"{hub.repository}:UD-Q8_0"):
        assert ask(server, name)["model"] == f"{hub.repository}:Q8_0"
    for other in ("Q4_0", "model", ""):
        ask(server, f"{hub.repository}:{other}", status=404)


@pytest.mark.parametrize("many", [False, True])
def test_an_idle_model_sleeps_and_wakes_with_the_same_bits(route, serve, folder, many):
    flags = ("--sleep-idle-seconds", 1, "-a", "a")
    server = route(*flags[:2]) if many else serve(*flags, model=folder / "a.gguf")
    body = request_for(CHAT, "1" * 700, max_tokens=4, seed=1, logprobs=True, model="a")
    first = server.json(CHAT, body)
    wait_until(lambda: server.json("/props?model=a")["is_sleeping"] and states(server)["a"] == "sleeping")
    assert server.json("/health") == {"status": "ok"}
    assert b"sluice_generated_tokens_total" in server.fetch("/metrics?model=a").data
    assert server.json("/props?model=a")["is_sleeping"]
    second = server.json(CHAT, body)
    assert second["choices"] == first["choices"]
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] == second["usage"]["prompt_tokens"] - 1


def test_soak(route, sluice, folder, device, tmp_path):
    """Three models with room for two, too many conversations for the device, both tiers, and a kill in the middle."""
    flags = room_for(2.5, sluice, folder, device, "-c", 1024, "-np", 4)
    flags = [*flags, "--cache-ram", 1, "--cache-dir", tmp_path / "cache", "--cache-disk", 2]
    rng = random.Random(0)
    requests = []
    for seed in range(12):
        path, text = APIS[seed % len(APIS)], "".join(rng.choices("0123456789", k=300))
        requests.append((path, request_for(path, text, rng.randint(1, 12), seed=seed, model="abc"[seed // 4])))
    server = route(*flags, port=(port := free_port()))
    expected = [text_of(path, server.json(path, body | {"cache_prompt": False})) for path, body in requests]
    killed = threading.Event()

    def client(seed, deadline):
        rng, counts = random.Random(seed), Counter()
        while time.monotonic() < deadline or not counts["replies"]:
            index = rng.randrange(len(requests))
            path, body = requests[index]
            try:
                if rng.random() < 0.25:
                    connection = server.send(path, body | {"stream": True})
                    time.sleep(rng.random() / 10)
                    connection.close()
                    counts["hang-ups"] += 1
                else:
                    assert server.text(path, body) == expected[index]
                    counts["replies"] += 1
            except OSError:
                assert killed.is_set()
                break
        return counts

    half = float(os.environ.get("SLUICE_SOAK_SECONDS", "6")) / 2
    with ThreadPoolExecutor(8) as pool:
        first = [pool.submit(client, seed, float("inf")) for seed in range(8)]
        time.sleep(half)
        killed.set()
        server.process.kill()
        server.process.wait()
        counts = sum((each.result() for each in first), Counter())
        server = route(*flags, port=port)
        killed.clear()
        deadline = time.monotonic() + half
        counts += sum(pool.map(lambda seed: client(seed, deadline), range(8, 16)), Counter())

    assert [text_of(path, server.json(path, body)) for path, body in requests] == expected
    print(f"{dict(counts)}, {server.log().count('to make room')} unloads after the restart")
    assert len(loaded(server)) == 2
    assert server.metrics()["sluice_http_responses_total/5xx"] == 0
    assert any(tmp_path.rglob("*.page"))
