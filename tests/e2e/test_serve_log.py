"""What the log, and a stream, say of a prompt."""

import re
import subprocess

import pytest
from serving import CHAT, MESSAGES, RESPONSES, request_for, user, wait_until, with_history


def test_verbose_says_why_a_prompt_missed_the_cache(serve):
    server = serve("-v", "-n", 1)

    def reason(*texts, **fields):
        history = [user(texts[0]), {"role": "assistant", "content": "2"}, user(texts[1])]
        server.json(CHAT, with_history(CHAT, history, **fields))
        return re.findall(r"tokens were cached: (.*)", server.log())[-1]

    assert reason("1" * 100, "345") == "no prompt that is still cached begins as this one does"
    assert reason("1" * 100, "345") == "the last is always computed"
    assert re.fullmatch(r"it parts from every cached prompt after \d+ tokens, in message 3", reason("1" * 100, "346"))
    assert reason("1" * 50 + "7", "345").endswith("in message 1")
    assert "cache_salt" in reason("1", "3", cache_salt="s")
    assert "cache_prompt" in reason("1", "3", cache_prompt=False)
    assert re.search(r"^[\d :.-]{8,} /v1/chat/completions 200", server.log(), re.MULTILINE)


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_a_long_prompt_shows_its_progress(say, path):
    server = say("a", chunk=64, prompt_us=200_000)
    events = server.stream(path, request_for(path, "1" * 7000, return_progress=True))
    first = next(events)
    wait_until(lambda: " a second" in server.log())
    server.hurry()
    reports = [event["prompt_progress"] for event in [first, *events] if "prompt_progress" in event]
    done = [report["processed"] for report in reports]
    assert len(done) > 2 and done == sorted(set(done)) and done[-1] == reports[-1]["total"]
    assert re.search(rf"read \d+ of {done[-1]} tokens \(0 cached\) at \d+ a second", server.log())


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_every_chunk_has_timings_when_asked(serve, path):
    body = request_for(path, "1", 8, ignore_eos=True, timings_per_token=True)
    counts = [event["timings"]["predicted_n"] for event in serve().stream(path, body) if "timings" in event]
    assert len(counts) > 1 and counts == sorted(counts) and counts[-1] == 8


@pytest.mark.parametrize("field", ["return_progress", "timings_per_token"])
def test_messages_warns_of_what_it_does_not_report(serve, field):
    reply = serve().json(MESSAGES, request_for(MESSAGES, "1", 1, **{field: True}))
    assert f"`{field}` has no effect" in reply["warnings"][0]


def test_the_file_follows_rotation_and_gets_the_last_error(serve, sluice, tmp_path):
    file = tmp_path / "log"
    server = serve("--log-file", file)
    file.rename(tmp_path / "log.1")
    server.fetch("/later")
    wait_until(lambda: file.exists() and "/later 404" in file.read_text())
    error = sluice.fails("run", "-m", tmp_path / "absent.gguf", "-p", "hi", "--log-file", tmp_path / "other")
    assert (tmp_path / "other").read_text() == error + "\n"


def test_the_file_does_not_stand_in_for_a_closed_stream(binary, tiny, tmp_path):
    command = [binary, "run", "-m", tiny, "--device", "cpu", "-p", "hi", "-n", "5", "--ignore-eos"]
    command += ["--log-file", tmp_path / "log"]
    assert subprocess.run(["sh", "-c", '"$@" >&-', "sh", *command], check=False).returncode == 1
    assert "cannot write to standard output" in (tmp_path / "log").read_text()
