"""llama-server's command lines carry over: each option is obeyed, is needless, or is refused with the reason."""

import fcntl
import json
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
import speaking
from serving import CHAT, Client, request_for
from tiny_families import family_model

# Every spelling and variable of llama-server, November 2026.
NAMES = Path(__file__).with_name("llama_server_options.txt").read_text().split()
ANSWERED_AT_ONCE = {"-h", "--help", "--usage", "--version", "--list-devices", "-cl", "--cache-list"}

# Each starts, or is refused in one message that names all of these.
COMMAND_LINES = [
    ("-m MODEL -c 2048", []),
    ("-m MODEL -c 4096 -np 4 -cb --metrics --slots -to 600", []),
    ("-hf owner/model:Q4_K_M --jinja -ngl 99 -fa on -sm layer --temp 0.6 --top-k 20 --top-p 0.95 --min-p 0", []),
    ("-hf owner/model --ctx-size 0 --jinja -ub 2048 -b 2048 --n-cpu-moe 22 --reasoning-format none", []),
    ("--hf-repo owner/model --hf-file m-Q4_K_M.gguf --offline --no-webui -np -1 --cache-ram -1", []),
    ("-m MODEL --threads -1 --n-gpu-layers 99 -ot '.ffn_.*_exps.=CPU' --prio 3 --seed 3407 --cache-type-k q8_0", []),
    ("-m MODEL -c 8192 --rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 4096 --no-context-shift", []),
    ("-m MODEL --alias coder,gpt-4o --api-key secret --chat-template chatml --no-mmap --mlock", []),
    ("-m MODEL -md MODEL --spec-draft-n-max 16 --spec-draft-n-min 1 --spec-draft-p-min 0.75 -ngld 99", []),
    ("-hf owner/model -hfd owner/model --spec-type draft-simple --draft-max 8", []),
    ("-m MODEL --spec-type ngram-mod --spec-ngram-mod-n-match 24 --spec-default", []),
    ("-m MODEL --reasoning off --reasoning-budget 512 --reasoning-budget-message ' Time is up.'", []),
    ("""-m MODEL --chat-template-kwargs '{"preserve_thinking": true}' --reasoning-effort high --fit on""", []),
    ("-m MODEL --ctx_size 1024 --n_gpu_layers -1 --top_k 40 --repeat_penalty 1.0 --flash_attn auto", []),
    ("-m MODEL --dry-multiplier 0.8 --xtc-probability 0.5 --typical 0.9 --top-n-sigma 1 --mirostat 0", []),
    ("-m MODEL -ctk q4_0 -ctv q4_0 --cache-reuse 256 --swa-full -kvu --load-mode none -mg 0 -v --log-colors off", []),
    ("-hf owner/model --no-mmproj --no-mmproj-offload --image-min-tokens 1024 --image-max-tokens -1", []),
    ("-m MODEL --mmproj-url mmproj.gguf --media-path pictures", ["--mmproj-url", "--media-path"]),
    ("-m MODEL -sm row --rpc box:50052", ["-sm", "--rpc"]),
    ("-m MODEL --device cpu -ts 3,1", ["-ts"]),
    ("-m MODEL --lora a.gguf --context-shift --mirostat 2", ["--lora", "--context-shift", "--mirostat"]),
    ("-m MODEL --ssl-key-file k.pem --ssl-cert-file c.pem --api-prefix /llm", ["--ssl-key-file", "--api-prefix"]),
    ("-m MODEL --chat-template llama2 -ot 'attn_.*=CPU' --tools all", ["--chat-template", "-ot", "--tools"]),
    ("--fim-qwen-7b-default", ["-hf"]),
]


@pytest.mark.parametrize(("line", "lacking"), COMMAND_LINES)
def test_a_command_line_starts_or_names_what_is_lacking(sluice, start, tiny, tmp_path, monkeypatch, line, lacking):
    snapshot = tmp_path / "models--owner--model/snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    (snapshot / "m-Q4_K_M.gguf").symlink_to(tiny)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    words = ["serve", *(tiny if word == "MODEL" else word for word in shlex.split(line)), "--port", 0]
    if lacking:
        (message,) = sluice(*words, status=1).stderr.splitlines()
        assert all(f"{name} " in message for name in lacking)
    else:
        server = start(sluice.binary, *words, "--device", sluice.device)
        reply = server.json(CHAT, request_for(CHAT, "Hi") | {"max_tokens": 2}, {"x-api-key": "secret"})
        assert reply["usage"]["completion_tokens"] > 0


