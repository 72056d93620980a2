"""libsluice, through the Python package, against the command line and the server.

SLUICE_LIBRARY names it (default ../lib/libsluice.so from the binary's folder).
"""

import asyncio
import ctypes
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import speaking
from driver import ROOT
from mock_hub import MockHub
from tiny_families import family_model

HEADER = (ROOT / "include/sluice/sluice.h").read_text()
INVALID_ARGUMENT, BUFFER_TOO_SMALL = 1, 6


@pytest.fixture(scope="module")
def package(binary):
    os.environ.setdefault("SLUICE_LIBRARY", str(binary.parents[1] / "lib/libsluice.so"))
    import sluice

    return sluice


@pytest.fixture(scope="module")
def model(package, tiny, device):
    with package.Model(tiny, device=device, threads=1, parallel=2) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def tireless(package, tiny, device):
    """Its replies do not reach the end of the context before a test can cancel them."""
    with package.Model(tiny, device=device, threads=1, parallel=2, context=200_000) as loaded:
        yield loaded


@pytest.mark.skipif(not shutil.which("nm"), reason="there is no nm")
def test_exports_are_the_header(package):
    listing = subprocess.check_output(["nm", "-D", "--defined-only", os.environ["SLUICE_LIBRARY"]], text=True)
    exported = {line.split()[-1] for line in listing.splitlines()}
    assert exported == set(re.findall(r"^SLUICE_API .*?(sluice_\w+)\(", HEADER, re.MULTILINE))


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_python_lays_structs_out_as_c_does(package, tmp_path):
    lines = ["#include <sluice/sluice.h>"]
    for struct in package._library.Struct.__subclasses__():
        name = "sluice" + re.sub("([A-Z])", r"_\1", struct.__name__).lower()
        lines.append(f'_Static_assert(sizeof({name}) == {ctypes.sizeof(struct)}, "");')
        for field, _ in struct._fields_:
            lines.append(f'_Static_assert(offsetof({name}, {field}) == {getattr(struct, field).offset}, "");')
        last = getattr(struct, struct._fields_[-1][0])
        assert last.offset + last.size == ctypes.sizeof(struct), f"a new field could hide in the padding of {name}"
    (tmp_path / "layout.c").write_text("\n".join(lines))
    flags = ["-std=c11", "-Wall", "-Wpedantic", "-Werror", "-fsyntax-only", "-I", ROOT / "include"]
    subprocess.run(["cc", *flags, tmp_path / "layout.c"], check=True)


def test_version_and_info(package, model, sluice):
    assert sluice("--version").stdout == f"sluice {package.__version__}\n"
    assert (model.name, model.family, model.vocabulary) == ("tiny", "llama", 512)
    assert model.device.startswith(sluice.device)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return family_model("qwen3moe").write(tmp_path_factory.mktemp("mixture") / "mixture.gguf")


# Each value is refused or remarked on, in words that tell its option from any other.
OPTIONS = {
    "chat_template_file": ("absent.jinja", "--chat-template-file"),
    "device": ("tpu", "--device"),
    "threads": (-7, "-t"),
    "context": (-7, "-c"),
    "parallel": (-7, "-np"),
    "no_kv_unified": (True, "--no-kv-unified"),
    "ubatch_size": (-7, "-ub"),
    "vram_mib": (-7, "--vram"),
    "cache_type_k": ("q8_0", "-ctk"),
    "cache_type_v": ("q3", "-ctv"),
    "cache_ram_mib": (-7, "--cache-ram"),
    "gpu_layers": (1, "-ngl"),
    "cpu_moe": (True, "--cpu-moe"),
    "cpu_moe_layers": (1, "-ncmoe"),
    "resident_experts": (0, "--resident-experts"),
    "expert_profile": ("absent.txt", "--expert-profile"),
    "save_expert_profile": ("profile.txt", "--save-expert-profile"),
    "host_experts": ("tpu", "--host-experts"),
    "adapt_experts": (True, "--adapt-experts"),
    "draft": ("model", "--draft"),
    "draft_path": ("absent.gguf", "-md"),
    "mmproj": ("absent.gguf", "--mmproj"),
    "draft_min": (-7, "--draft-min"),
    "draft_max": (-7, "--draft-max"),
    "texture_weights": (True, "--texture-weights"),
    "expert_stages": ("3", "--expert-stages"),
    "disable": ("gravity", "--disable"),
}


