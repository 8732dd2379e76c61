"""A CUDA kernel for each of torch's operations, which checks, counts, and calls the CPU's."""

from functools import partial

import torch
from torch import Tag, Tensor

from tests.simulated_gpu.state import ON_CPU, gpu, on_device, on_host

_VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"}
_WHOLE_ON_A_GPU = ("convolution", "copy_", "_foreach_")  # On a CPU these call other operations.
_WITHOUT_LAUNCH = {"empty", "empty_strided", "resize_", "_local_scalar_dense"}
_TAKE_HOST_NUMBERS = ("_foreach_", "_fused_adam", "fill_", "masked_fill", "index_fill")
_TAKE_HOST_INDICES = {"index", "_index_put_impl_"}
_WITHOUT_INTEGERS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "convolution"}
_OWN_WAITS = {"_ctc_loss": 3, "_ctc_loss_backward": 3, "_local_scalar_dense": 1, "equal": 1}
_PLAIN_VALUES = {int, float, bool, type(None)}
_library = torch.library.Library("aten", "IMPL")


def install():
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, full_name)
        is_kernel = (has("CPU") or name.startswith(_WHOLE_ON_A_GPU)) and not has("CUDA")
        if namespace == "aten" and is_kernel and not has("CompositeImplicitAutograd"):
            operation = getattr(getattr(torch.ops.aten, name), overload or "default")
            _library.impl(operation, partial(_run, name, operation), "CUDA")
    for name in ("_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"):
        _library.impl(name, lambda *_: False, "CUDA")
        _library.impl(f"{name}.Tensor", lambda *_: False, "CUDA")
    _library.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradCUDA")


def _lstm_cell(input_gates, hidden_gates, cell, input_bias, hidden_bias):
    """What an LSTM calls on a GPU without cuDNN. It has no kernel for the CPU."""
    gates = input_gates + hidden_gates + input_bias + hidden_bias
    write, keep, new, read = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + write.sigmoid() * new.tanh()
    return read.sigmoid() * cell.tanh(), cell, gates


def _map_tensors(function, value):
    """As torch's `tree_map_only`, which would take most of a small kernel's time."""
    kind = type(value)
    if kind in _PLAIN_VALUES:
        return value
    if issubclass(kind, Tensor):
        return function(value)
    if kind is dict:
        return {key: _map_tensors(function, each) for key, each in value.items()}
    if issubclass(kind, (list, tuple)):
        return kind([_map_tensors(function, each) for each in value])
    return value


def _run(name, operation, *args, **options):
    if name in _VIEWS or name == "set_":
        return operation.redispatch(ON_CPU, *args, **options)
    if name == "copy_":
        options = {"non_blocking": any(args[2:])}
        args = args[:2]
    tensors = []
    hosted = {}

    def to_host(tensor):
        tensors.append(tensor)
        if id(tensor) not in hosted:
            hosted[id(tensor)] = on_host(tensor)
        return hosted[id(tensor)]

    args = _map_tensors(to_host, args)
    options = options and _map_tensors(to_host, options)
    device = _check_devices(name, operation, tensors, options)
    if name not in _WITHOUT_LAUNCH:
        gpu.launch(name)
    if "device" in options:
        options["device"] = "cpu"
    with torch._C._AutoDispatchBelowADInplaceOrView():
        result = _compute(name, operation, args, options)
    originals = {id(hosted[id(tensor)]): tensor for tensor in tensors}

    def back_on_device(tensor):
        original = originals.get(id(tensor))
        if original is not None and original.shape == tensor.shape:
            return original
        return on_device(device, tensor, into=original)  # It is new, or an `out` that was resized.

    return _map_tensors(back_on_device, result)


def _check_devices(name, operation, tensors, options):
    """Refuse what a GPU does, count what the host would wait for, and return the device."""
    devices = {x.device for x in tensors if x.is_cuda} or {torch.device(options["device"])}
    strays = [x for x in tensors if not x.is_cuda]
    if name == "copy_":
        if strays and tensors[0].numel() and not options["non_blocking"]:
            gpu.wait(name)
        return devices.pop()
    if Tag.pointwise in operation.tags or name.startswith(_TAKE_HOST_NUMBERS):
        target = tensors[0] if operation._schema.is_mutable else None
        strays = [x for x in strays if x.dim() or x is target]
    if name in _TAKE_HOST_INDICES and tensors[0].is_cuda:
        gpu.wait(name, sum(x.dtype == torch.bool or not x.is_cuda for x in tensors[1:]))
        strays = [x for x in strays if x.is_floating_point() and x.dim()]
    elif Tag.dynamic_output_shape in operation.tags or name in _OWN_WAITS:
        gpu.wait(name, _OWN_WAITS.get(name, 1))
    if name.startswith("_ctc_loss"):
        strays = [x for x in strays if x.is_floating_point() or x.dim() > 1]
    if strays or len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}")
    if name in _WITHOUT_INTEGERS and not tensors[0].is_floating_point():
        raise NotImplementedError(f'"{name}_cuda" not implemented for {tensors[0].dtype}')
    (device,) = devices
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


def _compute(name, operation, args, options):
    """Call the CPU's kernel, in the form that gives what a GPU's would."""
    if name.startswith(("bitwise_", "remainder")) and isinstance(args[-1], int):
        return operation.overloadpacket(*args, **options)  # A wrapped number is now a plain one.
    if name in ("_softmax", "_log_softmax") and args[2]:  # Only a GPU widens on the way.
        return operation(args[0].float(), args[1], False)
    if name.endswith("softmax_backward_data") and args[0].dtype != args[3]:
        return operation(*args[:3], args[0].dtype).to(args[3])
    if name.startswith("convolution") and args[0].element_size() == 2:  # oneDNN's can hang.
        wide = operation(*_map_tensors(Tensor.float, args))
        return _map_tensors(lambda x: x.to(args[0].dtype), wide)
    if name.startswith("_fused_adam") and any(map(_differ_in_layout, args[0], args[1])):
        raise RuntimeError("params and grads must have same dtype, device, and layout")
    if Tag.nondeterministic_seeded in operation.tags:
        return _draw(operation, args, options)
    return operation(*args, **options)


def _differ_in_layout(x, y):
    return any(x.stride(n) != y.stride(n) for n in range(x.dim()) if x.size(n) > 1)


def _draw(operation, args, options):
    given = options.pop("generator", None)
    if given and given.device.type != "cuda":
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    generator = given or gpu.generator
    with torch.random.fork_rng([]):
        torch.set_rng_state(generator.get_state())
        result = operation(*args, **options)
        generator.set_state(torch.get_rng_state())
    return result
