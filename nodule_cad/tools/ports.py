"""The servers that nodule-cad starts are for this machine only."""

import socket

from data_prep.errors import InputError

HOST = "127.0.0.1"


def refuse_taken(port: int) -> None:
    try:
        socket.create_server((HOST, port)).close()
    except (OSError, OverflowError) as error:
        raise InputError(f"The port {port} is taken, or is none. Choose another with --port.") from error


def is_from_this_machine(host: str | None, origin: str | None, port: object) -> bool:
    """By a request's Host and Origin. A web page from elsewhere can reach 127.0.0.1 too, through the user's browser."""
    return host in (f"{HOST}:{port}", f"localhost:{port}") and origin in (None, f"http://{host}")
