"""Makes the parameters of `write_on_success` fit to travel from a worker to the sidecar.

The sidecar runs the statements, but it has neither the user's classes nor their sqlite3 adapters.
So the worker turns each value into one of a standard type that the database stores the same way.
"""

import datetime
import ipaddress
import operator
import sqlite3
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, SupportsFloat, SupportsIndex
from uuid import UUID

from receiver.db.database import Parameters

_PLAIN = frozenset({type(None), bool, int, float, str, bytes})
_ADDRESSES = (
    ipaddress.IPv4Interface,  # before the addresses, which are their base classes
    ipaddress.IPv6Interface,
    ipaddress.IPv4Address,
    ipaddress.IPv6Address,
    ipaddress.IPv4Network,
    ipaddress.IPv6Network,
)


class Unsupported:
    """Stands for a value that no database takes. The statement fails only if it uses the value."""

    def __init__(self, value: object) -> None:
        self.type_name = type(value).__name__

    def __repr__(self) -> str:
        return f"<a {self.type_name}>"

    def __conform__(self, protocol: object) -> None:
        """sqlite3 calls this when it binds the value."""
        raise sqlite3.ProgrammingError(f"a parameter's type '{self.type_name}' is not supported")


def portable(parameters: Parameters, *, postgres: bool) -> Parameters:
    """The same parameters, of types that need none of the user's code."""
    convert = _for_postgres if postgres else _for_sqlite
    if isinstance(parameters, Mapping):
        names = (name for name in parameters if isinstance(name, str))
        return {str.__str__(name): convert(parameters[name]) for name in names}
    return tuple(map(convert, parameters))


def _for_sqlite(value: Any) -> Any:
    """What sqlite3 does when it binds a value: adapt it, then read it as a base type."""
    return as_base_type(sqlite3.adapt(value, sqlite3.PrepareProtocol, value))


def as_base_type(value: Any) -> Any:
    """An instance of a subclass of int, float or str as that type, and any buffer as bytes."""
    if type(value) in _PLAIN:
        return value
    # The base type's own method, since a subclass such as an enum may override the conversion.
    if isinstance(value, int):
        return int.__int__(value)
    if isinstance(value, float):
        return float.__float__(value)
    if isinstance(value, str):
        return str.__str__(value)
    try:
        return memoryview(value).tobytes()
    except TypeError:
        return Unsupported(value)


def _for_postgres(value: Any) -> Any:
    """The types that asyncpg encodes."""
    import asyncpg

    match value:
        case None | int() | float() | str() | bytes():
            return as_base_type(value)
        case Decimal():
            return Decimal(value)
        case UUID():
            return UUID(int=value.int)
        case datetime.datetime():
            return datetime.datetime.combine(_for_postgres(value.date()), _time(value))
        case datetime.date():
            return datetime.date(value.year, value.month, value.day)
        case datetime.time():
            return _time(value)
        case datetime.timedelta():
            return datetime.timedelta.__pos__(value)
        case asyncpg.Range():
            lower, upper = _for_postgres(value.lower), _for_postgres(value.upper)
            bounds = {"lower_inc": value.lower_inc, "upper_inc": value.upper_inc}
            return asyncpg.Range(lower, upper, empty=value.isempty, **bounds)
        case _ if type(value).__module__.startswith("asyncpg.pgproto"):  # bit strings and shapes
            return value
        case Mapping():
            return {_for_postgres(key): _for_postgres(each) for key, each in value.items()}
        case tuple():  # a row, where a list is an array
            return tuple(map(_for_postgres, value))
        case list() | set() | frozenset() | range():
            return list(map(_for_postgres, value))
        case _ if hasattr(value, "tolist") and not isinstance(value, memoryview):  # NumPy's values
            return _for_postgres(value.tolist())
        case SupportsIndex():
            return operator.index(value)
        case SupportsFloat():
            return float(value)
    for address_type in _ADDRESSES:
        if isinstance(value, address_type):
            return address_type(str(value))
    return as_base_type(value)


def _time(value: datetime.datetime | datetime.time) -> datetime.time:
    """With a fixed offset in place of the zone, which may be an object of the user's class."""
    offset = value.utcoffset()
    zone = None if offset is None else datetime.timezone(datetime.timedelta.__pos__(offset))
    return datetime.time(value.hour, value.minute, value.second, value.microsecond, zone)
