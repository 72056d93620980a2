"""Small templates that cover the Jinja language, and the variables they are rendered with."""
# ruff: noqa: E501

VARIABLES = {
    "s": "  Héllo, wörld 😀\u00a0\n",
    "n": None,
    "xs": [3, 1, 2],
    "d": {"b": 1, "A": [True, None, 1.5], "items": "it's", "c": {}},
    "people": [
        {"name": "bo", "age": 3, "pet": {"kind": "cat"}},
        {"name": "Al", "age": 5, "pet": {"kind": "dog"}},
        {"name": "cy", "age": 3, "pet": {"kind": "cat"}, "extra": 1},
    ],
    "floats": [0.1, 1.0, -0.0, 1e15, 1e16, 1.5e-4, 1e-5, 123456789.125, 2.5e100, 5e-324],
    "big": [2**63 - 1, 2**63, -(10**30)],
    "odd": "q\"'\\\t\r\x00\x1f\x7f\x80\u00ad\u2028\u200b\U000e0001é",
    "wide": {f"k{i}": i for i in range(40)},
}

# One a line. Each is rendered as {{ expression }}.
EXPRESSIONS = r"""
[n, true, False, 1, -2, 1_000, 1.50, 2e3, 'a' "b", (), (1,), (1, 2), {}, {1: 'x', 'y': [missing]}]
[floats, big, d, odd, s, "it's"]
[floats, big, d, odd, s, (1, 2), {1: 2, none: 3, 1.5: 4}]|tojson
[d|tojson(indent=2), d|tojson(indent=0), d|tojson(indent='\t'), d|tojson(sort_keys=true), []|tojson(indent=2)]
[(odd ~ s)|tojson(ensure_ascii=true), d|tojson(separators=(',', ':')), s|tojson(true)]
'\x41\u00e9\U0001F600\101\0\q\'\\ \a\b\f\v'|list
[7 // 2, -7 // 2, 7 // -2, 7 % 3, -7 % 3, 7 % -3, 7 / 2, 6 / 2, 7.5 // 2, -7.5 % 2, 2 ** 10, 2 ** -1, 2 ** 3 ** 2]
[1 + 2 * 3, -2 ** 2, 1 - -1, +1, -xs[0], -xs[0]|abs, true + 1, 1 ~ 2 * 3, 'a' * 2, 2 * [0], 'a' * -1, xs + [4]]
[1 < 2 < 3, 3 > 2 > 2, 1 == 1.0, 1 == true, 'a' < 'b', [1, 2] < [1, 3], [1] <= [1], (1,) == [1], d == dict(d)]
[1 in xs, 5 not in xs, 'b' in d, 'wö' in s, '' in s, 1 in missing, not 1 in xs, missing == missing, missing == n]
[0 or 'a', 1 and [], n or missing or 0, not n, not 0 and 1, 'y' if xs else 'n', 'y' if n, 1 if n else 2 if n else 3]
[xs[0], xs[-1], xs[9], xs.1, [[1, 2]].0.1, s[3], s[-3], s[99], d.A[2], d['items'], d.nope, n.x, n['x'], xs['a']]
[xs[1:], xs[:-1], xs[::-1], xs[5:], xs[-9:2], xs[2:0:-1], xs[::2], xs[:], s[2:7], s[::-2], s[9:2], ''[::-1], xs[::9]]
[d.items is callable, d.c['items'] is defined, d.get('b'), d.get('z'), d.get('z', 2), d.keys()|list, d.values()|list]
[d.items()|list, d|items|list, missing|items|list, d|list, d|length, d.copy(), xs.index(1), xs.count(2)]
[wide.k39, wide['k3'], wide.k40, 'k17' in wide, dict(wide, k20='x').k20, dict(wide, z=1)|length, dict([(1, 2)])]
[s.strip(), s.lstrip(), s.rstrip(), s.strip(' H\n\u00a0😀'), s.rstrip(none), 'aa'.strip('a'), s|trim, n|trim, missing|trim]
[s.split(), s.split(','), s.split(none, 1), s.split('l', 1), 'a,,b,'.split(','), ''.split(), ''.split(','), 'a b'.split(maxsplit=0)]
[s.rsplit(), s.rsplit('l', 1), s.rsplit(none, 1), 'aaa'.rsplit('aa'), s.partition('l'), s.rpartition('ö'), s.rpartition('z')]
['a\r\nb\n\nc\x0bd\u2028e\n'.splitlines(), 'a\r\nb'.splitlines(true), '-'.join(['a', 'b']), '-'.join('ab'), '-'.join(d)]
[s.replace('l', 'L'), s.replace('l', '', 2), 'éb'.replace('', '-'), 'ab'.replace('', '-', 1), 11|replace(1, 2)]
[s.startswith('  H'), s.endswith(('x', '\n')), s.startswith('H', 2), 'ab'.removeprefix('a'), 'ab'.removesuffix('b')]
[s.find('w'), s.find('l', 6), s.find('z'), s.rfind('l'), s.rfind('l', 0, 8), s.index('😀'), s.rindex('é'), s.count('l'), s.count('')]
[s.upper(), s.lower(), s.title(), 'hÉ llo'.capitalize(), "it's a-b(c".title(), "it's a-b(cD"|title, 'ß'|upper, missing|upper]
['12'.isdigit(), ''.isdigit(), 'é'.isalpha(), 'a1'.isalnum(), ' \n'.isspace(), 'A1'.isupper(), 'aB'.islower()]
['é'.ljust(3), 'é'.rjust(3, '*'), 'a'.center(4), 'ab'.center(5), 'a'.center(5), 'abc'.center(1), 'ab'|center(7), '-1'.zfill(4)]
['%s %r %d %5.2f %-4s| %03d %x %e %+d %%' % ('a', 'b', 1.9, 2.345, 'é', -5, 255, 1234.5, 1), '%s' % xs, '%(b)s' % d]
['%s-%s'|format(1, n), '%(a)s'|format(a=1), '%.2s' % 'éab', '%g' % 1e-5]
['{} {}'.format(1, s), '{1}{0}{{}}'.format('a', 'b'), '{x!r:>6} {y:.2f} {z:03d} {x:*^4} {z:3}'.format(x='a', y=1.005, z=7)]
[missing|default('x'), n|default('x'), ''|d('x', true), 0|default(5, boolean=true), missing|default, missing|string, missing|length]
['12'|int, ' -1.9 '|int, 'x'|int, 'x'|int(7), 'ff'|int(base=16), 2.9|int, true|int, n|int, '1e2'|float, 'x'|float, 2|float]
[2.5|round, 3.5|round, 2.675|round(2), 7|round, 2.1|round(0, 'ceil'), 2.19|round(1, 'floor'), 1250|round(-2), -2.5|abs]
['a\n\nb\n'|indent, 'a\n\nb'|indent(2, true, true), 'a\nb'|indent('> ', first=true), ''|indent(2, true), s|wordcount]
['foo bar baz qux'|truncate(9), 'foo bar baz qux'|truncate(9, true), 'foo bar baz'|truncate(9), 'foo bar'|truncate(5, end='', leeway=0)]
('<a>' + '<b>'|safe + '&') ~ ('<' ~ '<'|safe) ~ odd|e ~ '<'|e|e ~ '<'|e|forceescape
[xs|first, xs|last, []|first, s|first, d|first, xs|count, s|length, xs|reverse|list, s|reverse, xs|sum, xs|sum(start=1)]
[xs|sort, xs|sort(true), ['b', 'A', 'a']|sort, ['b', 'A', 'a']|sort(case_sensitive=true), people|sort(attribute='age', reverse=true)]
[d|dictsort, d|dictsort(true), {'a': 2, 'b': 1}|dictsort(by='value'), d|dictsort(reverse=true)|map('first')|list]
[xs|min, xs|max, []|max, ['b', 'A']|min, people|max(attribute='age'), people|min(attribute='age'), ['a', 'A', 'b']|unique|list]
[people|map(attribute='pet.kind')|list, people|map(attribute='extra', default=0)|list, xs|map('string')|list, n|map('upper')|list]
[xs|select('odd')|list, xs|reject('>', 1)|list, [0, 1, '']|select|list, xs|select('in', [1, 2])|list, missing|select|list]
[people|selectattr('age', 'equalto', 3)|join(',', 'name'), people|rejectattr('extra')|list|length, people|selectattr('extra', 'defined')|first]
[xs|join, xs|join(', '), [n, missing, 1.0]|join('|'), people|sum(attribute='age'), xs|batch(2)|list, xs|batch(2, 0)|list]
['y' if xs|select('none') else 'n', 'y' if {}.items() else 'n', xs|select is sequence, d.keys() is sequence, range(2) is sequence]
[range(3)|list, range(1, 3)|list, range(5, -1, -2)|list, range(0)|list, range(4)[-1], namespace(a=1)['a'], namespace(d).b]
[3 is divisibleby 3, 3 is divisibleby(2), 1 is odd, 1 is even, n is sameas none, 0 is sameas false, xs is sameas xs, 1 is in xs]
[1 is eq 1, 1 is ne(1), 1 is lt 2, 1 is ge 2, 'a' is lower, 'a' is upper, 'trim' is filter, 'trim' is test, 1 is not none and 2]
strftime_now('%d %b %Y, %B %A')
missing.x
missing[0]
missing + 'a'
'a' + 1
'a' + n
n|length
1 in 'a'
1 / 0
missing|tojson
xs.append(1)
d.update({})
xs < 1
1|nope
""".strip().splitlines()

