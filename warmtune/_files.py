"""Writes a file so that no reader ever sees part of it."""

import secrets
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    """Replace the file whole, or leave it as it was."""
    draft = path.parent / f"{secrets.token_hex(8)}.part"
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
