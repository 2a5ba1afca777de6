"""This process's DuckDB database, and how one query runs in it: within a time limit, and open to Ctrl-C."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache
from queue import Empty, SimpleQueue
from typing import Any

import duckdb
import pyarrow as pa

from draftline.console import first_line
from draftline.errors import DraftlineError, RowError

EXPRESSION_ERROR = "expression_error"

# The names that our own SQL uses. A user's expression may not mention them.
TABLE, ROW, GROUP, CALL, NOT_NAN = "_part", "_row", "_group", "_call", "_not_nan"
AGGREGATE = "_aggregate_"
RESERVED = (TABLE, ROW, GROUP, CALL, NOT_NAN)

_CONFIG: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,  # or a table's name could find a Python variable
    "threads": 1,  # the engine has the cores, and one thread reads the rows in order
    "memory_limit": "2GB",
    "temp_directory": "",
}
_SETUP = f"""
SET GLOBAL TimeZone = 'UTC';
SET GLOBAL Calendar = 'gregorian';
-- The optimizer may reorder rows and conditions. It also lets window frames share partial sums, whose bounds depend
-- on the other rows of the part, which changes the last bits of a float.
SET GLOBAL enable_optimizer = false;
-- Null for NaN, which DuckDB ranks above every number. The list keeps x's type, and evaluates x only once.
CREATE MACRO {NOT_NAN}(x) AS list_transform([x], lambda _value:
    CASE WHEN typeof(_value) IN ('DOUBLE', 'FLOAT') AND isnan(TRY_CAST(_value AS DOUBLE)) THEN NULL ELSE _value END)[1];
SET lock_configuration = true;
"""
_STOP_WAIT_S = 2

CallHandler = Callable[[list[str], list[str]], list[str | None]]
"""Takes the names of Python functions and their arguments as JSON, and gives each result as JSON."""


class ExpressionError(Exception):
    """An expression failed on the values of some row, as a cast may."""

    def __init__(self, message: str, code: str = EXPRESSION_ERROR) -> None:
        super().__init__(message)
        self.code = code

    def row_error(self) -> RowError:
        return RowError(self.code, str(self))


class BindingError(ExpressionError):
    """An expression names a column that is not there, or gives a function the wrong types."""


class UnknownName(ExpressionError):
    """An expression names a function or a type that DuckDB does not have."""


class ExpressionTimeout(DraftlineError):
    """The SQL itself passed its time limit. That depends on the machine and on the part, so no row gets the blame."""


@dataclass
class _CallRequest:
    names: list[str]
    arguments: list[str]
    results: Future[list[str | None]]


_lock = threading.RLock()
_running: dict[int, SimpleQueue[Any]] = {}
"""The mailbox of each running query that may call Python, by the number that the query passes to `_call`."""


def connect() -> duckdb.DuckDBPyConnection:
    """A connection for one thread, to be used in a `with` block."""
    with _lock:
        return _database().cursor()


def query(sql: str, table: pa.Table, limit_s: float, handle_calls: CallHandler | None = None) -> pa.Table:
    """Runs `sql` on `table`. Raises `ExpressionError`, or `TimeoutError` after `limit_s` outside Python functions.

    DuckDB runs on a thread of its own, so that this one can keep the time, answer calls and receive signals.
    """
    mailbox: SimpleQueue[Any] = SimpleQueue()
    with connect() as connection:
        if handle_calls:
            _running[id(mailbox)] = mailbox
            connection.execute(f"SET VARIABLE mailbox = {id(mailbox)}").fetchall()
        thread = threading.Thread(target=_execute, args=(connection, sql, table, mailbox), daemon=True)
        thread.start()
        try:
            outcome = _wait(mailbox, limit_s, handle_calls)
        except BaseException:
            _stop(connection, thread, mailbox)
            raise
        finally:
            _running.pop(id(mailbox), None)
    if isinstance(outcome, Exception):
        raise _expression_error(outcome) from None
    return outcome


def result_types(sql: str, table: pa.Table) -> list[Any]:
    """DuckDB's own types of a query's columns, without running it."""
    with connect() as connection:
        try:
            connection.register(TABLE, table)
            return list(connection.sql(sql).types)
        except duckdb.Error as error:
            raise _expression_error(error) from None


@cache
def register_calls() -> None:
    """Lets SQL call Python. It is done on first use because it takes a moment."""
    with _lock, connect() as connection:
        if not connection.execute("FROM duckdb_functions() WHERE function_name = ?", [CALL]).fetchall():
            types: Any = ["BIGINT", "VARCHAR", "VARCHAR"]
            options: Any = {"type": "arrow", "null_handling": "special", "side_effects": True}
            _database().create_function(CALL, _call, types, "VARCHAR", **options)


@cache
def _database() -> duckdb.DuckDBPyConnection:
    database = duckdb.connect(config=_CONFIG)
    database.execute(_SETUP).fetchall()
    return database


def _call(mailboxes: pa.Array, names: pa.Array, arguments: pa.Array) -> pa.Array:
    """Hands a vector of calls to the thread that waits for the query."""
    request = _CallRequest(names.to_pylist(), arguments.to_pylist(), Future())
    _running[mailboxes[0].as_py()].put(request)
    return pa.array(request.results.result(), pa.string())


def _execute(connection: duckdb.DuckDBPyConnection, sql: str, table: pa.Table, mailbox: SimpleQueue[Any]) -> None:
    try:
        connection.register(TABLE, table)
        mailbox.put(connection.sql(sql).to_arrow_table())
    except Exception as error:
        mailbox.put(error)


def _wait(mailbox: SimpleQueue[Any], limit_s: float, handle_calls: CallHandler | None) -> pa.Table | Exception:
    while True:
        start = time.monotonic()
        try:
            message = mailbox.get(timeout=max(limit_s, 0))
        except Empty:
            raise TimeoutError from None
        limit_s -= time.monotonic() - start
        if not (handle_calls and isinstance(message, _CallRequest)):
            return message
        try:
            message.results.set_result(handle_calls(message.names, message.arguments))
        finally:
            message.results.cancel()  # if the handler raised, this fails the query


def _stop(connection: duckdb.DuckDBPyConnection, thread: threading.Thread, mailbox: SimpleQueue[Any]) -> None:
    """Interrupts a query until its thread ends. Once is not enough, since the query may not have begun yet."""
    deadline = time.monotonic() + _STOP_WAIT_S
    while thread.is_alive() and time.monotonic() < deadline:
        connection.interrupt()
        if not mailbox.empty() and isinstance(message := mailbox.get(), _CallRequest):
            message.results.cancel()
        thread.join(0.01)


def _expression_error(error: Exception) -> ExpressionError:
    kinds: dict[type, type[ExpressionError]] = {
        duckdb.BinderException: BindingError,
        duckdb.CatalogException: UnknownName,
    }
    return kinds.get(type(error), ExpressionError)(first_line(error))
