"""Each of libpq's connection parameters is honoured, or refused by name."""

import socket
import subprocess
from datetime import UTC, datetime, timedelta

import pytest
import trustme
import uvloop
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from receiver.db.opening import open_database
from receiver.db.postgres_url import PostgresUrl
from receiver.errors import LedgerUnavailable, SetupError
from tests.postgres import Cluster, find_programs

CA, OTHER_CA = trustme.CA(), trustme.CA()
SERVER = CA.issue_cert("db.test")
ENCRYPTED = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"


@pytest.fixture(autouse=True)
def empty_home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    CA.cert_pem.write_to_path("ca.pem")
    OTHER_CA.cert_pem.write_to_path("other.pem")


@pytest.fixture(scope="module")
def secure(postgres):
    """A server with TLS and a socket. One role needs a password, and one a certificate."""
    with Cluster(find_programs(), fsync=False) as cluster:
        url = cluster.create_database()
        cluster.sql(url, "CREATE USER plus SUPERUSER PASSWORD 'a+b'; CREATE USER holder SUPERUSER")
        files = {
            "both.pem": SERVER.private_key_and_cert_chain_pem.bytes(),
            "ca.pem": CA.cert_pem.bytes(),
            "pg_hba.conf": b"local all all trust\nhost all plus 127.0.0.1/32 scram-sha-256\n"
            b"hostssl all holder 127.0.0.1/32 cert\nhost all receiver 127.0.0.1/32 trust\n",
            "postgresql.auto.conf": b"ssl = on\nssl_cert_file = 'both.pem'\n"
            b"ssl_key_file = 'both.pem'\nssl_ca_file = 'ca.pem'\n"
            b"unix_socket_directories = '%b'\n" % bytes(cluster.folder),
        }
        for name, content in files.items():
            cluster.write(name, content)
        cluster.restart()
        yield cluster


@pytest.fixture
def ask(connect, secure):
    async def ask(query, sql=ENCRYPTED, host="127.0.0.1"):
        db = await connect(f"postgresql://receiver@{host}:{secure.port}/test_1?{query}")
        async with db.separate_connection() as connection:
            answer = await connection.fetchval(sql)
        await db.close()
        return answer

    return ask


@pytest.mark.parametrize(
    ("query", "sql", "answer"),
    [
        ("", ENCRYPTED, True),
        ("sslmode=disable", ENCRYPTED, False),
        ("sslmode=disable&ssl=true", ENCRYPTED, True),
        ("sslmode=require&sslsni=0&channel_binding=prefer&gssencmode=disable", ENCRYPTED, True),
        ("sslmode=verify-ca&sslrootcert=ca.pem", ENCRYPTED, True),
        ("sslmode=verify-full&sslrootcert=ca.pem&host=db.test&hostaddr=127.0.0.1", ENCRYPTED, True),
        (
            "sslmode=require&ssl_max_protocol_version=TLSv1.2",
            ENCRYPTED.replace("ssl ", "version ", 1),
            "TLSv1.2",
        ),
        ("user=plus&password=a+b", "SELECT current_user", "plus"),
        ("dbname=postgres", "SELECT current_database()", "postgres"),
        ("application_name=shop", "SHOW application_name", "shop"),
        ("fallback_application_name=shop", "SHOW application_name", "shop"),
        ("options=-c%20work_mem%3D7MB", "SHOW work_mem", "7MB"),
    ],
)
async def test_a_parameter_is_honoured(ask, query, sql, answer):
    assert await ask(query, sql) == answer


@pytest.mark.parametrize(
    ("variable", "value", "setting"),
    [
        ("PGAPPNAME", "shop", "application_name"),
        ("PGOPTIONS", "-c work_mem=7MB", "work_mem"),
        ("PGTZ", "Europe/Oslo", "timezone"),
        ("PGGEQO", "off", "geqo"),
    ],
)
async def test_a_variable_is_honoured(ask, monkeypatch, variable, value, setting):
    monkeypatch.setenv(variable, value)
    assert await ask("", f"SHOW {setting}") == value.rpartition("=")[2]


async def test_the_url_goes_before_the_service_and_that_before_variables(
    ask, monkeypatch, tmp_path
):
    (tmp_path / ".pg_service.conf").write_text(
        "# ours\n[shop]\napplication_name=100%\n  user=nobody\n[strict]\nchannel_binding=require"
    )
    monkeypatch.setenv("PGAPPNAME", "variable")
    monkeypatch.setenv("PGSERVICE", "shop")
    assert await ask("", "SHOW application_name") == "100%"
    with pytest.raises(SetupError, match="channel_binding"):
        await ask("service=strict")


async def test_a_socket_a_password_file_and_a_client_certificate(ask, secure, tmp_path):
    folder = str(secure.folder).replace("/", "%2F")
    assert await ask("sslmode=verify-full&keepalives_idle=9", host=folder) is False
    (tmp_path / ".pgpass").write_text("127.0.0.1:*:test_1:plus:a+b")
    (tmp_path / ".pgpass").chmod(0o600)
    assert await ask("user=plus")
    own = CA.issue_cert("holder.test", common_name="holder")
    own.private_key_and_cert_chain_pem.write_to_path("own.pem")
    for mode in ("prefer", "require"):
        assert await ask(f"user=holder&sslmode={mode}&sslcert=own.pem&sslkey=own.pem")


