use std::time::Duration;

use serde_json::json;

use super::*;

fn render(source: &str) -> Result<String, Error> {
    let context = json!({"tools": null, "m": {"b": ["é'", 1e-7, null, true], "a": {}}, "s": "é a b", "n": 3});
    let limits = Limits { steps: 100_000, bytes: 1 << 16, processor_time: Duration::from_secs(60) };
    Program::compile(source, &BTreeMap::new())?.run(Value::from_serialize(context), limits)
}

/// The expected texts are those of Jinja2 3.1.6, set up as transformers does.
#[test]
fn values_behave_as_in_python() {
    #[rustfmt::skip]
    let cases = [
        (r"{% if tools is iterable and tools|length > 0 %}T{% endif %}.", "."),
        (r"{{ s is sequence }} {{ m is sequence }} {{ m.b[1:] is sequence }} {{ n is iterable }} {{ x is iterable }} {{ true is number }}", "True True True False True True"),
        (r"{{ x|length }}{{ x|first }}{{ x|last }}{{ x|items|list }}{{ x|trim }}{{ x|join }}{{ x|string }}", "0[]"),
        (r"{{ m }} {{ m.b|string }} {{ s ~ m.b }} {{ m.b|trim }} {{ [s, 'a\n\\'] }}", "{'b': [\"é'\", 1e-07, None, True], 'a': {}} [\"é'\", 1e-07, None, True] é a b[\"é'\", 1e-07, None, True] [\"é'\", 1e-07, None, True] ['é a b', 'a\\n\\\\']"),
        (r"{{ m|tojson }} {{ m|tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':')) }}", "{\"b\": [\"é'\", 1e-07, null, true], \"a\": {}} {\"a\":{},\"b\":[\"\\u00e9'\",1e-07,null,true]}"),
        (r"{% set d = {'items': 1, 'get': 2} %}{% for k, v in d.items() %}{{ k }}{{ d.get(k) }}{% endfor %}", "items1get2"),
        (r"{{ [s]|upper }} {{ ['A']|lower }}", "['É A B'] ['a']"),
        (r"{{ m|tojson(indent=1) }}", "{\n \"b\": [\n  \"é'\",\n  1e-07,\n  null,\n  true\n ],\n \"a\": {}\n}"),
        (r"{{ '%s=%d' % (s, n) }} {{ -n % 2 }} {{ n % -2 }} {{ n * 1.5 + true }} {{ n * 1e16 }} {{ 'ab' * n }}{{ 'ab' * -n }} {{ [n] * 2 + [s] }}", "é a b=3 1 -1 5.5 3e+16 ababab [3, 3, 'é a b']"),
        (r"{{ s.find('a') }} {{ s.rfind('z') }} {{ s.index('b') }} {{ s.count('') }} {{ s.islower() }} {{ ''.isdigit() }} {{ m.b.index(none) }}", "2 -1 4 6 True False 2"),
        (r"{{ s.rsplit(' ', 1) }} {{ s.split(maxsplit=1) }} {{ s.split(' ')[-1] }} {{ s.rpartition(' ')[0] }} {{ s.removesuffix(' b') }}", "['é a', 'b'] ['é', 'a b'] b é a é a"),
        (r"{{ ''|default('d', boolean=true) }}{{ ''|d('e') }}{{ tools|d('f', true) }} {{ s|replace(' ', '', 1) }} {{ [{'k': 1}, {'k': n}]|join(', ', attribute='k') }}", "df éa b 1, 3"),
        (r"{{ s.split()|map('upper')|join('-') }} {{ '-'.join(s.split()) }} {{ s|replace(*['a', 'c']) }} {{ m.items()|map('first')|list }} {{ '{}!'.format(n) }}", "É-A-B é-a-b é c b ['b', 'a'] 3!"),
        (r"{% macro f(k, end='.') %}{% if k %}{{ k }}{{ f(k - 1) }}{% else %}{{ end }}{% endif %}{% endmacro %}{{ f(n) }}{% set t %}{{ n }}!{% endset %}{{ t }}{% filter upper %}a{% endfilter %}", "321.3!A"),
        (r"{% set ns = namespace(l=[]) %}{% for i in range(9) if i % 2 %}{% if i > 5 %}{% break %}{% endif %}{% set ns.l = ns.l + [i] %}{% endfor %}{{ ns.l }}{{ ns.l[-1] }}{{ ns.l == [1, 3, 5] }}{{ 3 in ns.l }}", "[1, 3, 5]5TrueTrue"),
        (r"é * {{ 2 * 'é*' }} {{ 7 // 2 * -2 }} {{ 7 % 4 * 2 ** 2 }} {{ s|length * 1.5 }} {{ range(*[2])|list*2 }} {{ s.replace('a', *['c']) }}{# * #}{% raw %} {{ 1 * 2 }}{% endraw %}", "é * é*é* -6 12 7.5 [0, 1, 0, 1] é c b {{ 1 * 2 }}"),
        (r"{% for i in [[n, [4]], 5] recursive %}{{ '(' + loop(i) + ')' if i is iterable else i }}{% endfor %}", "(3(4))5"),
    ];
    for (source, expected) in cases {
        assert_eq!(render(source).unwrap(), expected, "{source}");
    }
}

