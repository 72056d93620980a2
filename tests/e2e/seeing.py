"""Tiny transformers models that take images, with their processors, and the files that llama.cpp's converter makes."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import tokenizers
from converting import to_gguf
from random_models import SHAPE, random_model, torch, transformers
from tiny import CONTROL_TOKENS, VOCABULARY, Model, tokenizer_settings

MARKERS = [
    *("<pad>", "<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>", "<|video|>", "<|audio|>"),
    *("<start_of_image>", "<image_soft_token>", "<end_of_image>", "<|image>", "<|image|>", "<image|>"),
    *("<fake_token_around_image>", "<image>", "<global-img>", "<end_of_utterance>"),
    *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
]
TOKENIZER = tokenizer_settings("gpt-2", MARKERS)
TOKENIZER["tokenizer.ggml.token_type"][-len(MARKERS) :] = [gguf.TokenType.CONTROL.value] * len(MARKERS)
IDS = {token: index for index, token in enumerate(TOKENIZER["tokenizer.ggml.tokens"])}
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else 'PLACEHOLDER' }}{% endfor %}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def tokenizer(**named):
    merges = [tuple(merge.split(" ")) for merge in TOKENIZER["tokenizer.ggml.merges"]]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(IDS, merges))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens([*CONTROL_TOKENS, *MARKERS])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<|im_end|>", pad_token="<pad>", extra_special_tokens=named
    )


def qwen(model_type, text, **vision):
    # Heads of 72, as published.
    tower = {"depth": 3, "hidden_size": 144, "num_heads": 2, "intermediate_size": 88, "patch_size": 4}
    tower |= {"out_hidden_size": SHAPE["hidden_size"], "num_position_embeddings": 49} | vision
    ids = {"image_token_id": IDS["<|image_pad|>"], "video_token_id": IDS["<|video_pad|>"]}
    ids |= {"vision_start_token_id": IDS["<|vision_start|>"], "vision_end_token_id": IDS["<|vision_end|>"]}
    images = transformers.Qwen2VLImageProcessor(
        patch_size=4,
        size={"shortest_edge": 64 * 8**2, "longest_edge": 100 * 8**2},
        image_mean=[0.4, 0.5, 0.6],
        image_std=[0.5, 0.3, 0.4],
    )
    processor = transformers.Qwen3VLProcessor(images, tokenizer(), transformers.Qwen3VLVideoProcessor())
    return model_type, {"text_config": text, "vision_config": tower} | ids, processor


SIGLIP = {"hidden_size": 48, "intermediate_size": 88, "num_hidden_layers": 2, "num_attention_heads": 2}
SLIDING = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 20}


def gemma3():
    # Patches of 14, as published, make rows that no tile of a matrix divides.
    tower = SIGLIP | {"image_size": 168, "patch_size": 14, "vision_use_head": False}
    text = {"num_hidden_layers": 6, "sliding_window": 20, "query_pre_attn_scalar": 64}  # the last layer is global
    config = {"text_config": text, "vision_config": tower}
    config |= {"mm_tokens_per_image": 36, "image_token_index": IDS["<image_soft_token>"]}
    images = transformers.Gemma3ImageProcessor(size={"height": 168, "width": 168}, image_seq_length=36)
    named = {"boi_token": "<start_of_image>", "image_token": "<image_soft_token>", "eoi_token": "<end_of_image>"}
    return "gemma3", config, transformers.Gemma3Processor(images, tokenizer(**named), image_seq_length=36)


def gemma4(model_type, text, tower):
    prefix = "Gemma4" if model_type == "gemma4" else "Gemma4Unified"
    text = SLIDING | {"global_head_dim": 128} | text
    config = {"text_config": text, "vision_config": tower, "audio_config": None, "image_token_id": IDS["<|image|>"]}
    parts = [getattr(transformers, prefix + part) for part in ("AudioFeatureExtractor", "ImageProcessor")]
    named = {"boi_token": "<|image>", "image_token": "<|image|>", "eoi_token": "<image|>"}
    named |= dict.fromkeys(("audio_token", "boa_token", "eoa_token"), "<|audio|>")
    processor = getattr(transformers, prefix + "Processor")(
        parts[0](),
        parts[1](patch_size=4, max_soft_tokens=70),
        tokenizer(**named),
        getattr(transformers, prefix + "VideoProcessor")(),
    )
    return model_type, config, processor


def smolvlm():
    config = {"text_config": {"model_type": "llama"}, "vision_config": SIGLIP | {"image_size": 32, "patch_size": 4}}
    # Through Pillow: before 0.27, torchvision has no Lanczos filter, and transformers then takes another.
    images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
    processor = transformers.Idefics3Processor(images, tokenizer(), image_seq_len=16)
    return "idefics3", config | {"scale_factor": 2, "image_token_id": IDS["<image>"]}, processor


def sections(*counts, **others):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [*counts]} | others}


DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32} | sections(6, 5, 5, partial_rotary_factor=0.5)
SPARSE = {"hc_count": 2, "hc_lowrank": 24, "indexer_n_heads": 3, "indexer_kv_heads": 1, "indexer_head_dim": 32}
SPARSE |= {"indexer_budget": 64, "indexer_compress_ratio": 4}
# Each token takes every expert, so that no near tie decides a comparison.
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
GEMMA4_TOWER = SIGLIP | {"num_key_value_heads": 2, "head_dim": 24, "patch_size": 4, "position_embedding_size": 256}
SMALL_GEMMA4 = {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 24, "num_kv_shared_layers": 2}
UNIFIED_TOWER = {"patch_size": 4, "mm_embed_dim": 80, "output_proj_dims": 80, "mm_posemb_size": 70}
MODELS = {
    "qwen3vl": lambda: qwen(
        "qwen3_vl", sections(14, 10, 8) | {"num_hidden_layers": 3}, deepstack_visual_indexes=[0, 2]
    ),
    "qwen3vlmoe": lambda: qwen("qwen3_vl_moe", sections(14, 10, 8) | EXPERTS, deepstack_visual_indexes=[1]),
    "qwen35": lambda: qwen("qwen3_5", DELTA),
    "qwen4": lambda: qwen("qwen4", DELTA | SPARSE),
    "gemma3": gemma3,
    "gemma4": lambda: gemma4(
        "gemma4", SMALL_GEMMA4 | {"use_bidirectional_attention": "vision"}, GEMMA4_TOWER | {"standardize": True}
    ),
    "gemma4-causal-clipped": lambda: gemma4("gemma4", SMALL_GEMMA4, GEMMA4_TOWER | {"use_clipped_linears": True}),
    "gemma4-unified": lambda: gemma4("gemma4_unified", {}, UNIFIED_TOWER),
    "smolvlm": smolvlm,
}
PLACEHOLDERS = {
    "qwen": "<|vision_start|><|image_pad|><|vision_end|>",
    "gemma3": "<start_of_image>",
    "gemma4": "<|image|>",
    "smolvlm": "<image>",
}


def vary_tower(model):
    """What `random_model` leaves at values that would hide a mistake."""
    with torch.no_grad():
        for name, values in model.named_parameters():
            if re.search(r"patch_ln\d.weight", name):
                values.add_(1)
            if "patch_embed" in name and values.ndim > 3:
                values.normal_(0, values[0].numel() ** -0.5)
            if re.search("pos_embed|position_embedding", name):
                values.normal_(0, 0.5)
        for name, values in model.named_buffers():
            if name.endswith(("_min", "_max")):
                values.uniform_(1, 2).mul_(-1 if name.endswith("_min") else 1)
            if name.endswith(("std_bias", "std_scale")):
                values.normal_(1, 3 if name.endswith("bias") else 0.3)


@dataclass
class Seer:
    name: str
    model: object
    processor: object
    folder: Path

    @property
    def placeholder(self):
        return next(text for family, text in PLACEHOLDERS.items() if self.name.startswith(family))

    def read(self, text, images):
        """The tokens as sluice has them, and transformers' logits. Each {} in the text stands for an image."""
        prompt = text.format(*[self.placeholder] * len(images))
        inputs = self.processor(text=[prompt], images=[images], add_special_tokens=False, return_tensors="pt")
        if self.name == "gemma4-unified":  # the masks of `generate` and of llama.cpp; `forward` alone opens all layers
            shape = torch.empty(*inputs["input_ids"].shape, 1)
            inputs["attention_mask"] = self.model.create_masks_for_generate(
                self.model.config, shape, None, None, None, inputs["mm_token_type_ids"]
            )
        with torch.no_grad():
            logits = self.model(**inputs).logits[0].numpy()
        padded = (IDS["<image_soft_token>"], IDS["<|image|>"])
        return [IDS["<pad>"] if token in padded else token for token in inputs["input_ids"][0].tolist()], logits

    def converted(self):
        """The text model and the mmproj, to change and write."""
        others = {"smolvlm": "llama", "gemma4-unified": "gemma4"}
        text = to_gguf(self.model, self.name if self.name.startswith("qwen3vl") else others.get(self.name))
        text.settings |= TOKENIZER | {"tokenizer.chat_template": self.processor.chat_template}
        text.tensors = {name: values.copy() for name, values in text.tensors.items()}
        return text, to_mmproj(self.model.config, self.processor.image_processor, self.folder)

    @functools.cached_property
    def gguf(self):
        """The model's file, and the flags that give it its image encoder."""
        mmproj = to_mmproj(self.model.config, self.processor.image_processor, self.folder)
        flags = ["--mmproj", mmproj.write(self.folder.with_name("mmproj.gguf"))]
        # An mmproj file does not have these settings of the processor.
        most = {"qwen": 100, "gemma4": 70}
        flags += [f"--image-max-tokens={tokens}" for family, tokens in most.items() if self.name.startswith(family)]
        # Only the widths of the published models mark a Gemma 4 file as causal, and `to_gguf` does not know Qwen4.
        if self.name in ("gemma4-causal-clipped", "qwen4"):
            return self.folder, flags
        return self.converted()[0].write(self.folder.with_name("model.gguf")), flags


