"""Usage: seeds.py TARGET. Fills this folder with what the target opens, corpus/ with valid inputs, and a dictionary."""

import json
import re
import sys
from pathlib import Path

import gguf
import jinja_snippets
import pictures
import speaking
from driver import ROOT
from tiny import Model, tiny_model
from tiny_families import FAMILIES, family_model
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

# The strings in these folders of src/ are the target's dictionary.
SOURCES = {
    "gguf": ["models", "text/tokenizer"],
    "safetensors": ["checkpoint"],
    "config": ["checkpoint", "models"],
    "tokenizer": ["text/tokenizer"],
    "jinja": ["text/jinja"],
    "reply": ["text/chat"],
    "schema": ["text/grammar"],
    "request": ["server"],
    "presets": ["server/router"],
    "image": ["image"],
}

SCHEMA = {
    "type": "object",
    "$defs": {"tree": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 3}},
    "properties": {
        "a": {"type": "string", "pattern": "^[a-f]{2,4}(x|\\d+)[^\\s]*?$"},
        "b": {"anyOf": [{"type": "integer", "minimum": -5, "maximum": 120}, {"enum": [None, 1.5, "é"]}]},
        "c": {"$ref": "#/$defs/tree"},
        "d": {"allOf": [{"type": "string", "format": "date"}, {"minLength": 1}]},
        "e": {"type": "array", "prefixItems": [{"const": {"k": [1]}}, {"type": "number", "exclusiveMinimum": 0.5}]},
        "f": {"type": "object", "additionalProperties": {"type": ["boolean", "null"]}, "minProperties": 1},
    },
    "required": ["a", "b"],
    "additionalProperties": False,
}
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 1,
    "max_position_embeddings": 64,
    "vocab_size": 4,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "rope_scaling": {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32},
    "quantization_config": {"quant_method": "compressed-tensors", "format": "pack-quantized"},
}

ARGUMENTS = '{"s": "\\u00e9\\n", "n": -15, "a": [true, {"k": null}, "x"]}'
CALL = "{{ {'name': call.name, 'arguments': call.arguments} | tojson }}"
BAR, GAP = "\uff5c", "\u2581"
BEGIN, SEPARATOR, END = (f"<{BAR}tool{GAP}{name}{BAR}>" for name in (f"call{GAP}begin", "sep", f"call{GAP}end"))
# How a template writes a call, and how a model does.
FORMATS = [
    (speaking.CALLS["hermes"], f'<tool_call>{{"name": "f", "arguments": {ARGUMENTS}}}</tool_call>END'),
    (speaking.CALLS["llama3"], f'{{"name": "f", "parameters": {ARGUMENTS}}}'),
    (
        speaking.CALLS["xml"],
        "<tool_call><function=f><parameter=s>\na\n</parameter><parameter=a>[1]</parameter></function></tool_call>",
    ),
    (
        speaking.CALLS["harmony"],
        "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>commentary to=functions.f "
        f"<|constrain|>json<|message|>{ARGUMENTS}<|end|><|channel|>final<|message|>b",
    ),
    (speaking.CALLS["gemma"], '<|tool_call>call:f{s:<|"|>a<|"|>,a:[{k:1.5},true]}<tool_call|>'),
    (BEGIN + speaking.CALLS["deepseek"] + END, f"{BEGIN}f{SEPARATOR}{ARGUMENTS}{END}"),
    (
        "<py>[{{ call.name }}({% for key, value in call.arguments | items %}{{ key }}={{ value | tojson }}"
        "{{ ', ' if not loop.last }}{% endfor %})]</py>",
        "```\n<py>[f()]</py>\n```\n<py>[f(s='a\\'', m=None, a=[True, {'k': 1.5}])]</py>",
    ),
    (speaking.CALLS["mistral"], f"[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{ARGUMENTS}"),
    (f"[TOOL_CALLS][{CALL}]", f'[TOOL_CALLS][{{"name": "f", "arguments": {ARGUMENTS}}}]'),
    (
        "<tool_call>{{ call.name }}{% for key in call.arguments %}<arg_key>{{ key }}</arg_key>"
        "<arg_value>{{ call.arguments[key] }}</arg_value>{% endfor %}</tool_call>",
        "<tool_call>f<arg_key>m</arg_key><arg_value>true</arg_value></tool_call>",
    ),
]
TEMPLATES = [speaking.TEMPLATE.replace("CALL", call) for call, _ in FORMATS]


