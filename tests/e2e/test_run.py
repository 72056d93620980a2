"""`sluice run`: one prompt, drafting, and the chat at a terminal."""

import json
import os
import pty
import re
import select
import signal
import subprocess
import termios
import time
from pathlib import Path

import numpy as np
import pytest
from serving import wait_until

REPETITIVE = "the shore is near and the sea is still " * 4


@pytest.fixture
def run(sluice, device, tiny):
    def answer(*flags, model=tiny, **options):
        return sluice("run", "-m", model, "--device", device, "-n", 40, "--seed", 1, "--ignore-eos", *flags, **options)

    return answer


def counts(result):
    """The figures of the closing line, by the word before each."""
    return {name: int(count) for name, count in re.findall(r"(\w+) (\d+)", result.stderr.splitlines()[-1])}


def test_a_seed_fixes_the_reply_wherever_the_prompt_comes_from(run, tmp_path):
    (tmp_path / "prompt").write_text("hello")
    result = run("-p", "hello")
    assert counts(result)["generated"] == 40
    assert result.stdout == run("-f", tmp_path / "prompt").stdout == run("-ub", 3, stdin="hello").stdout
    assert result.stdout != run("-p", "hello", "--seed", 2).stdout


def test_what_is_piped_in_follows_the_prompt(run):
    assert run("-p", "Summarise", stdin="the sea").stdout == run("-p", "Summarise\n\nthe sea").stdout
    assert run("--raw", "-p", "the ", stdin="sea").stdout == run("--raw", "-p", "the sea").stdout


def test_a_reply_fits_a_schema(sluice, tiny):
    assert json.loads(sluice("run", "-m", tiny, "-p", "hi", "-n", 200, "-j", '{"enum": ["north"]}').stdout) == "north"


def test_the_template_wraps_the_messages(run, tmp_path):
    wrapped = "<|im_start|>system\nbe brief<|im_end|>\n<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
    assert run("-p", "hi", "-sys", "be brief").stdout.strip() == run("--raw", "-p", wrapped).stdout.strip()
    (tmp_path / "template").write_text("{{ greeting }} {{ messages[0].content }}")
    flags = ["--chat-template-file", tmp_path / "template", "--chat-template-kwargs", '{"greeting": "oh"}']
    assert run("-p", "hi", *flags).stdout.strip() == run("--raw", "-p", "oh hi").stdout.strip()


def test_greedy_replies_follow_the_logits(sluice, run, tiny):
    prompt = json.loads(sluice("tokenize", "-m", tiny, "-p", "the sea").stdout)
    tokens = list(prompt)
    for _ in range(6):
        tokens.append(int(np.argmax(sluice.logits(tiny, tokens, "--decode-from", len(prompt))[-1])))
    pairs = [first + second for first in " etaoinshr" for second in "abcdefghijklmnopqrstuvwxyz"]
    spellings = [b""] * 3 + [bytes([byte]) for byte in range(256)] + [pair.encode() for pair in pairs]
    expected = b"".join(spellings[token] for token in tokens[len(prompt) :]).decode(errors="replace")
    assert run("--raw", "-p", "the sea", "--temp", 0, "-n", 6).stdout.rstrip("\n") == expected.rstrip("\n")


def test_a_stop_string_ends_the_reply_before_it(run):
    whole = run("--raw", "-p", "hello").stdout
    stop = re.findall("[a-z]{2}", whole)[3]
    assert run("--raw", "-p", "hello", "--stop", "no such text", "-r", stop).stdout.rstrip("\n") == whole[
        : whole.index(stop)
    ].rstrip("\n")


def test_a_prompt_is_never_cut(run):
    result = run("--raw", "-p", "1" * 500, "-c", 128, status=1)
    assert "500 tokens" in result.stderr and "128" in result.stderr
    assert "loaded" not in result.stderr
    assert "empty" in run(status=1).stderr
    assert "context of 128 tokens is full" in run("--raw", "-p", "1" * 120, "-c", 128).stderr


