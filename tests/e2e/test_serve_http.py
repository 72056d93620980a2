"""HTTP itself: who is let in, the limits, and clients that are slow or wrong."""

import json
import re
import select
import socket
import time

import pytest
from serving import APIS, CHAT, COMPLETIONS, MESSAGES, request_for, wait_until

TOKENIZE = b'{"content": "a"}'
SHORT_TIMEOUT = 3  # it holds for the test's own requests too, and a busy machine can stall those


def read_all(connection):
    return b"".join(iter(lambda: connection.recv(1 << 16), b""))


def raw(server, data):
    with server.connect() as connection:
        connection.sendall(data)
        return read_all(connection)


def test_a_key_guards_all_but_health_and_the_page(serve, tmp_path):
    (tmp_path / "keys").write_text("third\n")
    server = serve("--api-key", "first,second", "--api-key-file", tmp_path / "keys")
    for headers in ({"Authorization": "Bearer first"}, {"Authorization": "bearer second"}, {"x-api-key": "third"}):
        server.json("/props", headers=headers)
    for key in ("", "firs", "firstfirst", "First", "first,second"):
        error = server.json("/props", headers={"Authorization": f"Bearer {key}", "x-api-key": key}, status=401)
        assert error["error"]["code"] == "invalid_api_key"
    assert server.json(MESSAGES, request_for(MESSAGES), status=401)["type"] == "error"
    statuses = [server.fetch(path).status for path in ("/health", "/", "/app.js", "/metrics", "/v1/models")]
    assert statuses == [200, 200, 200, 401, 401]
    assert "first" not in server.log()


def test_other_origins_and_host_names_are_refused_unless_allowed(serve):
    server = serve("--allow-origin", "https://app.example", "--allow-host", "box.example")
    assert f"http://127.0.0.1:{server.port}" in server.log()
    for host in ("localhost", "LOCALHOST:1", "127.0.0.1:80", "[::1]:80", "box.example:8080"):
        server.json("/props", headers={"Host": host, "Origin": f"http://{host}"})
    for host in ("other.example", "localhost.example", "127.0.0.1.example", "box.example.org"):
        assert "--allow-host" in server.json("/props", headers={"Host": host}, status=403)["error"]["message"]
    for origin in ("https://other.example", "null", "http://127.0.0.1:1", "https://app.example.org"):
        response = server.fetch(CHAT, request_for(CHAT), {"Origin": origin, "Content-Type": "text/plain"})
        assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (403, None)
    assert server.metrics()["sluice_prompt_tokens_total"] == 0
    server.json("/props", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "no-cors"}, status=403)
    server.json("/props", headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"})

    asking = {"Origin": "https://app.example", "Access-Control-Request-Headers": "authorization"}
    headers = server.fetch(CHAT, headers=asking, method="OPTIONS").headers
    assert headers["Access-Control-Allow-Origin"] == "https://app.example"
    assert headers["Access-Control-Allow-Headers"] == "authorization"


def test_being_open_without_a_key_is_warned_of(serve, sluice):
    assert "without a key" not in serve().log()
    assert "without a key" in serve("--allow-origin", "*").log()
    # Without a model it ends before it could serve anyone.
    flags = ["serve", "-m", "absent.gguf", "--host", "0.0.0.0", "--port", 0]
    assert "without a key" in sluice(*flags, status=1).stderr
    assert "without a key" not in sluice(*flags, "--api-key", "k", status=1).stderr


def test_bad_flags_fail_at_once(serve, sluice, tiny):
    assert "in use" in sluice.fails("serve", "-m", tiny, "--port", serve().port)
    for flag, value, complaint in [("--api-key", " ", "empty"), ("--port", 70000, "--port"), ("--top-p", 2, "top_p")]:
        assert complaint in sluice.fails("serve", "-m", tiny, "--port", 0, flag, value)


def test_what_is_over_a_limit_is_refused(serve):
    server = serve()
    assert raw(server, b"POST /tokenize HTTP/1.1\r\nContent-Length: 33554433\r\n\r\n").startswith(b"HTTP/1.1 413")
    chunked = b"POST /tokenize HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
    assert raw(server, chunked + b"2000001\r\n").startswith(b"HTTP/1.1 413")
    assert raw(server, chunked + b"1;" + b"a" * 200_000).startswith(b"HTTP/1.1 431")
    assert raw(server, b"GET / HTTP/1.1\r\nA: " + b"a" * 40_000 + b"\r\n\r\n").startswith(b"HTTP/1.1 431")
    assert raw(server, b"\x16\x03\x01 hello\r\n\r\n").startswith(b"HTTP/1.1 400")
    assert server.json(MESSAGES, b" " * (33 << 20), status=413)["error"]["type"] == "request_too_large"
    for body, complaint in [
        (b'{"a":' + b"[" * 1_000_000, "nested more than 128 deep"),
        ({str(key): 0 for key in range(5000)}, "more than 4096 members"),
        ({"a": [0] * (1 << 20)}, "more than 1048576 JSON values"),
        (b'{"a": "\xff"}', "not valid JSON"),
        (b"", "not valid JSON"),
        (b"[]", "must be a JSON object"),
    ]:
        assert complaint in server.json(CHAT, body, status=400)["error"]["message"]
    server.json("/v1/images/generations", {}, status=404)
    assert server.fetch(CHAT).headers["Allow"] == "POST"


def test_a_slow_client_that_sends_too_much_still_gets_the_reason(serve):
    with serve("--timeout", 600).connect() as connection:
        connection.sendall(b"POST /tokenize HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % (33 << 20))
        time.sleep(2.5)
        connection.sendall(b" " * (33 << 20))
        assert read_all(connection).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize("start_of_request", [b"GET /", b"POST /tokenize HTTP/1.1\r\nContent-Length: 9999\r\n\r\n"])
def test_a_client_that_drips_is_cut_off(serve, start_of_request):
    server = serve("--timeout", SHORT_TIMEOUT)
    with server.connect() as connection:
        connection.sendall(start_of_request)
        connection.settimeout(0.05)

        def drip():
            connection.sendall(b"a")
            try:
                return connection.recv(100)
            except TimeoutError:
                return None

        assert wait_until(drip).startswith(b"HTTP/1.1 408")
    assert raw(server, b"") == b""


def test_a_client_that_stops_reading_is_cut_off_and_holds_up_no_other(serve):
    server = serve("--timeout", SHORT_TIMEOUT)
    body = request_for(COMPLETIONS, max_tokens=1000, n=16, logprobs=20, ignore_eos=True, stream=True)
    data = json.dumps(body).encode()
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect(("127.0.0.1", server.port))
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(data), data))
        server.wait_for(http_disconnects_total=1)
        server.wait_idle()
        server.json(CHAT, request_for(CHAT, max_tokens=1))


