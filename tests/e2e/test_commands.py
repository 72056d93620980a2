"""Every command but `run`, and what they all do with their flags."""

import json
import math
import signal
import subprocess

import numpy as np
import pytest
from serving import wait_until

TEXT = "the shore is near and the sea is still, so start the other test then " * 12


@pytest.fixture
def command(sluice, device, tiny):
    return lambda name, *flags, **options: sluice(name, "-m", tiny, "--device", device, *flags, **options)


@pytest.mark.parametrize(
    "words",
    [
        [],
        ["launch"],
        ["inspect"],
        ["inspect", "-m"],
        ["inspect", "-m", "a", "-hf", "b/c"],
        ["inspect", "-m", "a", "-cx", "1"],
        ["inspect", "-m", "a", "-c", "many"],
        ["inspect", "-m", "a", "-c", "99999999999"],
        ["inspect", "-m", "a", "stray"],
        ["bench", "-m", "a", "-o", "xml"],
        ["logits", "-m", "a"],
    ],
)
def test_wrong_usage_has_status_2(sluice, words):
    result = sluice(*words, status=2)
    assert len(result.stderr.splitlines()) == (1 if words else 0)


def test_help_shows_the_short_spellings(sluice):
    assert "perplexity" in sluice("--help").stdout
    assert "-np,--parallel" in sluice("bench", "-h").stdout


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-c -5", "-c"),
        ("-c 2000000000", "-c"),
        ("-c 100000 --vram 8", "does not fit"),
        ("--vram 1", "does not fit"),
        ("--vram 0", "--vram"),
        ("--cache-ram -2", "--cache-ram"),
        ("-np 0", "-np"),
        ("-ub 0", "-ub"),
        ("-t 100000", "-t"),
        ("-ctk q4_1 -ctv q8_0", "f16, bf16, q8_0 or q4_0"),
        ("-ngl some", "-ngl"),
        ("-ncmoe -1", "-ncmoe"),
        ("--resident-experts 101", "--resident-experts"),
        ("--expert-profile absent", "absent"),
        ("--save-expert-profile counts", "a model with experts"),
        ("--host-experts npu", "npu"),
        ("--expert-stages 3", "--expert-stages"),
        ("--disable graphs,warp", "warp"),
        ("--disable warp --disable graphs", "warp"),
        ("--device tpu", "tpu"),
        ("--draft mtp", "no multi-token-prediction head"),
        ("--draft model", "-md"),
        ("--draft-min 5 --draft-max 2", "--draft-min"),
        ("--lora adapter.gguf", "--lora"),
        ("--temp -1", "temperature"),
        ("--top-p 1.5", "top_p"),
        ("-r 0", "-r"),
        ("-p 0 -n 0", "nothing"),
        ("-c 10", "-c"),
    ],
)
def test_an_impossible_setting_is_named(sluice, device, tiny, flags, cause):
    name = "inspect" if flags.startswith("--draft") else "bench"
    line = sluice.fails(name, "-m", tiny, "--device", device, *flags.split())
    assert line.startswith("error: ")
    assert cause in line


def test_a_llama_cpp_command_line_works(command):
    flags = "--jinja -fa on -b 2048 --no-mmap -ngl 99 -c 512 -np 2 -ub=32 -ctk q8_0 -ctv q8_0 --cpu-moe -fa --json"
    result = command("inspect", *flags.split())
    assert json.loads(result.stdout)["limits"] == {"context": 512, "parallel": 2, "ubatch": 32, "sequence_tokens": 512}
    for flag in ("--jinja", "-fa", "-b", "--no-mmap", "--cpu-moe"):
        assert f"{flag} has no effect" in result.stderr


def test_llama_cpp_names_of_devices(sluice, tiny):
    assert json.loads(sluice("inspect", "-m", tiny, "--device", "none", "--json").stdout)["device"] == "cpu"
    for theirs, ours in [("CUDA99", "cuda:99"), ("Vulkan99", "vulkan:99")]:
        assert sluice.fails("inspect", "-m", tiny, "-dev", theirs) == sluice.fails("inspect", "-m", tiny, "-dev", ours)