def gguf_seeds():
    """A + stands for the weights."""

    def header(model):
        path = model.write("seed.gguf")
        return path.read_bytes()[: gguf.GGUFReader(path).data_offset] + b"+"

    def without_tokenizer(model):
        return Model({key: value for key, value in model.settings.items() if "tokenizer." not in key}, model.tensors)

    pieces = {"tokens": ["<unk>", "<s>", "</s>", "<0xFF>", "▁", "t", "s", "ts"], "token_type": [2, 3, 3, 6, 1, 1, 1, 4]}
    vocabularies = [
        pieces | {"model": "llama", "scores": [-1.0] * 8, "unknown_token_id": 0, "add_eos_token": True},
        pieces | {"model": "gemma4", "merges": ["t s"], "bos_token_id": 1, "chat_template": "a"},
        pieces | {"model": "gpt2", "merges": ["t s"], "pre": "qwen2", "eot_token_id": 2},
    ]
    settings = [{f"tokenizer.ggml.{key}": value for key, value in each.items()} for each in vocabularies]
    settings += [tiny_model(layers=0).settings]
    return [
        *(header(without_tokenizer(family_model(family, "Q8_0"))) for family in FAMILIES),
        *(Model({"general.architecture": "llama"} | each, {}).write("seed.gguf").read_bytes() for each in settings),
    ]


def safetensors_header(packed=False):
    matrices = [f"self_attn.{part}_proj" for part in "qkvo"] + [f"mlp.{part}_proj" for part in ("gate", "up", "down")]
    shapes = {"embed_tokens": [4, 32], "norm": [32]} | {f"layers.0.{name}": [32, 32] for name in matrices}
    shapes |= {f"layers.0.{name}_layernorm": [32] for name in ("input", "post_attention")}
    tensors = {f"model.{name}.weight": ("F16", 2, shape) for name, shape in shapes.items()}
    if packed:
        del tensors[name := "model.layers.0.mlp.up_proj.weight"]
        tensors |= {f"{name}_packed": ("I32", 4, [32, 4]), f"{name}_scale": ("BF16", 2, [32, 1])}
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, (kind, size, shape) in tensors.items():
        begin, end = end, end + size * shape[0] * (shape[1] if shape[1:] else 1)
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [begin, end]}
    return json.dumps(header, separators=(",", ":")).encode()


def safetensors_file():
    header = safetensors_header()
    return len(header).to_bytes(8, "little") + header + bytes(16384)


def config_seeds():
    rope = {"rope_type": "llama3", "factor": 2, "low_freq_factor": 1, "high_freq_factor": 4, "rope_theta": 1e4}
    layered = {"layer_types": ["sliding_attention"], "sliding_window": 8, "rope_scaling": None}
    configs = [
        CONFIG,
        CONFIG | {"rope_scaling": rope | {"original_max_position_embeddings": 32}},
        CONFIG | layered | {"model_type": "ministral", "rope_parameters": {"full_attention": {"rope_theta": 10}}},
        {"model_type": "gemma3", "text_config": CONFIG | layered},
        *(CONFIG | {"model_type": name} for name in ("qwen2", "qwen3_moe", "gpt_oss", "deepseek_v3", "gemma4_text")),
    ]
    sampling = {"do_sample": True, "temperature": 0.5, "top_k": 2, "repetition_penalty": 1.1, "eos_token_id": [1, 2]}
    modules = [{"type": f"models.{name}", "path": "1_Pooling"} for name in ("Transformer", "Pooling", "Normalize")]
    later_files = [{"max_seq_length": 8}, {"prompts": {"q": "query: "}, "default_prompt_name": "q"}]
    folders = [[config, sampling] for config in configs] + [
        [CONFIG | {"model_type": name}, {}, modules, pooling, *later_files]
        for name, pooling in (("bert", {"pooling_mode_cls_token": True}), ("qwen3", {"pooling_mode": "lasttoken"}))
    ]
    return ["\0".join(map(json.dumps, files)) for files in folders]