def test_the_bodies_of_all_requests_together_are_limited(serve):
    server = serve("--timeout", 600)
    size = 32 << 20
    held = [server.connect() for _ in range(8)]
    for connection in held:
        connection.sendall(b"POST /tokenize HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % size + b" " * (size - 100))
    wait_until(
        lambda: server.fetch("/tokenize", TOKENIZE + b" " * 1000).status == 429 or select.select(held, [], [], 0)[0]
    )
    for connection in held:
        connection.close()
    wait_until(lambda: server.fetch("/tokenize", TOKENIZE + b" " * 1000).status == 200)


@pytest.mark.parametrize("path", APIS)
def test_a_prompt_far_beyond_the_context_is_refused_without_being_tokenized(serve, path):
    server = serve("-c", 4096)
    tokens_in_a_thousand = len(server.json("/tokenize", {"content": "th" * 1000})["tokens"])
    before = server.memory_mib("VmHWM")
    message = server.json(path, request_for(path, "th" * 8_000_000), status=400)["error"]["message"]
    assert max(map(int, re.findall(r"\d+", message))) == pytest.approx(8000 * tokens_in_a_thousand, rel=0.01)
    assert server.memory_mib("VmHWM") - before < 150  # tokenizing so long a word takes over 250


def test_a_long_name_is_not_copied_for_each_use(serve):
    server = serve()
    before = server.memory_mib("VmHWM")
    caller = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f" * 1_000_000}}]}
    server.json("/apply-template", {"messages": [caller] + [{"role": "tool", "tool_call_id": "1"}] * 2000})
    space = {"type": "namespace", "name": "n" * 1_000_000, "tools": [{"name": str(each)} for each in range(2000)]}
    server.json(CHAT, request_for(CHAT, tools=[space]), status=400)
    assert server.memory_mib("VmHWM") < before + 500


def test_connections_are_limited(serve):
    server = serve("--max-connections", 2)
    with server.connect(), server.connect():
        assert b"limit of 2 connections" in raw(server, b"GET /health HTTP/1.1\r\n\r\n")
    wait_until(lambda: raw(server, b"GET /health HTTP/1.0\r\n\r\n").startswith(b"HTTP/1.1 200"))


def test_the_ways_of_sending_a_request(serve):
    server = serve()
    head = b"POST /tokenize HTTP/1.1\r\nContent-Length: %d\r\n" % len(TOKENIZE)
    chunked = (
        b"POST /tokenize HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n{\r\nf\r\n%b\r\n0\r\n\r\n" % TOKENIZE[1:]
    )
    pipeline = head + b"\r\n" + TOKENIZE + chunked + b"HEAD /health HTTP/1.1\r\nConnection: close\r\n\r\n"
    answers = raw(server, pipeline)
    assert (answers.count(b"HTTP/1.1 200"), answers.count(b'{"tokens":[100]}'), answers[-4:]) == (3, 2, b"\r\n\r\n")

    with server.connect() as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for byte in pipeline:
            connection.send(bytes([byte]))
            time.sleep(0.001)
        assert read_all(connection) == answers

    with server.connect() as connection:
        connection.sendall(head + b"Expect: 100-continue\r\nConnection: close\r\n\r\n")
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(TOKENIZE)
        assert read_all(connection).endswith(b'{"tokens":[100]}')

    body = json.dumps(request_for(CHAT, max_tokens=2, stream=True)).encode()
    old = raw(server, b"POST /v1/chat/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
    assert b"\r\n\r\ndata: {" in old
    assert old.endswith(b"data: [DONE]\n\n")
