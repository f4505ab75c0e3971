"""The suite's property of ClientIP, on many more headers."""

from tests.http import test_client_ip as suite

PROPERTY = suite.test_any_bytes_give_a_key_and_cannot_displace_a_proxys_entry
ROWS = {mark.args[0]: mark.args[1] for mark in PROPERTY.pytestmark if mark.name == "parametrize"}


def request(choose):
    pieces = choose.choices([*suite.PIECES, choose.randbytes(2).decode("latin-1")], k=choose.choice([1, 3, 6, 12, 60]))
    sent, trusted = choose.choice([suite.as_scope, suite.as_environ]), choose.choice(ROWS["trusted"])
    return sent, trusted, *choose.choice(ROWS["header", "entry"]), "".join(pieces) * choose.choice([1, 1, 1, 100])


def test_no_header_raises_or_displaces_a_proxys_entry(fuzz):
    fuzz(request, PROPERTY.hypothesis.inner_test)
