"""Users' own kernels: typed functors, and the events of their launches."""

from tensorhold._user_kernels.events import Event
from tensorhold._user_kernels.kernel import Kernel
from tensorhold._user_kernels.signature import In, InOut, Local, Out

__all__ = ["Event", "In", "InOut", "Kernel", "Local", "Out"]
