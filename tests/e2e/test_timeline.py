"""`bench --timeline` accounts for every op of a step."""

import json

import pytest
from test_drafting_head import with_head


def timelines(sluice, model, *flags, device=None):
    flags = ("--device", device or sluice.device, "-t", 1, "-r", 2, "-o", "jsonl", "--timeline", *flags)
    return [json.loads(line) for line in sluice("bench", "-m", model, *flags).stdout.splitlines()]


def count(result, op):
    return sum(row["count"] for row in result["timeline"] if row["op"] == op)


@pytest.mark.parametrize("cards", [1, 2])
def test_it_has_each_op_once_under_the_name_of_its_kernel(sluice, tiny, cards):
    device = ",".join([sluice.device] * cards)
    split = ("-ts", "1,1") if cards > 1 else ()
    ops = json.loads(sluice("inspect", "-m", tiny, "--device", device, *split, "--json").stdout)["ops"]
    results = timelines(sluice, tiny, "-p", 32, "-n", 8, "-d", 64, *split, device=device)
    for result, role in zip(results, ("prompt", "generated"), strict=True):
        rows = result["timeline"]
        assert sum(row["count"] for row in rows) == len(ops) > len(rows)
        assert count(result, "attention") == 2
        attention = next(op for op in ops if op["op"] == "attention")
        assert attention[f"{role}_kernel"] in [row["kernel"] for row in rows]
        assert sum(row["us"] for row in rows) > 0
    # A prompt's ops all run within the time that is taken of it. Generated steps are launched ahead of their clock.
    assert sum(row["us"] for row in results[0]["timeline"]) <= 1e6 * 32 / min(results[0]["samples_ts"])


def test_a_drafters_ops_count_for_each_step_of_the_model(sluice, tmp_path):
    model = with_head().write(tmp_path / "model.gguf")
    [result] = timelines(sluice, model, "-p", 0, "-n", 40, "--spec-draft-n-max", 3, "--spec-synth-len", 4)
    assert (count(result, "sample"), count(result, "draft: sample")) == (1, 3)


def test_the_table_follows_the_speeds(sluice, tiny):
    text = sluice("bench", "-m", tiny, "--device", sluice.device, "-p", 0, "-n", 4, "-r", 1, "--timeline").stdout
    assert text.index("tokens/s") < text.index("tg4: the ops of a step take") < text.index("blk.N.ffn_down")
