"""A stand-in for Apple's MPS, called "cpu:0". It refuses what MPS lacks, and tensors from the other side."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

DEVICE = torch.device("cpu", 0)
LACKING = {"special_ndtri", "linalg_eigh", "linalg_eigvalsh", "linalg_lstsq", "linalg_qr", "linalg_svd", "numpy"}
ACROSS = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "__getitem__", "__setitem__", "type_as"}


class Apple(TorchFunctionMode):
    """A tensor is on the device if its storage is. `ran` has the names of the functions that ran there."""

    def __init__(self):
        super().__init__()
        self.storages, self.ran = WeakIdKeyDictionary(), set()

    def holds(self, tensor):
        return tensor.layout == torch.strided and tensor.untyped_storage() in self.storages

    def place(self, result):
        for tensor in _tensors(result):
            if tensor.dtype == torch.float64:
                raise TypeError("MPS has no float64.")
            self.storages[tensor.untyped_storage()] = True
        return result

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__get__":
            answers = {"device": DEVICE, "is_cpu": False, "is_mps": True}
            attribute, there = getattr(function.__self__, "__name__", ""), self.holds(args[0])
            if there and attribute in answers:
                return answers[attribute]
            return self.place(function(*args)) if there else function(*args)
        result = function(*args, **kwargs)
        if name in ("to", "cpu"):
            return self.moved(args[0], result, ["cpu"] if name == "cpu" else [*args[1:], *kwargs.values()])
        if kwargs.get("device") is not None:
            return self.place(result) if torch.device(kwargs["device"]) == DEVICE else result
        inputs = _tensors((args, kwargs))
        if not any(map(self.holds, inputs)):
            return result
        self.ran.add(name)
        if name in LACKING:
            raise NotImplementedError(f"MPS has no {name}.")
        if name not in ACROSS and any(tensor.ndim and not self.holds(tensor) for tensor in inputs):
            raise RuntimeError(f"{name} got tensors on two devices.")
        return result if name in ACROSS and not self.holds(args[0]) else self.place(result)

    def moved(self, source, result, options):
        there = self.holds(source)
        for option in options:
            if isinstance(option, torch.Tensor | torch.device | str):
                there = self.holds(option) if isinstance(option, torch.Tensor) else torch.device(option) == DEVICE
        if there != self.holds(source):
            result = result.clone()
        return self.place(result) if there else result


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
