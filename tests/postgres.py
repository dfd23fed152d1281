"""A throwaway PostgreSQL cluster on loopback."""

import atexit
import itertools
import os
import pwd
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.ports import free_port


def find_programs():
    """The folder of PostgreSQL's server programs, or None. Debian keeps it off the PATH."""
    if initdb := shutil.which("initdb"):
        return Path(initdb).resolve().parent
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    return found[-1].parent if found else None


def _place(fsync):
    """Memory, where there is plenty and the disk does not matter. Each database takes 8 MB."""
    has_room = os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 8 * 2**30
    return "/dev/shm" if has_room and not fsync else None


class Cluster:
    """Without `fsync`, it still survives a crash of its processes, and recovers much sooner."""

    _template = None  # a cluster that is never started. Copying it is quicker than initdb

    def __init__(self, programs, *, fsync=True):
        self._fsync = "on" if fsync else "off"
        self._programs = programs
        self.folder = Path(tempfile.mkdtemp(prefix="receiver-postgres-", dir=_place(fsync)))
        self._data = self.folder / "data"
        self._numbers = itertools.count(1)
        self._as_user = {}
        self.port = free_port()
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            nobody = pwd.getpwnam("nobody")
            self._as_user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)

    def __enter__(self):
        try:
            self._run(shutil.which("cp"), "-Rp", self._initial_data(), self._data)
            with (self._data / "postgresql.conf").open("a") as conf:
                conf.write(f"port = {self.port}\nlisten_addresses = '127.0.0.1'\n")
                conf.write("unix_socket_directories = ''\n")
                conf.write(f"fsync = {self._fsync}\n")
                if self._fsync == "off":  # or it would visit each earlier test's database
                    conf.write("autovacuum = off\n")
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if self.running:
            self.stop("immediate")
        shutil.rmtree(self.folder)

    @property
    def running(self):
        return (self._data / "postmaster.pid").exists()

    def start(self):
        self._run("pg_ctl", "start", "-w", "-D", self._data, "-l", self.folder / "log")

    def stop(self, mode="fast"):
        """The mode "immediate" is a crash."""
        self._run("pg_ctl", "stop", "-w", "-D", self._data, "-m", mode)

    def restart(self, mode="fast"):
        self.stop(mode)
        self.start()

    def create_database(self):
        """The URL of a new, empty database."""
        name = f"test_{next(self._numbers)}"
        self.sql(self._url("postgres"), f"CREATE DATABASE {name}")
        return self._url(name)

    def sql(self, url, statement):
        """The rows of a statement, as lines with | between the columns."""
        return self._run("psql", "-XAtq", "-c", statement, url).splitlines()

    def write(self, name, content):
        """Put a private file into the server's folder of data."""
        path = self._data / name
        path.write_bytes(content)
        path.chmod(0o600)
        shutil.chown(path, self._data.stat().st_uid)

    def dump(self, url):
        """A file with the ledger's schema, made as the docs say."""
        file = self.folder / f"{next(self._numbers)}.dump"
        self._run("pg_dump", "--schema=a2a_receiver", "--format=custom", f"--file={file}", url)
        return file

    def restore(self, dump, url):
        self._run("pg_restore", f"--dbname={url}", dump)

    def upgrade_from(self, old):
        """Take over another cluster's databases with pg_upgrade."""
        old.stop()
        self.stop()
        ports = ["-p", str(old.port), "-P", str(self.port)]
        folders = ["-b", self._programs, "-d", old._data, "-D", self._data]
        self._run("pg_upgrade", "--no-sync", "--link", "-U", "receiver", *ports, *folders)
        self.start()

    def _initial_data(self):
        if Cluster._template is None:
            template = Cluster(self._programs, fsync=False)
            atexit.register(template.__exit__)
            template._run("initdb", "-D", template._data, "-U", "receiver", "-A", "trust",
                          "-E", "UTF8", "--no-locale", "--no-sync")  # fmt: skip
            Cluster._template = template
        return Cluster._template._data

    def _url(self, database):
        return f"postgresql://receiver@127.0.0.1:{self.port}/{database}"

    def _run(self, program, *args):
        done = subprocess.run(
            [self._programs / program, *args],
            cwd=self.folder,
            env={"PATH": os.environ["PATH"], "LC_ALL": "C"},
            capture_output=True,
            text=True,
            timeout=120,
            **self._as_user,
        )
        assert done.returncode == 0, f"{program} failed: {done.stdout}{done.stderr}"
        return done.stdout
