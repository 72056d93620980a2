"""Constrained output against jsonschema, on seeded random schemas. SLUICE_SCHEMA_ROUNDS asks for more of them."""

import json
import os
import random
import re
import subprocess

import pytest
from driver import ROOT
from jsonschema import Draft202012Validator

ROUNDS = int(os.environ.get("SLUICE_SCHEMA_ROUNDS", "300"))
NAMES = ["a", "b", "ab", "é", 'q"/']
NUMBERS = [0, 1, -1, 2, 3, 6, 10, 250, -40, 2.0, 0.5, -0.25, 2.5e-3, 1e-7, 1.5e-12, 6.02e23, 1e15, 0.1 + 0.2]
STRINGS = ["", "a", "b", "ab", "ba", "aab", "a1", "12", "é", "😀", 'a"\\', "\ta", "1234"]
# Python and ECMAScript read these alike. Python's $ also matches before a last line break, and its \Z does not.
PATTERNS = ["^a", r"b\Z", r"^[ab]{1,2}\Z", "[0-9]", r"^(a|é)*\Z", "^(?!ab)[a-z]", r"^(?=.*1)[^b]+\Z"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def any_value(rng, depth=2):
    kind = rng.randrange(7 if depth else 5)
    if kind == 5:
        return [any_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    if kind == 6:
        return {name: any_value(rng, depth - 1) for name in rng.sample(NAMES, rng.randrange(4))}
    return rng.choice([[None, True, False], NUMBERS, NUMBERS, STRINGS, STRINGS][kind])


def keywords_of(rng, kind, depth):
    """Functions that make each keyword's value."""

    def inner():
        return any_schema(rng, depth - 1)

    def count():
        return rng.randrange(4)

    def names():
        return rng.sample(NAMES, rng.randint(1, 2))

    if kind in ("integer", "number"):
        bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
        return dict.fromkeys(bounds, lambda: rng.choice(NUMBERS)) | {"multipleOf": lambda: rng.choice([1, 2, 3, 25])}
    if kind == "string":
        return {"minLength": count, "maxLength": count, "pattern": lambda: rng.choice(PATTERNS)}
    if kind == "array":
        return {
            "items": lambda: {"$ref": "#"} if rng.random() < 0.1 else inner(),
            "prefixItems": lambda: [inner() for _ in names()],
            "minItems": count,
            "maxItems": count,
            "uniqueItems": lambda: True,
        }
    if kind == "object":
        return {
            "properties": lambda: {name: inner() for name in names() + names()},
            "required": names,
            "additionalProperties": lambda: rng.choice([False, inner()]),
            "patternProperties": lambda: {rng.choice(PATTERNS[:4]): inner()},
            "propertyNames": lambda: rng.choice([{"pattern": rng.choice(PATTERNS)}, {"enum": names()}]),
            "minProperties": count,
            "maxProperties": count,
            "dependentRequired": lambda: {rng.choice(NAMES): names()},
        }
    return {}


def any_schema(rng, depth, kind=None):
    if rng.random() < 0.15:
        return {"enum": [any_value(rng, 1) for _ in range(rng.randint(1, 5))]}
    kind = kind or rng.choice([*TYPES, "object", "object", "array"] if depth > 0 else TYPES[:5])
    schema = {"type": [kind, rng.choice(TYPES)] if rng.random() < 0.1 else kind}
    for keyword, make in keywords_of(rng, kind, depth).items():
        if rng.random() < (0.7 if keyword in ("properties", "items") else 0.25):
            schema[keyword] = make()
    # A list of properties is taken to be complete unless the schema says otherwise.
    if "properties" in schema:
        schema.setdefault("additionalProperties", True)
    if depth > 0 and rng.random() < 0.4:
        keyword = rng.choice(["anyOf", "oneOf", "allOf", "not", "if"])
        others = [any_schema(rng, depth - 1, rng.choice([kind, kind, None])) for _ in range(3)]
        if keyword == "if":
            schema |= dict(zip(["if", "then", "else"], others, strict=True))
        else:
            schema[keyword] = others[0] if keyword == "not" else others[: rng.randint(2, 3)]
    return schema


def likely_value(rng, schema):
    """A value that has a fair chance to meet the schema."""
    if not isinstance(schema, dict) or "$ref" in schema:
        return any_value(rng)
    if "enum" in schema:
        return rng.choice(schema["enum"])
    if (branches := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")) and rng.random() < 0.5:
        return likely_value(rng, rng.choice(branches))
    if schema["type"] == "array":
        items = [*schema.get("prefixItems", []), *[schema.get("items")] * 3]
        return [likely_value(rng, item) for item in items[: rng.randrange(4)]]
    if schema["type"] == "object":
        names = [*rng.sample(NAMES, rng.randrange(3)), *schema.get("required", [])]
        listed = schema.get("properties", {})
        return {name: likely_value(rng, listed.get(name, schema.get("additionalProperties"))) for name in names}
    pools = {"integer": NUMBERS, "number": NUMBERS, "string": STRINGS}
    return rng.choice(pools[schema["type"]]) if schema["type"] in list(pools) else any_value(rng)


def spell(rng, value):
    """The value as JSON, with its keys, numbers and escapes in any of their forms."""
    if isinstance(value, dict):
        members = [spell(rng, name) + rng.choice([":", ": "]) + spell(rng, item) for name, item in value.items()]
        return "{" + rng.choice([",", ", ", ",\n  "]).join(rng.sample(members, len(members))) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(spell(rng, item) for item in value) + "]"
    if type(value) in (int, float):
        spellings = [repr(value), f"{value:e}", f"{value:.2E}", f"{value:.14f}"]
        return rng.choice([text for text in spellings if json.loads(text) == value and len(text) < 20] or [repr(value)])
    return json.dumps(value, ensure_ascii=rng.random() < 0.5)


def with_plain_integers(document):
    """2.0 and 2.00E+00 as 2, which is how an integer must end if no larger one begins with it."""
    return re.sub(r"(?<![\d.])(\d+)\.0+([eE]\+00)?(?![\deE])", r"\1", document)


def without_repeats(members):
    assert len(dict(members)) == len(members), "a key is repeated"
    return dict(members)


@pytest.fixture(scope="module")
def walk():
    program = os.path.join(os.path.dirname(os.environ.get("SLUICE_BIN", ROOT / "build/bin/sluice")), "schema_walk")
    with subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8") as process:

        def ask(schema, **request):
            print(json.dumps({"schema": json.dumps(schema), **request}), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask


def test_every_reply_to_a_strict_schema_meets_it(walk):
    checked = 0
    for seed in range(ROUNDS):
        schema = any_schema(random.Random(seed), 2)
        result = walk(schema, samples=6, seed=seed)
        if "error" in result:
            assert re.match(r"in the schema, ('\$?\w+'|the value) at #", result["error"]), (seed, schema)
            assert walk(schema, strict=False)["relaxed"], (seed, schema)
            continue
        assert result["relaxed"] == []
        for reply in filter(None, result["replies"]):
            checked += 1
            value = json.loads(reply, object_pairs_hook=without_repeats)
            assert Draft202012Validator(schema).is_valid(value), (seed, schema, reply)
    assert checked > ROUNDS * 3


def test_every_valid_document_can_be_written_and_no_other(walk):
    valid_count = 0
    for seed in range(ROUNDS):
        rng = random.Random(-1 - seed)
        schema = any_schema(rng, 2)
        values = [likely_value(rng, schema) for _ in range(12)]
        documents = [spell(rng, value) for value in values]
        # Relaxing a keyword may let more through, but never less.
        result = walk(schema, strict=False, documents=documents)
        plain = walk(schema, strict=False, documents=[*map(with_plain_integers, documents)])["written"]
        for value, document, *written in zip(values, documents, result["written"], plain, strict=True):
            valid = Draft202012Validator(schema).is_valid(value)
            valid_count += valid
            too_large_to_divide = "multipleOf" in json.dumps(schema) and "+23" in document
            if not too_large_to_divide and (valid or not result["relaxed"]):
                assert any(written) == valid, (seed, schema, document)
    assert valid_count > ROUNDS * 3
