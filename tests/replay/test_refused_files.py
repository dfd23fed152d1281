import asyncio
import json

from receiver import Receiver
from tests.cli.project import totals
from tests.opened import open_app
from tests.support import artifact, encode, status

LIMIT = 4000


def test_each_refused_file_can_be_replayed_once_it_is_mended(project):
    def lacking(payload):
        return encode(payload).replace(b'"taskId"', b'"MEND"')

    nearly_too_large = json.dumps(artifact("large", "é" * 1800), ensure_ascii=False).encode()
    bodies = [
        lacking(status("plain")),
        lacking(status("half a character", text="\ud83d", metadata={"\ud83d": "\0"})),
        lacking(status("with a body", body="of its own") | {"\ud83d": 1}),
        b"\xef\xbb\xbf" + lacking(status("with a mark")),
        lacking(status("cut short"))[:-1] + b"CUT",
        lacking(status("latin-1", text="ZXrich")).replace(b"X", b"\xfc"),
        nearly_too_large.replace(b'"taskId"', b'"MEND"'),
    ]

    async def push():
        async with open_app(Receiver(), str(project.folder / "receiver.db"), dispatch=False) as r:
            return [(await r.push(body)).result for body in bodies]

    assert asyncio.run(push()) == ["invalid"] * len(bodies)
    project.handlers("")
    project.write("receiver.toml", f"max_body_bytes = {LIMIT}")
    project.run("refused", "--out", "out")
    for path in (project.folder / "out").iterdir():
        mended = path.read_text().replace("MEND", "taskId").replace("CUT", "}")
        path.write_text(mended.replace("\\\\xfc", "ü"), "utf-8")
    assert project.json("replay", "out") == totals(accepted=len(bodies))
