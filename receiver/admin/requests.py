"""What the routes share: reading a request, and answering with a page or a redirect.

Every link is relative, so the pages work under any path prefix without being told of it.

A form names its row, and the version of it that the page showed. If the row has changed since,
nothing is done. Either way the form leads back to its page with `did=ACTION.COUNT` and `row=ID`.
That row is read again at each refresh, so the message about it never goes out of date.
"""

import re
from typing import Any

from litestar import MediaType, Request, Response
from litestar.datastructures import State
from litestar.exceptions import NotFoundException, ServiceUnavailableException, ValidationException
from litestar.response import Redirect

from receiver.admin.context import AdminContext
from receiver.admin.rendering import link, render
from receiver.ledger.ledger import Ledger
from receiver.ledger.runs.model import RunId
from receiver.protocol.jsontext import dumps

PAGE_SIZE = 50
NUMBER = r"[0-9]{1,18}"
_OWN_PAGE = re.compile(r"/([a-z]+(/[0-9]+)?)?(\?[\w=&%.+~-]*)?(#[\w-]+)?", re.ASCII)


class Fields(dict[str, str]):
    """A request's query parameters or form fields. An empty one counts as missing."""

    def text(self, name: str, pattern: str = "(?s).*") -> str | None:
        """A value that does not match the pattern gives a 400."""
        value = self.get(name, "").strip()
        if value and not re.fullmatch(pattern, value):
            raise ValidationException(f"The parameter {name} cannot be {value!r}.")
        return value or None

    def number(self, name: str) -> int | None:
        return int(text) if (text := self.text(name, NUMBER)) else None

    def time(self, name: str) -> float | None:
        return float(text) if (text := self.text(name, rf"{NUMBER}(\.[0-9]+)?")) else None

    def back(self, default: str) -> str:
        """The page that a form came from. Anything but a page of the dashboard gives `default`."""
        back = self.text("back") or ""
        return back if _OWN_PAGE.fullmatch(back) else default


class AdminRequest(Request[Any, Any, State]):
    @property
    def context(self) -> AdminContext:
        context: AdminContext | None = self.state.context
        if context is None:
            raise ServiceUnavailableException(
                "The receiver is not running. Hold app.running() in the host's lifespan."
            )
        return context

    @property
    def ledger(self) -> Ledger:
        return self.context.ledger

    @property
    def query(self) -> Fields:
        return Fields({name: self.query_params[name] for name in self.query_params})

    async def fields(self) -> Fields:
        return Fields({name: str(value) for name, value in (await self.form()).items()})

    def path_number(self, name: str = "number") -> int:
        if not re.fullmatch(NUMBER, number := self.path_params[name]):
            raise NotFoundException()
        return int(number)

    def redirect(self, page: str, **query: object) -> Redirect:
        """Go to `page`, a path within the dashboard that may have a query and a fragment."""
        return Redirect(
            self._link(page, **query), status_code=303 if self.method == "POST" else 302
        )

    async def page(self, template: str, **values: Any) -> Response[str]:
        text = self.render(template, feedback=await self._feedback(), **values)
        return Response(text, media_type=MediaType.HTML)

    def render(self, template: str, **values: Any) -> str:
        path = self.scope["path"]
        view: dict[str, Any] = self.query_params.dict() | {"did": [], "row": []}
        return render(
            template,
            url=self._link,
            now=self.ledger.clock.now() if self.state.context else None,
            here=link(path, **view),
            here_with=lambda **changes: link(path, **view | changes),
            # The cursor of this page of a list, then those of the newer pages that led to it.
            cursors=view.get("before", []),
            size=PAGE_SIZE,
            **values,
        )

    def _link(self, page: str, /, **query: object) -> str:
        return f"{self.state.root}{link(page, **query)}"

    async def _feedback(self) -> dict[str, Any] | None:
        if not (did := self.query.text("did", rf"[a-z]+\.{NUMBER}")):
            return None
        action, changed = did.split(".")
        row: object = None
        if name := self.query.text("row"):
            if action in ("pause", "resume"):
                row = (await self.context.handler_statuses()).get(name)
            elif action in ("retry", "discard"):
                row = await self.ledger.reports.run(RunId.parse(name))
            else:
                row = await self.ledger.reports.sends.get(name)
        return {"action": action, "changed": int(changed), "row": row}


class JsonResponse(Response[Any]):
    def render(self, content: Any, *_: Any, **__: Any) -> bytes:
        """An agent's text may hold lone surrogates, which Litestar's encoder refuses."""
        return b"" if content is None else dumps(content).encode()
