"""The optional part of the contract through which a backend reports changes to its NICs."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping

from netdev.model.events import Event, NicState, changes


class Monitor(ABC):
    """Follows all NICs of a backend, opened or not. The core lends it a thread, and one thread calls it at a time.

    A subclass starts listening, then passes what is there now to this constructor.
    """

    def __init__(self, nics: Mapping[str, NicState]) -> None:
        self.nics = dict(nics)  # by the name that an opened Device would have

    @abstractmethod
    def fileno(self) -> int:
        """Return a descriptor that is readable when it is time to call ``read``."""

    @abstractmethod
    def read(self) -> Iterable[Event]:
        """Take in what has happened, through ``saw`` or ``saw_all``, without waiting for more."""

    @abstractmethod
    def close(self) -> None:
        """Release everything."""

    def abandon(self) -> None:  # noqa: B027
        """In a forked child, drop this process's copies of descriptors. Take no lock, and disturb nothing shared."""

    def saw(self, name: str, state: NicState | None) -> list[Event]:
        """Note a NIC's state, or None if it is gone, and return the events that lead there."""
        events = list(changes(name, self.nics.get(name), state))
        if state is None:
            self.nics.pop(name, None)
        else:
            self.nics[name] = state
        return events

    def saw_all(self, nics: Mapping[str, NicState]) -> list[Event]:
        """The same for a whole list: a NIC that it lacks is gone."""
        return [event for name in {**self.nics, **nics} for event in self.saw(name, nics.get(name))]
