"""The CUDA driver's calls. Importing a module registers the calls that it implements."""

from . import copies, devices, events, graphs, launch, memory, modules, occupancy, streams, tensor_maps

__all__ = [
    "copies",
    "devices",
    "events",
    "graphs",
    "launch",
    "memory",
    "modules",
    "occupancy",
    "streams",
    "tensor_maps",
]
