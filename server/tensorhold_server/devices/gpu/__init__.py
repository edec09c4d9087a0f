"""What `cuda:N` and `opencl:N` share: one kernel text, the planners of its launches, and the device."""
