"""Access control for the page: loopback clients or holders of the token, and never another web site."""

import secrets
from http import HTTPStatus

from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from flawline.station.settings import PageSettings

_COOKIE_MAX_AGE_SECONDS = 400 * 86400  # the maximum that browsers accept
_MAX_BODY_BYTES = 4096
_SECURITY_HEADERS = [
    (b"content-security-policy", b"default-src 'self'; img-src 'self' blob:; frame-ancestors 'none'"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]


class SecurityMiddleware:
    """Wraps `app`, which listens on `port`, with the token or host check of `settings` and with CSRF protection."""

    def __init__(self, app: ASGIApp, settings: PageSettings, port: int) -> None:
        self._app = app
        self._cookie_name = f"flawline{port}"  # cookies do not tell ports apart
        self._token = settings.token.get_secret_value().encode() if settings.token else None
        self._allowed_hosts = {"localhost", str(settings.address)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Handle the ASGI request `scope`, and add the security headers to its response."""

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_SECURITY_HEADERS]
            await send(message)

        handler = self._intercept_request(Request(scope)) or self._app
        await handler(scope, receive, send_with_headers)

    def _intercept_request(self, request: Request) -> Response | None:
        """Return the refusal or the login redirect for `request`, or None if the application should handle it."""
        if not self._token:
            # DNS rebinding: a web site can resolve its name to loopback, but its requests still carry that name.
            if request.url.hostname not in self._allowed_hosts:
                return PlainTextResponse("Open this page as localhost.", HTTPStatus.FORBIDDEN)
        elif secrets.compare_digest(request.query_params.get("token", "").encode(), self._token):
            response = RedirectResponse("/", HTTPStatus.SEE_OTHER)  # takes the token out of the address bar
            response.set_cookie(
                self._cookie_name, self._token.hex(), _COOKIE_MAX_AGE_SECONDS, httponly=True, samesite="lax"
            )
            return response
        elif not secrets.compare_digest(
            request.cookies.get(self._cookie_name, "").encode(), self._token.hex().encode()
        ):
            return PlainTextResponse("Add ?token=… to the address, from the station file.", HTTPStatus.UNAUTHORIZED)
        if request.method in ("GET", "HEAD"):
            return None
        # CSRF: a form cannot send JSON, and a cross-origin script needs a CORS preflight, which is never granted.
        origin = request.headers.get("origin", f"//{request.url.netloc}").partition("//")[2]
        if origin != request.url.netloc or request.headers.get("content-type") != "application/json":
            return PlainTextResponse("Only the page itself may post.", HTTPStatus.FORBIDDEN)
        content_length = request.headers.get("content-length", "")
        if not content_length.isdecimal() or int(content_length) > _MAX_BODY_BYTES:
            return PlainTextResponse(f"Content-Length must be at most {_MAX_BODY_BYTES}.", 413)
        return None