def test_every_model_option_is_typed_and_tested(package):
    """`pooling` does something only to an embedding model, and `no_mmproj` only to one that sees."""
    assert package.ModelOptions.__annotations__.keys() - {"settings", "pooling", "no_mmproj"} == OPTIONS.keys()


@pytest.mark.parametrize("name", OPTIONS)
def test_model_option_does_what_its_flag_does(package, sluice, mixture, caplog, tmp_path, monkeypatch, name):
    def remarks(lines):  # without timings, and memory that differs from run to run
        steady = [
            re.sub(r" \+ workspace .*|(?<=conversations: up to )[\d.]+", "", line.removeprefix("error: "))
            for line in lines
        ]
        return [line for line in steady if not line.startswith(("loaded ", "prompt "))]

    def of_command(*flags):
        usual = ["--device", "cpu", "-t", 1, "-c", 512, "-np", 4, "-p", "Hi", "-n", 0]
        return remarks(sluice("run", "-m", mixture, *usual, *flags, status=None).stderr.splitlines())

    monkeypatch.chdir(tmp_path)
    value, flag = OPTIONS[name]
    errors = []
    with caplog.at_level("INFO"):
        try:
            package.Model(mixture, **{"device": "cpu", "threads": 1, "context": 512, "parallel": 4, name: value})
        except package.Error as error:
            errors.append(str(error))
    assert remarks(caplog.messages + errors) == of_command(flag, *[value] * (value is not True)) != of_command()


@pytest.mark.parametrize("placement", [{"gpu_layers": 1}, {"cpu_moe": True}, {"resident_experts": 25}], ids=str)
def test_weights_in_ram(package, mixture, device, caplog, placement):
    if not device.startswith("cuda"):
        pytest.skip("only CUDA keeps weights in RAM")
    with caplog.at_level("INFO"):
        got = package.Model(mixture, device=device, host_experts="gpu", **placement).logits("Hello")
    assert " in RAM: " in caplog.text
    np.testing.assert_array_equal(got, package.Model(mixture, device=device, resident_experts=100).logits("Hello"))


def test_zero_layers_on_the_gpu_is_not_the_default(package, tiny):
    assert package.Model(tiny, gpu_layers=0, threads=1).device == "cpu"


def test_reasoning_budget(package, speaker, device, serve):
    request = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, "temperature": 0}
    model = package.Model(speaker(), device=device, threads=1)
    counts = [model.chat(**request, reasoning_budget=budget).prompt_tokens for budget in (0, None)]
    expected = serve("--reasoning-budget", 0).json("/v1/chat/completions", request)
    assert counts[0] == expected["usage"]["prompt_tokens"] != counts[1]


def test_tokens(model, sluice, tiny):
    text = "naïve 🌊<|im_end|>"
    assert model.tokenize(text) == json.loads(sluice("tokenize", "-m", tiny, "-p", text).stdout)
    plain = model.tokenize(text, add_special=False, parse_special=False)
    assert plain == json.loads(sluice("tokenize", "-m", tiny, "-p", text, "--no-bos", "--no-parse-special").stdout)
    tokens = model.tokenize(text + "\0", add_special=False)
    assert model.detokenize(tokens) == text + "\0"
    assert model.detokenize(tokens, keep_special=False) == "naïve 🌊\0"
    assert model.detokenize([speaking.END_TOKEN] * 9) == "<|im_end|>" * 9  # outgrows the first buffer
    assert model.detokenize(model.tokenize("", add_special=False)) == ""