#[test]
fn no_value_can_grow_without_bound() {
    let repeated = |start: &str, step: &str| {
        format!("{{% set ns = namespace(v={start}) %}}{{% for i in range(99) %}}{step}{{% endfor %}}")
    };
    let of_text = [
        "ns.v + ns.v",
        "ns.v ~ ns.v",
        "ns.v * 2",
        "[ns.v, ns.v]|join",
        "ns.v.join('abc')",
        "ns.v|replace('a', 'aa')",
        "ns.v.replace('', ns.v)",
        "'%s%s' % (ns.v, ns.v)",
        "'%s%s'|format(ns.v, ns.v)",
        "'{0}{0}'.format(ns.v)",
        "ns.v|tojson",
        "[ns.v]|pprint",
    ];
    let of_lists =
        ["ns.v + ns.v", "ns.v * 2", "[ns.v, ns.v]", "{1: ns.v, 2: ns.v}", "dict(a=ns.v, b=ns.v)", "ns.v|chain(ns.v)"];
    let steps = of_text.map(|step| ("'a'", step)).into_iter().chain(of_lists.map(|step| ("[1]", step)));
    let loops = steps.map(|(start, step)| repeated(start, &format!("{{% set ns.v = {step} %}}")));
    let others = [
        &repeated("'a'", "{% set v %}{{ ns.v }}{{ ns.v }}{% endset %}{% set ns.v = v %}"),
        "{% macro f(v) %}{{ f(v + v) }}{% endmacro %}{{ f(s) }}",
        "{% set v %}{% for i in range(5000) %}A line of text that is long enough to fill the room for it.{% endfor %}{% endset %}",
        "{% set ns = namespace() %}{% set ns.v = ns %}{{ ns|upper }}{% set ns.v = 0 %}",
        "{{ ([0] * 1000000000000)|list }}",
        "{{ ([0] * 1000000000000) ~ '' }}",
        "{{ 'y' in 'x' * 99999999 }}",
        "{{ s|indent(width=1000000000000) }}",
        "{{ s|batch(1000000000000) }}",
        "{{ s|slice(1000000000000) }}",
        "{{ '%1000000000000s'|format(s) }}",
        "{{ m|tojson(indent=1000000000000) }}",
        "{{ range(5000)|map('indent', 60000, true)|list }}",
    ];
    for source in loops.chain(others.map(String::from)) {
        let error = render(&source).unwrap_err().to_string();
        assert!(error.contains("too large") || error.contains("too much"), "{source}: {error}");
    }
}
