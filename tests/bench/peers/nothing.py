"""An endpoint that does nothing. It does not even read the body."""

from litestar import Litestar, post


@post("/push", status_code=202)
async def push() -> dict[str, str]:
    return {"result": "accepted"}


app = Litestar([push])
