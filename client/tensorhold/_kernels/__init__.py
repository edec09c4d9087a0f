"""Users' own kernels: typed functors, and the events of their launches."""

from tensorhold._kernels.events import Event
from tensorhold._kernels.kernel import Kernel
from tensorhold._kernels.signature import In, InOut, Local, Out

__all__ = ["Event", "In", "InOut", "Kernel", "Local", "Out"]
