"""Places tensors in a memory, so that two share bytes only if their live ranges do not meet."""

from eqsat_fusion.targets.addresses import Arena
from eqsat_fusion.targets.npu.hardware import Hardware, rates
from eqsat_fusion.targets.npu.isa.code import Code


def tensor_itemsize(code: Code, name: str, hardware: Hardware) -> float:
    """`name` owns its bytes."""
    usage = rates.Usage.WEIGHT if name in code.constants else rates.Usage.ACTIVATION
    read = rates.itemsize(hardware, code.types[name].dtype, usage)
    return max(read, code.stored_itemsizes.get(name, 0))


def tensor_bytes(code: Code, name: str, hardware: Hardware) -> int:
    return rates.whole_bytes(code.types[name].size * tensor_itemsize(code, name, hardware))


def moved_through_dram(code: Code) -> set[str]:
    """The owners of what launches load or store there, constants apart."""
    owners = code.storage()
    return {
        owners[name]
        for launch in code.own_launches()
        for port, name in enumerate(launch.tensors)
        if port not in launch.routine.on_chip
    } - set(code.constants)


def allocate_dram(code: Code, hardware: Hardware) -> dict[str, int]:
    needed = moved_through_dram(code)
    arena = Arena()
    return {
        name: arena.place(tensor_bytes(code, name, hardware), first, last).start
        for name, (first, last) in code.live_ranges().items()
        if name in needed
    }


def dram_top(code: Code, hardware: Hardware) -> int:
    sizes = {name: tensor_bytes(code, name, hardware) for name in code.addresses}
    return max((code.addresses[name] + size for name, size in sizes.items()), default=0)
