"""Who is to blame for a timeout. The rank that was waited for may itself be waiting, so follow the waits to the end."""

from time import monotonic

from netdev.cluster.mesh import Mesh
from netdev.model.errors import NetDevError
from netdev.planning.wording import ranks_text

_ANSWER_S = 2.0
_INQUIRY_S = 10.0


def trace_wait(mesh: Mesh, peer: int) -> tuple[list[int], str]:
    """Return the ranks that hold this one up, and a clause that says how."""
    chain, deadline = [mesh.rank], monotonic() + _INQUIRY_S
    while peer not in chain:
        if mesh.failure or monotonic() > deadline:
            return [peer], f"the waits were followed as far as rank {peer}, which may itself be waiting"
        who = f"rank {peer}" if len(chain) == 1 else f"the waits end at rank {peer}, which"
        try:
            following = mesh._ask(peer, _ANSWER_S)
        except NetDevError:
            return [peer], f"{who} does not answer"
        if following is None:
            return [peer], f"{who} is in no collective"
        chain.append(peer)
        peer = following
    circle = sorted(chain[chain.index(peer) :])
    return circle, f"{ranks_text(circle)} wait for each other, so their calls differ or a link between them is down"