def tokenizer_seeds():
    yield 'YQ== 0\nYg== 1\nYWI= 2\n\0{"tokenizer_class": "TikTokenTokenizer"}'
    split = pre_tokenizers.Split(Regex(r"\p{L}+|\s+(?!\S)"), "merged_with_previous")
    steps = [
        (normalizers.NFC(), pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False)])),
        (normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]), pre_tokenizers.Digits()),
        (normalizers.NFKD(), pre_tokenizers.Sequence([pre_tokenizers.Metaspace(), pre_tokenizers.Punctuation()])),
    ]
    config = {
        "bos_token": {"content": "<s>"},
        "eos_token": "<s>",
        "add_eos_token": True,
        "added_tokens_decoder": {"300": {"content": "words", "lstrip": True, "single_word": True}},
        "chat_template": [{"name": "default", "template": "a"}],
    }
    for number, (normalizer, pre_tokenizer) in enumerate(steps):
        tokenizer = Tokenizer(models.BPE(byte_fallback=number == 1, unk_token="<s>", fuse_unk=number == 2))
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
        alphabet = pre_tokenizers.ByteLevel.alphabet() if number == 0 else []
        special = ["<s>", "<|im_start|>", "<0xFF>"]
        trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
        tokenizer.train_from_iterator(["It's 1234 naïve words"], trainer)
        yield f"{tokenizer.to_str()}\0{json.dumps(config)}"
    tokenizer = Tokenizer(models.WordPiece({"<s>": 0, "word": 1, "##s": 2, "'": 3}, unk_token="<s>"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s> $B:1", [("<s>", 0)])
    yield f"{tokenizer.to_str()}\0{json.dumps(config)}"


def request_seeds():
    schema = speaking.strings("s")
    text = [{"type": "text", "text": 'Hi "🌊"'}]
    user = {"role": "user", "content": text}
    plain_tool = {"type": "function", "name": "f", "parameters": schema}
    chat = {
        "messages": [
            user,
            {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]},
            {"role": "tool", "tool_call_id": "1", "content": "ok"},
        ],
        "tools": [speaking.function("f", schema), {"type": "custom", "custom": {"name": "g"}}],
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [plain_tool]}},
    }
    sampling = {"seed": -1, "temperature": 1e-3, "top_k": 2, "logit_bias": {"5": -1}, "stop": ["é"], "max_tokens": 9}
    blocks = [{"type": "thinking", "thinking": "a"}, {"type": "tool_use", "id": "1", "name": "f", "input": {"s": 1}}]
    messages = {
        "system": text,
        "messages": [
            {"role": "user", "content": [{"type": "document", "source": {"type": "content", "content": text}}]},
            {"role": "assistant", "content": blocks},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": text}]},
        ],
        "tools": [{"name": "f", "input_schema": schema}, {"type": "web_search"}],
        "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
        "thinking": {"type": "enabled", "budget_tokens": 2},
    }
    responses = {
        "instructions": "a",
        "input": [
            user,
            {"type": "reasoning", "summary": text},
            {"type": "custom_tool_call", "call_id": "1", "name": "f", "namespace": "n", "input": "a"},
            {"type": "function_call_output", "call_id": "1", "output": "ok"},
            {"type": "shell_call_output", "output": [{"stdout": "a", "outcome": {"type": "exit", "exit_code": 1}}]},
            {"type": "web_search_call", "action": {"query": "a"}, "results": [{"encrypted_content": "b"}]},
            {"type": "configuration_update", "tools": {"add": [{"type": "apply_patch"}], "remove": [{"name": "g"}]}},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "f"}]}, plain_tool],
        "reasoning": {"effort": "low"},
        "include": ["message.output_text.logprobs"],
    }
    json_format = {"type": "json_schema", "schema": schema}
    bodies = [
        ("/v1/chat/completions", chat),
        ("/v1/chat/completions", {"messages": [user], "n": 2, "logprobs": True, "top_logprobs": 2} | sampling),
        ("/v1/chat/completions", {"messages": [user, user | {"role": "assistant"}], "chat_template_kwargs": {"a": 1}}),
        ("/v1/chat/completions", {"messages": [user], "response_format": json_format, "reasoning_effort": "none"}),
        ("/v1/completions", {"prompt": ["a", [5, 6]], "echo": True, "logprobs": 1} | sampling),
        ("/v1/completions", {"prompt": "a", "logit_bias": [["b", False]], "stream_options": {"include_usage": True}}),
        ("/completion", {"prompt": ["a", 5], "n_indent": 1, "samplers": "kt", "response_fields": ["timings/a"]}),
        ("/v1/messages", messages),
        ("/v1/messages", {"messages": [user], "output_config": {"format": json_format}, "stop_sequences": ["a"]}),
        ("/v1/responses", responses),
        ("/v1/responses", {"input": "a", "text": {"format": json_format}, "max_output_tokens": 3}),
    ]
    bodies += [(path, body | {"stream": True}) for path, body in bodies]
    bodies += [
        ("/v1/messages/count_tokens", messages),
        ("/v1/responses/input_tokens", responses),
        ("/apply-template", chat),
        ("/tokenize", {"content": "<|im_end|>é", "with_pieces": True, "add_special": True, "parse_special": False}),
        ("/detokenize", {"tokens": [1, 200, 511]}),
    ]
    return [
        *(f"{path}\n{json.dumps(body, separators=(',', ':'))}" for path, body in bodies),
        *(f"GET {path} HTTP/1.1\r\nAnthropic-Version: 1\r\n\r\n" for path in ("/props", "/metrics", "/v1/models/a")),
        "POST /tokenize HTTP/1.1\r\nExpect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\n\r\n",
    ]


