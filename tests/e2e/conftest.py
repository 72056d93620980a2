"""Fixtures for the tests that drive the real binary.

SLUICE_BIN              the binary (default build/bin/sluice)
SLUICE_TEST_DEVICE      what the tests pass as --device (default cpu)
SLUICE_TEST_REAL_MODEL  a folder that holds SmolLM2-135M-Instruct (default: download it)
SLUICE_TEST_SEEING_MODEL  the same for SmolVLM-256M-Instruct
"""

import contextlib
import functools
import itertools
import os
import signal
from pathlib import Path

import pytest
import speaking
from driver import ROOT, Sluice
from serving import Server
from tiny import tiny_model

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEEING_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"

# A shell's background job ignores SIGINT, and so would the programs that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def binary():
    path = Path(os.environ.get("SLUICE_BIN", ROOT / "build/bin/sluice")).resolve()
    if not path.is_file():
        pytest.fail(f"{path} does not exist; build it, or set SLUICE_BIN", pytrace=False)
    return path


@pytest.fixture(scope="session")
def device():
    return os.environ.get("SLUICE_TEST_DEVICE", "cpu")


@pytest.fixture(scope="session")
def sluice(binary, device):
    return Sluice(binary, device)


@pytest.fixture(scope="session")
def make_gguf(tmp_path_factory):
    """Writes a model with `tiny_model`'s arguments and any further `settings`, and returns its path."""
    folder = tmp_path_factory.mktemp("models")
    numbers = itertools.count()

    def make(*args, settings=None, **options):
        model = tiny_model(*args, **options)
        model.settings |= settings or {}
        return model.write(folder / f"tiny{next(numbers)}.gguf")

    return make


@pytest.fixture(scope="session")
def tiny(make_gguf):
    """A two-layer llama with a vocabulary of 512, a context of 4096 and a ChatML template."""
    return make_gguf()


@pytest.fixture(scope="session")
def shared():
    """Reference data that is not the project's to publish."""
    for folder in (ROOT.parent / "shared", ROOT / "shared"):
        if (folder / "oracle").is_dir():
            return folder
    pytest.skip("the reference data in ../shared is absent")


def downloaded(repository, variable):
    if folder := os.environ.get(variable):
        return Path(folder).resolve()
    hub = pytest.importorskip("huggingface_hub")
    try:
        return Path(hub.snapshot_download(repository, allow_patterns=["*.json", "model.safetensors"]))
    except Exception as error:  # each way of being offline has an exception of its own
        pytest.skip(f"{repository} did not download ({type(error).__name__}); set {variable}")


@pytest.fixture(scope="session")
def real_model():
    return downloaded(REAL_MODEL, "SLUICE_TEST_REAL_MODEL")


@pytest.fixture(scope="session")
def seeing_model():
    return downloaded(SEEING_MODEL, "SLUICE_TEST_SEEING_MODEL")


@pytest.fixture
def start():
    """Starts a `Server`, which is stopped after the test."""
    with contextlib.ExitStack() as stack:

        def start_one(*command, port=None):
            server = Server(command, port)
            stack.callback(server.stop)
            return server

        yield start_one


@pytest.fixture(scope="session")
def speaker(make_gguf):
    """A tiny model whose template reasons, and calls tools in the given format."""

    @functools.cache
    def make(calls="hermes"):
        return make_gguf(template=speaking.template(calls), added_tokens=speaking.ADDED_TOKENS)

    return make


@pytest.fixture
def serve(start, binary, device, speaker):
    """Starts `sluice serve` with further flags."""

    def serve_one(*flags, model=None):
        return start(binary, "serve", "-m", model or speaker(), "--device", device, "-t", 1, "--port", 0, *flags)

    return serve_one


@pytest.fixture
def say(start, binary, speaker):
    """Starts a server whose model says the pieces, or babbles. tests/server/scripted_server.cpp has the settings."""
    program = binary.with_name("scripted_server")
    if not program.is_file():
        pytest.skip(f"{program} does not exist; build with -DSLUICE_TESTS=ON")

    def say_these(*pieces, calls="hermes", **settings):
        tokens = speaking.spell(pieces) if pieces else []
        flags = [f"{name}={value}" for name, value in settings.items()]
        return start(program, speaker(calls), *flags, *tokens, port=settings.get("port"))

    return say_these