def test_a_value_is_never_taken_for_a_flag(sluice, tiny, tmp_path):
    for text in ("-hf", "--jinja", "[a,b]", "", " \n"):
        (tmp_path / "text").write_text(text)
        typed = sluice("tokenize", "-m", tiny, "-p", text).stdout
        assert typed == sluice("tokenize", "-m", tiny, "-f", tmp_path / "text").stdout
        assert typed == sluice("tokenize", "-m", tiny, stdin=text).stdout
        assert bool(json.loads(typed)) == bool(text)


def test_tokenize_flags(sluice, make_gguf):
    model = make_gguf(settings={"tokenizer.ggml.add_bos_token": True})

    def ids(*flags):
        return json.loads(sluice("tokenize", "-m", model, "-p", "<|im_end|>", *flags).stdout)

    assert ids() == [0, 2]
    assert ids("--no-bos") == [2]
    assert 2 not in ids("--no-parse-special")


def test_devices_lists_the_one_under_test(sluice, device):
    assert any(line.startswith(device) and "unusable" not in line for line in sluice("devices").stdout.splitlines())


def test_inspect_gives_every_op_a_kernel(command, device):
    report = json.loads(command("inspect", "--json").stdout)
    assert report["model"]["layers"] == 2
    assert report["limits"]["context"] == 4096
    assert report["memory"]["cache"] >= 4096 * 2 * 2 * 128 * 2
    assert [op["op"] for op in report["ops"]].count("attention") == 2
    text = command("inspect").stdout
    for op in report["ops"]:
        assert op["device"].startswith(device)
        assert op["prompt_kernel"] and op["prompt_kernel"] in text
        assert op["generated_kernel"] and op["generated_kernel"] in text


def test_the_default_context_shrinks_to_a_memory_cap(sluice, device, make_gguf):
    model = make_gguf(context=1 << 22)
    report = json.loads(sluice("inspect", "-m", model, "--device", device, "--json", "--vram", 1200).stdout)
    assert 512 < report["limits"]["context"] < 1 << 22
    assert 1180 << 20 < report["memory"]["total"] + report["memory"]["driver"] <= 1200 << 20


@pytest.mark.parametrize(("ids", "cause"), [("", "no token ids"), ("1 x", "'x'"), ("1 512", "512"), ("-1", "-1")])
def test_logits_refuses_bad_ids_and_keeps_the_old_output(sluice, tiny, tmp_path, ids, cause):
    (tmp_path / "ids").write_text(ids)
    (tmp_path / "out").write_text("old")
    assert cause in sluice.fails("logits", "-m", tiny, "--tokens-file", tmp_path / "ids", "-o", tmp_path / "out")
    assert (tmp_path / "out").read_text() == "old"


def test_no_output_overwrites_an_input(sluice, make_gguf, tmp_path):
    model = make_gguf()
    before = model.read_bytes()
    (ids := tmp_path / "ids").write_text("1 2")
    (tmp_path / "link").symlink_to(model)
    (tmp_path / "config.json").write_text("{}")
    for output in (model, tmp_path / "link", tmp_path / "config.json", ids):
        assert "would overwrite" in sluice.fails("logits", "-m", model, "--tokens-file", ids, "-o", output)
    for flag in ("--save-expert-profile", "--log-file"):
        for command in (["inspect"], ["bench"], ["run", "-p", "hi"], ["serve", "--port", 0]):
            assert "would overwrite" in sluice.fails(*command, "-m", model, flag, model)
    for command in (["run", "-f", ids], ["serve", "--port", 0, "--api-key-file", ids]):
        assert "would overwrite the input" in sluice.fails(*command, "-m", model, "--log-file", ids)
    assert (model.read_bytes(), ids.read_text()) == (before, "1 2")


def test_perplexity_scores_carriage_returns(sluice, tiny, tmp_path):
    text = "a\r\n" * 40 + "a"
    (tmp_path / "text").write_bytes(text.encode("utf-16"))
    tokens = json.loads(sluice("tokenize", "-m", tiny, "-p", text).stdout)
    assert f"has {len(tokens)} tokens" in sluice.fails("perplexity", "-m", tiny, "-f", tmp_path / "text")


