import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from receiver.errors import SetupError
from receiver.settings import Settings, load_settings, source_tokens
from tests.support import ROOT


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(toml, **environ):
    Path("receiver.toml").write_bytes(toml if isinstance(toml, bytes) else toml.encode())
    return load_settings(environ=environ)


def test_nothing_set_gives_the_defaults():
    assert load_settings(environ={}) == Settings()
    assert Settings().push_url() == "http://127.0.0.1:8080/push"


def test_flags_win_over_variables_over_arguments_over_the_file():
    load('ledger = "file.db"')
    origins = {
        "flags": {"ledger": "flag.db"},
        "environ": {"RECEIVER_LEDGER": "variable.db"},
        "arguments": {"ledger": Path("argument.db")},
    }
    found = []
    for origin, values in origins.items():
        found.append(load_settings(**origins).ledger)
        origins[origin] = dict.fromkeys(values, "" if origin == "environ" else None)
    assert found == ["flag.db", "variable.db", "argument.db"]
    assert load_settings(**origins).ledger == "file.db"


def test_the_file_is_chosen_in_the_same_order_and_its_paths_start_at_it():
    for name in "abc":
        Path(name).mkdir()
        Path(name, "r.toml").write_text('ledger = "r.db"')
    environ = {"RECEIVER_CONFIG": "b/r.toml"}
    flags = {"config": "a/r.toml"}
    assert load_settings(flags=flags, environ=environ, config="c/r.toml").ledger == "a/r.db"
    assert load_settings(environ=environ, config="c/r.toml").ledger == "b/r.db"
    assert load_settings(environ={}, config="c/r.toml").ledger == "c/r.db"
    with pytest.raises(SetupError, match=r"missing\.toml: No such file"):
        load_settings(config="missing.toml")


def test_what_kubernetes_injects_is_ignored():
    injected = {"RECEIVER_PORT": "tcp://10.0.0.1:80", "RECEIVER_ADMIN_PORT": "tcp://10.0.0.1:81"}
    settings = load("port = 9000", RECEIVER_SERVICE_HOST="10.0.0.1", **injected)
    assert (settings.port, settings.admin_port) == (9000, 8081)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_the_file_is_read_as_people_save_it(encoding, mark, newline):
    text = mark + newline.join(["# é", 'ledger = "é.db"', "", "[sources.a]", 'tokens = "t"', ""])
    settings = load(text.encode(encoding))
    assert (settings.ledger, settings.sources["a"].tokens) == ("é.db", ("t",))


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("keep_payloads", '"7d"', 604800),
        ("keep_payloads", '"1.5h"', 5400),
        ("key_wait", '"250ms"', 0.25),
        ("key_wait", "3", 3),
        ("max_body_bytes", '"1 MiB"', 2**20),
        ("max_body_bytes", '"2MB"', 2_000_000),
        ("log_level", '"DEBUG"', "debug"),
    ],
)
def test_units_in_the_file_and_in_variables(key, written, value):
    assert getattr(load(f"{key} = {written}"), key) == value
    assert getattr(load("", **{f"RECEIVER_{key.upper()}": written.strip('"')}), key) == value


