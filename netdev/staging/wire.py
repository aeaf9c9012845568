"""How a peer reaches a staged region, with no I/O.

The region's descriptor names a listener of its device. The initiator connects *lanes* to that, and moves one piece at a
time over each. These are the messages of a piece:

    initiator   REQUEST and its spans; then the payload of a write
    target      STALE, which the initiator answers with a new ticket, any number of times
    target      DONE or a Refusal; then the payload of a read

The *ticket* is a secret that the initiator reads over the program's own connection, before each access. That orders the
access after the connection's earlier requests. The target changes the ticket whenever one of its connections ends, and
so shuts out that peer without knowing which lanes are its own.
"""

from dataclasses import dataclass
from struct import Struct

from typing_extensions import Self

from netdev.model.errors import InvalidArgument

PREFIX = b"ndstage2"
SECRET_BYTES = 16
_DESCRIPTOR = Struct(f"<8s{SECRET_BYTES}sHH")  # the prefix, the key, and the lengths of the two fields that follow
REQUEST = Struct(f"<?7x{SECRET_BYTES}s{SECRET_BYTES}sQ")  # whether it writes, key, ticket, the end of the whole access
SPAN_BYTES = 16  # an offset and a size, little-endian
DONE, STALE = 0, 255


@dataclass(frozen=True)
class Descriptor:
    key: bytes  # the region's secret
    listener: bytes
    ticket: bytes  # the backend's descriptor of the ticket

    def pack(self) -> bytes:
        return _DESCRIPTOR.pack(PREFIX, self.key, len(self.listener), len(self.ticket)) + self.listener + self.ticket

    @classmethod
    def parse(cls, data: bytes) -> Self:
        if len(data) >= _DESCRIPTOR.size:
            _, key, listener, ticket = _DESCRIPTOR.unpack_from(data)
            if len(rest := data[_DESCRIPTOR.size :]) == listener + ticket:
                return cls(key, rest[:listener], rest[listener:])
        raise InvalidArgument("this is not a GPU region's descriptor; pass the peer's region.descriptor unchanged")
