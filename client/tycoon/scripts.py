"""Reads a job's script at submit."""

import codecs
import os

from tycoon_core.errors import InvalidInput
from tycoon_core.messages.specs import MAX_SCRIPT_BYTES
from tycoon_core.text import pack_text, printable


def read_script(path: str | bytes | os.PathLike[str]) -> bytes:
    """The script as it is now, without what editors add and interpreters choke on."""
    shown = printable(pack_text(os.fsencode(path)))
    try:
        with open(path, "rb") as file:
            script = file.read(MAX_SCRIPT_BYTES + 1)
    except OSError as error:
        raise InvalidInput(f"Cannot read the script {shown}: {error.strerror}.") from None
    if len(script) > MAX_SCRIPT_BYTES:
        raise InvalidInput(
            f"The script {shown} is over {MAX_SCRIPT_BYTES >> 20} MiB.", "Run it as a command."
        )
    script = script.removeprefix(codecs.BOM_UTF8)
    if script.lstrip().startswith(b"#!"):
        script = script.lstrip()
    if b"\0" in script:
        if script.startswith(b"#!"):
            return script  # It carries a binary payload, which must keep every byte.
        raise InvalidInput(
            f"{shown} is not UTF-8 text.", "Save a script as UTF-8; put `--` before a program to run it."
        )
    if not script.strip():
        raise InvalidInput(f"The script {shown} is empty.")
    script = script.replace(b"\r\n", b"\n")
    if b"\n" not in script:
        script = script.replace(b"\r", b"\n")
    if not script.startswith(b"#!") and shown.lower().endswith((".py", ".r", ".pl", ".rb", ".jl", ".js")):
        raise InvalidInput(
            f"{shown} has no #! line to say what runs it.",
            f"Add one, or name the program: `-- PROGRAM {shown}`.",
        )
    return script
