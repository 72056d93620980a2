"""/v1/embeddings and /v1/rerank, and how the commands treat their models."""

import functools
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from encoders import EMBEDDINGS, POSITIONS, RERANK, TinyBert, scores_of, varied_texts, vectors_of, write_json
from serving import APIS, Server, request_for
from tiny import tiny_model

TEXTS = varied_texts(40, 12)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoders")
    causal = tiny_model("qwen3")
    del causal.tensors["output.weight"]
    causal.settings |= {"qwen3.pooling_type": 3, "tokenizer.ggml.add_eos_token": True}
    models = {"bert": TinyBert().gguf(), "q8": TinyBert().gguf("Q8_0"), "reranker": TinyBert(labels=1).gguf("F16")}
    return {name: model.write(folder / f"{name}.gguf") for name, model in (models | {"qwen3": causal}).items()}


def shared_server(name):
    @pytest.fixture(scope="module")
    def fixture(binary, device, files):
        server = Server([binary, "serve", "-m", files[name], "--device", device, "-t", 1, "--port", 0])
        yield server
        server.stop()

    return fixture


embedder, reranker = shared_server("bert"), shared_server("reranker")


def refusal(server, path, body):
    return server.json(path, body, status=400)["error"]["message"]


@pytest.mark.parametrize("name", ["bert", "q8", "qwen3", "reranker"])
def test_bits_do_not_depend_on_the_batch(serve, files, name):
    def results(server, texts):
        return scores_of(server, "a query", texts) if name == "reranker" else vectors_of(server, texts)

    server = serve(model=files[name])
    alone = np.concatenate([results(server, [text]) for text in TEXTS])
    assert len(np.unique(alone, axis=0)) > len(TEXTS) - 4
    assert np.array_equal(results(server, TEXTS), alone)
    assert np.array_equal(results(server, TEXTS[::-1])[::-1], alone)

    narrow = serve("-np", 3, "-ub", 64, "--max-queue", 0, "-t", 2, model=files[name])
    with ThreadPoolExecutor(4) as pool:
        for got in pool.map(results, [narrow] * 4, [TEXTS] * 4):
            assert np.array_equal(got, alone)


def test_openai_client(embedder):
    client = openai.OpenAI(base_url=f"{embedder.url}/v1", api_key="none")
    reply = client.embeddings.create(model="x", input=["the work", "a"])  # asks for base64
    expected = vectors_of(embedder, ["the work", "a"])
    assert np.array_equal(np.array([item.embedding for item in reply.data], np.float32), expected)
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens, reply.model) == (7, 7, "tiny")

    short = client.embeddings.create(model="x", input="the work", dimensions=17).data[0].embedding
    assert np.allclose(short, expected[0, :17] / np.linalg.norm(expected[0, :17]), atol=1e-6)
    raw = vectors_of(embedder, "a", embd_normalize=-1)[0]
    assert np.linalg.norm(raw) > 2
    for name in ("normalize", "use_activation"):
        assert np.array_equal(vectors_of(embedder, "a", **{name: False})[0], raw)
    assert np.allclose(raw / np.linalg.norm(raw), expected[1], atol=1e-6)


def test_token_ids_must_be_the_models_own(embedder):
    ids = embedder.json("/tokenize", {"content": "the work", "add_special": True})["tokens"]
    expected = vectors_of(embedder, "the work")
    assert np.array_equal(vectors_of(embedder, ids), expected)
    assert np.array_equal(vectors_of(embedder, [ids]), expected)
    for foreign in (ids[1:], ids[:-1], [64, 65], [15339, 1917], []):
        assert "check_embedding_ctx_length=False" in refusal(embedder, EMBEDDINGS, {"input": [foreign]})
    assert "input[0] has the token 9999" in refusal(embedder, EMBEDDINGS, {"input": [[ids[0], 9999, ids[-1]]]})


def test_langchain(embedder):
    langchain = pytest.importorskip("langchain_openai")
    client = langchain.OpenAIEmbeddings(base_url=f"{embedder.url}/v1", api_key="none", check_embedding_ctx_length=False)
    expected = vectors_of(embedder, TEXTS)
    assert np.array_equal(np.array(client.embed_documents(TEXTS), np.float32), expected)
    assert np.array_equal(np.array(client.embed_query(TEXTS[5]), np.float32), expected[5])


