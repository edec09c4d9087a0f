"""The blocking Kernel and Event."""

from tensorhold._drivers.methods import Blocking
from tensorhold._user_kernels.events import EventOperations
from tensorhold._user_kernels.kernel import KernelOperations


class Event(EventOperations, Blocking):
    """One launch, which may not have ended yet."""

    @property
    def elapsed(self) -> float:
        """The seconds that the kernel itself ran. It waits as `wait` does."""
        return self._run(self._seconds())


class Kernel(KernelOperations[Event], Blocking):
    """A user's kernel, from `Store.kernel`. Like its Store, it is thread-safe and survives fork and pickling."""

    _event_type = Event
