import httpx
import pytest
from starlette.responses import PlainTextResponse
from starlette.routing import Route
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from otel_loopguard._journal.journal import Journal
from otel_loopguard._server.app import create_app
from otel_loopguard._server.hosting import ServerError, bind, serving

TOKEN = "s3cret+/="
BEARER = {"Authorization": f"Bearer {TOKEN}"}


def _serve(token):
    added = Route("/added", lambda _: PlainTextResponse("done"), methods=["GET", "POST"])
    return serving(
        create_app(Journal.temporary(1), host="127.0.0.1", token=token, routes=[added]), bind("127.0.0.1", 0)
    )


@pytest.fixture(scope="module")
def plain():
    with _serve(None) as url, httpx.Client(base_url=url, trust_env=False) as client:
        yield client


@pytest.fixture(scope="module")
def _with_token():
    with _serve(TOKEN) as url, httpx.Client(base_url=url, trust_env=False) as client:
        yield client


@pytest.fixture
def guarded(_with_token):
    _with_token.cookies.clear()
    return _with_token


def opens_socket(client, **headers):
    try:
        with connect(f"ws://127.0.0.1:{client.base_url.port}/ws", additional_headers=headers, proxy=None) as socket:
            return "totals" in socket.recv(60)
    except InvalidStatus:
        return False


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:1234", "127.0.0.1:8765", "[::1]:8765"])
def test_loopback_names_are_answered(plain, host):
    assert plain.get("/", headers={"Host": host}).status_code == 200


@pytest.mark.parametrize("host", ["other.example", "localhost.other.example", "other.example@localhost", "[", ""])
@pytest.mark.parametrize("path", ["/", "/added", "/healthz"])
def test_other_names_are_refused(plain, host, path):
    assert plain.get(path, headers={"Host": host}).status_code in (400, 403)


@pytest.mark.parametrize("origin", ["http://other.example", "http://127.0.0.1:1", "null"])
def test_other_origins_are_refused_even_with_the_token(plain, guarded, origin):
    for client in (plain, guarded):
        assert client.post("/added", headers={"Origin": origin, **BEARER}).status_code == 403
        assert not opens_socket(client, Origin=origin, **BEARER)


def test_its_own_page_and_programs_may_connect(plain):
    assert opens_socket(plain, Origin=str(plain.base_url).rstrip("/"))
    assert opens_socket(plain)


def test_a_token_guards_all_but_the_health_route(guarded):
    for path in ("/", "/added", "/page/main.js"):
        assert guarded.get(path).status_code == 401
        assert guarded.get(path, headers={"Authorization": b"Bearer wr\xf6ng"}).status_code == 401
        assert guarded.get(path, headers={"Host": "loops.example", **BEARER}).status_code == 200
    assert not opens_socket(guarded)
    assert opens_socket(guarded, **BEARER)
    assert guarded.get("/healthz").json() == {"status": "ok"}


def test_a_browser_trades_the_token_for_a_cookie_that_only_reads(guarded):
    assert guarded.get("/?token=wrong").status_code == 401
    assert not guarded.cookies
    response = guarded.get(f"/?token={TOKEN}", follow_redirects=True)
    assert (response.status_code, response.url.query) == (200, b"")
    cookie = response.history[0].headers["set-cookie"]
    assert "HttpOnly" in cookie
    assert "s3cret" not in cookie
    assert opens_socket(guarded, Cookie=cookie.partition(";")[0])
    assert guarded.post("/added").status_code == 401


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "loops.example"])
@pytest.mark.parametrize("token", [None, ""])
def test_beyond_loopback_needs_a_token(host, token):
    with pytest.raises(ServerError, match="needs a token"):
        create_app(Journal.temporary(1), host=host, token=token)


def test_only_the_pages_own_files_are_served_or_loaded(plain):
    assert "default-src 'none'" in plain.get("/").headers["content-security-policy"]
    assert plain.get("/page/main.js").headers["content-type"].startswith("text/javascript")
    assert plain.get("/page/..%2Fapp.py").status_code == 404
