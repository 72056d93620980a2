"""No prompt is read twice: a conversation comes back from RAM, and from disk in a later process, with the same bits."""

import functools
import json
import os
import random
import re
import resource
import stat
import subprocess
import sys

import pytest
from driver import ROOT
from serving import COMPLETIONS, wait_until
from tiny_families import family_model

KINDS = {"plain": "llama", "sliding": "gemma3", "recurrent": "qwen35"}
LENGTH = 700
WHOLE_PAGES = 640
ROOM_FOR_ONE = ("-c", 768, "-np", 1)
A, B = (random.Random(seed).choices(range(10, 250), k=LENGTH) for seed in range(2))


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @functools.cache
    def make(kind):
        return family_model(KINDS[kind]).write(tmp_path_factory.mktemp(kind) / "model.gguf")

    return make


def ask(server, prompt, key="one", **fields):
    """The reply with its log-probabilities, and how many tokens were cached."""
    body = {"prompt": prompt, "max_tokens": 8, "ignore_eos": True, "seed": 1, "temperature": 1, "logprobs": 3} | fields
    reply = server.json(COMPLETIONS, body, {"Authorization": f"Bearer {key}"})
    return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture
def ask_once(serve, model_of, tmp_path):
    """Asks a server of its own on the test's folder."""

    def ask_a(*flags, model=None, **fields):
        server = serve("--cache-dir", tmp_path, *flags, model=model or model_of("plain"))
        answer = ask(server, A, **fields)
        server.stop()
        return answer

    return ask_a


def pages_in(folder):
    return sorted(folder.rglob("*.page"))


@pytest.mark.parametrize("kind", KINDS)
def test_a_conversation_outlasts_another_and_a_restart(serve, model_of, tmp_path, tmp_path_factory, kind):
    in_ram = serve(*ROOM_FOR_ONE, model=model_of(kind))
    cold, cached = ask(in_ram, A)
    assert cached == 0
    ask(in_ram, B)
    assert ask(in_ram, A) == (cold, WHOLE_PAGES if kind == "recurrent" else LENGTH - 1)

    whole = tmp_path_factory.mktemp("whole")
    stopped, on_disk = (
        serve(*ROOM_FOR_ONE, "--cache-ram", 0, "--cache-dir", folder, model=model_of(kind))
        for folder in (whole, tmp_path)
    )
    assert ask(stopped, A) == ask(on_disk, A) == (cold, 0)
    stopped.stop()
    wait_until(lambda: len(pages_in(tmp_path)) >= len(pages_in(whole)))  # the engine waits only briefly for a disk
    ask(on_disk, B)
    assert ask(on_disk, A) == (cold, WHOLE_PAGES)
    on_disk.process.kill()
    on_disk.process.wait()

    restarted = serve("--slot-save-path", tmp_path, "-ub", 100, "-t", 2, model=model_of(kind))
    assert ask(restarted, A) == (cold, WHOLE_PAGES)
    restarted.stop()  # it writes in the background
    for path in tmp_path.rglob("*"):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)


def test_a_conversation_is_saved_whole_again_once_its_pages_are_deleted(serve, model_of, ask_once, tmp_path):
    ask_once()
    server = serve("--cache-dir", tmp_path, model=model_of("plain"))
    assert ask(server, A)[1] == WHOLE_PAGES
    for page in pages_in(tmp_path):
        page.unlink()
    ask(server, A + B[:200])
    server.stop()
    assert ask_once()[1] == WHOLE_PAGES


