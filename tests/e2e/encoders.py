"""Tiny embedding models and rerankers with random weights, as folders and as GGUF files, and texts for them."""

import json
import random
import re
import string

import numpy as np
from driver import ROOT
from safetensors.numpy import save_file
from tiny import Model, store
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"
MARKERS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
SYMBOLS = string.ascii_lowercase + string.digits
WORDS = "the of and to in is that it for on with as or any you work license".split()  # noqa: SIM905
VOCABULARY = [*MARKERS, *SYMBOLS, *string.punctuation, *WORDS, *("##" + end for end in [*SYMBOLS, "ing", "ed", "tion"])]
POSITIONS = 160

# A folder's names, and what llama.cpp's converter makes of them.
TOP_NAMES = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.position_embeddings": "position_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.LayerNorm": "token_embd_norm",
    "pooler.dense": "cls",
    "classifier": "cls.output",
}
LAYER_NAMES = {
    "attention.self.query": "attn_q",
    "attention.self.key": "attn_k",
    "attention.self.value": "attn_v",
    "attention.output.dense": "attn_output",
    "attention.output.LayerNorm": "attn_output_norm",
    "intermediate.dense": "ffn_up",
    "output.dense": "ffn_down",
    "output.LayerNorm": "layer_output_norm",
}
SAMPLES = [
    "",
    "a",
    "  Spaces \t and\r\nline ends  ",
    "Ünïcödé: naïve café, İstanbul, STRAẞE",
    "世界你好 こんにちは 안녕하세요",
    "Привет, мир! مرحبا بالعالم",
    "emoji 😀 and \u200bhidden\u00ad marks",
    "def f(x):\n    return x**2  # 3.14e-10",
    "https://example.org/a?b=c&d=%20",
    "w" * 150,
]


def varied_texts(count, most_words, seed=0):
    """Other scripts and odd spacing, and then runs of the licence's words."""
    rng, words = random.Random(seed), (ROOT / "LICENSE").read_text().split()
    starts = [rng.randrange(len(words) - most_words) for _ in range(count - len(SAMPLES))]
    return SAMPLES + [" ".join(words[start : start + rng.randint(1, most_words)]) for start in starts]


def vectors_of(server, inputs, **fields):
    data = server.json(EMBEDDINGS, {"input": inputs} | fields)["data"]
    assert [item["index"] for item in data] == list(range(len(data)))
    return np.array([item["embedding"] for item in data], np.float32)


def scores_of(server, query, documents):
    """In the order of the documents."""
    results = server.json(RERANK, {"query": query, "documents": documents})["results"]
    return np.array([each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])], np.float32)


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def write_modules(folder, width, mode, *later):
    """As sentence-transformers 2 to 5 write them."""
    paths = {"Transformer": "", "Pooling": "1_Pooling"} | {name: f"2_{name}" for name in later}
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{name}"}
        for index, (name, path) in enumerate(paths.items())
    ]
    write_json(folder / "modules.json", modules)
    flags = {"pooling_mode_mean_tokens": False} | {f"pooling_mode_{mode}": True}
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": width} | flags)


