"""Starts servers and talks to them, with the standard library alone."""

import atexit
import http.client
import json
import re
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

CHAT, COMPLETIONS, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"
CHAT_APIS = [CHAT, MESSAGES, RESPONSES]
APIS = [*CHAT_APIS, COMPLETIONS]


def wait_until(condition, seconds=60):
    """Returns the first true value. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return value


def free_port():
    """It stays bound until the tests end, so that no other socket is given it. A server that names it can listen."""
    holder = socket.socket()
    atexit.register(holder.close)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder.getsockname()[1]


def request_for(path, text="hi", max_tokens=None, **fields):
    """The plainest request on that API."""
    content = {RESPONSES: {"input": text}, COMPLETIONS: {"prompt": text}}
    body = {"model": "x"} | content.get(path, {"messages": [{"role": "user", "content": text}]})
    if max_tokens is not None:
        body["max_output_tokens" if path == RESPONSES else "max_tokens"] = max_tokens
    return body | fields


def text_of(path, reply):
    """The content of a whole reply."""
    if path == MESSAGES:
        return "".join(block.get("text", "") for block in reply["content"])
    if path == RESPONSES:
        return "".join(item["content"][0]["text"] for item in reply["output"] if item["type"] == "message")
    return reply["choices"][0]["message"]["content"] if path == CHAT else reply["choices"][0]["text"]


def text_in(path, event):
    """The content that one event adds."""
    if path == MESSAGES:
        return event.get("delta", {}).get("text", "")
    if path == RESPONSES:
        return event["delta"] if event["type"] == "response.output_text.delta" else ""
    choice = (event["choices"] or [{}])[0]
    return choice.get("delta", {}).get("content", "") if path == CHAT else choice.get("text", "")


def user(content):
    return {"role": "user", "content": content}


def with_history(path, history, **fields):
    return request_for(path, **{"input" if path == RESPONSES else "messages": history}, **fields)


def prompt_counts(server, path, body, headers=None):
    """How many tokens the prompt had, and how many of them were cached."""
    usage = server.json(path, body, headers)["usage"]
    if path == MESSAGES:
        return usage["input_tokens"] + usage["cache_read_input_tokens"], usage["cache_read_input_tokens"]
    name = "input_tokens" if path == RESPONSES else "prompt_tokens"
    return usage[name], usage[f"{name}_details"]["cached_tokens"]


def assert_prompt(server, path, body, expected):
    """The cache gives the prompt away: after the expected one, all of it is found but the last token."""
    count, _ = prompt_counts(server, COMPLETIONS, {"prompt": expected, "max_tokens": 0})
    assert prompt_counts(server, path, body | {"max_tokens": 1}) == (count, count - 1), expected


def chatml(*turns):
    return "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns) + "<|im_start|>assistant\n"


def lines_of(response):
    """Iterating over the response itself would take a stream that is cut off for one that has ended."""
    unread = b""
    try:
        while data := response.read1():
            *lines, unread = (unread + data).split(b"\n")
            yield from lines
    except http.client.IncompleteRead as error:
        raise ConnectionError("the stream was cut off") from error


def read_events(response):
    """Yields the data of each server-sent event before [DONE], and checks that a named one has that type."""
    name = None
    for line in lines_of(response):
        field, _, value = line.decode().partition(": ")
        if field == "event":
            name = value
        elif field == "data" and value != "[DONE]":
            event = json.loads(value)
            assert event.get("type") == name
            yield event


class Client:
    def __init__(self, port):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"

    def send(self, path, body=None, headers=None, method=None):
        """Returns the connection, with the answer unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def fetch(self, *args, **options):
        """Returns the response, with its bytes in `data`."""
        connection = self.send(*args, **options)
        try:
            response = connection.getresponse()
            response.data = response.read()
            return response
        finally:
            connection.close()

    def json(self, *args, status=200, **options):
        response = self.fetch(*args, **options)
        assert response.status == status, response.data
        return json.loads(response.data.decode())

    def stream(self, path, body):
        """Yields events as they come. Closing the generator hangs up."""
        connection = self.send(path, body | {"stream": True})
        try:
            with connection.getresponse() as response:
                assert response.status == 200, response.read()
                assert response.headers["Content-Type"].startswith("text/event-stream")
                yield from read_events(response)
        finally:
            connection.close()

    def text(self, path, body):
        """The reply's content, which must be the same whether streamed or not."""
        whole = text_of(path, self.json(path, body))
        assert "".join(text_in(path, event) for event in self.stream(path, body)) == whole
        return whole

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=60)

    def metrics(self):
        """By name and label, such as sluice_requests_total/cancelled."""
        page = self.fetch("/metrics").data.decode()
        samples = re.findall(r'^([\w:]+)\{model_name="[^"]*"(?:,\w+="(\w+)")?\} (\S+)$', page, re.MULTILINE)
        return {f"{name}/{label}".rstrip("/"): float(value) for name, label, value in samples}

    def wait_for(self, **wanted):
        """Until the metrics sluice_NAME have these values, and returns them all."""

        def matching():
            metrics = self.metrics()
            return all(metrics[f"sluice_{name}"] == value for name, value in wanted.items()) and metrics

        return wait_until(matching)

    def wait_idle(self):
        return self.wait_for(requests_running=0, requests_waiting=0, cache_pages_used=0)


class Server(Client):
    """A process that serves on loopback. Given its port, this does not wait for it to be ready."""

    def __init__(self, command, port=None):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        with self._log.open("w") as log:
            self.process = subprocess.Popen([*map(str, command)], stdout=log, stderr=log)
        super().__init__(port or int(wait_until(self._announced, 300)[1]))

    def _announced(self):
        assert self.process.poll() is None, self.log()
        return re.search(r"serving .*:(\d+)$", self.log(), re.MULTILINE)

    def log(self):
        return self._log.read_text(errors="replace")

    def hurry(self):
        """Ends a scripted server's delays."""
        self.process.send_signal(signal.SIGUSR1)

    def memory_mib(self, kind="VmRSS"):
        return int(re.search(rf"{kind}:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]) / 1024

    def stop(self):
        """Checks that it ends cleanly, unless the test has already waited for its end."""
        try:
            if self.process.returncode is None:
                self.process.terminate()
                assert self.process.wait(60) == 0, self.log()[-8000:]
        finally:
            self.process.kill()
            self.process.wait()
            self._folder.cleanup()