def test_hostaddr_works_on_the_sidecars_event_loop(secure):
    async def connect():
        query = f"port={secure.port}&hostaddr=127.0.0.1&sslmode=verify-full&sslrootcert=ca.pem"
        await (await open_database(f"postgresql://receiver@db.test/test_1?{query}")).close()

    uvloop.run(connect())


async def test_the_systems_certificates_are_checked_in_full(ask, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", "ca.pem")
    assert await ask("sslrootcert=system&host=db.test&hostaddr=127.0.0.1")
    with pytest.raises(SetupError, match="mismatch"):
        await ask("sslrootcert=system&host=other.test&hostaddr=127.0.0.1")


@pytest.mark.parametrize("parameter", ["sslcrl=lists/list.pem", "sslcrldir=lists"])
async def test_a_revoked_certificate_is_refused(ask, tmp_path, parameter):
    now, day = datetime.now(UTC), timedelta(days=1)
    issuer = x509.load_pem_x509_certificate(CA.cert_pem.bytes()).subject
    serial = x509.load_pem_x509_certificate(SERVER.cert_chain_pems[0].bytes()).serial_number
    revoked = [x509.RevokedCertificateBuilder(serial, now - day).build()]
    key = serialization.load_pem_private_key(CA.private_key_pem.bytes(), None)
    builder = x509.CertificateRevocationListBuilder(issuer, now - day, now + day, [], revoked)
    (tmp_path / "lists").mkdir()
    signed = builder.sign(key, hashes.SHA256())
    (tmp_path / "lists/list.pem").write_bytes(signed.public_bytes(serialization.Encoding.PEM))
    subprocess.run(["openssl", "rehash", "lists"], check=True)
    with pytest.raises(SetupError, match="certificate revoked"):
        await ask(f"sslmode=verify-ca&sslrootcert=ca.pem&{parameter}")


@pytest.mark.parametrize(
    ("query", "said"),
    [
        ("channel_binding=require&sslmode=require", "channel_binding.*verify-full"),
        ("gssencmode=require", "gssencmode"),
        ("require_auth=scram-sha-256", "require_auth"),
        ("requirepeer=postgres", "requirepeer"),
        ("sslcertmode=disable", "sslcertmode"),
        ("oauth_client_secret=hunter2", "oauth_client_secret"),
        ("client_encoding=LATIN1", "client_encoding"),
        ("sslmode=always", "sslmode"),
        ("sslsni=0", "sslsni"),
        ("sslmode=require&sslrootcert=system", "sslrootcert=system needs"),
        ("sslmode=require&sslrootcert=other.pem", "certificate verify failed"),
        ("sslmode=verify-ca", "sslrootcert"),
        ("sslmode=verify-ca&sslrootcert=missing.pem", "sslrootcert"),
        ("sslmode=verify-full&sslrootcert=ca.pem", "mismatch"),
        ("sslmode=require&sslcert=missing.pem", "sslcert"),
        ("sslcert=missing.pem", "sslcert"),
        ("connect_timeout=soon", "connect_timeout"),
        ("port=99999", "port"),
        ("port=1,2", "lists of one length"),
        ("service=missing", "service 'missing'"),
        # Without TLS, which asyncpg would still be shutting down when the test ends.
        ("sslmode=disable&no_such_parameter=1", "no_such_parameter"),
        ("sslmode=disable&dbname=missing", "does not exist"),
        ("sslmode=disable&user=plus&password=hunter2", "password authentication failed"),
        ("password=hunter2%", "malformed"),
        ("password=1&hunter2", "malformed"),
    ],
)
async def test_what_cannot_be_honoured_is_refused_by_name(ask, query, said):
    with pytest.raises(SetupError, match=said) as raised:
        await ask(query)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("password", ["hunter2/", "1/hunter2", "x@hunter2", "1?hunter2"])
def test_a_password_that_is_not_encoded_is_not_taken_for_a_host(password):
    with pytest.raises(SetupError, match="Percent-encode"):
        PostgresUrl(f"postgresql://receiver:{password}@127.0.0.1/shop", "test")


async def test_variables_that_demand_security_never_lead_to_a_plain_connection(
    connect, postgres_url, monkeypatch
):
    monkeypatch.setenv("PGREQUIRESSL", "1")
    with pytest.raises(LedgerUnavailable, match="rejected SSL"):
        await connect(postgres_url)
    monkeypatch.setenv("PGCHANNELBINDING", "require")
    with pytest.raises(SetupError, match="PGCHANNELBINDING"):
        await connect(postgres_url)


async def test_keepalives_reach_the_socket(connect, postgres_url):
    db = await connect(f"{postgres_url}?keepalives_count=7&tcp_user_timeout=9000")
    async with db.separate_connection() as connection:
        connected = connection._transport.get_extra_info("socket")
        assert connected.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert connected.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT) == 7
