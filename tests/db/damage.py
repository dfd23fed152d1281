import sqlite3
from contextlib import closing


def damage(path, name):
    """Overwrite the first page of a table or index, in a SQLite file that nobody has open."""
    with closing(sqlite3.connect(path)) as connection:
        ((page, size),) = connection.execute(
            "SELECT rootpage, page_size FROM sqlite_master, pragma_page_size WHERE name = ?", [name]
        )
    with open(path, "r+b") as file:
        file.seek((page - 1) * size)
        file.write(b"\xff" * size)
