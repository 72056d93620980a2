"""Inputs for the GQA operator, and two independent ways to get their results: F64 NumPy, and ONNX Runtime."""

import itertools
from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class Case:
    lengths: tuple = ((0, 70), (0, 33))  # past and total, for each sequence
    tokens: int = 70
    heads: int = 6
    kv_heads: int = 2
    size: int = 64
    packed: bool = False
    rope: str = ""  # "half" or "interleaved"
    rotary_size: int = 0  # 0: the whole head
    explicit_positions: bool = False
    shared: bool = True
    norms: bool = False
    window: int = 0
    scale: float = 0.0
    softcap: float = 0.0

    @property
    def capacity(self):
        return max(past + self.tokens for past, _ in self.lengths) + 3

    def __str__(self):
        changed = [f"{name}={value}" for name, value in vars(self).items() if value != getattr(Case, name)]
        return ",".join(changed).replace(" ", "") or "plain"


FIRST_PROMPT = Case()
LATER_PROMPT = Case(lengths=((150, 195),), tokens=45)
ONE_TOKEN = Case(lengths=((700, 701), (0, 1), (64, 65)), tokens=1)
PHASES = (FIRST_PROMPT, LATER_PROMPT, ONE_TOKEN)
ROPES = (
    {},
    *(
        {"rope": rope, "rotary_size": size, "explicit_positions": explicit}
        for rope, size, explicit in itertools.product(("half", "interleaved"), (0, 32), (False, True))
    ),
)
SETTINGS = (
    {"window": 1},
    {"window": 20},
    {"window": 300},
    {"softcap": 3.0},
    {"scale": 0.3},
    *({"size": size} for size in (8, 40, 80, 128, 136, 256)),
    *({"heads": heads, "kv_heads": kv_heads} for heads, kv_heads in ((2, 2), (7, 1), (16, 2), (24, 1))),
)
# What ONNX Runtime's CPU operator takes.
COMMON_CASES = [
    *(
        replace(phase, packed=packed, shared=shared, **rope)
        for phase, packed, shared, rope in itertools.product(PHASES, (False, True), (True, False), ROPES)
    ),
    *(replace(phase, **settings) for phase, settings in itertools.product(PHASES, SETTINGS)),
    Case(lengths=((0, 1),), tokens=1, rope="half"),
]
OTHER_CASES = [
    *(replace(phase, norms=True, rope="half", packed=True) for phase in PHASES),
    *(replace(phase, size=40, rope=rope) for phase, rope in itertools.product(PHASES, ("half", "interleaved"))),
    Case(lengths=((10, 50), (200, 201), (7, 7)), tokens=40, rope="half", rotary_size=6),
    Case(lengths=tuple((7 * i, 7 * i + (i % 5 != 4)) for i in range(70)), tokens=1),
    # Long prompts have a RoPE kernel of their own, and more tiles than the card has multiprocessors.
    Case(lengths=((30, 600),), tokens=610, heads=32, kv_heads=8, packed=True, rope="half", norms=True),
    Case(lengths=((0, 300), (9, 100)), tokens=300, size=128, rope="interleaved", rotary_size=32),
]
NORM_EPSILON = 1e-5