@pytest.mark.parametrize("sampling", ["--temp 0", "--temp 0.3", "--temp 1 --top-k 3 --presence-penalty 0.2"])
@pytest.mark.parametrize("window", [0, 8])
def test_drafting_changes_no_reply(run, make_gguf, sampling, window):
    model = make_gguf(window=window)
    flags = ["-p", REPETITIVE, "-n", 300, *sampling.split()]
    plain = run(*flags, "--draft", "none", model=model)
    assert "drafted" not in counts(plain)
    assert run(*flags, model=model).stdout == plain.stdout

    looked_up = run(*flags, "--draft-min", 4, "--draft-max", 4, model=model)
    assert looked_up.stdout == plain.stdout
    assert counts(looked_up)["drafted"] > 0

    rough_copy = make_gguf(window=window, types=("Q4_0",))
    modelled = run(*flags, "-md", rough_copy, "--draft-min", 3, model=model)
    assert modelled.stdout == plain.stdout
    assert 0 < counts(modelled)["accepted"] < counts(modelled)["drafted"]


def test_a_draft_model_with_another_vocabulary_is_refused(run, make_gguf):
    assert "another vocabulary" in run("-p", "hi", "-md", make_gguf(added_tokens=["<x>"]), status=1).stderr


def test_a_real_model_answers_and_stops(sluice, device, real_model):
    question = "What is the capital of France?"
    result = sluice("run", "-m", real_model, "--device", device, "-p", question, "--temp", 0, "-n", 200)
    assert "Paris" in result.stdout
    assert counts(result)["generated"] < 200


class Terminal:
    def __init__(self, command, kind="dumb"):
        self.keys, child = pty.openpty()
        env = os.environ | {"TERM": kind, "LC_ALL": "C"}
        # libedit passes a signal on to its whole process group.
        self.process = subprocess.Popen(command, stdin=child, stdout=child, stderr=child, env=env, process_group=0)
        self.name = os.ttyname(child)
        os.close(child)
        self.unread = b""

    def expect(self, pattern):
        while not (match := re.search(pattern.encode(), self.unread, re.DOTALL)):
            assert select.select([self.keys], [], [], 60)[0], f"no {pattern!r} in {self.unread[-300:]!r}"
            self.unread += os.read(self.keys, 1 << 16)
        self.unread = self.unread[match.end() :]
        return match

    def type(self, text):
        os.write(self.keys, text.encode(errors="surrogateescape"))

    def type_ahead(self, keys):
        """Keys take a while to arrive, and a signal could overtake them."""
        os.write(self.keys, keys)
        child = os.open(self.name, os.O_RDONLY | os.O_NOCTTY)
        assert select.select([child], [], [], 60)[0]
        os.close(child)

    def signal_at_prompt(self, number):
        """libedit notices a signal only if it ends the wait for a key, and a thread that is awake may take it."""

        def all_sleep():
            statuses = [path.read_text() for path in Path(f"/proc/{self.process.pid}/task").glob("*/status")]
            return all("State:\tS" in status and f"ShdPnd:\t{0:016}" in status for status in statuses)

        wait_until(all_sleep)
        self.process.send_signal(number)
        wait_until(all_sleep)

    def say(self, text):
        """Returns the prompt's length and how much of it was cached."""
        self.type(text + "\n")
        return [int(count) for count in self.expect(r"prompt (\d+)(?: \((\d+) cached)?.*seed \d+.*> $").groups(0)]