def make_seer(name, parent):
    model_type, settings, processor = MODELS[name]()
    ids = {"vocab_size": VOCABULARY, "pad_token_id": IDS["<pad>"], "eos_token_id": IDS["<|im_end|>"], "bos_token_id": 0}
    settings["text_config"] = SHAPE | ids | {"max_position_embeddings": 2048} | settings["text_config"]
    config = transformers.AutoConfig.for_model(model_type, **settings, attn_implementation="eager")
    seer = Seer(name, random_model(config).eval(), processor, parent / "model")
    vary_tower(seer.model)
    processor.chat_template = TEMPLATE.replace("PLACEHOLDER", seer.placeholder)
    seer.model.save_pretrained(seer.folder)
    processor.save_pretrained(seer.folder)
    return seer


def mmproj_settings(config, images):
    tower = config.vision_config.to_dict()
    keys = {
        "patch_size": tower["patch_size"],
        "image_size": tower.get("image_size", 224),
        "embedding_length": tower.get("hidden_size", tower.get("mm_embed_dim")),
        "block_count": tower.get("depth", tower.get("num_hidden_layers", 0)),
        "attention.head_count": tower.get("num_heads", tower.get("num_attention_heads", 0)),
        "attention.layer_norm_epsilon": 1e-6,
        "image_mean": [float(value) for value in images.image_mean],
        "image_std": [float(value) for value in images.image_std],
    }
    if config.model_type.startswith("qwen"):
        keys |= {"projector_type": "qwen3vl_merger", "spatial_merge_size": tower["spatial_merge_size"]}
    elif config.model_type == "idefics3":
        keys |= {"projector_type": "idefics3", "projector.scale_factor": config.scale_factor}
        keys["preproc_image_size"] = images.size["longest_edge"]
    elif config.model_type == "gemma3":
        side = tower["image_size"] // tower["patch_size"] // int(images.image_seq_length**0.5)
        keys |= {"projector_type": "gemma3", "projector.scale_factor": side}
    else:
        keys["projector_type"] = "gemma4v" if config.model_type == "gemma4" else "gemma4uv"
    settings = {"general.architecture": "clip", "general.type": "mmproj", "clip.use_gelu": True}
    return settings | {f"clip.vision.{key}": value for key, value in keys.items()}


