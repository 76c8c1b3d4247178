"""Settings that an older Tycoon would ignore at a cost are stamped so that it refuses them."""

import json

import pytest

from tycoon_cli.cluster.settings import Settings
from tycoon_core.files import dump_document, parse_document


@pytest.mark.parametrize(
    ("choice", "version"),
    [({}, 1), ({"gpus": "all"}, 1), ({"gpus": "1"}, 2), ({"gpus": ""}, 2), ({"mem_bytes": 1 << 30}, 2)],
)
def test_keeping_memory_or_cards_back_takes_the_later_format(choice, version):
    local = Settings("cluster", "host", "ada", b"", {}, **choice)
    assert json.loads(stored := dump_document(local))["format"] == f"tycoon.local.v{version}"
    assert parse_document(stored, Settings, "local.json") == local