@pytest.fixture
def chat(binary, device, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    terminals = []

    def start(*flags):
        terminals.append(
            Terminal([binary, "run", "-m", tiny, "--device", device, "--seed", "1", "--ignore-eos", *flags])
        )
        terminals[-1].expect("> $")
        return terminals[-1]

    yield start
    for terminal in terminals:
        terminal.process.kill()
        terminal.process.wait()
        os.close(terminal.keys)


def test_a_chat_keeps_its_history_in_the_cache(chat):
    terminal = chat("-n", "5", "-c", "200")
    first, _ = terminal.say("123")
    second, cached = terminal.say("456")
    assert second > 2 * first and cached >= first

    terminal.type("7" * 200 + "\n")
    terminal.expect("too long.*> $")
    terminal.type("/clear\n")
    terminal.expect("/clear.*> $")
    assert terminal.say("1\\\né")[0] == first + 1, "two lines make one message, and UTF-8 survives the C locale"
    terminal.type("/clear\n")
    terminal.expect("/clear.*> $")
    assert terminal.say("\x1b[200~1\r2\t3\x1b[201~")[0] == first + 2, "a paste is one message"
    terminal.type("/clear\n")
    terminal.expect("/clear.*> $")
    assert terminal.say("\x1b[200~1\r\n2\x1b[201~")[0] == first, "CRLF is one line break"
    terminal.type("\x04")
    assert terminal.process.wait(60) == 0


def test_commands_never_reach_the_model(chat, tmp_path):
    terminal = chat("-n", "5", "-c", "300")
    (tmp_path / "a note").write_text("7" * 50)
    (tmp_path / "long").write_text("7" * 500)
    for typed, answer in [
        ("/regen", "no reply to replace"),
        ("/help", "/read FILE"),
        ("/claer", "did you mean /clear"),
        ("/clear all", "takes nothing"),
        ("/read absent", "cannot open absent"),
        (f"/read {tmp_path}/long", "too long"),
        (f"/image {tmp_path}/long", "unknown format"),
    ]:
        terminal.type(typed + "\n")
        assert b"generated" not in terminal.expect(f".*{answer}.*> $")[0]
    first, _ = terminal.say("123")
    assert terminal.say("/regen")[0] == first
    terminal.type("/clear\n")
    terminal.expect("/clear.*> $")
    for path in (f"'{tmp_path}/a note'", f"{tmp_path}/a\\ note"):
        terminal.type(f"/read {path}\n")
        terminal.expect("next message.*> $")
    assert terminal.say("123")[0] > first + 100
    terminal.type("/clear\n")
    terminal.expect("/clear.*> $")
    assert terminal.say("//12")[0] == first
    terminal.type("/clear\n")
    terminal.expect("/clear.*> $")
    assert terminal.say("\x1b[200~//1\r2\x1b[201~")[0] == first + 2, "pasted code keeps its comment"


def test_the_history_is_kept_and_words_can_be_passed(chat, tmp_path):
    chat("-n", "2").say("9")
    (tmp_path / "sluice/history").write_text("")  # as users clear it
    first, _ = chat("-n", "2").say("1\\\n1 22")
    assert (tmp_path / "sluice/history").stat().st_mode & 0o777 == 0o600
    # Ctrl-P recalls both lines, Ctrl-Left goes before its last word, and Ctrl-K deletes that.
    assert chat("-n", "2").say("\x10\x1b[1;5D\x0b")[0] == first - 2


def test_two_chats_at_once_lose_no_line_of_the_history(chat, tmp_path):
    chats = {name: [f"/{name}{number}" for number in range(40)] for name in "xy"}
    terminals = [chat() for _ in chats]
    for terminal, lines in zip(terminals, chats.values(), strict=True):
        terminal.type("\n".join(lines) + "\n")
    for terminal, lines in zip(terminals, chats.values(), strict=True):
        terminal.expect(f"no command {lines[-1]}")
    assert set((tmp_path / "sluice/history").read_text().splitlines()[1:]) == {*chats["x"], *chats["y"]}


def test_ctrl_c_stops_the_reply_and_not_the_program(chat):
    terminal = chat("-c", "200000")
    terminal.type("hello\n")
    terminal.expect("hello.{50}")
    # Ctrl-S holds the program in a write, which the signal cuts short. What is typed meanwhile waits.
    terminal.type_ahead(b"\x13/")
    time.sleep(0.2)
    terminal.process.send_signal(signal.SIGINT)
    os.write(terminal.keys, b"\x11")
    assert terminal.expect(r"(generated \d+|error: cannot write).*> /$")[1].startswith(b"generated")
    terminal.type("exit\n")
    assert terminal.process.wait(60) == 0
    modes = termios.tcgetattr(terminal.keys)[3]
    assert modes & termios.ICANON and modes & termios.ECHO


def test_what_is_typed_or_pasted_reaches_the_model_whole(chat, run):
    def size_of(message):
        return counts(run("-p", message, "-n", 1))["prompt"]

    for keys, message in [
        ("1\t2", "1\t2"),
        ("123\x02\x02\x04", "13"),
        ("\x1b[200~é\udce9 2\x1b[201~", "é\ufffd 2"),
        ("\x1b[200~1\x002\x1b[201~", "1\ufffd2"),
        ("\x1b[200~1\\\x1b[201~", "1\\"),
    ]:
        assert chat("-n", "1").say(keys)[0] == size_of(message), keys


def test_a_long_paste_during_a_reply_is_one_whole_message(chat, tmp_path):
    terminal = chat("-c", "200000")
    terminal.type("hello\n")
    terminal.expect("hello.{50}")
    terminal.type_ahead(b"\x1b[200~" + b"1" * 5000 + b"\r\n\t/clear\x1b[201~\n")
    terminal.process.send_signal(signal.SIGINT)
    terminal.expect("/clear")
    history = tmp_path / "sluice/history"
    wait_until(lambda: "/clear\n" in history.read_text())
    assert history.read_text().splitlines()[1:] == ["hello", "1" * 5000 + r"\012\011/clear"]


@pytest.fixture
def loading(binary, device, tiny, tmp_path, monkeypatch):
    """A chat whose load waits for its template, and the pipe that the template comes through."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    os.mkfifo(pipe := tmp_path / "template")
    terminal = Terminal(
        [binary, "run", "-m", tiny, "--device", device, "-n", "1", "--chat-template-file", pipe], "xterm"
    )
    terminal.expect(re.escape("\x1b[?2004h"))
    yield terminal, pipe
    terminal.process.kill()
    terminal.process.wait()


def test_a_long_paste_while_the_model_loads_is_one_whole_message(loading, tmp_path):
    terminal, pipe = loading
    terminal.type_ahead(b"\x1b[200~" + b"1" * 5000 + b"\r\n\t/clear\x1b[201~\n")
    pipe.write_text("{{ messages[-1].content }}")
    terminal.expect("/clear")
    history = tmp_path / "sluice/history"
    wait_until(lambda: history.exists() and "/clear\n" in history.read_text())
    assert history.read_text().splitlines()[1:] == ["1" * 5000 + r"\012\011/clear"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_load_that_is_stopped_leaves_the_terminal_as_it_was(loading, number):
    terminal, _ = loading
    editing = termios.ECHO | termios.ICANON
    assert termios.tcgetattr(terminal.keys)[3] & editing == 0
    terminal.process.send_signal(number)
    terminal.expect(re.escape("\x1b[?2004l"))
    assert terminal.process.wait(60) == -number
    assert termios.tcgetattr(terminal.keys)[3] & editing == editing


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_first_process_of_a_container(binary, device, tiny, number):
    container = ["unshare", "--map-root-user", "--pid", "--kill-child"]
    if subprocess.run([*container, "true"], capture_output=True, check=False).returncode != 0:
        pytest.skip("this user cannot make namespaces")
    command = [*container, binary, "run", "-m", tiny, "--device", device, "-p", "hi"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert b"waiting for standard input" in process.stderr.readline()
        os.kill(int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()), number)
        assert process.wait(60) == 128 + number


def test_a_terminal_does_not_obey_the_model(binary, device, make_gguf, sluice):
    text = "a\r\x1b[8m\x9b\x7fé\tb"
    model = make_gguf(added_tokens=[text])
    token = json.loads(sluice("tokenize", "-m", model, "--no-bos", "-p", text).stdout)[-1]
    command = [binary, "run", "-m", model, "--device", device, "-p", "hi", "-n", "1", "-l", f"{token}+100"]
    assert subprocess.check_output(command, stdin=subprocess.DEVNULL) == f"{text}\n".encode()
    terminal = Terminal(command)
    terminal.expect(re.escape("a^M^[[8mM-^[^?é\tb"))
    assert terminal.process.wait(60) == 0
    os.close(terminal.keys)


def test_ctrl_c_drops_the_line_and_ctrl_d_leaves_after_a_resize(chat):
    terminal = chat("-n", "2")
    whole, _ = terminal.say("12")
    terminal.type("345")
    terminal.expect("345")
    terminal.signal_at_prompt(signal.SIGINT)
    terminal.expect("> $")
    terminal.type("/clear\n")
    terminal.expect("/clear.*> $")
    assert terminal.say("12")[0] == whole
    terminal.type("\x121")  # Ctrl-R
    terminal.expect("bck:1")
    terminal.signal_at_prompt(signal.SIGINT)
    terminal.expect("\n.*> $")
    terminal.signal_at_prompt(signal.SIGWINCH)
    terminal.type("\x04")
    assert terminal.process.wait(60) == 0


def test_ctrl_c_ends_a_single_answer_by_the_signal(sluice, tiny):
    flags = ["--device", sluice.device, "-t", "1", "-c", "200000", "-p", "Hi", "--raw", "--ignore-eos"]
    with subprocess.Popen(
        [sluice.binary, "run", "-m", tiny, *flags], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    ) as process:
        process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=60)
    assert process.returncode == -signal.SIGINT
