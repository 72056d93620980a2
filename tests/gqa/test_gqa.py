"""sluice_gqa, through libsluice.so. SLUICE_LIBRARY names it (default build/lib/libsluice.so)."""

import ctypes
import functools
import os
from pathlib import Path

import numpy as np
import pytest
from gqa_call import POINTERS, Args, Call, load_library
from gqa_cases import (
    COMMON_CASES,
    NORM_EPSILON,
    OTHER_CASES,
    PHASES,
    assert_close,
    make_inputs,
    onnx_runtime,
    packed_qkv,
    reference,
    valid_parts,
)

# Queries and keys are rounded once, which moves a score of about 10 by as many roundings; weights and outputs add two.
ROUNDINGS = 12
ROUNDING = {"float16": 2.0**-11, "bfloat16": 2.0**-8}


@pytest.fixture(scope="module")
def library():
    return load_library(Path(os.environ.get("SLUICE_LIBRARY", Path(__file__).parents[2] / "build/lib/libsluice.so")))


@pytest.fixture(scope="module")
def torch(library):
    if os.environ.get("SLUICE_TEST_DEVICE") != "cuda":
        pytest.skip("the GQA operator runs on CUDA alone")
    return pytest.importorskip("torch")


@functools.cache
def expected(case):
    inputs = make_inputs(case)
    return inputs, reference(case, inputs)


def prepare(torch, library, case, dtype, capacity=None):
    """All that the operator must not read, or must write, starts as NaN."""
    inputs, _ = expected(case)
    capacity = capacity or case.capacity
    batch = len(case.lengths)

    def upload(array):
        return torch.from_numpy(array).to("cuda", dtype if array.dtype == np.float32 else None)

    def poisoned(*shape):
        return torch.full(shape, torch.nan, dtype=dtype, device="cuda")

    fields = {name: upload(array) for name, array in inputs.items()}
    if case.packed:
        fields |= {"q": upload(packed_qkv(inputs)), "k": None, "v": None}
    for name in "kv":
        past = poisoned(batch, case.kv_heads, capacity, case.size)
        for sequence, (length, _) in enumerate(case.lengths):
            past[sequence, :, :length] = fields[f"past_{name}"][sequence, :, :length]
        present = past if case.shared else poisoned(batch, case.kv_heads, capacity + 5, case.size)
        fields |= {f"past_{name}": past, f"present_{name}": present}
    past_lengths, total_lengths = np.array(case.lengths, np.int32).T.copy()
    return Call(
        library,
        batch=batch,
        tokens=case.tokens,
        heads=case.heads,
        kv_heads=case.kv_heads,
        head_size=case.size,
        past_capacity=capacity,
        present_capacity=fields["present_k"].shape[2],
        window=case.window,
        rotary_size=(case.rotary_size or case.size) if case.rope else 0,
        rotary_interleaved=case.rope == "interleaved",
        scale=case.scale,
        softcap=case.softcap,
        norm_epsilon=NORM_EPSILON,
        past_lengths=upload(past_lengths),
        total_lengths=upload(total_lengths),
        out=poisoned(batch, case.tokens, case.heads, case.size),
        **fields,
    )


def results(call, case):
    keys, values = (call.tensors[name][:, :, : case.capacity] for name in ("present_k", "present_v"))
    out, keys, values = (tensor.double().cpu().numpy() for tensor in (call.tensors["out"], keys, values))
    for sequence, (past, total) in enumerate(case.lengths):
        assert not out[sequence, total - past :].any(), "padding gives zeros"
        beyond = keys[sequence, :, total:]
        assert np.isnan(beyond).all() if case.shared else not beyond.any(), "nothing is appended for padding"
    return valid_parts(case, out, keys, values)


@pytest.mark.parametrize("case", COMMON_CASES, ids=str)
def test_the_reference_agrees_with_onnx_runtime(case):
    pytest.importorskip("onnxruntime")
    inputs, right = expected(case)
    assert_close(onnx_runtime(case, inputs), right, 2e-5)


