"""`sluice tokenize` against the `tokenizers` package, on real and seeded random text."""

import base64
import functools
import itertools
import json
import random
import re
import shutil
import unicodedata

import numpy as np
import pytest
import tiktoken
from driver import ROOT
from published_patterns import PATTERNS
from safetensors.numpy import save_file
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

FRAGMENTS = [
    *"aAeEtTsſK019²٣Ⅷ.,!?'\"/_-<>|$€©▁世界。、あア가😀\0\x1c\x7f",
    *" \t\n\r\x0b\x85\xa0\u180e\u2003\u2028\u3000\u200b\u200d\ufeff",
    *"\u0301\u0316\u0327\u093e\u0915\u1100\u1161\u11a7\u11a8\u212b\u0958ǅʰéÅﬁ",
    *["   ", "\r\n", "\n\n", " the", "Hello", "WORLD", "'s", "'LL", "'Re", "12345", "привет", "مرحبا"],
    *["<s>", "</s>", "<|im_start|>", "<|endoftext|>", "<think>", "<l>", "<r>", "word", "<0x41>"],
]


def random_text(seed, fragments):
    rng = random.Random(seed)

    def fragment():
        character = chr(rng.randrange(0x3400))
        # Libraries know different versions of Unicode, so keep to the characters that all of them have.
        known = unicodedata.ucd_3_2_0.category(character) != "Cn"
        return character if known and rng.random() < 0.1 else rng.choice(FRAGMENTS)

    return "".join(fragment() for _ in range(fragments))


def real_text():
    paths = [ROOT / "LICENSE", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("src/text/tokenizer/*.cpp"))]
    return "".join(path.read_text() for path in paths)


def training_text():
    """Without added tokens' spellings, so that no merge makes one."""
    lines = (ROOT / "LICENSE").read_text().splitlines() + [random_text(seed, 40) for seed in range(1000, 1400)]
    return [re.sub(r"<[^<>]{1,12}>", "", line) for line in lines]


def train(tokenizer, alphabet=(), reserved=()):
    trainer = trainers.BpeTrainer(
        vocab_size=2500, special_tokens=["<unk>", "<s>", "</s>", *reserved], initial_alphabet=list(alphabet),
        limit_alphabet=256, show_progress=False,
    )  # fmt: skip
    tokenizer.train_from_iterator(training_text(), trainer)
    return tokenizer