TYPE_TESTS = "defined undefined none boolean true false integer float number string mapping sequence iterable callable"

TEMPLATES = [
    "a\n  {% if 1 %}\n  b\n  {% endif %}\nc\n",
    "  {% if 1 %}  {% if 1 %}x {% endif %} \n\t{% endif %}\n\n",
    "a \n {%- if 1 -%} \n b \u00a0{{- 1 -}} \n c {#- x -#} d{% endif %}",
    "  {%+ if 1 +%}\nb{% endif %}\n  {{ 1 }}\n  {# c #}\n  {#+ c +#}\n{{+ 2 }}  {% if 1 %}z{% endif %}",
    "a\r\n{% if 1 %}\r\nb\r{{ 'c\r\nd' }}{% endif %}\r\n",
    "{ a } {{ {'a': {'b': 1}} }} {{ '}}' }} {{ '{%' }} %} {{ 'a\\\nb' }} {{ 1, 2 }} {",
    "{% raw %}\n{{ a }} {% if %}\n  {% endraw %}\nb {%- raw -%} c {%- endraw -%} d",
    "{% if n %}a{% elif 0 %}b{% elif xs %}c{% else %}d{% endif %}{% if n: %}a{% else: %}e{% endif %}",
    "{% for x in xs %}{{ [loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first, loop.last, loop.length,"
    " loop.previtem, loop.nextitem, loop.cycle('a', 'b'), loop.depth] }}{% endfor %}{{ loop }}{{ x }}",
    "{% for x in xs if x > 1 %}{{ x }}/{{ loop.length }} {% else %}none{% endfor %}"
    "{% for x in missing %}a{% else %}b{% endfor %}{% for c in 'é😀' %}[{{ c }}]{% endfor %}",
    "{% for x in range(9) %}{% if x is odd %}{% continue %}{% endif %}{% for y in xs %}{% break %}{% endfor %}"
    "{{ x }}{% if x > 3 %}{% break %}{% endif %}{% endfor %}",
    "{% for a, (b, c) in [(1, 'xy'), [2, [3, 4]]] %}{{ a }}{{ c }}{% endfor %}{% set p, q = 1, 2 %}{{ q }}",
    "{% for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is iterable else (x, loop.depth) }}{% endfor %}",
    "{% for x in xs %}{% set outer = loop %}{% for y in 'a' %}{{ outer.index }}{{ loop.index }}{% endfor %}{% endfor %}",
    "{% set a = 1 %}{% for x in xs %}{{ a }}{{ b }}{% set a = a + x %}{% set b = 1 %}{{ a }} {% endfor %}{{ a }}",
    "{% if 1 %}{% set a = 1 %}{% endif %}{{ a }}{% set xs = xs[1:] %}{{ xs }}{% with a = 2, b = a %}{{ a }}{{ b }}{% endwith %}{{ a }}",
    "{% set ns = namespace(t=0) %}{% for x in xs %}{% set ns.t = ns.t + x %}{% endfor %}{% set ns.me = ns %}{{ ns.me.t }}{{ ns.z }}",
    "{% set t %} a{{ 1 }} {% endset %}[{{ t }}]{% set u | trim | upper %} b {% endset %}[{{ u }}]{% set e %}{% endset %}[{{ e }}]",
    "{% filter upper | replace('A', 'x') %}ab{{ s }}{% endfilter %}",
    "{% macro m(a, b=a + 1, c=none) %}{{ [a, b, c] }}{% endmacro %}{{ m(1) }}{{ m(1, c=3) }}{{ m(b=0, a=5) }}{{ m(b=1)|length }}",
    "{% macro m(a) %}{{ varargs }}{{ kwargs }}{% endmacro %}{{ m(1, 2, z=3) }}{{ m(*xs, **{'k': 1}) }}",
    "{% macro f(k) %}{{ k }}{{ g(k - 1) if k }}{% endmacro %}{% macro g(k) %}{{ late }}{{ x }}{{ f(k) }}{% endmacro %}"
    "{% set late = '-' %}{% for x in 'z' %}{{ f(2) }}{% endfor %}",
    "{% set a = 1 %}{% macro m() %}{{ a }}{% set a = 2 %}{{ a }}{% endmacro %}{{ m() }}{{ a }}",
    "{% macro m(a) %}<{{ caller(a) }}>{% endmacro %}{% call(v) m(1) %}{{ v }}{{ xs }}{% endcall %}",
    "{% generation %}a{% set z = 1 %}{% endgeneration %}{{ z }}\n  {%- generation -%} b {%- endgeneration %}",
    "{% set comma = joiner() %}{% for x in xs %}{{ comma() }}{{ x }}{% endfor %}",
    "{% for age, group in people|groupby('age') %}{{ age }}:{{ group|map(attribute='name')|join }} {% endfor %}",
    # Loops with turns that seem to do nothing.
    "{% set f = namespace(on=false) %}{% for x in xs %}{% if not f.on %}{{ x }}{% set f.on = x < 2 %}{% endif %}{% endfor %}",
    "{% set f = namespace(n=0) %}{% for x in xs %}{% set f.n = f.n + 1 %}{% endfor %}{{ f.n }}",
    "{% set j = joiner() %}{% for x in xs %}{{ j() }}{% endfor %}|{% for x in xs %}.{% endfor %}",
    "{% for x in xs %}{% if loop.last %}last{% endif %}{% endfor %}",
    "{% for x in xs %}{% for y in [1] if x == 2 %}two{% endfor %}{% endfor %}",
    "{% set f = namespace(l=none) %}{% for x in range(5) %}{% if f.l is none %}{% set f.l = loop %}{% elif f.l.last %}last{% endif %}{% endfor %}",
    "{% for a, b in [(1, 2), (3,)] %}{% endfor %}",
    "{% if n %}{{ 1|nope }}{% endif %}ok",
    "{% for x in n %}{% endfor %}",
    "{% set a, b = xs %}",
    "{% set d.x = 1 %}",
    "{{ raise_exception('no') }}",
    *(
        "{% for v in [missing, n, true, 0, big[2], 1.5, 's', xs, (1,), d, range] %}{{ v is " + test + " }} {% endfor %}"
        for test in TYPE_TESTS.split()
    ),
    *("{{ " + expression + " }}" for expression in EXPRESSIONS),
]