SEEDS = {
    "gguf": gguf_seeds,
    "safetensors": lambda: [safetensors_header(), safetensors_header(packed=True), safetensors_file()[:1200]],
    "config": config_seeds,
    "tokenizer": tokenizer_seeds,
    "jinja": lambda: jinja_snippets.TEMPLATES + TEMPLATES,
    "reply": lambda: [
        f"{number}{start}{call}" for number, (_, call) in enumerate(FORMATS) for start in ("0", "1<think>a</think>b")
    ],
    "schema": lambda: [
        *(f"{number}{json.dumps(SCHEMA)}" for number in range(len(FORMATS))),
        *(f"A{json.dumps(schema)}" for schema in (SCHEMA, *SCHEMA["properties"].values())),
    ],
    "request": request_seeds,
    "image": lambda: [*pictures.every_kind().values(), pictures.data_url(pictures.saved(pictures.noise(2, 2)))],
    "presets": lambda: ["version = 1\n[*]\nc = 1 ; b\n# d\n[a]\nalias = e,f\nload-on-startup = on\nstop-timeout=2"],
}


def dictionary(target):
    """Each word is there bare, and for JSON as a string and as a key."""
    sources = [path for folder in SOURCES[target] for path in (ROOT / "src" / folder).glob("*.[ch]*")]
    words = {word for path in sources for word in re.findall(r'(?<!include )"([^\s"\\]{2,40})"', path.read_text())}
    if target not in ("gguf", "jinja", "reply", "image"):
        words |= {form.format(word) for word in words for form in ('"{}"', '"{}":1,')}
    words |= {"2147483647", "4294967296", "9223372036854775807", "1e308", "-1", "null", "true", "[]", "{}"}
    return "".join('"' + "".join(f"\\x{byte:02x}" for byte in word.encode()) + '"\n' for word in sorted(words))


def prepare(target):
    shape = {"layers": 1, "width": 32, "heads": 1, "kv_heads": 1, "head_size": 32, "hidden": 32}
    tags = [*speaking.ADDED_TOKENS, BEGIN, SEPARATOR, "<|channel|>", "<|message|>", '<|"|>', "[ARGS]", "<arg_key>"]
    speaker = tiny_model(**shape, template=TEMPLATES[0], added_tokens=tags)
    speaker.settings["tokenizer.ggml.token_type"][-7:] = [gguf.TokenType.CONTROL.value] * 7
    speaker.write("speaker.gguf")
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
    files = {
        "dictionary": dictionary(target),
        "variables.json": json.dumps(jinja_snippets.VARIABLES | {"messages": messages}),
        "folder/config.json": json.dumps(CONFIG),
        "folder/model.safetensors": safetensors_file(),
        "vocabulary/tokenizer.json": "",
    }
    files |= {f"{number}.jinja": template for number, template in enumerate(TEMPLATES)}
    files |= {f"corpus/seed{number}": seed for number, seed in enumerate(SEEDS[target]())}
    for name, content in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


if __name__ == "__main__":
    prepare(sys.argv[1])
