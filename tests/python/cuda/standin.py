"""A stand-in for CUDA and NCCL, on which PyTorch's real CUDA build runs without a GPU.

There are two devices, whose memory the CPU faults on. A stream is a thread, so copies and kernels
run later than their calls. The operators in `KERNELS` run PyTorch's CPU code there, and the others
raise. NCCL's calls pass files between the ranks. Nothing has a GPU's timing, and there are no
graphs: a stream can only say that it captures.

This directory has no __init__.py, which would hide NVIDIA's package of the same name.
"""

import ctypes
import itertools
import os
import subprocess
import traceback
import warnings
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

KERNELS = "add add_ cat div div_ fill_ mul mul_ sum _foreach_copy_ _foreach_div_ _foreach_mul_"

# The C library, with calls that keep the GIL.
WITH_GIL = ctypes.PyDLL(None)

_process = ctypes.CDLL(None)
_operators, _semaphores = [], []
_tasks, _task_numbers = {}, itertools.count(1)


@cache
def build(directory):
    """Returns the library for LD_PRELOAD. Its name makes it the driver that PyTorch opens."""
    library = directory / "libcuda.so.1"
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", f"-Wl,-z,lazy,-soname,{library.name}"]
    subprocess.check_call(["c++", *flags, *Path(__file__).parent.glob("*.cc"), "-o", library])
    return library


def start():
    """Each rank calls this before it uses a device."""
    del os.environ["LD_PRELOAD"]
    for name in "libtorch_cpu.so", "libtorch_cuda.so":
        ctypes.CDLL(Path(torch.__file__).with_name("lib") / name, ctypes.RTLD_GLOBAL)
    _process.standin_bytes.restype = ctypes.c_void_p
    _process.standin_register_copy()
    _operators.append(library := torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings(action="ignore"):
        for packet in (getattr(torch.ops.aten, name) for name in KERNELS.split()):
            for operator in (getattr(packet, name) for name in packet.overloads()):
                name = operator.name()
                if torch._C._dispatch_has_kernel(name) and operator.has_kernel_for_dispatch_key(
                    torch.DispatchKey.CUDA
                ):
                    library.impl(operator, partial(_kernel, operator), "CUDA")


def peek(tensor):
    """The memory of a CUDA tensor as a host tensor, which waits for no stream."""
    if not tensor.is_cuda:
        return tensor.clone()
    storage = tensor.untyped_storage()
    address = _process.standin_bytes(ctypes.c_void_p(storage.data_ptr())) or 0
    host = torch._C._construct_storage_from_data_pointer(
        address, torch.device("cpu"), storage.nbytes()
    )
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return view.set_(host, tensor.storage_offset(), tensor.shape, tensor.stride())


def _kernel(operator, *args, **kwargs):
    def call(convert):
        converted, keywords = tree_map_only(torch.Tensor, convert, (args, kwargs))
        return partial(operator, *converted, **keywords)

    device = next(it.device for it in tree_leaves(args) if getattr(it, "is_cuda", False))
    on_host = call(peek)
    with torch.cuda.device(device):
        if operator._schema.is_mutable:
            launch(on_host)
            return kwargs.get("out", args[0]) if operator._schema.returns else None
        result = torch.empty_like(call(partial(torch.empty_like, device="meta"))(), device=device)
        target = peek(result)
        launch(lambda: target.copy_(on_host()))
        return result


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def _run_task(number):
    try:
        # The launch may have been in that mode, whose tensors cannot be written outside it.
        with torch.inference_mode():
            _tasks.pop(number)()
    except BaseException:
        traceback.print_exc()
        os.abort()


def _current_stream():
    return ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)


def launch(function):
    """Runs it as a kernel of the current stream."""
    _tasks[number := next(_task_numbers)] = function
    _process.cudaLaunchHostFunc(_current_stream(), _run_task, ctypes.c_void_p(number))


def gate():
    """Holds the current stream up, until the function that this returns is called.

    Neither the stream nor that function lets go of the GIL or asks for it.
    """
    _semaphores.append(semaphore := (ctypes.c_long * 4)())
    _process.sem_init(semaphore, 0, 0)
    _process.cudaLaunchHostFunc(_current_stream(), _process.sem_wait, semaphore)
    return partial(WITH_GIL.sem_post, semaphore)


def linger():
    """Keeps the current stream busy, so that what fails to wait for it has time to go wrong."""
    _process.cudaLaunchHostFunc(_current_stream(), _process.usleep, ctypes.c_void_p(300_000))


@contextmanager
def capturing():
    _process.standin_set_capturing(stream := _current_stream(), True)
    yield
    _process.standin_set_capturing(stream, False)


def journal(kind):
    """The fields of each record of one kind, since the process began.

    context    device
    allocate   "device" or "pinned", and bytes, which are negative when it is freed
    copy       device, stream, source, target, bytes: the memory may also be "pageable"
    nccl       call, bytes
    plugin     "on" or "off": whether NCCL has loaded what NCCL_ENV_PLUGIN names
    """
    text = ctypes.create_string_buffer(1 << 20)
    assert _process.standin_read_journal(text, ctypes.c_size_t(len(text))) < len(text)
    records = (line.split() for line in text.value.decode().splitlines())
    return [
        tuple(it if it[0].isalpha() else int(it) for it in fields)
        for first, *fields in records
        if first == kind
    ]
