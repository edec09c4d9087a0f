"""Users' own kernels, which run in worker processes so that a fault costs one launch.

The server's side is `staging` and `workers`; `job` is what passes between; the rest runs in a worker.
"""