def make_inputs(case):
    """Floats that are exact in F16 and in BF16. The past is defined up to its capacity."""
    rng = np.random.default_rng(0)
    batch = len(case.lengths)

    def exact(values):
        bits = values.astype(np.float32).view(np.uint32) & 0xFFFF0000
        return bits.view(np.float32).astype(np.float16).astype(np.float32)

    def normal(*shape, deviation=1.0, mean=0.0):
        return exact(rng.normal(mean, deviation, shape))

    inputs = {"q": normal(batch, case.tokens, case.heads, case.size, deviation=2)}
    inputs |= {name: normal(batch, case.tokens, case.kv_heads, case.size) for name in ("k", "v")}
    inputs |= {name: normal(batch, case.kv_heads, case.capacity, case.size) for name in ("past_k", "past_v")}
    if case.rope:
        angles = rng.uniform(0, 2 * np.pi, (case.capacity, (case.rotary_size or case.size) // 2))
        inputs |= {"cos": exact(np.cos(angles)), "sin": exact(np.sin(angles))}
    if case.explicit_positions:
        inputs["position_ids"] = rng.integers(0, case.capacity, (batch, case.tokens))
        if case.lengths == FIRST_PROMPT.lengths:  # there, ONNX Runtime counts on from the first id
            inputs["position_ids"] = np.tile(np.arange(case.tokens) + 3, (batch, 1))
    if case.norms:
        inputs |= {name: normal(case.size, deviation=0.2, mean=1) for name in ("q_norm", "k_norm")}
    return inputs


def packed_qkv(inputs):
    return np.concatenate([inputs[name] for name in "qkv"], axis=2)


def reference(case, inputs):
    """For each sequence: the outputs of its real tokens, and its keys and values up to its total length."""
    inputs = {name: value if name == "position_ids" else value.astype(np.float64) for name, value in inputs.items()}

    def prepare(name, sequence, positions):
        x = inputs[name][sequence, : len(positions)].copy()
        if case.norms:
            x *= inputs[f"{name}_norm"] / np.sqrt((x * x).mean(-1, keepdims=True) + NORM_EPSILON)
        if case.rope:
            cos, sin = (inputs[table][positions, None] for table in ("cos", "sin"))
            pairs = np.arange(cos.shape[-1])
            a, b = (pairs, pairs + len(pairs)) if case.rope == "half" else (2 * pairs, 2 * pairs + 1)
            x[..., a], x[..., b] = x[..., a] * cos - x[..., b] * sin, x[..., b] * cos + x[..., a] * sin
        return x

    results = []
    for sequence, (past, total) in enumerate(case.lengths):
        places = np.arange(past, total)
        positions = inputs["position_ids"][sequence, : total - past] if case.explicit_positions else places
        new = {"k": prepare("k", sequence, positions), "v": inputs["v"][sequence, : total - past]}
        keys, values = (
            np.concatenate([inputs[f"past_{name}"][sequence, :, :past], new[name].swapaxes(0, 1)], 1) for name in "kv"
        )
        group = case.heads // case.kv_heads
        scores = prepare("q", sequence, positions).swapaxes(0, 1) @ keys.repeat(group, 0).swapaxes(1, 2)
        scores *= case.scale or case.size**-0.5
        if case.softcap:
            scores = case.softcap * np.tanh(scores / case.softcap)
        ages = places[:, None] - np.arange(total)
        scores[:, (ages < 0) | (ages >= (case.window or total))] = -np.inf
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        out = weights / weights.sum(-1, keepdims=True) @ values.repeat(group, 0)
        results.append((out.swapaxes(0, 1), keys, values))
    return results


def valid_parts(case, out, keys, values):
    """Cuts the operator's whole tensors down to what `reference` gives."""
    out = out.reshape(len(case.lengths), case.tokens, case.heads, case.size)
    return [
        (out[sequence, : total - past], keys[sequence, :, :total], values[sequence, :, :total])
        for sequence, (past, total) in enumerate(case.lengths)
    ]


def onnx_runtime(case, inputs):
    import onnxruntime
    from onnx import TensorProto, helper

    def rows(tensor):
        return tensor.reshape(*tensor.shape[:2], -1)

    totals = np.array([total for _, total in case.lengths], np.int32)
    feeds = {
        "q": rows(packed_qkv(inputs) if case.packed else inputs["q"]),
        "k": None if case.packed else rows(inputs["k"]),
        "v": None if case.packed else rows(inputs["v"]),
        "past_k": inputs["past_k"],
        "past_v": inputs["past_v"],
        "last_positions": totals - 1,
        "longest": np.array([totals.max()], np.int32),
        **{name: inputs.get(name) for name in ("cos", "sin", "position_ids")},
    }
    outputs = ["out", "present_k", "present_v"]
    node = helper.make_node(
        "GroupQueryAttention",
        ["" if value is None else name for name, value in feeds.items()],
        outputs,
        domain="com.microsoft",
        num_heads=case.heads,
        kv_num_heads=case.kv_heads,
        do_rotary=int(bool(case.rope)),
        rotary_interleaved=int(case.rope == "interleaved"),
        local_window_size=case.window or -1,
        scale=case.scale,
        softcap=case.softcap,
    )
    feeds = {name: value for name, value in feeds.items() if value is not None}
    graph = helper.make_graph(
        [node],
        "gqa",
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape) for n, v in feeds.items()],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return valid_parts(case, *session.run(None, feeds))


def assert_close(got, expected, limit):
    """Each head of each token, on its own, is within `limit` of its length."""
    for sequence, tensors in enumerate(zip(got, expected, strict=True)):
        for name, ours, theirs in zip(("out", "keys", "values"), *tensors, strict=True):
            error = np.linalg.norm(ours - theirs, axis=-1) / np.linalg.norm(theirs, axis=-1)
            assert np.all(error <= limit), f"{name} of sequence {sequence} is off by {error.max():.1e}"
