"""What only Qwen4's folders have, against transformers: a table in FP8 shards, and the head under its own names."""

import numpy as np
import tokenizers
from driver import relative_error
from random_models import limit_on, load_reference, safetensors, save_random_model, torch, transformers
from serving import COMPLETIONS
from test_families import NGRAMS, SPARSE
from tiny import VOCABULARY, tokenizer_settings


def test_a_table_in_fp8_shards_has_one_scale(sluice, device, tmp_path):
    every_choice = {"num_experts_per_tok": NGRAMS["num_experts"], "indexer_budget": 64}
    save_random_model(tmp_path, "qwen4_moe_text", SPARSE | NGRAMS | every_choice)
    path = tmp_path / "model.safetensors"
    tensors = safetensors.load_file(path)
    codes = {name: (tensor * 64).to(torch.float8_e4m3fn) for name, tensor in tensors.items() if ".shard_" in name}
    assert len(codes) == NGRAMS["split_ngram_parts"]
    safetensors.save_file(tensors | {name: code.float() / 64 for name, code in codes.items()}, path, {"format": "pt"})
    tokens = list(range(40))
    with torch.no_grad():
        expected = load_reference(tmp_path)(torch.tensor([tokens])).logits[0].numpy()

    scale = {f"{next(iter(codes)).partition('.shard_')[0]}.weight_scale": torch.tensor([1 / 64])}
    safetensors.save_file(tensors | codes | scale, path)
    assert "F8_E4M3" in sluice("inspect", "-m", tmp_path).stdout
    assert relative_error(sluice.logits(tmp_path, tokens), expected) < limit_on(device)


def add_tokenizer(folder):
    settings = tokenizer_settings()
    vocabulary = {token: index for index, token in enumerate(settings["tokenizer.ggml.tokens"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def add_head(folder, model):
    """Returns transformers' module for it."""
    layer = model.model.layers[1]
    mixer = model.model.hyper_connection_mixer
    head = transformers.modeling_layers.MtpLayerHC(model.config, type(layer), type(mixer.hc_norm), type(mixer), 1)
    names = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "e_proj": "fc_embedding"}
    names |= {"h_proj": "fc_hidden", "mtp_block": "layers.0", "hyper_connection_mixer": "hyper_connection_mixer"}
    tensors = safetensors.load_file(folder / "model.safetensors")
    for name, values in head.requires_grad_(False).named_parameters():
        module, rest = name.split(".", 1)
        deviation = values.shape[-1] ** -0.5 if values.ndim == 2 else 0.3
        tensors[f"mtp.{names[module]}.{rest}"] = values.normal_(0, deviation).clone()
    safetensors.save_file(tensors, folder / "model.safetensors")
    return head.eval()


def test_the_head_drafts_what_transformers_does(serve, tmp_path):
    """Between two tokens, a random head is right half of the time. Which times shows what it computed."""
    indexer = {"indexer_head_dim": 64, "indexer_n_heads": 12}  # with few heads, blocks often tie at a score of 0
    save_random_model(tmp_path, "qwen4_text", SPARSE | indexer | {"vocab_size": VOCABULARY})
    model = load_reference(tmp_path).requires_grad_(False)
    head = add_head(tmp_path, model)
    add_tokenizer(tmp_path)
    seen = {}
    model.model.hyper_connection_mixer.register_forward_pre_hook(lambda _, inputs: seen.update(streams=inputs[0]))
    model.model.layers[1].register_forward_pre_hook(lambda _, inputs, named: seen.update(named), with_kwargs=True)
    server = serve("--spec-type", "draft-mtp", "--spec-draft-n-min", 1, "--spec-draft-n-max", 1, model=tmp_path)
    pair = [70, 71]

    accepted, expected = [], []
    for prompt in np.random.default_rng(0).integers(3, VOCABULARY, (32, 30)).tolist():
        first = model(torch.tensor([prompt])).logits[0, -1, pair]
        tokens = torch.tensor([[*prompt, pair[first.argmax()]]])
        second = model(tokens, use_cache=False).logits[0, -1, pair]
        before = torch.nn.functional.pad(seen["streams"][:, :-1], (0, 0, 1, 0))
        embedded = model.model.embed_tokens(tokens)
        guess = model.lm_head(head(embedded, before, seen["position_embeddings"], seen["attention_mask"], None, None))[
            0, -1, pair
        ]
        if min(abs(one - other) for one, other in (first, second, guess)) < 0.05:
            continue
        body = {"prompt": prompt, "max_tokens": 3, "temperature": 0, "logit_bias": dict.fromkeys(map(str, pair), 50)}
        timings = server.json(COMPLETIONS, body)["timings"]
        assert timings["draft_n"] == 1
        accepted.append(timings["draft_n_accepted"])
        expected.append(int(guess.argmax() == second.argmax()))
    assert accepted == expected
    assert 5 < sum(expected) < len(expected) - 5