def test_logits_have_the_bits_of_the_command_line(model, sluice, tiny):
    tokens = list(range(20, 60))
    expected = sluice.logits(tiny, tokens)
    np.testing.assert_array_equal(model.logits(tokens), expected)
    np.testing.assert_array_equal(model.logits(tokens, -3), expected[-3:])  # now from the cache


@pytest.mark.parametrize("raw", [False, True])
def test_replies_are_those_of_the_command_line(model, sluice, tiny, raw):
    flags = ["-n", 24, "--seed", 7, "--temp", 1.5, "--top-k", 9, "--repeat-penalty", 1.25, "--ignore-eos"]
    command = ["run", "-m", tiny, "--device", sluice.device, "-p", "Hi", *flags, *["--raw"] * raw]
    expected = subprocess.check_output([sluice.binary, *map(str, command)]).decode()
    start = model.generate if raw else model.chat
    reply = start("Hi", max_tokens=24, seed=7, temperature=1.5, top_k=9, repeat_penalty=1.25, ignore_eos=True)
    assert "".join(event.text for event in reply) == reply.text
    assert reply.text.rstrip("\n") == expected.rstrip("\n")
    assert (reply.finish, len(reply.tokens), reply.seed) == ("length", 24, 7)


def test_threads_get_the_replies_they_would_alone(model):
    def answer(seed):
        return model.generate("Hi", max_tokens=16, seed=seed, temperature=2, ignore_eos=True).tokens

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(answer, range(6))) == [answer(seed) for seed in range(6)]


def test_stop_text(model):
    options = {"max_tokens": 40, "ignore_eos": True, "seed": 1}
    whole = model.generate("Hi", **options).text
    stop = re.findall("[a-z]{2}", whole)[3]
    reply = model.generate("Hi", stop=["no such text", stop], **options)
    assert (reply.text, reply.finish) == (whole[: whole.index(stop)], "stop")
    assert json.loads(model.chat("Hi", json_schema={"const": "one two"}, stop=" two").text) == "one two"


@pytest.mark.parametrize("reasoning", ["reasoning_content", "reasoning"])
def test_tool_call_and_its_answer(package, speaker, device, serve, reasoning):
    tool = speaking.function("look", {"type": "object", "properties": {"at": {"const": "sky"}}, "required": ["at"]})
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    with package.Model(speaker(), device=device, threads=1) as model:
        reply = model.chat(messages, tools=[tool], tool_choice="look", reasoning_effort="none", temperature=0)
        assert (reply.tool_calls[0].name, json.loads(reply.tool_calls[0].arguments)) == ("look", {"at": "sky"})
        answer = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "blue"}
        messages += [reply.message | {reasoning: "Hm."}, answer]
        request = {"messages": messages, "tools": [tool], "reasoning_effort": "low", "max_tokens": 8, "temperature": 0}
        second = model.chat(**request)
    expected = serve().json("/v1/chat/completions", request)
    assert second.prompt_tokens == expected["usage"]["prompt_tokens"]
    assert second.text == expected["choices"][0]["message"]["content"]


@pytest.mark.parametrize(
    ("index", "field"),
    [(2, {"refusal": "No."}), (3, {"is_error": True}), (4, {"name": "look_around"})],
)
def test_a_field_of_a_message_reaches_the_model_as_in_the_server(package, speaker, device, serve, index, field):
    call = {"id": "a", "function": {"name": "look", "arguments": "{}"}}
    messages = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Well.", "tool_calls": [call | {"id": "b"}]},
        {"role": "tool", "tool_call_id": "b", "content": "blue"},
        {"role": "tool", "tool_call_id": "a", "content": "red"},  # late, so the model is told its tool's name
    ]
    request = {"messages": messages, "max_tokens": 1}
    with package.Model(speaker(), device=device, threads=1) as model:
        without = model.chat(**request).prompt_tokens
        messages[index] |= field
        counted = model.chat(**request).prompt_tokens
    assert without < counted == serve().json("/v1/chat/completions", request)["usage"]["prompt_tokens"]


