"""A fake GPU: a torch device named "fake_gpu", whose tensors are backed by CPU tensors.

Like a GPU, it has no NumPy views and rejects operations that mix devices. It records each copy to
or from the device, and each host synchronisation. It does not simulate streams or NCCL.

Torch cannot unregister a device, so only a dedicated subprocess imports this file.
"""

from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("fake_gpu")
torch._C._set_only_lift_cpu_tensors(True)  # `torch.tensor(..., device=FAKE_DEVICE)` then copies.
torch.autograd.set_multithreading_enabled(False)  # The device has no thread for backward passes.

FAKE_DEVICE = torch.device("fake_gpu", 0)
aten = torch.ops.aten
INDEXING_OPERATIONS = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_
# The host needs the result of these operations, or its shape.
SYNCHRONIZING_OPERATIONS = aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select


@dataclass
class TransferLog:
    """The (shape, dtype) of each host-device copy, and the operations that synchronised."""

    uploads: list = field(default_factory=list)
    downloads: list = field(default_factory=list)
    synchronizations: list = field(default_factory=list)


class FakeDeviceTensor(torch.Tensor):
    """A tensor on the fake GPU, whose shape and values are those of `cpu_tensor`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, cpu_tensor):
        layout = {"strides": cpu_tensor.stride(), "storage_offset": cpu_tensor.storage_offset()}
        with torch.inference_mode(cpu_tensor.is_inference()):
            tensor = cls._make_wrapper_subclass(
                cls, cpu_tensor.shape, dtype=cpu_tensor.dtype, device=FAKE_DEVICE, **layout
            )
        tensor.cpu_tensor = cpu_tensor
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        raise RuntimeError("A FakeDeviceTensor can be used only inside `with FakeDeviceMode():`.")

    def __repr__(self):
        return f"FakeDeviceTensor({self.cpu_tensor})"

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def __deepcopy__(self, memo):
        return self.detach().clone()

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, **_):
        raise TypeError("A FakeDeviceTensor cannot be converted to NumPy. Call .cpu() first.")

    # Triton's interpreter accesses the data through `data_ptr` and `untyped_storage`.

    def data_ptr(self):
        return self.cpu_tensor.data_ptr()

    def untyped_storage(self):
        return self.cpu_tensor.untyped_storage()


def is_on_fake_device(value):
    return isinstance(value, FakeDeviceTensor) or (
        isinstance(value, torch.device) and value.type == "fake_gpu"
    )


class FakeDeviceMode(TorchDispatchMode):
    """The dispatch mode that implements the fake GPU. `has_float64=False` simulates Apple MPS."""

    def __init__(self):
        super().__init__()
        self.has_float64, self._transfer_log = True, TransferLog()

    @contextmanager
    def record_transfers(self):
        self._transfer_log = TransferLog()
        yield self._transfer_log
        self._transfer_log = TransferLog()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        arguments = tree_leaves((args, kwargs))
        if not any(map(is_on_fake_device, arguments)):
            return operation(*args, **kwargs)
        if operation.overloadpacket is aten._has_compatible_shallow_copy_type:
            return is_on_fake_device(args[0]) == is_on_fake_device(args[1])
        if operation.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:  # In inference mode, composite operations such as `to` arrive undecomposed.
                return operation.decompose(*args, **kwargs)

        # 1. Determine the output's device, and record copies and synchronisations.
        is_output_on_device = is_on_fake_device(kwargs.get("device") or FAKE_DEVICE)
        if operation.overloadpacket is aten.copy_:
            is_output_on_device = is_on_fake_device(args[0])
            self._record_copy(args[1], is_output_on_device, non_blocking=any(args[2:]))
        elif operation.overloadpacket is aten._to_copy:
            self._record_copy(args[0], is_output_on_device, kwargs.get("non_blocking"))
        else:
            self._record_operation(operation, args, arguments)

        # 2. Run the operation on the CPU. An in-place operation returns its input tensor.
        originals = {
            id(argument.cpu_tensor): argument
            for argument in arguments
            if isinstance(argument, FakeDeviceTensor)
        }
        args, kwargs = tree_map_only(
            FakeDeviceTensor, lambda argument: argument.cpu_tensor, (args, kwargs)
        )
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        with torch.inference_mode(torch.is_inference_mode_enabled() and not operation.is_view):
            result = operation(*args, **kwargs)

        def wrap_output(cpu_tensor):
            if cpu_tensor.dtype == torch.float64 and not self.has_float64:
                raise TypeError(f"The fake GPU does not support float64, in {operation}.")
            in_place = operation._schema.is_mutable and id(cpu_tensor) in originals
            return originals[id(cpu_tensor)] if in_place else FakeDeviceTensor(cpu_tensor)

        return tree_map_only(torch.Tensor, wrap_output, result) if is_output_on_device else result

    def _record_copy(self, source, is_output_on_device, non_blocking):
        if is_on_fake_device(source) != is_output_on_device:
            transfers = (
                self._transfer_log.uploads if is_output_on_device else self._transfer_log.downloads
            )
            transfers.append((tuple(source.shape), source.dtype))
            # CUDA synchronises for every download and for every blocking upload.
            if not (is_output_on_device and non_blocking):
                self._transfer_log.synchronizations.append(
                    ("up" if is_output_on_device else "down", *transfers[-1])
                )

    def _record_operation(self, operation, args, arguments):
        tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
        host_tensors = [
            argument for argument in tensors if argument.ndim and not is_on_fake_device(argument)
        ]
        if operation.overloadpacket in INDEXING_OPERATIONS and is_on_fake_device(args[0]):
            masks = [
                argument
                for argument in args[1]
                if argument is not None and argument.dtype == torch.bool
            ]
            if host_tensors or masks:
                self._transfer_log.synchronizations.append(operation)
        elif host_tensors:
            raise RuntimeError(f"{operation} received tensors on the CPU and on the fake GPU.")
        elif operation.overloadpacket in SYNCHRONIZING_OPERATIONS:
            self._transfer_log.synchronizations.append(operation)
