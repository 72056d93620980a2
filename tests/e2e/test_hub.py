"""`sluice pull` against a mock hub."""

import json
import os
import random
import resource
import shutil
import signal
import struct
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from mock_hub import MockHub, blob_hash
from serving import free_port

REPO = MockHub.repository
GGUF = "model-Q4_K_M.gguf"
WEIGHTS = random.Random(0).randbytes(300_000)
FOLDER = {"config.json": b"{}", "tokenizer.json": b"{ }", "generation_config.json": b"", "model.safetensors": WEIGHTS}
QUANTS = ["mmproj-Q4_K_M.gguf", "m-BF16.gguf", "m.f16.gguf", "m-Q4_K_M.gguf", "m-Q4_K.gguf", "m-UD-Q4_K_XL.gguf"]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    hub = MockHub()
    hub.files = {GGUF: WEIGHTS}
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("HF_ENDPOINT", hub.urls[0])
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield hub
    hub.close()


@pytest.fixture
def pull(sluice, hub):
    return lambda reference=REPO, **env: Path(sluice("pull", reference, env=env).stdout.strip())


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "hub/models--owner--model"


def named(names):
    return {name: name.encode() for name in names}


def leave_partial(cache, content):
    (cache / "blobs").mkdir(parents=True)
    (cache / "blobs" / f"{blob_hash(GGUF, WEIGHTS)}.incomplete").write_bytes(content)


def run_huggingface_hub(**env):
    pytest.importorskip("huggingface_hub")
    code = f"import huggingface_hub; print(huggingface_hub.hf_hub_download('{REPO}', '{GGUF}'))"
    env = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"} | env
    return Path(subprocess.check_output([sys.executable, "-c", code], env=env, text=True).strip())


def test_huggingface_hub_finds_what_sluice_pulled(pull, hub, cache):
    path = pull()
    assert path == cache / "snapshots" / hub.commit / GGUF
    assert os.readlink(path) == f"../../blobs/{blob_hash(GGUF, WEIGHTS)}"
    assert path.read_bytes() == WEIGHTS
    assert run_huggingface_hub(HF_HUB_OFFLINE="1") == path


def test_sluice_finds_what_huggingface_hub_pulled(pull, hub):
    path = run_huggingface_hub()
    assert pull(HF_HUB_OFFLINE="1") == pull() == path
    assert len(hub.downloads) == 1


def test_hub_cache_variable(pull, tmp_path):
    assert pull(HF_HUB_CACHE=str(tmp_path / "other")).is_relative_to(tmp_path / "other/models--owner--model")


