"""Saving answers and artifacts under ./output, whatever names the sender chose."""

import hashlib
import json
import re
from pathlib import Path, PurePosixPath

from receiver import Artifact, Task

OUTPUT = Path("output")


def save_answer(task: Task, text: str) -> Path:
    """Write it beside the folder of the task's artifacts."""
    path = OUTPUT / safe_name(task.source) / f"{safe_name(task.id)}.txt"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(errors="replace"))
    return path


def save_artifact(task: Task, artifact: Artifact) -> list[Path]:
    """Write its text as one file, and each other part as a file of its own."""
    name = safe_name(artifact.id)
    files = {}
    if artifact.text:
        files[f"{name}.txt"] = artifact.text.encode(errors="replace")
    for number, part in enumerate(artifact.parts, 1):
        if part.raw is not None:
            suffix = PurePosixPath(part.filename or "").suffix
            plain = suffix if re.fullmatch(r"\.[A-Za-z0-9]{1,8}", suffix) else ".bin"
            files[f"{name}.{number}{plain}"] = part.raw
        elif part.url is not None:  # Noted, not fetched: a sender could name any address.
            files[f"{name}.{number}.json"] = json.dumps({"url": part.url}).encode()
        elif part.text is None:
            files[f"{name}.{number}.json"] = json.dumps(part.data, indent=2).encode()

    folder = OUTPUT / safe_name(task.source) / safe_name(task.id)
    folder.mkdir(parents=True, exist_ok=True)
    for filename, content in files.items():
        (folder / filename).write_bytes(content)
    return [folder / filename for filename in files]


def safe_name(text: str) -> str:
    """A file name without dots or slashes. Different texts give different names."""
    if re.fullmatch(r"[a-z0-9-]{1,64}", text):
        return text
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]
    return f"{re.sub(r'[^A-Za-z0-9]+', '-', text)[:40].strip('-')}_{digest}"
