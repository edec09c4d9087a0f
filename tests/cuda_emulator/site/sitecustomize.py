"""Points the CUDA runtime, and NVRTC's cubins, at the emulator in every Python process that inherits its environment.

The driver needs no help, since it is found by its library's name. But cuda-bindings links the runtime statically, and
CuPy calls it through cuda-bindings' Cython tables, so those are rewritten just before their first user is imported.
"""

import ctypes
import importlib
import sys

_TABLE_USED_BY = {
    "cuda.bindings.runtime": "cuda.bindings.cyruntime",
    "cupy_backends.cuda.api.runtime": "cuda.bindings.cyruntime",
    "cuda.bindings.nvrtc": "cuda.bindings.cynvrtc",
    "cupy_backends.cuda.libs.nvrtc": "cuda.bindings.cynvrtc",
}


def _redirect(table):
    emulator, python = ctypes.CDLL("libcuda.so.1"), ctypes.PyDLL(None)
    python.PyCapsule_GetName.restype = python.PyCapsule_GetPointer.restype = ctypes.c_void_p
    for name, entry in importlib.import_module(table).__pyx_capi__.items():
        capsule = ctypes.py_object(entry)
        if hasattr(emulator, f"real_{name}"):
            real = python.PyCapsule_GetPointer(capsule, ctypes.c_void_p(python.PyCapsule_GetName(capsule)))
            ctypes.c_void_p.in_dll(emulator, f"real_{name}").value = real
        elif hasattr(emulator, name):
            python.PyCapsule_SetPointer(capsule, ctypes.cast(getattr(emulator, name), ctypes.c_void_p))


class _ImportWatcher:
    @staticmethod
    def find_spec(name, path, target=None):
        if name in _TABLE_USED_BY:
            _redirect(_TABLE_USED_BY[name])


sys.meta_path.insert(0, _ImportWatcher)
