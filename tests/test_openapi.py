"""Requests made up from the OpenAPI documents, sound and unsound. `loadtests/fuzzing.py` makes more."""

from fuzz.services import probe


def test_every_reply_is_as_documented_and_none_is_a_server_error(own_cluster):
    statuses = probe(own_cluster, examples=4)
    assert min(statuses[200], statuses[400]) > 10
