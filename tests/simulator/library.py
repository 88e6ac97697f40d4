"""Putting the simulated driver where cuda-bindings looks for NVIDIA's: in a loaded library named libcuda.so.1."""

import ctypes
import inspect
import os
import subprocess
import sys
import tempfile
import threading
import traceback
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_uint64, c_void_p
from functools import partial
from pathlib import Path

from cuda.bindings.driver import CUresult

from tests.simulator import calls
from tests.simulator.errors import DriverError, require

SONAME = "libcuda.so.1"
_lock = threading.RLock()  # One call runs at a time. A finaliser may make another in the middle of it.
# NVIDIA's runtime, as in PyTorch, needs this private call. Without it, it finds no GPU.
_callbacks = {"cuGetExportTable": None}


def _callback(device, name, call):
    """`call` as a C function that returns a status, with the rules that hold for all calls."""

    def answer(*arguments):
        try:
            with _lock:
                require(device.initialised or name in calls.BEFORE_INIT, "NOT_INITIALIZED", "cuInit must come first.")
                has_context = device.thread.contexts or name.startswith(calls.WITHOUT_CONTEXT)
                require(has_context, "INVALID_CONTEXT", "The thread has no current context.")
                call(device, *arguments)
        except DriverError as error:
            status, message = error.status, str(error)
        except BaseException:  # ctypes would swallow it, and return any status.
            status, message = "UNKNOWN", traceback.format_exc()
        else:
            return 0
        device.faults.append(f"{name}: {message}")
        print(f"Simulated device: {device.faults[-1]}", file=sys.stderr)
        return int(getattr(CUresult, f"CUDA_ERROR_{status}"))

    _, *parameters = inspect.signature(call).parameters.values()
    kinds = [c_uint64 if each.annotation is each.empty else each.annotation for each in parameters]
    return CFUNCTYPE(c_int, *kinds)(answer)


def _not_simulated(device):
    raise DriverError("NOT_SUPPORTED", "The simulator does not have this call.")


def _get_proc_address(device, name, function, version, flags, found):
    """Every name has an address, as cuda-core starts only with a driver that has all of its version's calls."""
    name = name.decode()
    if name not in _callbacks:
        _callbacks[name] = _callback(device, name, getattr(calls, name, _not_simulated))
    function[0] = ctypes.cast(_callbacks[name], c_void_p)
    if found:
        found[0] = 0
    return 0


def load(device):
    """From now on, the process's driver is `device`. The dynamic loader reuses a loaded library of the same name."""
    try:
        ctypes.CDLL(SONAME, os.RTLD_NOLOAD)
    except OSError:
        pass
    else:
        raise RuntimeError("The simulated device must be installed before anything loads the CUDA driver.")
    signature = CFUNCTYPE(c_int, c_char_p, POINTER(c_void_p), c_int, c_uint64, POINTER(c_int))
    entry = _callbacks["cuGetProcAddress"] = signature(partial(_get_proc_address, device))
    with tempfile.TemporaryDirectory() as folder:
        path, source = Path(folder, SONAME), Path(__file__).with_name("libcuda.c")
        subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{SONAME}", "-o", path, source], check=True)
        library = ctypes.CDLL(str(path))
    c_void_p.in_dll(library, "get_proc_address").value = ctypes.cast(entry, c_void_p).value