def test_logits_do_not_depend_on_the_chunk_or_the_cache_layout(sluice, tiny):
    tokens = np.random.default_rng(0).integers(0, 512, 200)
    whole = sluice.logits(tiny, tokens, "--decode-from", 150)
    assert whole.shape == (200, 512)
    for flags in (["-ub", 7], ["-np", 3, "--no-kv-unified"], ["-np", 3, "-c", 1000]):
        assert np.array_equal(whole, sluice.logits(tiny, tokens, "--decode-from", 150, *flags))


def test_perplexity_scores_the_second_half_of_each_chunk(sluice, device, make_gguf, tmp_path):
    model = make_gguf(settings={"tokenizer.ggml.add_bos_token": True})
    (tmp_path / "text").write_text(TEXT + "\n")
    tokens = json.loads(sluice("tokenize", "-m", model, "-p", TEXT).stdout)
    losses = []
    for start in (0, 160):
        chunk = [0, *tokens[start + 1 : start + 160]]
        logits = sluice.logits(model, chunk).astype(np.float64)
        losses += [np.log(np.exp(logits[at]).sum()) - logits[at, chunk[at + 1]] for at in range(80, 159)]

    flags = ["perplexity", "-m", model, "--device", device, "-f", tmp_path / "text"]
    words = sluice(*flags, "-c", 160, "--chunks", 2).stdout.split()
    assert float(words[2]) == pytest.approx(math.exp(np.mean(losses)), rel=1e-5)
    assert "fewer than one chunk" in sluice.fails(*flags, "-c", 4000)


def test_a_second_input_file_is_refused(command, tmp_path):
    for words in (["perplexity", "-f"], ["logits", "-o", tmp_path / "out", "--tokens-file"]):
        assert "would replace the one before" in command(*words, "one", words[-1], "two", status=2).stderr


def test_logits_that_are_stopped_leave_no_file(binary, device, tiny, tmp_path):
    (tmp_path / "ids").write_text("5 " * 100_000)
    flags = ["--device", device, "-t", "1", "--tokens-file", tmp_path / "ids", "--decode-from", "0"]
    with subprocess.Popen([binary, "logits", "-m", tiny, *flags, "-o", tmp_path / "out.npy"]) as process:
        wait_until(lambda: any(draft.stat().st_size for draft in tmp_path.glob("out*")))
        process.terminate()
    assert (process.returncode, list(tmp_path.glob("out*"))) == (-signal.SIGTERM, [])


def test_bench_reports_each_test(command):
    flags = ["-p", "32", "-n", "0,8", "-d", "0,70", "-np", "1,3", "-r", 2, "-o", "jsonl"]
    rows = [json.loads(line) for line in command("bench", *flags).stdout.splitlines()]
    assert [row["test"] for row in rows] == ["pp32", "tg8", "tg8x3", "pp32@70", "tg8@70", "tg8@70x3"]
    assert [rows[-1][key] for key in ("n_prompt", "n_gen", "n_depth", "n_parallel")] == [0, 8, 70, 3]
    for row in rows:
        assert len(row["samples_ts"]) == 2
        assert row["avg_ts"] == pytest.approx(np.mean(row["samples_ts"]), rel=1e-4)
        assert row["bandwidth_share"] > 0

    weights = 2 * (2 * 256 * 256 + 2 * 128 * 256 + 3 * 256 * 256) + 512 * 256
    keys = np.mean(range(71, 79))
    row = rows[-1]
    assert row["gb_per_s"] * 1e9 / row["avg_ts"] == pytest.approx(2 * weights / 3 + keys * 2 * 2 * 128 * 2, rel=1e-4)
    assert row["tflops"] * 1e12 / row["avg_ts"] == pytest.approx(2 * weights + keys * 2 * 4 * 256, rel=1e-4)

    def digests(*more):
        return [json.loads(line)["token_digest"] for line in command("bench", *flags, *more).stdout.splitlines()]

    assert digests("-ub", 16, "--no-kv-unified") == [row["token_digest"] for row in rows]
    assert digests("--seed", 5)[-1] != row["token_digest"]
    assert "| tg8 " in command("bench", "-p", 0, "-n", 8, "-r", 1).stdout
