"""The little of ttnn that the adapter calls, on torch tensors, for machines without the simulator."""

import contextlib
import types

import torch

uint32 = ROW_MAJOR_LAYOUT = DRAM_MEMORY_CONFIG = None
Shape = list
MESH = types.SimpleNamespace(shape=(1, 1))


class Tensor(torch.Tensor):
    spec = None

    def cpu(self, blocking=True):
        return self.clone()


def from_torch(values, mesh_mapper=None):
    return values.clone().as_subclass(Tensor)


def to_torch(tensor):
    return tensor.as_subclass(torch.Tensor).clone()


def reshape(tensor, shape):
    return tensor.view(*shape).as_subclass(Tensor)


def allocate_tensor_on_device(shape, dtype, layout, mesh, memory):
    # torch_ref takes a list of tokens with one axis.
    return from_torch(torch.zeros(shape[-1], dtype=torch.int32))


def copy_host_to_device_tensor(source, target, cq_id=0):
    target.copy_(source)


def plus_one(tensor, sub_core_grids):
    tensor += 1


def to_device(tensor, *where, queue_id):
    return tensor


from_device = to_device


def get_device_tensors(tensor):
    return [tensor]


def from_host_shards(parts, shape):
    return parts[0]


def ShardTensor2dMesh(mesh, shape, dims):
    return None


def command_queue(queue):
    return contextlib.nullcontext()


def is_trace_capture_active(mesh):
    return False