@pytest.mark.parametrize(
    ("toml", "said"),
    [
        ("prot = 1", "unknown key 'prot'. Did you mean 'port'?"),
        ('token = "hunter2"', "Set RECEIVER_TOKEN"),
        ('[sources.a]\ntoken = "hunter2"', "'sources.a.token'. Did you mean 'tokens'?"),
        ("[sources.a]\nport = 1", "Move it above the first [table]"),
        ("port = 70000", "port must be a whole number from 0 to 65535"),
        ("concurrency = true", "concurrency must be a whole number of at least 1"),
        ('keep_keys = "3 weeks"', "keep_keys must be a period such as"),
        ("body_timeout = nan", "body_timeout must be a period"),
        ("body_timeout = 0", "body_timeout must be longer than 0 s"),
        ("max_body_bytes = -1", "max_body_bytes must be a number of bytes"),
        ('ledger = "mysql://u:hunter2@db"', "ledger must be the path of a SQLite file"),
        ('ledger = "env:DATABASE_URL"', "needs the variable DATABASE_URL"),
        ('public_url = "hooks.example"', "public_url must be a URL"),
        ("no_auth = true", "--no-auth"),
        ('[sources."a/b"]', "the name 'a/b' in [sources]"),
        ("[[sources]]", "sources must be a table: write [sources.NAME]"),
        ('[forward]\nurl = "http://a"', "forward.url must be a table: write [forward.NAME]"),
        ('[sources.a]\njwt = "hunter2"', "write [sources.a.jwt]"),
        ('[forward.f]\nurl = "http://a"\nstates = []', "forward.f.states is empty"),
        ('[sources.a]\ntokens = [""]', "sources.a.tokens must be text"),
        ('[sources.a]\ntokens = ["hunter2\\nx"]', "sources.a.tokens must be printable ASCII"),
        ('[sources.a]\nsigning_secrets = ["hunter2!"]', "whsec_ followed by base64"),
        ('[sources.a]\njwt = { audience = "x" }', "sources.a.jwt needs the key jwks_url"),
        ('[sources.a]\nexpected_only = "no"', "true or false"),
        ('[sources.a]\nagent_headers = { "a b" = "hunter2" }', "not an HTTP header name"),
        ('[forward.f]\nurl = "http://a"\nstates = ["done"]', "forward.f.states must be one of"),
        ('[forward.f]\nurl = "http://a"\nsource = "b"', "forward.f.source must be one of default"),
        ('[sources.a]\nagent_headers = "hunter2"', "sources.a.agent_headers must be a table"),
        ("[sources.a.agent_oauth]\nscope = 1", "agent_oauth.scope'. Did you mean 'scopes'?"),
        ('[sources.a]\nagent_origins = "https://a/hunter2"', "must be an origin"),
        ('[sources.a]\nupdates = "sse"', 'sources.a.updates must be one of "auto"'),
        ('[forward.f]\nurl = "http://a"\nrate = "0/s"', "forward.f.rate must be a rate above"),
        ('[forward.f]\nurl = "http://a"\nrate = 5', 'such as "5/s"'),
        ("[sources.a]\nmax_tasks = 0", "sources.a.max_tasks must be a whole number of at least 1"),
        ("[sources.a]\nsend_rate = 5", "sources.a.send_rate must be a rate above zero, such as"),
        ('[sources.a]\nif_unsure = "retry"', 'if_unsure must be one of "hold", "resend"'),
        ("unset = {}", "unknown key 'unset'"),
        ("port = 1\nadmin_token = hunter2", "line 2"),
        (b"port = 1\n# caf\xe9", "line 2 is not UTF-8"),
    ],
)
def test_an_error_names_file_key_and_fix_but_no_value(toml, said):
    with pytest.raises(SetupError) as raised:
        load(toml)
    assert str(raised.value).startswith("receiver.toml")
    assert said in str(raised.value)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("environ", "said"),
    [
        ({"RECEIVER_PORT": "eighty"}, "RECEIVER_PORT: port must be"),
        ({"RECEIVER_TOKEN": "é"}, "RECEIVER_TOKEN: sources.default.tokens must be"),
        ({"RECEIVER_KEEP_KEYS": "1d"}, "keep_keys must be at least keep_payloads"),
        ({"RECEIVER_MAX_BODY_BYTES": "1GiB"}, "max_waiting_bytes must be at least"),
        ({"RECEIVER_TLS_KEY": "key.pem"}, "tls_key needs tls_cert"),
    ],
)
def test_wrong_variables_and_combinations(environ, said):
    with pytest.raises(SetupError, match=said):
        load_settings(environ=environ)


def test_an_unset_secret_fails_only_its_users():
    toml = '[sources.a]\ntokens = ["env:A"]\n[sources.ab]\ntokens = ["env:AB"]'
    settings = load(toml, A="hunter2")
    assert source_tokens(settings, "a") == ("hunter2",)
    assert "hunter2" not in repr([settings, settings.sources])
    settings.require_secrets("sources.a")
    for use in (settings.require_secrets, lambda: source_tokens(settings, "ab")):
        with pytest.raises(SetupError, match=r"sources\.ab\.tokens needs the variable AB"):
            use()


