"""A model's file is overwritten, cut short or replaced while it is served."""

import os
import shutil

import pytest
from serving import COMPLETIONS, request_for, text_of, wait_until

REQUEST = request_for(COMPLETIONS, "the river runs", 8, temperature=0, ignore_eos=True, cache_prompt=False)


@pytest.mark.parametrize("change", ["overwritten", "truncated"])
@pytest.mark.parametrize("max_tokens", [1, 8])
def test_a_changed_file_is_named(serve, make_gguf, change, max_tokens):
    model = make_gguf()
    server = serve(model=model)
    server.json(COMPLETIONS, REQUEST)
    if change == "overwritten":
        shutil.copyfile(make_gguf(seed=1), model)
    else:
        os.truncate(model, 100)

    response = server.fetch(COMPLETIONS, REQUEST | {"max_tokens": max_tokens})
    assert response.status in (500, 503)
    assert f"{model} was changed" in response.data.decode()
    assert f"{model} was changed" in server.json("/health", status=503)["error"]["message"]


def test_a_model_that_can_never_wake_is_unhealthy(serve, make_gguf):
    model = make_gguf()
    server = serve("--sleep-idle-seconds", 1, model=model)
    wait_until(lambda: server.json("/props")["is_sleeping"])
    os.truncate(model, 100)
    assert f"{model} was changed" in server.json("/health", status=503)["error"]["message"]


def test_a_file_that_is_replaced_by_renaming_gives_the_same_replies(serve, make_gguf):
    model = make_gguf()
    server = serve(model=model)
    before = text_of(COMPLETIONS, server.json(COMPLETIONS, REQUEST))
    make_gguf(seed=1).replace(model)
    assert text_of(COMPLETIONS, server.json(COMPLETIONS, REQUEST)) == before