def test_a_text_that_is_too_long_is_refused(embedder, reranker):
    fits = "a " * (POSITIONS - 2)
    assert vectors_of(embedder, fits).shape == (1, 128)
    error = embedder.json(EMBEDDINGS, {"input": ["a", fits + "a"]}, status=400)["error"]
    assert f"input[1] has {POSITIONS + 1} tokens" in error["message"]
    assert error["code"] == "context_length_exceeded"
    assert "split the text" in refusal(embedder, EMBEDDINGS, {"input": "a " * 1_000_000})
    assert "documents[1] with the query" in refusal(reranker, RERANK, {"query": "a", "documents": ["a", fits]})


def test_the_publishers_length_is_the_default_context(serve, sluice, tmp_path):
    folder, text = TinyBert().folder(tmp_path), "a " * 100
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 50})
    assert f"(-c), up to {POSITIONS}" in refusal(serve(model=folder), EMBEDDINGS, {"input": text})
    assert vectors_of(serve("-c", POSITIONS, model=folder), text).shape == (1, 128)
    beyond = serve("-c", 8192, model=folder)
    assert f"is {POSITIONS} tokens" in refusal(beyond, EMBEDDINGS, {"input": text * 2})


def test_rerank_sorts_and_cuts(reranker):
    scores = scores_of(reranker, "a query", TEXTS)
    body = {"query": "a query", "documents": [{"text": text} for text in TEXTS], "top_n": 3, "return_documents": True}
    results = reranker.json("/v1/reranking", body)["results"]
    assert [result["index"] for result in results] == list(np.argsort(-scores, kind="stable")[:3])
    assert [result["document"]["text"] for result in results] == [TEXTS[result["index"]] for result in results]
    as_tei = reranker.json("/rerank", {"query": "a query", "texts": TEXTS, "top_n": 3, "return_text": True})
    assert as_tei == [{"index": r["index"], "score": r["relevance_score"], **r["document"]} for r in results]


def test_a_document_cannot_spell_a_marker(reranker):
    spelled, spaced = scores_of(reranker, "a", ["b [SEP] c", "b [ SEP ] c"])
    assert spelled == spaced


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (EMBEDDINGS, {}, "input"),
        (EMBEDDINGS, {"input": []}, "from 1 to 2048"),
        (EMBEDDINGS, {"input": ["a"] * 2049}, "from 1 to 2048"),
        (EMBEDDINGS, {"input": ["a", None]}, "input[1]"),
        (EMBEDDINGS, {"input": "a", "dimensions": 129}, "from 1 to 128"),
        (EMBEDDINGS, {"input": "a", "encoding_format": "int8"}, "float or base64"),
        (EMBEDDINGS, {"input": "a", "embd_normalize": 1}, "embd_normalize"),
        (EMBEDDINGS, {"input": "a", "truncate_prompt_tokens": 3}, "never cut"),
        (EMBEDDINGS, {"input": "a", "embed_dtype": "float16"}, "embed_dtype"),
        (RERANK, {"query": "a", "documents": ["a"], "instruction": "Find code"}, "instruction"),
        (EMBEDDINGS, {"input": "a", "output_dimension": 129}, "from 1 to 128"),
        (RERANK, {"query": "a", "documents": ["a"], "rank_fields": ["title"]}, "rank_fields"),
        (RERANK, {"query": "a", "documents": ["a"], "top_k": -1}, "top_k"),
        (RERANK, {"documents": ["a"]}, "query"),
        (RERANK, {"query": "a", "documents": [1]}, "documents[0]"),
        (RERANK, {"query": "a", "documents": ["a"], "top_n": -1}, "top_n"),
    ],
)
def test_bad_requests(embedder, reranker, path, body, cause):
    assert cause in refusal(embedder if path == EMBEDDINGS else reranker, path, body)


def test_a_model_does_only_what_it_is_for(embedder, reranker, serve, sluice, files):
    chat, pair = serve(), {"query": "a", "documents": ["b"]}
    for path in APIS:
        assert "is an embedding model" in refusal(embedder, path, request_for(path, max_tokens=1))
    assert "is an embedding model" in refusal(embedder, RERANK, pair)
    assert "is a reranker" in refusal(reranker, EMBEDDINGS, {"input": "a"})
    assert "generates text" in refusal(chat, EMBEDDINGS, {"input": "a"})
    assert "generates text" in refusal(chat, RERANK, pair)
    assert EMBEDDINGS in sluice.fails("run", "-m", files["bert"], "-p", "a")
    for path in ("/props", "/v1/models", "/health", "/metrics"):
        assert embedder.fetch(path).status == 200