@functools.cache
def trained_on_bytes():
    """On uncut text, so that its merges cross every boundary that a pre-tokenizer should keep."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return train(tokenizer, pre_tokenizers.ByteLevel.alphabet()).to_str()


def byte_level(pre):
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer = Tokenizer.from_str(trained_on_bytes())
    tokenizer.model.ignore_merges = pre in ("llama-bpe", "tekken", "tekken-num3", "kimi-k2")
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in PATTERNS[pre]]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, spell])
    tokenizer.normalizer = normalizers.NFC() if pre.startswith("qwen") else None
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    return tokenizer


def sentencepiece(normalizer, pre_tokenizer, byte_fallback=True):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=byte_fallback))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    description = json.loads(train(tokenizer, reserved=[f"<0x{byte:02X}>" for byte in range(256)]).to_str())
    del description["added_tokens"][3:]  # the bytes' tokens are ordinary ones
    tokenizer = Tokenizer.from_str(json.dumps(description))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def with_flagged_tokens():
    tokenizer = byte_level("qwen2")
    tokenizer.add_special_tokens([AddedToken("<l>", lstrip=True), AddedToken("<r>", rstrip=True)])
    tokenizer.add_tokens([AddedToken("word", single_word=True), AddedToken("e\u0301", normalized=True)])
    template = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    return tokenizer


def with_other_steps():
    tokenizer = byte_level("qwen2")
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(".", "merged_with_previous"),
            pre_tokenizers.Split(Regex(r"\t+"), "removed"),
            pre_tokenizers.Punctuation("contiguous"),
            pre_tokenizers.ByteLevel(add_prefix_space=True),
            pre_tokenizers.Digits(),
        ]
    )
    return tokenizer


def word_piece(**normalizer):
    tokenizer = Tokenizer(models.WordPiece(unk_token="<unk>", max_input_chars_per_word=12 if normalizer else 100))
    tokenizer.normalizer = normalizers.BertNormalizer(**normalizer)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    special = ["<unk>", "<s>", "</s>"]
    trainer = trainers.WordPieceTrainer(vocab_size=2500, special_tokens=special, show_progress=False)
    # GGUF has no way to spell a piece that starts with its own mark of a word's start.
    tokenizer.train_from_iterator([line.replace("▁", "") for line in training_text()], trainer)
    tokenizer.post_processor = processors.BertProcessing(("</s>", 2), ("<s>", 1))
    tokenizer.add_tokens(["<Think>"])
    return tokenizer


MARK_SPACES = normalizers.Replace(" ", "▁")
STYLES = {
    "llama3": lambda: byte_level("llama-bpe"),
    "qwen": lambda: byte_level("qwen2"),
    "llama2": lambda: sentencepiece(normalizers.Sequence([normalizers.Prepend("▁"), MARK_SPACES]), None),
    "mistral": lambda: sentencepiece(None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "gemma": lambda: sentencepiece(MARK_SPACES, pre_tokenizers.Split(" ", "merged_with_previous")),
    "no byte fallback": lambda: sentencepiece(None, pre_tokenizers.Metaspace(), byte_fallback=False),
    "flagged tokens": with_flagged_tokens,
    "other steps": with_other_steps,
    "bert": word_piece,
    "cased bert": lambda: word_piece(lowercase=False),
    "bert with accents": lambda: word_piece(strip_accents=False, clean_text=False, handle_chinese_chars=False),
}


@pytest.fixture
def tokenize(sluice, tmp_path):
    def run(model, text, *flags):
        (tmp_path / "text").write_bytes(text if isinstance(text, bytes) else text.encode())
        return json.loads(sluice("tokenize", "-m", model, "-f", tmp_path / "text", *flags).stdout)

    return run


@pytest.fixture
def folder(tmp_path):
    """A model folder that lacks only its tokenizer."""
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 8, **shape}
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file({"model.norm.weight": np.ones(8, np.float32)}, tmp_path / "model.safetensors")
    return tmp_path


def assert_same(tokenize, model, reference):
    short = ["", " ", "a", " a", "<s>a", "<s> a</s>", *(random_text(seed, 6) for seed in range(8))]
    for text in [*short, real_text(), random_text(0, 30000)]:
        assert_same_ids(tokenize(model, text), reference.encode(text).ids, reference)
    reference.encode_special_tokens = True
    text = random_text(1, 2000)
    expected = reference.encode(text, add_special_tokens=False).ids
    assert_same_ids(tokenize(model, text, "--no-bos", "--no-parse-special"), expected, reference)


def assert_same_ids(got, expected, reference):
    """Shows the tokens around the first difference."""
    at = next((i for i, (a, b) in enumerate(zip(got, expected, strict=False)) if a != b), len(expected))
    around = slice(max(0, at - 4), at + 6)
    assert [*map(reference.id_to_token, got[around])] == [*map(reference.id_to_token, expected[around])]


@pytest.mark.parametrize("style", STYLES)
def test_tokenizer_json(tokenize, folder, style):
    STYLES[style]().save(str(folder / "tokenizer.json"))
    assert_same(tokenize, folder, Tokenizer.from_file(str(folder / "tokenizer.json")))


def gguf_settings(reference, types):
    return {
        "tokenizer.ggml.tokens": [reference.id_to_token(index) for index in range(reference.get_vocab_size())],
        "tokenizer.ggml.token_type": types,
        "tokenizer.ggml.merges": [" ".join(pair) for pair in json.loads(reference.to_str())["model"]["merges"]],
    }


@pytest.mark.parametrize(
    ("pre", "further"),
    [
        *((pre, {}) for pre in PATTERNS),
        ("qwen2", {"tokenizer.ggml.pre": "kormo", "tokenizer.ggml.normalizer.nfc": True}),
    ],
)
def test_gguf_pre_tokenizer(tokenize, make_gguf, pre, further):
    reference = byte_level(pre)
    settings = gguf_settings(reference, [3] * 3 + [1] * (reference.get_vocab_size() - 4) + [4])
    assert_same(tokenize, make_gguf(pre=pre, settings=settings | further), reference)


@pytest.mark.parametrize(
    ("style", "further"),
    [
        ("gemma", {"general.architecture": "gemma4", "tokenizer.ggml.model": "llama", "tokenizer.ggml.pre": "gemma4"}),
        (
            "mistral",
            {
                "tokenizer.ggml.pre": "domyn-small",
                "tokenizer.ggml.add_bos_token": True,
                "tokenizer.ggml.metaspace.prepend_scheme": "first",
            },
        ),
    ],
)
def test_gguf_of_gemmas_kind_under_another_name(tokenize, make_gguf, style, further):
    """The first also says that it takes no BOS, as Gemma 4's first files do."""
    reference = STYLES[style]()
    settings = gguf_settings(reference, [2, 3, 3] + [6] * 256 + [1] * (reference.get_vocab_size() - 259))
    assert_same(tokenize, make_gguf(settings=settings | {"tokenizer.ggml.bos_token_id": 1} | further), reference)