def test_an_entry_is_keyed_by_weights_settings_and_key(ask_once, model_of, tmp_path_factory):
    keys = ("--api-key", "one,two")
    model = tmp_path_factory.mktemp("copy") / "model.gguf"
    model.write_bytes(model_of("plain").read_bytes())
    assert ask_once(*keys)[1] == 0
    assert ask_once(*keys, model=model)[1] == WHOLE_PAGES, "the same weights under another path"
    assert ask_once(*keys, key="two")[1] == 0
    assert ask_once(*keys, cache_salt="salt")[1] == 0
    assert ask_once(*keys, "-ctk", "bf16", "-ctv", "bf16")[1] == 0
    assert ask_once(*keys, "--disable", "fusion")[1] == 0

    before = model.stat()
    weights = bytearray(model.read_bytes())
    weights[len(weights) // 64 * 32] ^= 1
    model.write_bytes(weights)
    os.utime(model, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert ask_once(*keys, model=model)[1] == 0, "one bit changed, in a file of the same size and date"


def test_an_entry_is_keyed_by_the_build(ask_once, start, binary, device, model_of, tmp_path):
    def cached_by(program):
        copy = tmp_path / "sluice"
        copy.write_bytes(program)
        copy.chmod(0o700)
        flags = ("--device", device, "-t", 1, "--port", 0, "--cache-dir", tmp_path)
        server = start(copy, "serve", "-m", model_of("plain"), *flags)
        cached = ask(server, A)[1]
        server.stop()
        return cached

    notes = subprocess.check_output(["readelf", "--notes", binary], text=True)
    build_id = bytes.fromhex(re.search(r"Build ID: (\w+)", notes)[1])
    assert ask_once()[1] == 0
    assert cached_by(binary.read_bytes()) == WHOLE_PAGES
    assert cached_by(binary.read_bytes().replace(build_id, build_id[::-1])) == 0


def test_damaged_entries_are_misses_and_are_written_again(ask_once, model_of, tmp_path):
    model = model_of("recurrent")
    cold, _ = ask_once(model=model)
    pages = pages_in(tmp_path)
    contents = [page.read_bytes() for page in pages]
    for index, page in enumerate(pages):
        own, another = contents[index], contents[index - 1]
        page.write_bytes([own[: len(own) // 2], bytes([own[0] ^ 1]) + own[1:], another][index % 3])
    assert ask_once(model=model) == (cold, 0)
    assert ask_once(model=model) == (cold, WHOLE_PAGES)


def test_two_servers_share_a_folder_and_its_limit(serve, model_of, tmp_path):
    first, second = (serve("--cache-dir", tmp_path, "--cache-disk", 1, model=model_of("plain")) for _ in range(2))
    cold, _ = ask(first, A)
    wait_until(lambda: len(pages_in(tmp_path)) >= WHOLE_PAGES // 64)
    assert ask(second, A) == (cold, WHOLE_PAGES)
    for start in range(1, 5):
        assert ask(first, B[start:])[0] == ask(second, B[start:])[0]
    first.stop()
    second.stop()
    assert 0.5 < sum(page.stat().st_size for page in pages_in(tmp_path)) / 2**20 <= 1 + 2 / 16


def test_a_disk_that_takes_no_more_costs_only_speed(serve, model_of, tmp_path):
    server = serve(*ROOM_FOR_ONE, "--cache-dir", tmp_path, model=model_of("plain"))
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (16384, 16384))
    cold, _ = ask(server, A)
    ask(server, B)
    assert ask(server, A) == (cold, LENGTH - 1)
    wait_until(lambda: "conversations are not being saved" in server.log())
    assert server.log().count("not being saved") == 1
    server.stop()
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_folder_that_cannot_be_used_is_refused(binary, device, tiny):
    command = [binary, "run", "-m", tiny, "--device", device, "-p", "hi", "-n", "1", "--cache-dir", tiny]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode != 0
    assert f"cannot make the folder {tiny}" in result.stderr


def test_the_benchmark_runs(binary, device, tiny):
    command = [sys.executable, ROOT / "bench/resume.py", "--binary", binary, "-m", tiny, "--device", device, "-t", "1"]

    def measure():
        """On so small a model, a stall of the script outlasts the stream."""
        run = subprocess.run([*command, "-p", "640", "-n", "1500"], capture_output=True, text=True, check=False)
        return "the stream ended before" not in run.stderr and run

    run = wait_until(measure, 300)
    assert run.returncode == 0, run.stderr
    result = json.loads(run.stdout)
    assert min(result["cold_s"], result["from_ram_s"], result["from_disk_s"]) > 0