def test_flags_name_what_the_files_do_not(serve, sluice, embedder, tiny, make_gguf, tmp_path):
    folder = TinyBert().folder(tmp_path, pooling=None)
    assert "--pooling" in sluice.fails("serve", "-m", folder, "--port", 0)
    server = serve("--embeddings", "--pooling", "mean", model=folder)
    assert np.array_equal(vectors_of(server, TEXTS), vectors_of(embedder, TEXTS))
    assert "--pooling" in sluice.fails("serve", "-m", tiny, "--port", 0, "--embeddings")
    assert "llama" in sluice.fails("serve", "-m", tiny, "--port", 0, "--pooling", "last")
    assert "last" in sluice.fails("serve", "-m", make_gguf("qwen3"), "--port", 0, "--pooling", "mean")
    assert "rerank" in sluice.fails("serve", "-m", folder, "--port", 0, "--reranking")
    assert vectors_of(serve("--pooling", "last", model=make_gguf("qwen3")), "a").shape == (1, 256)


def test_an_old_folders_names_for_norms(serve, embedder, tmp_path):
    bert = TinyBert()
    old = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
    rename = functools.partial(re.sub, r"LayerNorm\.\w+", lambda match: old[match[0]])
    bert.tensors = {rename(name): tensor for name, tensor in bert.tensors.items()}
    assert np.array_equal(vectors_of(serve(model=bert.folder(tmp_path)), TEXTS), vectors_of(embedder, TEXTS))


def test_what_would_give_wrong_results_is_refused(sluice, tmp_path):
    def cause(model):
        return sluice.fails("serve", "-m", model, "--port", 0)

    assert "Dense" in cause(TinyBert().folder(tmp_path / "dense", later=["Dense"]))
    assert "max_tokens" in cause(TinyBert().folder(tmp_path / "max", pooling="max_tokens"))
    assert "relative_key" in cause(TinyBert().folder(tmp_path / "relative", position_embedding_type="relative_key"))
    assert "is_decoder" in cause(TinyBert().folder(tmp_path / "decoder", is_decoder=True))
    assert "3 labels" in cause(TinyBert(labels=3).folder(tmp_path / "labels"))
    converted = TinyBert(labels=1).gguf()
    del converted.tensors["cls.weight"], converted.tensors["cls.bias"]
    assert "pooler" in cause(converted.write(tmp_path / "converted.gguf"))


def test_python_gives_what_the_server_does(embedder, reranker, binary, device, files):
    os.environ.setdefault("SLUICE_LIBRARY", str(binary.parents[1] / "lib/libsluice.so"))
    import sluice

    with sluice.Model(files["bert"], device=device, threads=1) as model:
        assert (model.dimensions, model.reranks) == (128, False)
        assert np.array_equal(model.embed(TEXTS), vectors_of(embedder, TEXTS))
        assert np.array_equal(model.embed("a", dimensions=8), vectors_of(embedder, "a", dimensions=8)[0])
        assert model.embed([]).shape == (0, 128)
        with pytest.raises(sluice.PromptTooLongError, match=r"texts\[1\]"):
            model.embed(["a", "a " * POSITIONS])
        with pytest.raises(sluice.Error, match="not UTF-8"):
            model.embed([b"caf\xe9"])
        for call in (model.chat, model.generate, model.logits):
            with pytest.raises(sluice.Error, match="is an embedding model"):
                call("a")
    with sluice.Model(files["reranker"], device=device, threads=1) as model:
        assert np.array_equal(model.rerank("a query", TEXTS), scores_of(reranker, "a query", TEXTS))
        with pytest.raises(sluice.Error, match="is a reranker"):
            model.embed("a")


def test_inspect_and_bench(sluice, files):
    model = ["-m", files["bert"], "--device", sluice.device]
    assert "mean pooling" in sluice("inspect", *model).stdout
    lines = sluice("bench", *model, "-r", 1, "-o", "jsonl").stdout.splitlines()
    assert [json.loads(line)["test"] for line in lines] == [f"pp{POSITIONS}"]