def test_tokenizer_json_with_intersections(tokenize, folder):
    byte_level("kimi-k2").save(str(folder / "tokenizer.json"))
    assert_same(tokenize, folder, Tokenizer.from_file(str(folder / "tokenizer.json")))


def test_tiktoken_model(sluice, tokenize, folder):
    trained = Tokenizer.from_str(trained_on_bytes())
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    byte_of = {chr(byte): byte for byte in visible} | {chr(256 + index): byte for index, byte in enumerate(hidden)}
    tokens = [bytes(map(byte_of.get, trained.id_to_token(token))) for token in range(3, trained.get_vocab_size())]
    special = {"<|im_start|>": len(tokens), "<|endoftext|>": len(tokens) + 2}
    ranks = {token: rank for rank, token in enumerate(tokens)}
    reference = tiktoken.Encoding("", pat_str=PATTERNS["kimi-k2"][0], mergeable_ranks=ranks, special_tokens=special)

    lines = [f"{base64.b64encode(token).decode()} {rank}" for token, rank in ranks.items()]
    (folder / "tiktoken.model").write_text("\r\n".join(lines))
    added = {token: {"content": spelling, "special": True} for spelling, token in special.items()}
    config = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    for text in (real_text(), random_text(0, 30000)):
        assert tokenize(folder, text) == reference.encode(text, allowed_special="all")

    (folder / "tiktoken.model").write_text("\n".join(lines[:5] + lines[6:]))
    assert "the token of rank 5" in sluice.fails("tokenize", "-m", folder, "-p", "hi")


def test_inspect_gives_the_verdict_of_run_on_a_tokenizer(sluice, make_gguf):
    for settings in ({"tokenizer.ggml.pre": "unheard-of"}, {"tokenizer.ggml.model": "rwkv"}):
        model = make_gguf(settings=settings)
        assert sluice.fails("inspect", "-m", model) == sluice.fails("run", "-m", model, "-p", "hi")


def test_gemma4_gguf(tokenize, make_gguf):
    """Its converter types some special tokens as user-defined, and they must still stay text in a message."""
    reference = STYLES["gemma"]()
    reference.add_special_tokens(["<|tool_call>", '<|"|>'])
    tokens = [reference.id_to_token(index) for index in range(reference.get_vocab_size())]
    settings = {
        "tokenizer.ggml.model": "gemma4",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * (len(tokens) - 261) + [4, 4],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in json.loads(reference.to_str())["model"]["merges"]],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.add_bos_token": True,
    }
    model, text = make_gguf(settings=settings), '<|tool_call> a<|"|>'
    assert tokenize(model, text) == reference.encode(text).ids
    assert_same(tokenize, model, reference)
    assert tokenize(model, text, "--no-parse-special") == reference.encode(text).ids


@pytest.mark.parametrize("lowercase", [True, False])
def test_word_piece_gguf(tokenize, make_gguf, lowercase):
    reference = word_piece()
    reference.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    tokens = [reference.id_to_token(index) for index in range(reference.get_vocab_size())]
    settings = {
        "tokenizer.ggml.model": "bert",
        "tokenizer.ggml.tokens": tokens[:3] + [token[2:] if token[:2] == "##" else "▁" + token for token in tokens[3:]],
        "tokenizer.ggml.token_type": [3] * 3 + [1] * (len(tokens) - 4) + [4],
        "tokenizer.ggml.unknown_token_id": 0,
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.seperator_token_id": 2,
    } | ({} if lowercase else {"tokenizer.ggml.normalizer.lowercase": False})
    assert_same(tokenize, make_gguf(settings=settings), reference)


def test_smollm2(tokenize, real_model):
    assert_same(tokenize, real_model, Tokenizer.from_file(str(real_model / "tokenizer.json")))


@pytest.mark.parametrize("repository", ["openai-community/gpt2", "cross-encoder/ms-marco-MiniLM-L6-v2"])
def test_published_tokenizer(tokenize, folder, repository):
    hub = pytest.importorskip("huggingface_hub")
    try:
        path = hub.hf_hub_download(repository, "tokenizer.json")
    except Exception as error:  # each way of being offline has an exception of its own
        pytest.skip(f"{repository}'s tokenizer did not download ({type(error).__name__})")
    shutil.copy(path, folder)
    assert_same(tokenize, folder, Tokenizer.from_file(path))