class TinyBert:
    """With `labels` it is a cross-encoder."""

    def __init__(self, labels=0, width=128, heads=4, hidden=256, layers=2):
        self.labels, self.width, self.heads, self.hidden, self.layers = labels, width, heads, hidden, layers
        self.tensors, rng = {}, np.random.default_rng(0)

        def add(name, *shape, mean=0.0, spread=0.2):
            self.tensors[name] = (mean + spread * rng.standard_normal(shape)).astype(np.float32)

        def dense(name, rows, columns):
            add(f"{name}.weight", rows, columns, spread=columns**-0.5)
            add(f"{name}.bias", rows)

        def norm(name):
            add(f"{name}.weight", width, mean=1.0)
            add(f"{name}.bias", width)

        for table, rows in {"word": len(VOCABULARY), "position": POSITIONS, "token_type": 2}.items():
            add(f"embeddings.{table}_embeddings.weight", rows, width, mean=0.1)
        norm("embeddings.LayerNorm")
        for layer in (f"encoder.layer.{index}" for index in range(layers)):
            for name in ("self.query", "self.key", "self.value", "output.dense"):
                dense(f"{layer}.attention.{name}", width, width)
            dense(f"{layer}.intermediate.dense", hidden, width)
            dense(f"{layer}.output.dense", width, hidden)
            norm(f"{layer}.attention.output.LayerNorm")
            norm(f"{layer}.output.LayerNorm")
        dense("pooler.dense", width, width)
        if labels:
            dense("classifier", labels, width)

    def folder(self, path, pooling="mean_tokens", later=("Normalize",), **config):
        shape = {
            "model_type": "bert",
            "architectures": ["BertForSequenceClassification" if self.labels else "BertModel"],
            "vocab_size": len(VOCABULARY),
            "hidden_size": self.width,
            "intermediate_size": self.hidden,
            "num_attention_heads": self.heads,
            "num_hidden_layers": self.layers,
            "max_position_embeddings": POSITIONS,
        }
        if self.labels:
            shape["id2label"] = {index: f"LABEL_{index}" for index in range(self.labels)}
        write_json(path / "config.json", shape | config)
        prefix = "bert." if self.labels else ""
        tensors = self.tensors | {"embeddings.position_ids": np.arange(POSITIONS)[None]}
        named = {name if "classifier" in name else prefix + name: tensor for name, tensor in tensors.items()}
        save_file(named, path / "model.safetensors", {"format": "pt"})

        tokenizer = Tokenizer(models.WordPiece({token: index for index, token in enumerate(VOCABULARY)}))
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
        tokenizer.post_processor = processors.TemplateProcessing(
            "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 2), ("[SEP]", 3)]
        )
        tokenizer.add_special_tokens(MARKERS)
        tokenizer.save(str(path / "tokenizer.json"))
        write_json(path / "tokenizer_config.json", {"tokenizer_class": "BertTokenizer"})
        if pooling and not self.labels:
            write_modules(path, self.width, pooling, *later)
        return path

    def gguf(self, matrices="F32"):
        """A `Model`, to change and write. An embedding model pools by the mean."""
        tensors = {}
        for name, tensor in self.tensors.items():
            layer, stem, ending = re.fullmatch(r"(?:encoder\.layer\.(\d+)\.)?(.+)\.(\w+)", name).groups()
            if stem == "pooler.dense" and not self.labels:
                continue
            ours = f"blk.{layer}.{LAYER_NAMES[stem]}" if layer else TOP_NAMES[stem]
            is_packed = tensor.ndim == 2 and ours not in ("position_embd", "token_types")
            tensors[f"{ours}.{ending}"] = store(tensor, matrices) if is_packed else tensor
        shape = {
            "block_count": self.layers,
            "context_length": POSITIONS,
            "embedding_length": self.width,
            "feed_forward_length": self.hidden,
            "attention.head_count": self.heads,
            "attention.layer_norm_epsilon": 1e-12,
            "attention.causal": False,
        } | ({"classifier.output_labels": ["LABEL_0"]} if self.labels else {"pooling_type": 1})
        pieces = [token[2:] if token.startswith("##") else "▁" + token for token in VOCABULARY[len(MARKERS) :]]
        tokenizer = {
            "model": "bert",
            "tokens": MARKERS + pieces,
            "token_type": [3] * len(MARKERS) + [1] * len(pieces),
            "token_type_count": 2,
            "unknown_token_id": 1,
            "bos_token_id": 2,
            "seperator_token_id": 3,
        }
        settings = {"general.architecture": "bert", "general.name": "tiny"}
        settings |= {f"bert.{key}": value for key, value in shape.items()}
        settings |= {f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()}
        return Model(settings, tensors)