@pytest.mark.parametrize(
    ("quant", "name"),
    [
        ("", "m-Q4_K_M.gguf"),
        (":q4_k", "m-Q4_K.gguf"),
        (":F16", "m.f16.gguf"),
        (":Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        (":m-BF16.gguf", "m-BF16.gguf"),
    ],
)
def test_chooses_one_quantization(pull, hub, quant, name):
    hub.files = named(QUANTS)
    assert pull(REPO + quant).read_text() == name
    assert hub.downloads == [(name, 0), ("mmproj-Q4_K_M.gguf", 0)]


@pytest.mark.parametrize(
    ("chosen", "others"),
    [
        ("mmproj-F16.gguf", ["mmproj-BF16.gguf", "mmproj-F32.gguf"]),
        ("mmproj-x-f32.gguf", ["mmproj-x-Q8_0.gguf", "mmproj-other-f16.gguf"]),
        ("x.mmproj-Q8_0.gguf", ["other/mmproj-F16.gguf"]),
    ],
)
def test_an_image_encoder_comes_and_goes_with_its_model(sluice, pull, hub, chosen, others):
    hub.files = named(["x-Q8_0.gguf", *others]) | {chosen: gguf_of("clip")}
    sluice("pull", REPO, "--no-mmproj")
    assert hub.downloads == [("x-Q8_0.gguf", 0)]
    encoder = pull().with_name(chosen)
    assert hub.downloads[1:] == [(chosen, 0)] and encoder.exists()
    sluice("rm", f"{REPO}:Q8_0")
    assert not encoder.exists()


def test_never_chooses_a_projector(pull, hub):
    hub.files = named(["mmproj-Q4_K_M.gguf", "odd name #1.gguf"])
    assert pull().read_text() == "odd name #1.gguf"


def test_absent_quantization_lists_the_others(sluice, hub):
    hub.files = named(QUANTS)
    assert "no Q2_K; it has BF16, Q4_K, Q4_K_M, Q4_K_XL, f16" in sluice.fails("pull", f"{REPO}:Q2_K")


def test_split_gguf(sluice, pull, hub):
    shards = [f"Q8_0/m-Q8_0-0000{index}-of-00003.gguf" for index in (1, 2, 3)]
    hub.files = named([*shards[1:], *QUANTS])
    assert shards[0] in sluice.fails("pull", f"{REPO}:Q8_0")
    assert hub.downloads == []
    hub.files |= named(shards)
    first = pull(f"{REPO}:Q8_0")
    assert [path.read_text() for path in sorted(first.parent.iterdir())] == shards
    assert first.read_text() == shards[0]
    first.with_name(Path(shards[2]).name).resolve().unlink()
    assert "not in the cache" in sluice.fails("pull", f"{REPO}:Q8_0", env={"HF_HUB_OFFLINE": "1"})


def test_an_update_takes_no_encoder_away(sluice, pull, hub):
    def cached_encoder():
        return pull(HF_HUB_OFFLINE="1").with_name("mmproj-F16.gguf").read_bytes()

    encoder = gguf_of("clip")
    hub.files = named(["x-Q8_0.gguf"]) | {"mmproj-F16.gguf": encoder}
    pull()
    hub.commit = "b" * 40
    sluice("pull", REPO, "--no-mmproj")
    assert cached_encoder() == encoder
    hub.commit, hub.files["mmproj-F16.gguf"], hub.damage = "c" * 40, encoder + b"new", lambda data: data[:-1] + b"?"
    sluice.fails("pull", REPO)
    assert cached_encoder() == encoder


def test_no_other_file_is_taken_for_the_model(sluice, pull, hub):
    hub.files = named(["a-imatrix.gguf", "x-q4_0-imatrix.gguf"])
    assert pull().name == "x-q4_0-imatrix.gguf"
    assert "no GGUF file x.gguf.part1of2" in sluice.fails("pull", f"hf.co/{REPO}/blob/main/x.gguf.part1of2")


def test_folder_has_only_the_files_needed(sluice, pull, hub):
    hub.files = FOLDER | named(["README.md", "pytorch_model.bin", "onnx/model.safetensors", "consolidated.safetensors"])
    assert {path.name: path.read_bytes() for path in pull().iterdir()} == FOLDER
    assert "no GGUF files" in sluice.fails("pull", f"{REPO}:Q8_0")


def test_folder_brings_every_chat_template(pull, hub):
    names = ["chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja"]
    hub.files = FOLDER | named(names)
    folder = pull()
    assert [(folder / name).read_text() for name in names] == names


def test_folder_with_kimis_tokenizer(pull, hub):
    hub.files = named(["config.json", "tiktoken.model", "tokenizer_config.json", "model.safetensors"])
    assert {path.name: path.read_bytes() for path in pull().iterdir()} == hub.files


def test_sharded_folder(pull, hub):
    index = json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors", "c": "1.safetensors"}}).encode()
    needed = named(["config.json", "tokenizer.json", "1.safetensors", "2.safetensors"])
    needed["model.safetensors.index.json"] = index
    hub.files = needed | named(["consolidated.safetensors"])
    assert {path.name: path.read_bytes() for path in pull().iterdir()} == needed
    assert pull(HF_HUB_OFFLINE="1") == pull()


def test_new_commit_fetches_only_what_changed(pull, hub, cache):
    hub.files = dict(FOLDER)
    pull()
    hub.commit, hub.files["config.json"], hub.downloads = "b" * 40, b'{"new": 1}', []
    assert (pull() / "config.json").read_bytes() == b'{"new": 1}'
    assert hub.downloads == [("config.json", 0)]
    assert (cache / "refs/main").read_text() == hub.commit


def test_cached_model_needs_no_hub(sluice, pull, hub, monkeypatch):
    assert "HF_HUB_OFFLINE" in sluice.fails("pull", REPO, env={"HF_HUB_OFFLINE": "1"})
    assert "not in the cache" in sluice.fails(
        "pull", REPO, env={"LLAMA_ARG_OFFLINE": "1", "LLAMA_ARG_CONTEXT_SHIFT": "1"}
    )
    assert hub.tokens_seen["hub"] == set()  # it was never asked
    path = pull()
    assert Path(sluice("pull", REPO, "--offline").stdout.strip()) == path
    hub.status = 503
    assert f"using the cached {path}" in sluice("inspect", "-hf", REPO, status=None).stderr
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    assert f"using the cached {path}" in sluice("inspect", "-hf", REPO, status=None).stderr
    assert "no answer from" in sluice.fails("pull", REPO)
    assert "no answer from" in sluice.fails("pull", f"{REPO}:Q8_0")


def test_broken_connections_resume(pull, hub):
    hub.cuts = [1000] * 6
    assert pull().read_bytes() == WEIGHTS
    assert hub.downloads == [(GGUF, 1000 * index) for index in range(7)]


@pytest.mark.parametrize(
    ("partial", "ranges", "starts"),
    [
        (WEIGHTS[:5000], True, [5000]),
        (WEIGHTS[:5000], False, [0]),
        (WEIGHTS, True, []),
        (b"wrong", True, [5, 0]),
        (WEIGHTS + b"x", True, [0]),
    ],
    ids=["part", "server without ranges", "all", "wrong bytes", "too long"],
)
def test_continues_an_earlier_download(pull, hub, cache, partial, ranges, starts):
    leave_partial(cache, partial)
    hub.ranges = ranges
    assert pull().read_bytes() == WEIGHTS
    assert hub.downloads == [(GGUF, start) for start in starts]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_killed_pull_keeps_its_bytes_and_leaves_no_model(binary, sluice, pull, hub, how):
    stalled, release = threading.Event(), threading.Event()
    hub.cuts = [1000]
    hub.before_download = lambda: len(hub.downloads) == 2 and (stalled.set(), release.wait(60))
    with subprocess.Popen([binary, "pull", REPO]) as process:
        assert stalled.wait(60)
        process.send_signal(how)
        assert process.wait(20) != 0
    release.set()
    assert "not in the cache" in sluice.fails("pull", REPO, env={"HF_HUB_OFFLINE": "1"})
    assert pull().read_bytes() == WEIGHTS
    assert hub.downloads[-1] == (GGUF, 1000)


@pytest.mark.parametrize("files", [{GGUF: WEIGHTS}, FOLDER], ids=["gguf", "folder"])
def test_disk_that_fills_up_leaves_no_model(binary, sluice, pull, hub, files):
    hub.files = files
    result = subprocess.run(
        [binary, "pull", REPO],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
        restore_signals=False,  # so that the write fails, as on a full disk, and no signal is sent
        capture_output=True,
        check=False,
    )
    assert result.returncode == 1
    assert b"cannot write" in result.stderr
    assert "not in the cache" in sluice.fails("pull", REPO, env={"HF_HUB_OFFLINE": "1"})
    path = pull()
    assert (path if path.is_file() else path / "model.safetensors").read_bytes() == WEIGHTS
    assert hub.downloads[-1][1] == 100_000


def test_room_for_all_shards_is_checked_first(sluice, hub, tmp_path):
    hub.files = named(f"m-0000{index}-of-00003.gguf" for index in (1, 2, 3))
    hub.listed_size = shutil.disk_usage(tmp_path).free // 2
    assert "HF_HOME moves the cache" in sluice.fails("pull", REPO)
    assert hub.downloads == []


def test_failed_update_leaves_the_cached_model_in_use(sluice, pull, hub, cache):
    path = pull()
    hub.commit, hub.files, hub.damage = "b" * 40, {GGUF: WEIGHTS + b"new"}, lambda content: content[::-1]
    assert "does not match the hub's hash" in sluice.fails("pull", REPO)
    assert f"using the cached {path}" in sluice("inspect", "-hf", REPO, status=None).stderr
    assert pull(HF_HUB_OFFLINE="1") == path
    assert (cache / "refs/main").read_text() == "a" * 40


@pytest.mark.parametrize("header", [{"RateLimit": '"api";r=0;t=1'}, {"Retry-After": 1}])
def test_waits_out_a_rate_limit(sluice, hub, header):
    hub.refusals = [(429, header)]
    assert "waiting 1 s" in sluice("pull", REPO).stderr
    hub.refusals = [(429, {"Retry-After": 3600})]
    assert "HTTP 429" in sluice.fails("pull", f"{REPO}:Q8_0")


@pytest.mark.parametrize("files", [{GGUF: WEIGHTS}, FOLDER], ids=["sha256", "git"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [(lambda content: content[::-1], "hash"), (lambda content: content + b"x", "more than")],
    ids=["changed", "longer"],
)
def test_damaged_file_is_never_used(sluice, pull, hub, cache, files, damage, cause):
    hub.files, hub.damage = files, damage
    assert cause in sluice.fails("pull", REPO)
    assert not (cache / "snapshots").exists()
    hub.damage = lambda content: content
    assert pull().exists()


def test_racing_pulls_download_once(pull, hub):
    hub.before_download = lambda: time.sleep(0.3)
    with ThreadPoolExecutor() as pool:
        assert [path.read_bytes() for path in pool.map(pull, [REPO] * 3)] == [WEIGHTS] * 3
    assert hub.downloads == [(GGUF, 0)]


def test_races_huggingface_hub(pull, hub):
    with ThreadPoolExecutor() as pool:
        ours = []
        hub.before_download = lambda: ours or (ours.append(pool.submit(pull)), time.sleep(0.3))
        theirs = run_huggingface_hub()
        assert ours[0].result() == theirs
    assert theirs.read_bytes() == WEIGHTS


def test_what_another_program_appends_is_caught(pull, hub, cache):
    leave_partial(cache, WEIGHTS[:5000])
    (partial,) = (cache / "blobs").iterdir()
    hub.before_download = lambda: len(hub.downloads) == 1 and partial.write_bytes(WEIGHTS[:5000] + WEIGHTS)
    assert pull().read_bytes() == WEIGHTS


def test_racing_pulls_where_locks_exclude_nobody(pull, hub, cache, tmp_path):
    source = "int flock(int file, int how) { return 0; }"
    library = tmp_path / "no_locks.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-o", library, "-"], input=source, text=True, check=True)
    hub.before_download = threading.Barrier(2, timeout=60).wait
    env = {"LD_PRELOAD": str(library), "ASAN_OPTIONS": "verify_asan_link_order=0"}
    with ThreadPoolExecutor() as pool:
        paths = list(pool.map(lambda _: pull(**env), range(2)))
    assert [path.read_bytes() for path in paths] == [WEIGHTS] * 2
    assert [path.name for path in (cache / "blobs").iterdir()] == [blob_hash(GGUF, WEIGHTS)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_token_file_as_windows_saves_it(pull, hub, tmp_path, encoding):
    (tmp_path / "token").write_bytes("\ufefffrom-file\r\n".encode(encoding))
    pull()
    assert hub.tokens_seen["hub"] == {"Bearer from-file"}


@pytest.mark.parametrize(("env", "token"), [({"HF_TOKEN": "from-env"}, "from-env"), ({}, "from-file")])
def test_token_goes_to_the_hub_alone(pull, hub, tmp_path, env, token):
    (tmp_path / "token").write_text("from-file\n")
    pull(**env)
    assert hub.tokens_seen == {"hub": {f"Bearer {token}"}, "store": {None}}


@pytest.mark.parametrize(("status", "cause"), [(401, "HF_TOKEN"), (404, "check the name"), (200, "HF_ENDPOINT")])
def test_refusal_names_the_remedy(sluice, hub, status, cause):
    hub.status = status
    assert cause in sluice.fails("pull", REPO)


@pytest.mark.parametrize("name", ["../../../out.gguf", "a/../../out.gguf", "a//b.gguf", "a\\b.gguf", "a\nb.gguf"])
def test_unsafe_file_name_is_refused(sluice, hub, cache, name):
    hub.files = named([name])
    assert "unsafe name" in sluice.fails("pull", REPO)
    assert not cache.exists()


def test_unsafe_shard_commit_or_hash_is_refused(sluice, hub):
    hub.listed_hash = "../" + "a" * 61
    assert "hash" in sluice.fails("pull", REPO)
    hub.files = named(["config.json", "tokenizer.json"])
    hub.files["model.safetensors.index.json"] = b'{"weight_map": {"a": "../out.safetensors"}}'
    assert "unsafe name" in sluice.fails("pull", REPO)
    hub.commit = "../" + "a" * 37
    assert "commit" in sluice.fails("pull", REPO)


@pytest.mark.parametrize("reference", ["../model", "a/b/c", "a--b", "a/b?c", ":Q8_0", "https://example.invalid/a/b"])
def test_malformed_reference(sluice, hub, reference):
    assert "OWNER/NAME" in sluice.fails("pull", reference)


def test_unwritable_cache(sluice, hub, tmp_path):
    (tmp_path / "hub").write_text("a file")
    assert str(tmp_path / "hub") in sluice.fails("pull", REPO)


@pytest.mark.parametrize("head", ["eagle3-x-Q8_0.gguf", "x-EAGLE3-Q8_0.gguf", "dflash2-x-Q8_0.gguf", "x-MTP-Q8_0.gguf"])
def test_never_chooses_a_drafting_head(sluice, pull, hub, head):
    hub.files = {"x-MXFP4.gguf": WEIGHTS, head: WEIGHTS[:20_000]}
    assert pull().name == "x-MXFP4.gguf"
    assert hub.downloads == [("x-MXFP4.gguf", 0)]
    assert Path(sluice("pull", REPO, "-hff", head).stdout.strip()).name == head


def test_mtp_within_a_name_can_be_a_whole_model(pull, hub):
    hub.files = {"x-MTP-Q4_K_M.gguf": WEIGHTS[:90_000], "x-BF16.gguf": WEIGHTS}
    assert pull().name == "x-MTP-Q4_K_M.gguf"


@pytest.mark.parametrize(("quant", "head"), [("Q8_0", "mtp-x-Q8_0.gguf"), ("Q5_K_M", "mtp-x-Q4_0.gguf")])
def test_the_nearest_head_comes_with_its_model(pull, hub, quant, head):
    heads = ["mtp-x-BF16.gguf", "mtp-x-Q4_0.gguf", "mtp-x-Q8_0.gguf", "mtp-other-Q5_K_M.gguf"]
    hub.files = named(["x-Q8_0.gguf", "x-Q5_K_M.gguf", *heads])
    assert pull(f"{REPO}:{quant}").name == f"x-{quant}.gguf"
    assert hub.downloads == [(f"x-{quant}.gguf", 0), (head, 0)]


def test_a_dflash_drafter_comes_only_when_it_is_asked_for_and_goes_with_its_model(sluice, hub, cache):
    hub.files = named(["x-Q8_0.gguf", "mtp-x-Q8_0.gguf", "dflash-x-Q8_0.gguf", "dflash-x-BF16.gguf"])
    sluice.fails("run", "-hf", REPO, "--spec-type", "draft-dflash", "-p", "hi")  # these files are no models
    assert hub.downloads == [("x-Q8_0.gguf", 0), ("dflash-x-Q8_0.gguf", 0)]
    sluice("rm", f"{REPO}:Q8_0")
    assert list((cache / "blobs").iterdir()) == []


@pytest.mark.parametrize("command", [["run", "-p", "hi"], ["bench"], ["serve", "--port", 0], ["inspect"]])
@pytest.mark.parametrize(
    ("flags", "beside"),
    [
        (["--draft", "mtp"], ["mtp-x-Q8_0.gguf"]),
        (["-hfd", f"{REPO}:Q2_K"], ["x-Q2_K.gguf"]),
        (["-hfd", f"{REPO}:Q2_K", "--spec-type", "ngram-mod"], ["x-Q2_K.gguf"]),
        (["-hfd", f"{REPO}:Q2_K", "--draft", "lookup"], []),
    ],
)
def test_every_command_fetches_just_what_it_will_draft_with(sluice, hub, command, flags, beside):
    hub.files = named(["x-Q8_0.gguf", "mtp-x-Q8_0.gguf", "x-Q2_K.gguf"])
    log = sluice(*command, "-hf", REPO, *flags, status=1).stderr  # these files are no models
    assert {name for name, _ in hub.downloads} == {"x-Q8_0.gguf", *beside}
    assert ("-hfd has no effect" in log) == (not beside)


def gguf_of(architecture):
    def text(string):
        return struct.pack("<Q", len(string)) + string.encode()

    settings = text("general.alignment") + struct.pack("<II", 4, 32)
    settings += text("general.architecture") + struct.pack("<I", 8) + text(architecture)
    return b"GGUF" + struct.pack("<IQQ", 3, 0, 2) + settings + WEIGHTS


def test_an_unknown_family_is_refused_from_its_first_bytes(sluice, pull, hub, cache):
    hub.files, hub.cuts = {GGUF: gguf_of("wombat")}, [200, 200]
    assert 'unknown model family "wombat"' in sluice.fails("pull", REPO)
    assert 'unknown model family "wombat"' in sluice.fails("run", "-hf", REPO, "-p", "Hi")
    assert hub.downloads == [(GGUF, 0)] * 2
    assert list((cache / "blobs").iterdir()) == []

    hub.files, hub.downloads = FOLDER | {"config.json": b'{"model_type": "wombat"}'}, []
    assert 'unknown model family "wombat"' in sluice.fails("pull", REPO)
    assert hub.downloads == [("config.json", 0)]

    hub.files = {GGUF: gguf_of("llama"), "mtp-model-Q8_0.gguf": gguf_of("wombat")}
    assert [path.name for path in pull().parent.glob("*.gguf")] == [GGUF]


def test_waits_for_a_busy_hub(sluice, hub):
    hub.refusals = [(503, {})] * 2
    assert "waiting 2 s for the hub" in sluice("pull", REPO).stderr


def test_an_expired_token_does_not_hinder_a_public_model(sluice, hub):
    result = sluice("pull", REPO, "-hft", "expired")
    assert Path(result.stdout.strip()).read_bytes() == WEIGHTS
    assert "does not accept your token" in result.stderr
    hub.status = 401
    assert "renew HF_TOKEN" in sluice.fails("pull", REPO, env={"HF_TOKEN": "expired"})


@pytest.mark.parametrize(
    ("reference", "name"),
    [
        (f"https://huggingface.co/{REPO}", "m-Q4_K_M.gguf"),
        (f"https://huggingface.co/{REPO}/tree/main/", "m-Q4_K_M.gguf"),
        (f"hf.co/{REPO}:BF16", "m-BF16.gguf"),
        (f"huggingface.co/{REPO}?show_file_info=m.f16.gguf", "m.f16.gguf"),
        (f"https://hf.co/{REPO}/resolve/main/sub/a%20b.gguf?download=true", "sub/a b.gguf"),
    ],
)
def test_an_address_names_its_model(pull, hub, reference, name):
    hub.files = named([*QUANTS, "sub/a b.gguf"])
    assert pull(reference).read_text() == name


def test_every_request_has_a_range_and_none_is_too_long(sluice, pull, hub, tmp_path):
    pull()
    assert hub.ranges_seen == ["bytes=0-"]
    if shutil.disk_usage(tmp_path).free < 6 << 30:
        pytest.skip("the disk has no room for the size that is to be listed")
    hub.files, hub.listed_size = named(["big-Q8_0.gguf"]), 5 << 30
    hub.before_download = lambda: setattr(hub, "status", 404)
    sluice.fails("pull", f"{REPO}:Q8_0")
    assert hub.ranges_seen[1] == f"bytes=0-{(4 << 30) - 1}"


def test_list_and_rm(sluice, pull, hub, cache):
    def listed():
        return [line.split()[0] for line in sluice("list").stdout.splitlines()]

    assert listed() == []
    shards = [f"Q8_0/m-Q8_0-0000{index}-of-00002.gguf" for index in (1, 2)]
    hub.files = named([*shards, "mtp-m-Q8_0.gguf"]) | dict.fromkeys(["m-Q4_K.gguf", "m-UD-Q4_K.gguf"], WEIGHTS)
    kept = [pull(f"{REPO}:{quant}") for quant in ("Q8_0", "Q4_K", "UD-Q4_K")][-1]
    hub.repository, hub.files = "owner/folder", FOLDER
    pull("owner/folder")
    assert listed() == ["owner/folder", f"{REPO}:Q4_K", f"{REPO}:Q8_0", f"{REPO}:m-UD-Q4_K.gguf"]
    assert sluice("serve", "--cache-list").stdout == sluice("list").stdout

    for absent in (f"{REPO}:Q2_K", "owner/other", "owner/folder:Q8_0"):
        assert "not in the cache" in sluice.fails("rm", absent)
    for space in ("", " ", "\r"):
        assert "no QUANT" in sluice.fails("rm", f"{REPO}:{space}")
    assert "is no model" in sluice.fails("rm", f"hf.co/{REPO}/blob/main/README.md")
    sluice("rm", f"{REPO}:Q8_0")
    sluice("rm", f"{REPO}:Q4_K")
    assert listed() == ["owner/folder", f"{REPO}:Q4_K"]
    assert kept.read_bytes() == WEIGHTS, "a blob that another file shares stays"
    sluice("rm", f"{REPO}:Q4_K")
    assert list((cache / "blobs").iterdir()) == []
    sluice("rm", "owner/folder")
    assert listed() == []
