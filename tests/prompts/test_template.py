"""Fields of a row's objects in `input.template`."""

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
