"""Multi-token-prediction heads: where they come from, that they guess well, and that they change no bit."""

import json

import numpy as np
import pytest
from serving import CHAT, COMPLETIONS, request_for
from test_drafting import COMMON, SCHEMA, VARIANTS, ask_all, assert_some_accepted_and_some_rejected, choices, prompt
from tiny import Model, Stored, store
from tiny_families import WIDTH, family_model

THREE_DRAFTS = ("--spec-type", "draft-mtp", "--spec-draft-n-min", 3, "--spec-draft-n-max", 3)
HEAD = "blk.2."


def with_head(family="qwen35", blocks_add_nothing=False, seed=0):
    """The head is a copy of the attention layer that starts from the token's embedding, as the model does."""
    model = family_model(family, seed=seed)
    tensors = model.tensors
    tensors |= {name.replace("blk.1.", HEAD): tensor for name, tensor in tensors.items() if name.startswith("blk.1.")}
    ones = np.ones(WIDTH, np.float32)
    tensors |= {
        f"{HEAD}nextn.eh_proj.weight": store(np.eye(WIDTH, 2 * WIDTH, dtype=np.float32), "Q8_0"),
        f"{HEAD}nextn.enorm.weight": ones,
        f"{HEAD}nextn.hnorm.weight": ones,
        f"{HEAD}nextn.shared_head_norm.weight": tensors["output_norm.weight"],
    }
    for name, tensor in tensors.items():
        if blocks_add_nothing and any(part in name for part in ("attn_output", "ssm_out", "ffn_down")):
            tensors[name] = np.zeros_like(tensor.decoded() if isinstance(tensor, Stored) else tensor)
    model.settings |= {f"{family}.block_count": 3, f"{family}.nextn_predict_layers": 1}
    return model


def split(model, folder):
    """As llama.cpp's converter writes them: the model without its head, and the head with copies of the tables."""
    family = model.settings["general.architecture"]
    trunk = {name: tensor for name, tensor in model.tensors.items() if not name.startswith(HEAD)}
    head = {name: tensor for name, tensor in model.tensors.items() if name.startswith(HEAD) or "blk." not in name}
    alone = Model(model.settings | {f"{family}.block_count": 2, f"{family}.nextn_predict_layers": 0}, trunk)
    folder.mkdir(exist_ok=True)
    return alone.write(folder / "model.gguf"), Model(model.settings, head).write(folder / "mtp-model.gguf")


def acceptance(*replies):
    drafted, accepted = (sum(reply["timings"][key] for reply in replies) for key in ("draft_n", "draft_n_accepted"))
    return accepted / drafted


@pytest.mark.parametrize("family", ["qwen35", "qwen35moe"])
def test_a_head_changes_no_bit(serve, tmp_path, family):
    model = with_head(family).write(tmp_path / "model.gguf")
    schema = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
    variants = [*VARIANTS.values(), {"temperature": 0.9, "repeat_penalty": 1.1} | schema]
    bodies = [request_for(CHAT, prompt(n), 100, **COMMON, **fields) for n, fields in enumerate(variants)]
    expected = choices(ask_all(serve("--draft", "none", "-np", 1, model=model), bodies))
    server = serve(*THREE_DRAFTS, model=model)
    alone = [server.json(CHAT, body) for body in bodies]
    assert choices(alone) == expected
    assert_some_accepted_and_some_rejected(alone)
    assert choices(ask_all(server, bodies)) == expected
    assert choices(ask_all(serve(model=model), bodies)) == expected


def test_a_head_that_computes_what_the_model_does_is_always_right(serve, tmp_path):
    """At any temperature, since it draws with the same noise. It may lie in the model's file or in its own."""
    model = with_head(blocks_add_nothing=True)
    trunk, head = split(model, tmp_path / "apart")
    body = request_for(COMPLETIONS, "hello", 81, temperature=1, seed=3, ignore_eos=True)
    servers = [
        serve(*THREE_DRAFTS, model=model.write(tmp_path / "whole.gguf")),
        serve("-md", head, "--draft-min", 3, model=trunk),
    ]
    replies = [server.json(COMPLETIONS, body) for server in servers]
    assert choices(replies[:1]) == choices(replies[1:])
    assert acceptance(replies[0]) > 0.95
    assert acceptance(replies[1]) > 0.9


def test_a_head_drafts_from_the_part_of_a_large_vocabulary_that_the_text_uses(serve, tmp_path):
    model = with_head(blocks_add_nothing=True)
    rows = np.random.default_rng(0).standard_normal((170_000, WIDTH), np.float32)
    model.tensors |= {"token_embd.weight": store(rows, "Q8_0")}
    model.tensors.pop("output.weight", None)
    server = serve(*THREE_DRAFTS, model=model.write(tmp_path / "model.gguf"))

    def accepted(said, prompt):
        """The model repeats the last token of its prompt, as its two tables are the same."""
        body = {"prompt": [*prompt, said], "max_tokens": 65, "temperature": 0, "ignore_eos": True}
        return acceptance(server.json(COMPLETIONS, body))

    for token in (300, 120_000, 160_000, 169_990):
        assert accepted(token, [token] * 20) == 1
    assert 0.3 < accepted(160_000, [300] * 200) < 1, "it has to learn that the language has changed"