def mmproj_tensors(name, values, config):
    """What becomes of one tensor, under a name that is GGUF's or that the `gguf` package knows."""
    if found := re.fullmatch(r".*deepstack_merger_list\.(\d+)\.(?:linear_)?(.*)", name):
        return {f"v.deepstack.{config.vision_config.deepstack_visual_indexes[int(found[1])]}.{found[2]}": values}
    if found := re.fullmatch(r".*visual\.merger\.(\w+)(.*)", name):
        return {{"norm": "v.post_ln", "linear_fc1": "mm.0", "linear_fc2": "mm.2"}[found[1]] + found[2]: values}
    if name.endswith("patch_embed.proj.weight"):
        return {"v.patch_embd.weight": values[:, :, 0], "v.patch_embd.weight.1": values[:, :, 1]}
    if name.endswith("soft_emb_norm.weight"):
        values = values + 1
    if name.endswith("pos_embedding"):
        values = values.swapaxes(0, 1)
    if re.search(r"input_proj\.weight|patch_dense\.weight|patch_ln1", name):  # from [y, x, channel] to [channel, y, x]
        values = values.reshape(*values.shape[:-1], -1, 3).swapaxes(-1, -2).reshape(values.shape)
    if name.endswith(("position_embedding_table", "pos_embedding")):
        name += ".weight"
    for old, new in {
        "model.visual.": "visual.",
        "model.vision_tower.encoder.": "vision_model.model.",
        ".linear.weight": ".weight",
        "_weight": ".weight",
        "model.vision_embedder.patch_dense": "v.patch_embd",
        "model.vision_embedder.patch_ln": "v.patch_norm.",
        "model.vision_embedder.pos_norm": "v.patch_norm.3",
        "model.vision_embedder.pos_embedding": "v.position_embd",
    }.items():
        name = name.replace(old, new)
    if config.model_type == "gemma3":
        name = re.sub(r"^(model\.)?vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", name)
    return {name: values}


def to_mmproj(config, images, folder):
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 8)
    endings = (".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max")
    stored = transformers.modeling_utils.load_state_dict(str(folder / "model.safetensors"))
    tensors = {}
    for old, values in stored.items():
        if not re.search("vision|visual|connector|multi_modal", old):
            continue
        for name, new in mmproj_tensors(old, values.numpy(), config).items():
            known = name if name.startswith(("v.", "mm.")) else table.get_name(name, try_suffixes=endings)
            assert known, name
            tensors[known] = np.array(new, np.float32, order="C", ndmin=1)
    return Model(mmproj_settings(config, images), tensors)
