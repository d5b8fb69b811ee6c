"""Decode text files."""

from pathlib import Path

from bs4.dammit import UnicodeDammit


def decode_file(path: Path) -> UnicodeDammit:
    """Decode the file by its byte-order mark, or as UTF-8, or as Windows-1252."""
    return UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "cp1252"])
