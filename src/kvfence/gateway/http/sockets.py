"""Socket options that both sides of the gateway use."""

import asyncio
import fcntl
import socket
import struct
import termios
from contextlib import suppress


def set_option(transport: asyncio.BaseTransport, level: int, option: int, value: bytes) -> None:
    if sock := transport.get_extra_info("socket"):
        with suppress(OSError, ValueError):  # already closed
            sock.setsockopt(level, option, value)


def reset(transport: asyncio.Transport) -> None:
    """Close with a TCP reset, which leaves no port in TIME_WAIT."""
    if not transport.is_closing():
        set_option(transport, socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    transport.abort()


def unacknowledged(transport: asyncio.BaseTransport) -> bool:
    """Whether the peer is known to lack some of what was written. Only Linux tells, without TLS."""
    sock = transport.get_extra_info("socket")
    if sock is None or transport.get_extra_info("sslcontext"):
        return False
    try:
        return any(fcntl.ioctl(sock.fileno(), termios.TIOCOUTQ, bytes(4)))
    except (OSError, ValueError):
        return False
