"""Ports on loopback for servers that are yet to start."""

import socket


def free_port():
    """One that nobody else is given for a minute, since it is left in TIME_WAIT.

    A server can still bind it, as they all set SO_REUSEADDR.
    """
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(address := listener.getsockname()),
    ):
        listener.accept()[0].close()
    return address[1]
