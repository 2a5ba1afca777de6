"""Fields of a row's objects, and blank columns, in `input.template`."""

import pytest

from draftline.errors import RowError
from draftline.prompts.template import Template

ORDER = {"order": {"items": ["cup", "pot"], "keys": 2}, "orders": [{"values": 1}, {"values": 3}], "name": "ann"}


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("{{ order.items }}", "['cup', 'pot']"),
        ("{{ order.items | join('+') }} {{ row.order.keys }}", "cup+pot 2"),
        ("{% for item in order.items %}{{ loop.index }}{{ item.upper() }}{% endfor %}", "1CUP2POT"),
        ("{% for key, _ in order.items() %}{{ key }} {% endfor %}", "items keys "),
        ("{{ orders | sum(attribute='values') }} {{ orders.1.values }}", "4 3"),
        ("{% if order.values or order['update'] %}some{% else %}none{% endif %}", "none"),
        ("{% set seen = namespace(n=1) %}{% set seen.n = seen.n + order.keys %}{{ seen.n }}", "3"),
    ],
)
def test_a_dot_gives_the_field_and_a_call_the_method(source, text):
    assert Template(source).render(ORDER) == text


@pytest.mark.parametrize(
    "source", ["{{ order.values }}", "{{ 'a' ~ name.title }}", "{{ orders.count }}", "{% if name.grade %}a{% endif %}"]
)
def test_a_method_is_never_printed_and_text_has_no_fields(source):
    with pytest.raises(RowError, match="invalid_row"):
        Template(source).render(ORDER)


@pytest.mark.parametrize("blank", ["", " \n"])
@pytest.mark.parametrize(
    "printed",
    [
        *("hint", "row['Hint']", "hint | trim | upper", "hint.strip()", "hint[:9]", "hint | title", "hint | indent"),
        *("'a' ~ hint", "'a' + hint", "[name, hint] | join", "'%s' % hint", "'{}'.format(hint)", "hint | truncate"),
    ],
)
def test_printing_a_blank_column_fails_its_row(printed, blank):
    with pytest.raises(RowError, match=r"invalid_row.*'Hint', which is blank"):
        Template(f"{{{{ name }}}}: {{{{ {printed} }}}}").render({"name": "ann", "Hint": blank})


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("{% if hint %}{{ hint }}{% else %}none{% endif %}", "none"),
        ("{% if hint != '' or hint | trim or hint | length or hint.strip() %}some{% endif %}.", "."),
        ("{{ hint | default('none') }} {{ hint or 'none' }} {{ hint if hint else 'none' }}", "none none none"),
        ("({{ hint | default('') }}{{ row.hint | d }})", "()"),
        ("{{ count | default(1) }} ({{ run.stderr }})", "0 ()"),
    ],
)
def test_a_template_may_test_for_a_blank_column(source, text):
    assert Template(source).render({"hint": "", "count": 0, "run": {"stderr": ""}}) == text