@pytest.mark.parametrize(
    ("field", "cause"),
    [
        ({"audio": {"id": "a"}}, "audio is not supported"),
        ({"function_call": {"name": "look", "arguments": "{}"}}, "function_call is not supported"),
        ({"tool_calls": [{"function": {"name": "look", "arguments": "{}"}}]}, "is not the assistant's"),
    ],
)
def test_a_field_of_a_message_that_cannot_be_used_is_refused(package, model, field, cause):
    with pytest.raises((ValueError, package.Error), match=cause):
        model.chat([{"role": "user", "content": "Hi"} | field])


def test_a_call_that_breaks_off_is_no_call(package, speaker, device):
    tool = speaking.function("look", {"type": "object", "properties": {"at": {"const": "sky"}}, "required": ["at"]})
    options = {"tools": [tool], "tool_choice": "look", "reasoning_effort": "none", "temperature": 0}
    with package.Model(speaker(), device=device, threads=1) as model:
        whole = model.chat("Hi", **options).tokens
        cut = next(count for count in range(len(whole)) if '"at"' in model.detokenize(whole[:count]))
        reply = model.chat("Hi", max_tokens=cut, **options)
        assert "tool_call" in [event.kind for event in reply]
        assert (reply.tool_calls, reply.finish) == ([], "length")
        assert "tool_calls" not in reply.message


def test_cancelling_from_another_thread(tireless):
    running = [tireless.generate(text, ignore_eos=True) for text in "ab"]
    waiting = tireless.generate("c", ignore_eos=True)
    threading.Thread(target=waiting.cancel).start()
    assert waiting.finish == "cancelled"
    for reply in running:
        reply.cancel()
    assert tireless.generate("d", max_tokens=2, ignore_eos=True).finish == "length"


def test_ctrl_c_loses_no_piece_of_a_reply(package, model, monkeypatch):
    options = {"max_tokens": 30, "seed": 1, "ignore_eos": True}
    expected = model.generate("Hi", **options).text
    reply = model.generate("Hi", **options)
    read = package._library.library.sluice_reply_next

    def read_and_be_interrupted(handle, _patience, piece):
        read(handle, -1, piece)
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(package._library.library, "sluice_reply_next", read_and_be_interrupted)
    with pytest.raises(KeyboardInterrupt):
        next(iter(reply))
    assert reply.text and expected.startswith(reply.text.rstrip("\ufffd"))


def test_ctrl_c_stops_a_download(package, tiny, device, tmp_path):
    hub, asked, let_go = MockHub(), threading.Event(), threading.Event()
    hub.files = {"model-Q8_0.gguf": tiny.read_bytes()}
    hub.before_download = lambda: asked.set() or let_go.wait()
    script = f"import sluice; sluice.Model(repository={hub.repository!r}, device={device!r})"
    env = {"PYTHONPATH": ROOT / "python", "HF_ENDPOINT": hub.urls[0], "HF_HUB_CACHE": tmp_path, "no_proxy": "127.0.0.1"}
    process = subprocess.Popen([sys.executable, "-c", script], env=os.environ | env)
    try:
        assert asked.wait(60)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == -signal.SIGINT
    finally:
        process.kill()
        let_go.set()
        hub.close()


def test_two_threads_both_get_the_whole_text(model):
    options = {"max_tokens": 1000, "seed": 1, "ignore_eos": True}
    reply = model.generate("Hi", **options)
    with ThreadPoolExecutor(2) as pool:
        texts = list(pool.map(lambda _: reply.text, range(2)))
    assert texts == [model.generate("Hi", **options).text] * 2


def test_a_forked_process_is_refused_the_model_and_ends_cleanly(package, tiny):
    script = f"""
import os, sluice
model = sluice.Model({str(tiny)!r}, device="cpu", threads=1)
reply = model.generate("Hi", max_tokens=2)
reply.text
if os.fork() == 0:
    for use in (lambda: model.generate("Hi"), lambda: reply.text):
        try:
            use()
        except sluice.Error as error:
            print(error)
    print(model.detokenize(model.tokenize("Hi", add_special=False)).strip())
else:
    print(os.wait()[1], model.generate("Hi", max_tokens=2, ignore_eos=True).finish)
"""
    env = os.environ | {"PYTHONPATH": ROOT / "python"}
    lines = subprocess.check_output([sys.executable, "-c", script], env=env, text=True, timeout=60).splitlines()
    assert lines == ["a model does not survive fork; load it in this process"] * 2 + ["Hi", "0 length"]


