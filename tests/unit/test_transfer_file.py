"""A file of transfers, as people save it."""

import io

import pytest

from tycoon_cli import transfer_file
from tycoon_core.errors import InvalidInput


def read(text):
    return transfer_file.read(io.BytesIO(text.encode()), "grant")


@pytest.mark.parametrize(
    "text",
    [
        'bob,2,"a, b"\ncyd,3.5\n',
        "\ufeffTo;Credits;Memo;\r\nbob;2;a, b;\r\n;;\r\ncyd;3.5;\r\n",
        "\nbob\t2\ta, b\n \ncyd \t 3.5",
    ],
)
def test_untidy_file_gives_the_same_transfers(text):
    assert read(text) == [("bob", 2, "a, b"), ("cyd", 3.5, "grant")]


@pytest.mark.parametrize("row", ["bob,1,000", "bob,2,5", 'bob,"1,000"', "bob,two", "Prizes for May"])
def test_row_that_could_move_the_wrong_amount_is_refused_with_its_line(row):
    with pytest.raises(InvalidInput, match=r"(?i)line 2"):
        read(f"cyd,1\n{row}\n")
