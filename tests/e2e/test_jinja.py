"""sluice's Jinja engine against jinja2, set up as transformers sets it up."""

import datetime
import json
import os
import pathlib
import random
import subprocess

import jinja2
import jinja2.ext
import jinja2.sandbox
import pytest
from driver import ROOT
from jinja_snippets import TEMPLATES, VARIABLES

PUBLISHED = sorted([*ROOT.parent.glob("shared/chat-templates/*.jinja"), *ROOT.glob("shared/chat-templates/*.jinja")])
FAILS = "(an error)"
# Both tell the date in a zone where it is about noon, so that it cannot change between them.
HOURS_AHEAD = 12 - datetime.datetime.now(datetime.UTC).hour
ZONE = datetime.timezone(datetime.timedelta(hours=HOURS_AHEAD))


class GenerationTag(jinja2.ext.Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser):
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("body"), [], [], body).set_lineno(line)

    def body(self, caller):
        return caller()


def compile_reference(source):
    def raise_exception(message):
        raise jinja2.TemplateError(message)

    def tojson(value, ensure_ascii=False, indent=None, separators=None, sort_keys=False):
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = tojson
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.datetime.now(ZONE).strftime(pattern)
    return environment.from_string(source)


def or_failure(render):
    try:
        return render()
    except (jinja2.TemplateError, TypeError, ValueError, ZeroDivisionError):
        return FAILS


@pytest.fixture(scope="module")
def render():
    program = pathlib.Path(os.environ.get("SLUICE_BIN", ROOT / "build/bin/sluice")).with_name("jinja_render")
    env = os.environ | {"TZ": f"NOON{-HOURS_AHEAD}"}
    with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env) as process:

        def ask(source, variables):
            print(json.dumps({"template": source, "variables": variables}), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline()).get("text", FAILS)

        yield ask


@pytest.mark.parametrize("source", TEMPLATES)
def test_language(render, source):
    assert render(source, VARIABLES) == or_failure(lambda: compile_reference(source).render(VARIABLES))


def test_white_space_control_in_random_templates(render):
    rng = random.Random(1)
    tags = ["{%< set a = 1 >%}", "{#< c >#}", "{{< 1 }}", "{{ 1 -}}", "{%< if 1 >%} \n {%< endif >%}"]
    for _ in range(500):
        pieces = "".join(rng.choices([*tags, " ", " ", "\t", "\n", "\n", "x"], k=8))
        source = "".join(rng.choice(["", "", "-", "+"]) if c in "<>" else c for c in pieces)
        assert render(source, {}) == compile_reference(source).render(), repr(source)


TEXTS = [
    "Hi",
    "",
    "  spaced\u00a0\n",
    "naïve 日本語 😀",
    "quote \" ' back\\slash <b>&\ttab",
    "<think>\nplan\n</think>\n\nanswer",
    "<tool_response>x</tool_response>",
    "/no_think {{ braces }} {% too %}",
]
PROPERTIES = {
    "city": {"type": "string", "description": " Where, as in “Zürich” "},
    "unit": {"type": "string", "enum": ["°C", "°F"], "default": "°C", "description": "Unit"},
    "days": {"type": "integer", "minimum": 1, "maximum": 1e3, "default": 3},
    "tags": {"type": "array", "items": {"type": "string"}, "nullable": True},
    "rows": {"type": "array", "items": {"type": "object", "properties": {"x": {"type": "number"}}, "required": ["x"]}},
    "list": {"type": "array"},
    "union": {"type": ["string", "number"]},
    "either": {"oneOf": [{"type": "string", "description": "a"}, {"type": "boolean", "default": False}]},
    "nested": {
        "type": "object",
        "properties": {"Deep": {"type": "boolean"}},
        "additionalProperties": {"type": "number"},
    },
}
ARGUMENTS = {"city": "Zürich\n", "days": 3, "ratio": 0.25, "on": True, "none": None, "rows": [{"b": 1, "A": "é"}]}
OPTIONS = {
    "enable_thinking": [True, False],
    "thinking": [True, False],
    "reasoning_effort": ["low", "high"],
    "builtin_tools": [["browser", "python", "code_interpreter"]],
    "tools_in_user_message": [False],
}


def some_of(rng, mapping):
    return dict(rng.sample(list(mapping.items()), rng.randint(0, len(mapping))))


def random_tool(rng, name):
    properties = some_of(rng, PROPERTIES)
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:2]}
    return {"type": "function", "function": {"name": name, "description": rng.choice(TEXTS), "parameters": parameters}}


def random_variables(rng):
    def message(role, **fields):
        if role == "assistant" and rng.random() < 0.4:
            fields[rng.choice(["reasoning_content", "reasoning_content", "thinking"])] = rng.choice(TEXTS)
        text = rng.choice(TEXTS)
        return {"role": role, "content": [{"type": "text", "text": text}] if rng.random() < 0.03 else text, **fields}

    tools = [random_tool(rng, name) for name in ["weather", "search"][: rng.choice([0, 1, 1, 2])]]
    messages = [message(role) for role in rng.choice([[], [], ["system"], ["system"], ["developer"]])]
    for _ in range(rng.randint(1, 3)):
        messages.append(message("user"))
        for _ in range(rng.randint(0, 2) if tools else 0):
            functions = [
                {"name": "weather", "arguments": some_of(rng, ARGUMENTS)} for _ in range(rng.choice([1, 1, 2]))
            ]
            calls = [{"id": f"call0000{i}", "type": "function", "function": f} for i, f in enumerate(functions)]
            messages.append(message("assistant", tool_calls=calls))
            messages += [message("tool", tool_call_id=call["id"], name="weather") for call in calls]
        messages.append(message("assistant"))
    generate = rng.random() < 0.8
    return {
        "messages": messages[:-1] if generate else messages,
        "tools": tools or None,
        "add_generation_prompt": generate,
        "bos_token": "<s>",
        "eos_token": "</s>",
        **{name: rng.choice(values) for name, values in OPTIONS.items() if rng.random() < 0.3},
    }


@pytest.mark.skipif(not PUBLISHED, reason="../shared/chat-templates is absent")
@pytest.mark.parametrize("path", PUBLISHED, ids=lambda path: path.stem)
def test_published_templates(render, path):
    source = path.read_text(encoding="utf-8")
    reference = compile_reference(source)
    rng = random.Random(path.stem)
    rendered = 0
    for attempt in range(2000):
        variables = random_variables(rng)
        expected = or_failure(lambda variables=variables: reference.render(variables))
        assert render(source, variables) == expected, variables
        rendered += expected != FAILS
        if attempt >= 200 and rendered >= 40:  # strict templates refuse most conversations
            return
    pytest.fail(f"only {rendered} conversations rendered")