@pytest.mark.parametrize("case", COMMON_CASES + OTHER_CASES, ids=str)
def test_every_path_is_right(torch, library, monkeypatch, case):
    inputs, right = expected(case)
    answers = [right, onnx_runtime(case, inputs)] if case in COMMON_CASES else [right]
    for dtype, rounding in ROUNDING.items():
        got = {}
        for disabled in ("", "fusion", "flash-decode", "hopper"):
            monkeypatch.setenv("SLUICE_DISABLE", disabled)
            call = prepare(torch, library, case, getattr(torch, dtype))
            call()
            got[disabled] = results(call, case)
            for answer in answers:
                assert_close(got[disabled], answer, ROUNDINGS * rounding)
        # Only a norm's sum has another order in the plain kernels.
        assert_close(got["fusion"], got[""], ROUNDINGS * rounding if case.norms else 0)


@pytest.mark.parametrize("case", PHASES, ids=str)
def test_offsets_pass_32_bits(torch, library, case):
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB of device memory")
    capacity = 2**31 // ((len(case.lengths) * case.kv_heads - 1) * case.size) + 1000
    call = prepare(torch, library, case, torch.float16, capacity)
    call()
    assert_close(results(call, case), expected(case)[1], ROUNDINGS * ROUNDING["float16"])


@pytest.mark.parametrize("case", PHASES, ids=str)
def test_a_recorded_call_replays(torch, library, case):
    direct, recorded = (prepare(torch, library, case, torch.float16) for _ in range(2))
    direct()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        recorded()
    graph.replay()
    assert_close(results(recorded, case), results(direct, case), 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"size": 8}, "size of args is 8"),
        ({"dtype": 2}, "dtype is 2"),
        ({"tokens": 0}, "tokens (0)"),
        ({"kv_heads": 4}, "multiple of kv_heads (4)"),
        ({"kv_heads": 0}, "multiple of kv_heads (0)"),
        ({"head_size": 36}, "head_size is 36"),
        ({"head_size": 264}, "head_size is 264"),
        ({"batch": 2**20, "tokens": 2**20}, "above 2^30"),
        ({"present_capacity": 0}, "present_capacity is 0"),
        ({"past_capacity": 99}, "share a buffer"),
        ({"window": -1}, "window is -1"),
        ({"scale": float("nan")}, "scale is nan"),
        ({"rotary_size": 66}, "rotary_size is 66"),
        ({"rotary_size": 7}, "rotary_size is 7"),
        ({"cos": None, "sin": None}, "cos and sin are null"),
        ({"sin": None}, "sin is null"),
        ({"v": None}, "v is null"),
        ({"out": None}, "out is null"),
        ({"total_lengths": None}, "total_lengths is null"),
        ({"q": 4104}, "q is not aligned"),
    ],
    ids=str,
)
def test_bad_arguments_are_named(library, change, message):
    """Arguments are checked before any pointer is used, so these addresses need not exist."""
    fields = {"size": ctypes.sizeof(Args), "batch": 1, "tokens": 2, "heads": 6, "kv_heads": 2, "head_size": 64}
    fields |= {"past_capacity": 8, "present_capacity": 8, "rotary_size": 64} | dict.fromkeys(POINTERS.split(), 4096)
    assert library.sluice_gqa(ctypes.byref(Args(**fields | change))) == 1
    assert message in library.sluice_last_error().decode()


def test_arguments_from_a_later_header(library):
    class LaterArgs(Args):
        _fields_ = (("sinks", ctypes.c_void_p),)

    for sinks, message in [(None, "dtype is 2"), (4096, "sets a field")]:
        assert library.sluice_gqa(ctypes.byref(LaterArgs(size=ctypes.sizeof(LaterArgs), dtype=2, sinks=sinks))) == 1
        assert message in library.sluice_last_error().decode()


def test_a_small_workspace_is_refused(torch, library):
    call = prepare(torch, library, PHASES[0], torch.float16)
    call.args.workspace_size -= 1
    with pytest.raises(RuntimeError, match="these shapes need"):
        call()
