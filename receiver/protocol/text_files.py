"""Turning the bytes of a payload file or a settings file into text."""

import io
import json


def open_text(file: io.BufferedReader, errors: str = "strict") -> io.TextIOWrapper:
    """Read UTF-8 or UTF-16, with or without a byte-order mark. Every line ends in a line feed."""
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), errors)