def test_a_head_made_for_another_model_is_refused(sluice, tiny, tmp_path):
    trunk, _ = split(with_head(), tmp_path / "ours")
    _, same_shapes = split(with_head(seed=1), tmp_path / "same")
    _, other_family = split(with_head("qwen35moe"), tmp_path / "moe")
    assert "token embeddings differ" in sluice.fails("run", "-m", trunk, "-md", same_shapes, "-p", "hi")
    assert "made for another model" in sluice.fails("run", "-m", trunk, "-md", other_family, "-p", "hi")
    assert "no drafting head for llama" in sluice.fails("run", "-m", tiny, "-md", same_shapes, "-p", "hi")
    assert "no multi-token-prediction head" in sluice.fails("run", "-m", trunk, "--draft", "mtp", "-p", "hi")
    assert "no --spec-type draft-eagle3" in sluice.fails("run", "-m", trunk, "--spec-type", "draft-eagle3", "-p", "hi")


def test_the_memory_plan_has_the_head_or_says_why_not(sluice, tmp_path):
    def inspect(model, *flags):
        return sluice("inspect", "-m", model, "--device", "cpu", "-c", 512, *flags).stdout

    model = with_head()
    path = model.write(tmp_path / "model.gguf")
    assert "with the drafting head" in inspect(path)
    assert "drafting head" not in inspect(path, "--draft", "lookup")
    memory = json.loads(inspect(path, "--draft", "lookup", "--json"))["memory"]
    room = -(-sum(memory[part] for part in ("weights", "cache", "workspace")) // 2**20)
    assert "left out: it does not fit" in inspect(path, "--vram", room)

    del model.tensors[f"{HEAD}attn_k.weight"]
    assert "left out" in inspect(model.write(tmp_path / "broken.gguf"))


def test_bench_accepts_as_many_drafts_as_it_is_told(sluice, tmp_path):
    model = with_head().write(tmp_path / "model.gguf")
    flags = ("--device", sluice.device, "-t", 1, "-p", 0, "-n", 540, "-r", 1, "-o", "jsonl", "--spec-draft-n-max", 3)
    row = json.loads(sluice("bench", "-m", model, *flags, "--spec-synth-len", 2.7).stdout)
    assert 540 / (540 - row["accepted"]) == pytest.approx(2.7, abs=0.12)  # on the CPU, a page's edge cuts some drafts
    assert "from 1 to 4" in sluice.fails("bench", "-m", model, *flags, "--spec-synth-len", 5)


class TestATrainedHead:
    """It has learned four texts, and was trained to fail under each mistake of wiring."""

    @pytest.fixture
    def trained(self, shared):
        folder = shared / "families/mtp"
        return folder / "qwen35-mtp.gguf", json.loads((folder / "cases.json").read_text())["cases"]

    @staticmethod
    def body(case, given=0):
        tokens = case["prompt"] + case["continuation"][:given]
        return {"prompt": tokens, "max_tokens": 96 - given, "temperature": 0, "ignore_eos": True}

    @staticmethod
    def check(server, case, reply, given=0):
        text = server.json("/detokenize", {"tokens": case["continuation"][given:]})["content"]
        assert reply["choices"][0]["text"] == text
        assert acceptance(reply) >= 0.95

    def test_its_drafts_are_accepted(self, serve, trained):
        model, cases = trained
        for flags in (THREE_DRAFTS, (*THREE_DRAFTS, "-ctk", "q8_0", "-ctv", "q8_0")):
            server = serve(*flags, model=model)
            for case in cases:
                self.check(server, case, server.json(COMPLETIONS, self.body(case)))

    def test_also_after_a_chunked_prompt_and_a_cache_hit(self, serve, trained):
        model, cases = trained
        server = serve(*THREE_DRAFTS, "-ub", 64, model=model)
        for case in cases:
            for given, cached in ((60, 0), (49, 64)):
                reply = server.json(COMPLETIONS, self.body(case, given))
                assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
                self.check(server, case, reply, given)

    def test_also_after_a_pause(self, serve, trained):
        model, cases = trained
        server = serve(*THREE_DRAFTS, "-c", 128, "-np", 4, model=model)
        reply = server.json(COMPLETIONS, self.body(cases[0]) | {"prompt": [case["prompt"] for case in cases]})
        texts = [server.json("/detokenize", {"tokens": case["continuation"]})["content"] for case in cases]
        assert [choice["text"] for choice in reply["choices"]] == texts
        metrics = server.wait_idle()
        assert metrics["sluice_pauses_total"] > 0
        assert metrics["sluice_accepted_tokens_total"] >= 0.95 * metrics["sluice_drafted_tokens_total"] > 200
