"""Small stored documents: private, replaced atomically, and stamped with their format."""

import os
from pathlib import Path
from typing import ClassVar, TypeVar

import msgspec

from tycoon_core.errors import InvalidInput


class Document(msgspec.Struct, tag_field="format"):
    """Subclasses set a tag such as `tycoon.identity.v1`; a document with another tag is refused.

    One that has gained fields keeps its tag while an older Tycoon can safely ignore them, and is stamped
    with `later_format` when it cannot.
    """

    later_format: ClassVar[str | None] = None

    def needs_later_format(self) -> bool:
        return False


class _Stamped(msgspec.Struct):
    format: str


D = TypeVar("D", bound=Document)


def dump_document(document: Document) -> bytes:
    fields = msgspec.to_builtins(document)
    if document.needs_later_format():
        fields["format"] = document.later_format
    return msgspec.json.format(msgspec.json.encode(fields)) + b"\n"


def parse_document(data: bytes, kind: type[D], source: object) -> D:
    try:
        text = data.decode().removeprefix("\ufeff")
        if msgspec.json.decode(text, type=_Stamped).format == kind.later_format:
            return msgspec.convert(msgspec.json.decode(text) | {"format": kind.__struct_config__.tag}, kind)
        return msgspec.json.decode(text, type=kind)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(
            f"{source} is not in the format {kind.__struct_config__.tag}: {error}.",
            "It is damaged, or was written by a newer Tycoon.",
            code="bad_format",
        ) from None


def read_document(path: Path, kind: type[D]) -> D:
    return parse_document(path.read_bytes(), kind, path)


def write_document(path: Path, document: Document) -> None:
    write_private(path, dump_document(document))


def write_private(path: Path, data: bytes) -> None:
    """Return once the file would survive a power cut."""
    make_private_folder(path.parent)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.unlink(missing_ok=True)
    try:
        # Exclusively, since a backup may go to a folder where others can put a link.
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def make_private_folder(path: Path) -> Path:
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path
