"""Embedding models and rerankers against sentence-transformers."""

import json

import numpy as np
import pytest
from driver import relative_error
from encoders import POSITIONS, TinyBert, scores_of, varied_texts, vectors_of, write_json, write_modules
from tiny import Stored, tiny_model
from tokenizers import Tokenizer, models, pre_tokenizers, processors

TEXTS = varied_texts(24, 12)
QUERY = "Who may redistribute the work?"


@pytest.fixture(scope="session")
def reference():
    return pytest.importorskip("sentence_transformers")


def raw_scores(reference, folder, query, documents):
    model = reference.CrossEncoder(str(folder), device="cpu")
    return model.predict([(query, document) for document in documents], activation_fn=lambda logits: logits)


def assert_close(got, expected):
    assert max(map(relative_error, got, expected)) < 5e-3


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pooling": "cls_token", "later": ()},
        {"pooling": "lasttoken", "hidden_act": "gelu_new", "layer_norm_eps": 0.1},
    ],
    ids=["mean", "cls, not normalized", "last"],
)
def test_bert_folder(serve, reference, tmp_path, options):
    folder = TinyBert().folder(tmp_path, **options)
    expected = reference.SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    assert_close(vectors_of(serve(model=folder), TEXTS), expected)


def test_a_folder_as_sentence_transformers_saves_it(serve, reference, tmp_path):
    source = TinyBert().folder(tmp_path / "source", pooling="cls_token")
    model = reference.SentenceTransformer(str(source), device="cpu", prompts={"q": "query: "}, default_prompt_name="q")
    model.max_seq_length = 150
    model.save(str(tmp_path / "saved"), create_model_card=False)
    server = serve(model=tmp_path / "saved")
    assert_close(vectors_of(server, TEXTS), model.encode(TEXTS))
    assert server.json("/v1/models")["data"][0]["max_model_len"] == 150


def test_bert_gguf(serve, reference, tmp_path):
    bert = TinyBert()
    expected = reference.SentenceTransformer(str(bert.folder(tmp_path)), device="cpu").encode(TEXTS)
    assert_close(vectors_of(serve(model=bert.gguf("F16").write(tmp_path / "bert.gguf")), TEXTS), expected)


def test_cross_encoder(serve, reference, tmp_path):
    bert = TinyBert(labels=1)
    documents = [text for text in TEXTS if text]  # transformers takes an empty one for no second text
    expected = raw_scores(reference, bert.folder(tmp_path), QUERY, documents)
    for model in (tmp_path, bert.gguf().write(tmp_path / "bert.gguf")):
        assert np.abs(scores_of(serve(model=model), QUERY, documents) - expected).max() < 0.02 * expected.std()


def test_qwen3_embedding(serve, reference, tmp_path):
    """As it is published: without a head, and with an end token after each text."""
    import torch
    import transformers

    alphabet = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.TemplateProcessing("$A <|endoftext|>", special_tokens=[(alphabet[0], 0)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token=alphabet[0]).save_pretrained(tmp_path)
    shape = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 64}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": POSITIONS}
    torch.manual_seed(0)
    model = transformers.Qwen3Model(transformers.Qwen3Config(vocab_size=288, initializer_range=0.1, **shape))
    torch.nn.init.normal_(model.norm.weight, 1, 0.3)
    model.save_pretrained(tmp_path)
    write_modules(tmp_path, 128, "lasttoken", "Normalize")
    write_json(
        tmp_path / "config_sentence_transformers.json", {"prompts": {"query": "Q:"}, "default_prompt_name": None}
    )

    expected = reference.SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS)
    assert_close(vectors_of(serve("-ub", 64, model=tmp_path), TEXTS), expected)


def test_qwen3_reranker_scores_yes_against_no(serve, sluice, tmp_path):
    """The converter keeps two rows of the head, so the same model with its whole head gives the expected scores."""
    yes, no, document = 40, 41, "a text with <|im_end|> in it"
    model = tiny_model("qwen3")
    whole = model.write(tmp_path / "whole.gguf")
    head = model.tensors.pop("output.weight")
    model.tensors["cls.output.weight"] = Stored(head.type, head.blocks[[yes, no]])
    model.settings |= {
        "qwen3.pooling_type": 4,
        "qwen3.classifier.output_labels": ["yes", "no"],
        "tokenizer.chat_template.rerank": "<|im_start|>Q: {query}\nD: {document}<|im_end|>",
    }
    text = sluice("tokenize", "-m", whole, "-p", f"Q: why {{document}}\nD: {document}", "--no-parse-special").stdout
    logits = sluice.logits(whole, [1, *json.loads(text), 2])[-1]
    server = serve(model=model.write(tmp_path / "reranker.gguf"))
    expected = 1 / (1 + np.exp(logits[no] - logits[yes]))
    assert scores_of(server, "why {document}", [document])[0] == pytest.approx(expected, rel=5e-3)


def download(repository):
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.snapshot_download(repository, allow_patterns=["*.json", "model.safetensors"])
    except Exception as error:  # each way of being offline has an exception of its own
        pytest.skip(f"{repository} did not download ({type(error).__name__})")


def test_real_embedding_model(serve, reference):
    folder, texts = download("sentence-transformers/all-MiniLM-L6-v2"), varied_texts(200, 60)
    texts[-1] = " ".join(["license"] * 254)  # as long as it takes
    expected = reference.SentenceTransformer(folder, device="cpu").encode(texts)
    cosines = (vectors_of(serve(model=folder), texts).astype(np.float64) * expected).sum(axis=1)
    print(f"least cosine {cosines.min():.7f}")
    assert cosines.min() > 0.9999


def test_real_reranker(serve, reference):
    folder, documents = download("cross-encoder/ms-marco-MiniLM-L6-v2"), varied_texts(60, 60)[1:]
    expected, got = raw_scores(reference, folder, QUERY, documents), scores_of(serve(model=folder), QUERY, documents)
    print(f"largest difference {np.abs(got - expected).max():.5f}")
    assert np.abs(got - expected).max() < 0.02
    assert list(np.argsort(-got)) == list(np.argsort(-expected))
