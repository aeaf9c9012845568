"""Registered memory: found by its descriptor, and withdrawn safely while peers may be using it."""

import secrets
from typing import Protocol

from netdev import Access
from netdev.backend import Registration
from netdev_socket import wire


class User(Protocol):
    def evict(self, region: "SocketRegistration") -> None: ...


class Regions(dict[bytes, "SocketRegistration"]):
    """A device's regions by descriptor. Bytes hash with a secret key, so a lookup's time tells a peer nothing."""

    def __init__(self) -> None:
        self.users: set[User] = set()  # those that hold views of some region just now


class SocketRegistration(Registration):
    def __init__(self, regions: Regions, view: memoryview, access: Access, token_id: int) -> None:
        self.token_id = token_id
        self.descriptor = wire.pack_descriptor(token_id, secrets.token_bytes(wire.SECRET_BYTES))
        self.readable = Access.REMOTE_READ in access
        self.writable = Access.REMOTE_WRITE in access
        self._view: memoryview | None = view
        self._regions = regions
        regions[self.descriptor] = self

    def borrow(self, user: User) -> memoryview | None:
        # The user is listed first and ``close`` withdraws the view first, so one of them always sees the other.
        self._regions.users.add(user)
        return self._view

    def close(self) -> None:
        self._view = None
        del self._regions[self.descriptor]
        for user in list(self._regions.users):
            user.evict(self)
