"""CUDA's rules without a GPU.

Tensors stay on the processor and hold real values, but their storage is tagged when they are "moved" to CUDA. Each
call to torch is then checked as CUDA would: no mixed devices, no `.numpy()`, and only the dtypes that torch's own tests
list for that operator on CUDA, forward and backward. It cannot see a fault inside a kernel, or memory running out.
"""

import json
import subprocess
import sys
import threading
from contextlib import contextmanager
from functools import cache

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

GPU = torch.device("cuda", 0)

# Importing torch's table changes global state, so another process reads it, as for a GPU of compute capability 8.
_READ_TABLE = """
import json
from torch.testing._internal import common_cuda
for name in ("SM53OrLater", "SM60OrLater", "SM70OrLater", "SM75OrLater", "SM80OrLater"):
    setattr(common_cuda, name, True)
from torch.testing._internal.common_methods_invocations import op_db
table = {}
for op in op_db:
    for name in (op.name, *(alias.name for alias in op.aliases or ())):
        forward, backward = table.setdefault(name.split(".")[-1], ([], []))
        forward += map(str, op.supported_dtypes("cuda"))
        backward += map(str, op.supported_backward_dtypes("cuda"))
print(json.dumps(table))
"""

# What autocast does on CUDA, from torch.amp's reference.
_TO_LOW = {"addmm", "baddbmm", "bmm", "conv1d", "conv2d", "conv3d", "conv_transpose2d", "conv_transpose3d", "linear"}
_TO_LOW |= {"matmul", "mm", "mv", "prelu"}
_TO_FLOAT = {"binary_cross_entropy_with_logits", "cdist", "cross_entropy", "cumsum", "exp", "group_norm", "l1_loss"}
_TO_FLOAT |= {"layer_norm", "log", "log_softmax", "mse_loss", "norm", "pow", "prod", "softmax", "softplus", "sum"}
_MAY_MIX = {"copy_", "_has_compatible_shallow_copy_type", "view_as", "expand_as", "reshape_as", "__set__", "backward"}
_WAITING = {"item", "tolist", "__int__", "__float__", "__bool__", "__index__", "nonzero", "unique", "equal"}
_TO_NUMPY = {"numpy", "__array__"}


class CudaRuleError(AssertionError):
    pass


@cache
def cuda_dtypes():
    """For each operator's name, the dtypes that CUDA supports forward and backward."""
    done = subprocess.run([sys.executable, "-c", _READ_TABLE], capture_output=True, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def on_gpu(tensor):
    with torch._C.DisableTorchFunction():
        return not tensor.is_mkldnn and getattr(tensor.untyped_storage(), "on_gpu", False)


def _tagged(tensor, gpu=True):
    with torch._C.DisableTorchFunction():
        tensor.untyped_storage().on_gpu = gpu
    return tensor


def _tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _through_floats(func, args, kwargs):
    """Many processors take far longer in 16 bits. Mixed types stay mixed, so that torch refuses them."""
    dtype, *others = {tensor.dtype for tensor in _tensors(args, kwargs)}
    if others or dtype not in (torch.bfloat16, torch.float16):
        return func(*args, **kwargs)
    args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.float, (args, kwargs))
    return func(*args, **kwargs).to(dtype)


def _is_gpu(device):
    return torch.device(device).type == "cuda"


