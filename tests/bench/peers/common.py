"""What the peers share: checking the token, finding an update's key, and the handler."""

import hmac

import msgspec
from litestar import Response
from litestar.exceptions import NotAuthorizedException

from tests.bench.client import TOKEN
from tests.bench.tally import count


async def read(request):
    """The update's key and body."""
    if not hmac.compare_digest(request.headers.get("x-a2a-notification-token", ""), TOKEN):
        raise NotAuthorizedException
    body = await request.body()
    event = msgspec.json.decode(body)["statusUpdate"]
    return f"{event['taskId']}/{event['status']['state']}/{event['status']['timestamp']}", body


def handle(body):
    count(msgspec.json.decode(body)["statusUpdate"]["status"]["message"]["parts"][0]["text"])


def answer(*, new):
    return Response({"result": "accepted" if new else "duplicate"}, status_code=202 if new else 200)