def test_a_model_loads_as_python_exits(package, tiny):
    script = f"import atexit, sluice; atexit.register(lambda: print(sluice.Model({str(tiny)!r}, device='cpu').name))"
    env = os.environ | {"PYTHONPATH": ROOT / "python"}
    assert subprocess.check_output([sys.executable, "-c", script], env=env, text=True) == "tiny\n"


def test_a_task_that_is_cancelled_between_events_cancels_its_reply(tireless):
    async def main():
        reply, reading = tireless.generate("a", ignore_eos=True), asyncio.Event()

        async def read():
            async for _ in reply:
                reading.set()
                await asyncio.Future()

        task = asyncio.create_task(read())
        await reading.wait()
        task.cancel()
        return (await reply).finish

    assert asyncio.run(main()) == "cancelled"


def test_a_key_alone_is_only_for_a_switch(package, tiny):
    c = package._library
    for setting, complaint in [(b"cache-dir", "cache-dir needs a value"), (b"--ctx-size=64", "without its leading")]:
        settings = c.array_of(ctypes.c_char_p, [b"model=" + bytes(tiny), b"no-kv-unified", setting])
        with pytest.raises(package.OptionError, match=f"^[^;]*{complaint}[^;]*$"):
            c.check(c.library.sluice_model_open(settings, len(settings), ctypes.byref(ctypes.c_void_p())))


def test_reply_outlives_its_model(package, tiny, device):
    with package.Model(tiny, device=device, threads=1) as model:
        reply = model.generate("Hi", max_tokens=8, ignore_eos=True)
    assert len(reply.tokens) == 8
    with pytest.raises(ValueError, match="closed"):
        model.tokenize("Hi")


def test_broken_template_hinders_only_chat(package, make_gguf, device, caplog):
    with caplog.at_level("INFO"), package.Model(make_gguf(template="{% if %}"), device=device, threads=1) as model:
        assert len(model.generate("Hi", max_tokens=1).tokens) == 1
        with pytest.raises(package.Error, match="template"):
            model.chat("Hi")
    assert "loaded tiny" in caplog.text


def test_errors_name_their_cause(package, model, tmp_path):
    for kind, message, call in [
        (package.LoadError, "absent.gguf", lambda: package.Model(tmp_path / "absent.gguf")),
        (package.Error, "either a path or a repository", package.Model),
        (package.PromptTooLongError, "too long", lambda: model.generate([5] * model.context)),
        (package.Error, "temperature", lambda: model.chat("Hi", temperature=-1)),
        (package.Error, "not 'robot'", lambda: model.chat([{"role": "robot", "content": "Hi"}])),
        (package.Error, "no messages", lambda: model.chat([])),
        (package.Error, "512", lambda: model.logits([512])),
        (package.Error, "token -1", lambda: model.detokenize([-1])),
        (ValueError, "NUL", lambda: model.chat("a\0b")),
        (ValueError, "out of range", lambda: model.chat("Hi", max_tokens=2**32)),
        (ValueError, "out of range", lambda: model.generate([2**32 + 5])),
        (ValueError, "out of range", lambda: package.Model("m.gguf", gpu_layers=2**32)),
        (TypeError, "-c takes a whole number", lambda: package.Model("m.gguf", context="many")),
        (TypeError, "n_ctx", lambda: package.Model("m.gguf", n_ctx=1)),
        (TypeError, "temprature", lambda: model.chat("Hi", temprature=1)),
    ]:
        with pytest.raises(kind, match=message):
            call()