class Simulation(TorchFunctionMode):
    """`operators` collects what ran on the simulated GPU and was checked against torch's table.

    `transfers` lists the calls for which the host would wait on the GPU.
    """

    def __init__(self):
        super().__init__()
        self.table, self.operators, self.autocast = cuda_dtypes(), set(), threading.local()
        self.transfers = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            return self._attribute(func, args[0])
        if name in ("to", "cpu", "cuda") and isinstance(args[0], torch.Tensor):
            return self._move(name, *args, **kwargs)
        if name == "__deepcopy__":  # Its other argument holds all that was copied so far.
            return _tagged(func(*args), on_gpu(args[0]))
        inputs = _tensors(args, kwargs)
        gpu = any(map(on_gpu, inputs))
        if gpu:
            self._check_devices(name, args, inputs)
            is_masked = name == "__getitem__" and any(index.dtype == torch.bool for index in _tensors(args[1]))
            self.transfers += [name] * (name in _WAITING or is_masked)
            args, kwargs = self._autocast(name, args, kwargs)
        if kwargs.get("device") is not None:
            gpu, kwargs["device"] = _is_gpu(kwargs["device"]), "cpu"
            if name in ("as_tensor", "tensor") and isinstance(args[0], torch.Tensor):
                return self._move("to", args[0], GPU if gpu else "cpu", dtype=kwargs.get("dtype"))
        result = _through_floats(func, args, kwargs) if gpu and name in _TO_LOW else func(*args, **kwargs)
        if gpu:
            held = {tensor.untyped_storage().data_ptr() for tensor in inputs if tensor.numel() and not on_gpu(tensor)}
            outputs = [_tagged(t) for t in _tensors(result) if t.untyped_storage().data_ptr() not in held]
            self._check_dtypes(name, _tensors(args, kwargs), outputs)
        return result

    def _attribute(self, func, tensor):
        name = getattr(func.__self__, "__name__", "")
        if name in ("device", "is_cuda", "is_cpu") and on_gpu(tensor):
            return {"device": GPU, "is_cuda": True, "is_cpu": False}[name]
        value = func(tensor)
        return _tagged(value) if name == "grad" and value is not None and on_gpu(tensor) else value

    def _move(self, name, tensor, *args, **kwargs):
        gpu = on_gpu(tensor) if name == "to" else name == "cuda"
        dtype, layout = kwargs.get("dtype"), kwargs.get("memory_format", torch.preserve_format)
        for value in (*args, kwargs.get("device")):
            if isinstance(value, torch.Tensor):
                gpu, dtype = on_gpu(value), value.dtype
            elif isinstance(value, torch.dtype):
                dtype = value
            elif isinstance(value, torch.device | str):
                gpu = _is_gpu(value)
        self.transfers += [name] * (on_gpu(tensor) and not gpu)
        copy = gpu != on_gpu(tensor) or kwargs.get("copy", False)
        return _tagged(tensor.to(dtype=dtype or tensor.dtype, copy=copy, memory_format=layout), gpu)

    def _check_devices(self, name, args, inputs):
        if name in _TO_NUMPY:
            raise CudaRuleError("a CUDA tensor cannot become a NumPy array")
        if name in ("__getitem__", "__setitem__"):
            indices = _tensors(args[1])
            if not on_gpu(args[0]) and any(on_gpu(index) and index.ndim for index in indices):
                raise CudaRuleError("a tensor on the processor is indexed by one on CUDA")
            inputs = [args[0], *_tensors(args[2:])] if indices else []
        mixed = any(map(on_gpu, inputs)) and any(tensor.ndim and not on_gpu(tensor) for tensor in inputs)
        if mixed and name not in _MAY_MIX and not name.startswith("new_"):
            raise CudaRuleError(f"{name} is given tensors on both CUDA and the processor")

    def _autocast(self, name, args, kwargs):
        low = getattr(self.autocast, "dtype", None)
        if low is None or name.strip("_") not in _TO_LOW | _TO_FLOAT or (name.endswith("_") and name[0] != "_"):
            if low and name == "binary_cross_entropy":
                raise CudaRuleError("binary_cross_entropy is refused under autocast")
            return args, kwargs
        dtype = low if name.strip("_") in _TO_LOW else torch.float32

        def cast(tensor):
            return _tagged(tensor.to(dtype)) if tensor.is_floating_point() and on_gpu(tensor) else tensor

        return tree_map_only(torch.Tensor, cast, (args, kwargs))

    def _check_dtypes(self, name, inputs, outputs):
        name = name.strip("_")
        if not inputs or not outputs or name not in self.table:
            return
        self.operators.add(name)
        dtype = str(next((tensor for tensor in inputs if tensor.is_floating_point()), inputs[0]).dtype)
        forward, backward = self.table[name]
        if dtype not in forward:
            raise CudaRuleError(f"CUDA has no {name} for {dtype}")
        if outputs[0].requires_grad and backward and dtype not in backward:
            raise CudaRuleError(f"CUDA has no backward pass of {name} for {dtype}")


@contextmanager
def simulated_cuda():
    """One GPU of compute capability 8, in this thread and in those that start meanwhile."""
    simulation, run_thread, scaler, autocast = Simulation(), threading.Thread.run, torch.amp.GradScaler, torch.autocast

    def run(thread):
        with simulation:
            run_thread(thread)

    @contextmanager
    def cuda_autocast(dtype, enabled):
        simulation.autocast.dtype = dtype if enabled else None
        try:
            yield
        finally:
            simulation.autocast.dtype = None

    def any_autocast(device_type, dtype=None, enabled=True):
        return cuda_autocast(dtype, enabled) if device_type == "cuda" else autocast(device_type, dtype, enabled)

    with pytest.MonkeyPatch.context() as patch, simulation:
        patch.setattr(torch.cuda, "device_count", lambda: 1)
        patch.setattr(torch.cuda, "get_device_capability", lambda _=None: (8, 0))
        patch.setattr(torch.cuda, "set_device", lambda _: None)
        patch.setattr(torch, "autocast", any_autocast)
        patch.setattr(torch.amp, "GradScaler", lambda _, enabled: scaler("cpu", enabled=enabled))
        patch.setattr(threading.Thread, "run", run)
        yield simulation
