"""API keys: which texts are keys, and what two of them share."""

import pytest
from serving import APIS, prompt_counts, request_for


def status_with(server, key):
    return server.fetch("/props", headers={"Authorization": f"Bearer {key}"}).status


def test_a_key_file_has_one_key_a_line_and_comments(serve, tmp_path):
    (tmp_path / "keys").write_bytes(b"# laptop\r\nsk-new\r\n\r\n  # sk-old revoked\r\n  two words, one key \r\n")
    server = serve("--api-key-file", tmp_path / "keys", "--api-key", "open sesame, other")
    for key in ("sk-new", "two words, one key", "open sesame", "other"):
        assert status_with(server, key) == 200, key
    for key in ("#", "laptop", "# laptop", "sk-old", "revoked", "# sk-old revoked", "two", "one key", "open", ""):
        assert status_with(server, key) == 401, key


def test_a_key_file_of_comments_does_not_open_the_server(sluice, tiny, tmp_path):
    (tmp_path / "keys").write_text("# sk-old revoked\n")
    assert "--api-key-file has none" in sluice.fails("serve", "-m", tiny, "--api-key-file", tmp_path / "keys")


@pytest.mark.parametrize("variable", ["SLUICE_API_KEY", "LLAMA_API_KEY"])
def test_a_variable_gives_keys_and_may_not_be_empty(serve, sluice, tiny, monkeypatch, variable):
    monkeypatch.setenv(variable, "secret")
    server = serve()
    assert (status_with(server, "secret"), status_with(server, "")) == (200, 401)
    monkeypatch.setenv(variable, "")
    assert f"{variable} has none" in sluice.fails("serve", "-m", tiny, "--port", 0)


def test_keys_and_salts_share_no_cache(serve):
    server = serve("--api-key", "a,ab")
    for path in APIS:

        def cached(key, path=path, **fields):
            body = request_for(path, path * 20, max_tokens=1, **fields)
            return prompt_counts(server, path, body, {"x-api-key": key})[1]

        owners = [("a", {}), ("ab", {}), ("a", {"cache_salt": "b"}), ("ab", {"cache_salt": "b"})]
        first = [cached(key, **fields) for key, fields in owners]
        assert first == [0] * 4 if path == APIS[0] else max(first) < 20  # the header of the owner's own last prompt
        assert min(cached(key, **fields) for key, fields in owners) > 150