def test_receiver_token_replaces_the_default_sources_tokens():
    settings = load('[sources.default]\ntokens = ["env:UNSET"]', RECEIVER_TOKEN="t")
    assert source_tokens(settings, "default") == ("t",)


def test_racing_starts_agree_on_one_generated_token():
    with ThreadPoolExecutor(8) as pool:
        tokens = set(pool.map(lambda _: source_tokens(Settings(), "default"), range(8)))
    assert tokens == {(Path("receiver.db.token").read_text().strip(),)}
    assert [path.name for path in Path().iterdir()] == ["receiver.db.token"]


def test_an_emptied_token_file_is_no_token():
    Path("receiver.db.token").write_text("\n")
    with pytest.raises(SetupError, match="holds no token"):
        source_tokens(Settings(), "default")


def test_a_default_source_with_another_method_gets_no_token():
    assert source_tokens(load('[sources.default]\njwt.jwks_url = "http://a"'), "default") == ()


@pytest.mark.parametrize(
    ("toml", "seconds"),
    [("", 900), ("agent_timeout = 30", 900), ("agent_timeout = 5\nsend_timeout = 60", 60)],
)
def test_agent_timeout_does_not_limit_sends(toml, seconds):
    assert load(toml).send_timeout == seconds


def test_an_agents_credentials_survive_the_way_to_a_worker():
    settings = load(
        """[sources.a]
        agent_headers = { Authorization = "file:secrets/é", X-Key = "env:KEY" }
        agent_oauth = { token_url = "http://id", client_id = "shop", client_secret = "env:KEY" }
        agent_origins = ["https://Agent.example:8443/"]""",
        KEY="hunter2",
    )
    source = pickle.loads(pickle.dumps(settings)).sources["a"]
    path = Path.cwd() / "secrets/é"
    assert source.agent_headers == {"Authorization": f"file:{path}", "X-Key": "hunter2"}
    assert source.agent_oauth.client_secret == "hunter2"
    assert source.agent_origins == ("https://agent.example:8443",)


def test_the_spool_is_beside_a_sqlite_ledger():
    assert load('ledger = "data/a.db"').spool_path == Path("data/a.db.spool")
    assert load('ledger = "postgresql://db/a"').spool_path.match("receiver-a-*.spool")
    assert load('spool = "other"').spool_path == Path("other")


def test_push_urls():
    assert load('public_url = "https://a/b/"').push_url("c") == "https://a/b/push/c"
    assert load('host = "::"\ntls_cert = "c.pem"').push_url() == "https://[::1]:8080/push"


def test_the_examples_in_the_docs_load():
    pages = {name: (ROOT / "docs" / f"{name}.md").read_text() for name in ("settings", "security")}
    examples = re.findall(r"```toml\n(.*?)```", "".join(pages.values()), re.DOTALL)
    assert examples
    for example in examples:
        assert load(example) != Settings()


def test_a_secret_variable_may_name_another():
    names = ("RECEIVER_TOKEN", "RECEIVER_ADMIN_TOKEN", "RECEIVER_LEDGER")
    settings = load("", **dict.fromkeys(names, "env:FOO"), FOO="value")
    assert source_tokens(settings, "default") == ("value",)
    assert (settings.admin_token, settings.ledger) == ("value", "value")
    with pytest.raises(SetupError, match=r"RECEIVER_TOKEN.*needs the variable FOO"):
        source_tokens(load("", RECEIVER_TOKEN="env:FOO"), "default")


@pytest.mark.parametrize("path", ["/push", "/hooks/push/", "/push/billing"])
def test_a_public_url_with_the_webhooks_own_path_is_refused(path):
    with pytest.raises(SetupError, match="public_url must not end in /push"):
        load(f'public_url = "https://example.com{path}"\n[sources.billing]')
    assert load('public_url = "http://push"').push_url() == "http://push/push"
