"""Users' own kernels: typed functors, and the events of their launches."""