def test_every_flag_is_known(sluice):
    flags = [name for name in NAMES if name.startswith("-") and name not in ANSWERED_AT_ONCE]
    message = sluice("serve", "--no-such-flag", *(f"{flag}=?" for flag in flags), status=2).stderr
    assert re.findall(r"there is no option (\S+)", message) == ["--no-such-flag"]
    for flag in ANSWERED_AT_ONCE:
        sluice("serve", flag)


def test_every_variable_is_known(sluice, start, tmp_path, monkeypatch):
    """A variable's name is a key of presets, where an unknown one is an error."""
    locking = "LLAMA_ARG_API_KEY_FILE"  # which keeps the server from starting
    (tmp_path / "models.ini").write_text(f"[model]\n{locking} = ?\n")
    assert "sets an API key" in sluice.fails("serve", "--models-preset", tmp_path / "models.ini", "--port", 0)
    keys = "".join(f"{name} = ?\n" for name in NAMES if name.startswith("LLAMA_ARG_") and name != locking)
    (tmp_path / "models.ini").write_text(f"[model]\nNO_SUCH_KEY = 1\n{keys}")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    server = start(sluice.binary, "serve", "--models-preset", tmp_path / "models.ini", "--port", 0)
    message = server.fetch(CHAT, request_for(CHAT, "Hi") | {"model": "model"}).data.decode()
    assert re.findall(r"there is no option (\S+)", message) == ["NO_SUCH_KEY"]


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        ("serve --ctx-szie 5", "--ctx-size"),
        ("serve -ctx-size 5", "--ctx-size"),
        ("run --tempp 1", "--temp"),
        ("serve --n-gpu-layer=3", "--n-gpu-layers"),
        ("sevre", "serve"),
        ("serve --wombat", None),
    ],
)
def test_a_typo_gets_a_suggestion(sluice, words, hint):
    message = sluice(*words.split(), status=2).stderr
    assert f"did you mean {hint}?" in message if hint else "did you mean" not in message


def test_variables_lie_under_flags(sluice, tiny):
    def limits(*flags, **env):
        return json.loads(sluice("inspect", "--json", "--device", "cpu", *flags, env=env).stdout)["limits"]

    env = {"LLAMA_ARG_MODEL": str(tiny), "LLAMA_ARG_CTX_SIZE": "512", "LLAMA_ARG_N_PARALLEL": "2"}
    assert limits(**env)["sequence_tokens"] == 512
    assert limits("-c256", **env)["sequence_tokens"] == 256
    assert limits(LLAMA_ARG_KV_UNIFIED="false", **env)["sequence_tokens"] == 256
    assert limits(LLAMA_ARG_NO_KV_UNIFIED="", **env)["sequence_tokens"] == 256
    assert limits("-kvu", LLAMA_ARG_NO_KV_UNIFIED="", **env)["sequence_tokens"] == 512
    assert limits("-m", tiny, LLAMA_ARG_HF_REPO="owner/other", HF_HUB_OFFLINE="1")["context"] == 4096
    assert "LLAMA_ARG_UBATCH must be" in sluice.fails("inspect", env=env | {"LLAMA_ARG_UBATCH": "0"})


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ("--rope-freq-base 500", {"freq_base": 500.0}),
        ("--rope-freq-scale 0.25", {"scaling.type": "linear", "scaling.factor": 4.0}),
        ("--override-kv llama.rope.freq_base=float:500", {"freq_base": 500.0}),
        (
            "--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 256 --yarn-beta-fast 8 --yarn-ext-factor -1",
            {
                "scaling.type": "yarn",
                "scaling.factor": 4.0,
                "scaling.original_context_length": 256,
                "scaling.yarn_beta_fast": 8.0,
            },
        ),
    ],
)
def test_a_rope_flag_does_what_the_files_setting_does(sluice, tiny, make_gguf, flags, settings):
    stored = make_gguf(settings={f"llama.rope.{key}": value for key, value in settings.items()})
    tokens = range(10, 50)
    got = sluice.logits(tiny, tokens, *flags.split())
    assert np.array_equal(got, sluice.logits(stored, tokens))
    assert not np.array_equal(got, sluice.logits(tiny, tokens))


