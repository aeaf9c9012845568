"""The frames of a connection's side socket, with no I/O.

Here a process only ever writes its own memory, so it can stop every write by itself. direct.py has the one exception.
The source of a chunk announces it, and the sink copies it and answers ACK:

    PULL    the sink reads the source's memory. The source shuts the socket down before it gives that memory back to its
            program, so the chunk counts only if the ACK can still be sent.
    MAPPED  the same for a whole payload between two GPUs, which a slot's note describes. If the sink cannot map
            it, it answers DECLINE to this and to every MAPPED behind it, and the source uses the ring from then on.
    RING    the source has put the chunk in a slot of a shared file. Such a payload has been sent once it is there.

Each end first sends a PROBE, and the other answers CAN_PULL if the kernel lets it read that process. FORGET says that a
region on a GPU has gone.
"""

from enum import IntEnum
from struct import Struct

FRAME = Struct("<BBHQQ")  # Step, queue, ranges, size, the address of the ranges or the number of the slot
WINDOW = 16  # unacknowledged chunks in one queue, which also keeps the side socket from filling up
SLOTS = 6 * WINDOW  # for messages, writes and reads, in each direction
SLOT_BYTES = 1 << 20
NOTE_BYTES = 16 << 20  # for each slot, and each end's grant. The description of the largest batch fits
GPU_PREFIX = b"ndg1"  # of a descriptor
ONE_END, BOTH_ENDS = 1, 2  # in place of a request's number of stripes: how many of its ends may be on a GPU


class Step(IntEnum):
    PROBE = 0
    CAN_PULL = 1
    PULL = 2
    RING = 3
    MAPPED = 4
    ACK = 5
    DECLINE = 6
    FORGET = 7
