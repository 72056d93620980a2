"""What editors send: /infill, `suffix` and llama.cpp's /completion."""

import pytest
from serving import COMPLETIONS, prompt_counts

FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
PROJECT = ["<|repo_name|>", "<|file_sep|>"]
FILES = [{"filename": "a.py", "text": "A"}]
GAP = {"input_prefix": "be", "prompt": "fore", "input_suffix": "after", "input_extra": FILES, "n_predict": 1}


@pytest.mark.parametrize(
    ("tokens", "infill", "suffix"),
    [
        (
            FIM + PROJECT,
            "<|repo_name|>myproject\n<|file_sep|>a.py\nA<|file_sep|>filename\n{}",
            "<|fim_prefix|>before<|fim_suffix|>after<|fim_middle|>",
        ),
        (FIM, "\n\n--- snippet ---\n\nA{}", "<|fim_prefix|>before<|fim_suffix|>after<|fim_middle|>"),
        (["[PREFIX]", "[SUFFIX]"], "\n\n--- snippet ---\n\nA{}", "[SUFFIX]after[PREFIX]before"),
    ],
)
def test_a_gap_is_shown_with_the_models_own_tokens(serve, make_gguf, tokens, infill, suffix):
    server = serve(model=make_gguf(added_tokens=tokens))
    assert server.json("/infill", GAP)["prompt"] == infill.format(suffix)
    count, _ = prompt_counts(server, COMPLETIONS, {"prompt": suffix, "max_tokens": 0})
    body = {"prompt": "before", "suffix": "after", "max_tokens": 1}
    assert prompt_counts(server, COMPLETIONS, body) == (count, count - 1)


def test_the_next_file_ends_an_infill_and_code_stays_text(serve, make_gguf):
    server = serve(model=make_gguf(added_tokens=FIM + PROJECT))
    reply = server.json("/infill", GAP | {"logit_bias": [["<|file_sep|>", 100]], "n_predict": 5})
    assert (reply["content"], reply["stop_type"]) == ("", "eos")
    spelled = server.json("/infill", GAP | {"input_suffix": "after<|im_end|>"})
    assert spelled["tokens_evaluated"] > reply["tokens_evaluated"] + 1


def test_a_model_without_those_tokens_is_refused(serve):
    server = serve()
    for path, body in [("/infill", GAP), (COMPLETIONS, {"prompt": "a", "suffix": "b"})]:
        assert "cannot fill in the middle" in server.json(path, body, status=400)["error"]["message"]


def test_completion_has_llama_cpps_shape(say):
    server = say("a\n  b\n c", "END", "d")
    body = {"prompt": ["x", 5], "stop": ["END"], "n_probs": 2, "return_tokens": True}
    reply = server.json("/completion", body)
    assert (reply["content"], reply["stop_type"], reply["stopping_word"]) == ("a\n  b\n c", "word", "END")
    assert (reply["tokens_evaluated"], reply["tokens_predicted"], reply["stop"]) == (2, 9, True)
    assert [each["id"] for each in reply["completion_probabilities"]] == reply["tokens"]
    *pieces, last = server.stream("/completion", body)
    assert "".join(piece["content"] for piece in pieces) == reply["content"]
    assert [token for piece in pieces for token in piece["tokens"]] == reply["tokens"]
    assert (last["stop"], last["content"], last["stop_type"]) == (True, "", "word")

    body = {"prompt": "x", "n_indent": 2, "response_fields": ["content", "stop_type", "timings/prompt_n", "absent"]}
    reply = server.json("/completion", body | {"cache_prompt": False})
    assert reply == {"content": "a\n  b\n ", "stop_type": "limit", "timings/prompt_n": 1}
    replies = server.json("/completion", {"prompt": ["x", "y"], "n_cmpl": 2, "n_predict": 1})
    assert [(each["index"], each["prompt"], each["stop_type"]) for each in replies] == [
        (index, prompt, "limit") for index, prompt in enumerate("xxyy")
    ]


def test_a_time_limit_ends_a_completion_at_a_line_break(say):
    server = say("abc\n" * 500, token_us=20_000)
    reply = server.json("/completion", {"prompt": "x", "t_max_predict_ms": 1})
    assert (set(reply["content"].splitlines(keepends=True)), reply["stop_type"]) == ({"abc\n"}, "limit")


def test_offsets_are_into_the_text_even_after_bos(serve, make_gguf):
    server = serve(model=make_gguf(settings={"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": 0}))
    body = {"prompt": "1é2", "echo": True, "logprobs": 0, "max_tokens": 2, "logit_bias": [["3", 100]]}
    choice = server.json(COMPLETIONS, body)["choices"][0]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("1é233", [0, 0, 1, 1, 2, 3, 4])