@pytest.mark.parametrize("key", ["qwen3.context_length", "llama.contxt_length"])
def test_an_override_that_nothing_reads_is_refused(sluice, tiny, key):
    assert key in sluice.fails("inspect", "-m", tiny, "--override-kv", f"{key}=int:5")


def test_experts_are_placed_by_name(sluice, tmp_path):
    model = family_model("qwen3moe").write(tmp_path / "mixture.gguf")
    assert "names no experts" in sluice.fails("inspect", "-m", model, "-ot", "ffn_exps=CPU")
    assert "regular expression" in sluice("inspect", "-m", model, "-ot", "exps(=CPU", status=2).stderr
    result = sluice(
        "inspect", "-m", model, "--device", sluice.device, "--json", "-ot", r"blk\.0\.=CUDA0,exps=CPU", status=None
    )
    if sluice.device.startswith("cuda"):
        in_ram = ["in RAM" in op["detail"] for op in json.loads(result.stdout)["ops"] if op["op"] == "experts"]
        assert in_ram == [False] + [True] * (len(in_ram) - 1)
    else:
        assert re.search("-ot (has no effect|is not supported)", result.stderr)


def prompt_of(server, **fields):
    return server.json("/apply-template", request_for(CHAT, "Hi") | fields)["prompt"]


def test_reasoning_flags_are_defaults_that_a_request_overrides(serve):
    off = serve("--reasoning", "off")
    assert prompt_of(off).endswith("<think></think>")
    assert prompt_of(off, chat_template_kwargs={"enable_thinking": True}).endswith("assistant\n")
    assert prompt_of(off, reasoning_effort="low").startswith("Effort: low")
    most = serve("--reasoning-effort", "max")
    assert prompt_of(most).startswith("Effort: high")
    assert prompt_of(most, reasoning_effort="low").startswith("Effort: low")


def test_a_template_as_text_with_the_switch_for_earlier_reasoning(serve):
    template = "{{ messages[0].content }} {{ preserve_thinking }} {{ clear_thinking }}"
    assert prompt_of(serve("--chat-template", template, "--no-reasoning-preserve")) == "Hi False True"
    assert prompt_of(serve("--chat-template", "chatml")) == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


def test_reasoning_in_the_content_ends_with_the_budgets_message(sluice, speaker):
    template = speaking.template("hermes") + "{% if add_generation_prompt %}<think>{% endif %}"
    letter = speaking.spell(["a"])[0]
    flags = ["--chat-template", template, "-l", f"{letter}+100", "--temp", 0, "-n", 9, "--reasoning-budget", 2]
    flags += ["--reasoning-budget-message", "!?"]
    assert sluice("run", "-m", speaker(), "-p", "Hi", *flags).stdout == "aaa\n"
    inline = sluice("run", "-m", speaker(), "-p", "Hi", *flags, "--reasoning-format", "none").stdout
    assert inline == "<think>aa!?</think>aaa\n"


def test_a_log_that_nobody_reads_holds_up_no_request(binary, tiny, tmp_path):
    command = [binary, "serve", "-m", tiny, "--device", "cpu", "-t", "1", "--port", "0", "--log-file", tmp_path / "log"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            ready = next(line for line in process.stderr if line.startswith("serving "))
            fcntl.fcntl(process.stderr, fcntl.F_SETPIPE_SZ, 4096)
            client = Client(int(ready.rsplit(":", 1)[1]))
            for _ in range(100):
                assert client.fetch("/" + "x" * 100).status == 404
            assert client.json(CHAT, request_for(CHAT, "Hi") | {"max_tokens": 2})["choices"]
            assert re.match(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3} /x", process.stderr.readline())
            client.fetch("/last")
        finally:
            process.terminate()
        assert "lines were dropped" in process.stderr.read()
    assert (tmp_path / "log").read_text().count(" 404: ") == 101