def test_only_a_vocabulary_with_a_normalizer_composes(tokenize, make_gguf):
    composing, plain = make_gguf(pre="qwen35"), make_gguf(pre="llama-bpe")
    assert tokenize(composing, "cafe\u0301") == tokenize(composing, "caf\u00e9")
    assert tokenize(plain, "cafe\u0301") != tokenize(plain, "caf\u00e9")


def test_invalid_bytes_survive(tokenize, make_gguf):
    text = b"\xff1\xe4\xb8 \xc0\x80"
    assert tokenize(make_gguf(pre="qwen2"), text) == [3 + byte for byte in text]


@pytest.mark.parametrize("pre", [*PATTERNS, "smollm", "deepseek-llm"])
def test_megabyte_runs(tokenize, make_gguf, pre):
    """In quadratic time these would take hours. No two of these characters merge, and byte b is id 3 + b."""
    text = "".join(character * 250_000 + "1" for character in "Z \t!z")
    assert tokenize(make_gguf(pre=pre), text) == [3 + byte for byte in text.encode()]


def merging(alphabet, merges):
    spellings = dict.fromkeys([*alphabet, *map("".join, merges)])
    return Tokenizer(models.BPE({spelling: index for index, spelling in enumerate(spellings)}, merges))


@pytest.mark.parametrize("seed", range(12))
def test_a_long_word_under_random_merges(tokenize, folder, seed):
    rng = random.Random(seed)
    spellings, merges = list("abc"), []
    while len(merges) < 10 + 30 * seed:
        pair = tuple(rng.choices(spellings, [len(spelling) ** -3 for spelling in spellings], k=2))
        if pair not in merges:
            merges.append(pair)
            spellings.append("".join(pair))
    if seed % 2:
        rng.shuffle(merges)  # a merge may then outrank those that make its halves
    reference = merging("abc", merges)
    reference.save(str(folder / "tokenizer.json"))
    text = "".join(rng.choice(spellings) * rng.choice([1] * 200 + [2, 3, 700]) for _ in range(5000))
    assert tokenize(folder, text) == reference.encode(text).ids


@pytest.mark.parametrize("length", [40, 41, 1500, 5001])
def test_a_long_words_last_letter_may_decide_its_first_token(tokenize, folder, length):
    """Each pair outranks the one to its left, so the letters pair up from wherever the chain ends."""
    chain = [chr(0x4E00 + index) for index in range(length)]
    reference = merging(chain, [*reversed([*itertools.pairwise(chain)]), (chain[-1], chain[0])])
    reference.save(str(folder / "tokenizer.json"))
    text = "".join(chain) * (20_000 // length)
    assert tokenize(folder, text) == reference.encode(text).ids


@pytest.mark.parametrize(("add", "expected"), [(True, [2]), (False, [])])
def test_tokenizer_config_decides_on_bos(tokenize, folder, add, expected):
    STYLES["llama2"]().save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"add_bos_token": add, "bos_token": {"content": "</s>"}}))
    assert tokenize(folder, "") == expected


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tokenizer.ggml.pre": "unheard-of"}, "unheard-of"),
        ({"tokenizer.ggml.model": "rwkv"}, "rwkv"),
        ({"tokenizer.ggml.eos_token_id": 70000}, "70000"),
        ({"tokenizer.ggml.token_type": [3] * 600}, "600 token types"),
    ],
)
def test_bad_gguf_tokenizer(sluice, make_gguf, settings, cause):
    assert cause in sluice.fails("tokenize", "-m", make_gguf(settings=settings), "-p", "a")


BPE = {"type": "BPE", "vocab": {"a": 0}, "merges": []}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no tokenizer.json"),
        ('{"model": {"vocab": {"a"', "not valid JSON"),
        ("[" * 1000, "nested too deeply"),
        ({"model": {"type": "Unigram", "vocab": [["a", 0.0]]}}, "Unigram"),
        ({"model": BPE | {"vocab": {"a": 2**40}}}, "impossible id"),
        ({"model": BPE | {"merges": [[1, 2]]}}, "malformed"),
        ({"model": BPE, "added_tokens": [{"id": "x"}]}, "id is not an integer"),
        ({"model": BPE, "added_tokens": [{"content": "x"}]}, "malformed"),
        ({"model": BPE, "normalizer": {"type": "Precompiled"}}, "Precompiled"),
        ({"model": BPE, "pre_tokenizer": {"type": "Split", "pattern": {"Regex": "("}}}, "pattern"),
    ],
)
def test_bad_tokenizer_json(sluice, folder, content, cause):
    if content:
        (folder / "tokenizer.json").write_text(content if isinstance(content, str) else json.dumps(content))
    assert cause in sluice.fails("tokenize", "-m", folder, "-p", "a")