def test_any_flag_is_a_keyword(package, model, tiny):
    for options in ({"ctx_size": 256}, {"c": 256}, {"settings": {"ctx-size": "256"}}):
        assert package.Model(tiny, device="cpu", threads=1, **options).context == 256
    assert model.generate("Hi", max_tokens=2, temp=0, logit_bias="77+100").tokens == [77, 77]
    with pytest.raises(package.OptionError, match=r"ctx_sise \(did you mean ctx_size"):
        package.Model(tiny, ctx_sise=1)


def test_a_template_variable_turns_on_what_the_model_turned_off(package, speaker):
    template = speaking.template("hermes") + "{% if enable_thinking is not false %}<think>{% endif %}"
    model = package.Model(speaker(), device="cpu", threads=1, chat_template=template, reasoning="off")
    options = {"max_tokens": 3, "logit_bias": {speaking.spell("a")[0]: 100}}
    assert model.chat("Hi", template_kwargs={"enable_thinking": True}, **options).reasoning == "aaa"


def test_lists_dictionaries_and_bytes_mean_what_they_hold(package, model, tiny):
    def tokens(prompt="Hi", **options):
        return model.generate(prompt, max_tokens=8, temp=0, ignore_eos=True, **options).tokens

    assert tokens(logit_bias={77: 100, 78: 200}) == tokens(logit_bias=["77+100", "78+200"]) == [78] * 8
    likeliest = tokens()[0]
    assert likeliest not in tokens(logit_bias={likeliest: False})
    assert tokens(b"Hi") == tokens("Hi")
    with pytest.raises(package.OptionError, match="dry_sequence_breaker is empty"):
        tokens(dry_sequence_breaker=[])
    with pytest.raises(package.OptionError, match="1,2"):
        tokens(top_k=[1, 2])
    template = "{{ raise_exception('told ' ~ loud) }}{{ messages }}"
    told = package.Model(tiny, device="cpu", threads=1, chat_template=template, chat_template_kwargs={"loud": False})
    with pytest.raises(package.Error, match="told False"):
        told.chat("Hi")


def test_the_struct_of_options_is_read_as_the_settings_are(package, tiny, tmp_path):
    fields = re.search(r"struct sluice_model_options \{(.*?)\}", HEADER, re.DOTALL)[1]
    by_name_only = {"mmproj"}
    assert set(re.findall(r"(\w+);  *\/\*", fields)) == {"path", "repository", *OPTIONS} - by_name_only
    (tmp_path / "main.c").write_text(
        """#include <sluice/sluice.h>
        #include <stdio.h>
        int main(int argc, char** argv) {
          sluice_model* model;
          sluice_model_info info = {sizeof info};
          sluice_model_options options = {sizeof options, argv[1], .device = "cpu", .threads = 1, .context = 512,
                                          .parallel = 2, .no_kv_unified = 5, .cache_ram_mib = &(int32_t){0}};
          if (sluice_model_load(&options, &model) || sluice_model_get_info(model, &info)) return 1;
          options.resident_experts = &(double){100.5};
          printf("%d %d ", info.context, sluice_model_load(&options, &model));
          puts(sluice_last_error());
        }"""
    )
    library = os.environ["SLUICE_LIBRARY"]
    flags = ["-I", ROOT / "include", library, f"-Wl,-rpath,{os.path.dirname(library)}"]
    subprocess.run(["cc", tmp_path / "main.c", *flags, "-o", tmp_path / "main"], check=True)
    said = subprocess.check_output([tmp_path / "main", tiny], text=True)
    assert said == "256 1 --resident-experts must be from 0 to 100, not 100.5\n"


def test_logprobs_are_the_log_softmax_of_the_logits(package, model):
    reply = model.generate("Hi", max_tokens=4, ignore_eos=True, seed=1, logprobs=3)
    prompt = model.tokenize("Hi")
    logits = model.logits(prompt + reply.tokens[:-1], len(prompt) - 1).astype(np.float64)
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    assert [item.token for item in reply.logprobs] == reply.tokens
    for item, row in zip(reply.logprobs, expected, strict=True):
        assert item.logprob == pytest.approx(row[item.token], abs=0.02)
        assert list(item.top.values()) == pytest.approx(np.sort(row)[:-4:-1], abs=0.02)
        assert list(item.top.values()) == pytest.approx(row[list(item.top)], abs=0.02)
    with pytest.raises(package.Error, match="without top_logprobs"):
        _ = model.generate("Hi", max_tokens=1).logprobs


def test_replies_can_be_awaited(model, tireless):
    options = {"max_tokens": 20, "ignore_eos": True, "seed": 3}

    async def streamed():
        return "".join([event.text async for event in model.generate("Hi", **options)])

    async def main():
        texts = await asyncio.gather(streamed(), streamed())
        assert texts == [(await model.generate("Hi", **options)).text] * 2
        endless = tireless.generate("Hi", ignore_eos=True)
        task = asyncio.ensure_future(endless)
        await asyncio.sleep(0)
        task.cancel()
        assert (await endless).finish == "cancelled"
        return texts[0]

    assert asyncio.run(main()) == model.generate("Hi", **options).text


def test_tool_choice_has_openais_forms(model):
    tools = [{"type": "function", "function": {"name": name, "parameters": {}}} for name in ("left", "right")]
    right = {"type": "function", "function": {"name": "right"}}
    for choice in (right, {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [right]}}):
        reply = model.chat("Hi", tools=tools, tool_choice=choice, seed=1, max_tokens=200)
        assert next(event.text for event in reply if event.kind == "tool_call") == "right"
    with pytest.raises(ValueError, match="tool_choice"):
        model.chat("Hi", tools=tools, tool_choice={"type": "web_search"})


def test_a_strict_tool_is_never_relaxed(package, model, caplog):
    schema = {"type": "object", "properties": {"list": {"type": "array", "contains": {"const": 1}}}}

    def chat(**strict):
        return model.chat("Hi", tools=[{"function": {"name": "f", "parameters": schema, **strict}}], max_tokens=1).text

    chat()
    assert sum("'contains'" in line for line in caplog.messages) == 1
    with pytest.raises(package.Error, match="'contains'"):
        chat(strict=True)


def test_structs_from_a_later_header(package, model):
    c = package._library

    class LaterMessage(c.Message):
        _fields_ = (("image", ctypes.c_char_p),)

    def chat(**fields):
        messages = (LaterMessage * 2)(LaterMessage(role="system", content="Hm"), LaterMessage(role="user", **fields))
        conversation = c.Conversation(messages=ctypes.cast(messages, ctypes.POINTER(c.Message)), message_count=2)
        reply = c.Handle(c.library.sluice_reply_free)
        c.check(c.library.sluice_chat(model._handle, conversation, None, reply.pointer))
        info = c.ReplyInfo()
        c.check(c.library.sluice_reply_get_info(reply, info))
        return info.prompt_tokens

    messages = [{"role": "system", "content": "Hm"}, {"role": "user", "content": "Hi"}]
    assert chat(content="Hi") == model.chat(messages, max_tokens=0).prompt_tokens
    with pytest.raises(package.Error, match=r"messages\[1\] sets a field"):
        chat(image="cat.png")


def test_misuse_from_c(package, model):
    c, size = package._library, ctypes.c_size_t()
    library, handle, info = c.library, model._handle, c.ModelInfo()
    info.size = 0
    assert library.sluice_model_get_info(handle, info) == INVALID_ARGUMENT
    assert library.sluice_model_get_info(None, c.ModelInfo()) == INVALID_ARGUMENT
    assert library.sluice_model_load(None, ctypes.c_void_p()) == INVALID_ARGUMENT
    assert library.sluice_reply_next(None, 0, c.Event()) == INVALID_ARGUMENT
    assert library.sluice_tokenize(handle, b"abc", 3, 0, None, 0, size) == BUFFER_TOO_SMALL
    assert size.value == len(model.tokenize("abc", add_special=False))
    out = (ctypes.c_float * 512)()
    assert library.sluice_logits(handle, (ctypes.c_int32 * 2)(5, 6), 2, 0, out, 512) == BUFFER_TOO_SMALL
