"""Exporting a module with all that its training depends on, and asking it what only it knows."""

import contextlib
import copy
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import onnx
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from jaxonnx._convert.program import Choice, Notes
from jaxonnx._core import UnsupportedError, describe, listing, printable, require


class Exported(NamedTuple):
    """A module in its two modes.

    Attributes:
        updated: The buffers that training changes, other than a norm's. Their new values end its outputs.
        weights: All the float tensors of the module's `state_dict`, also those that no graph reads.
    """

    inference: onnx.ModelProto
    training: onnx.ModelProto
    updated: list[str]
    weights: dict[str, onnx.TensorProto]
    notes: Notes


def export_module(module: Any, inputs: Sequence[Any], dynamic_shapes: Any) -> Exported:
    require(isinstance(module, nn.Module), describe(module), "a torch.nn.Module")
    require(
        not isinstance(module, torch.jit.ScriptModule), "a TorchScript module", "the module that it came from"
    )
    examples = tuple(
        torch.tensor(np.asarray(x)) if hasattr(x, "__array__") and not torch.is_tensor(x) else x
        for x in inputs
    )
    # Some modules hold results of their parameters, which `deepcopy` refuses.
    held = (
        x for part in module.modules() for x in vars(part).values() if torch.is_tensor(x) and not x.is_leaf
    )
    module = copy.deepcopy(module, {id(x): x.detach() for x in held})
    if not module.training:
        module.train()
    if cumulative := [name for name, part in module.named_modules() if _averages_cumulatively(part)]:
        raise UnsupportedError(f"the norms {listing(cumulative, 3)} have momentum=None. Give them a momentum")
    if dynamic_shapes is None:
        dynamic_shapes = _first_axes_free(module, examples)
    training, watcher = _export(module, examples, dynamic_shapes)
    for part in module.modules():  # not `eval()`, in which some modules merge weights
        part.training = False
    inference, _ = _export(module, examples, dynamic_shapes)
    notes, weights = _describe(module)
    notes.frozen_statistics = sorted(watcher.frozen_statistics - watcher.trained_statistics)
    if both := sorted(watcher.frozen_statistics & watcher.trained_statistics):
        raise UnsupportedError(
            f"the running statistics {listing(both, 3)} are used in both modes within one call"
        )
    return Exported(inference, training, watcher.updated, weights, notes)


def _averages_cumulatively(part: nn.Module) -> bool:
    return (
        part.training and getattr(part, "track_running_stats", False) and getattr(part, "momentum", 0) is None
    )


def _first_axes_free(module: nn.Module, examples: tuple[Any, ...]) -> Any:
    """PyTorch fixes any of them that the module needs fixed."""
    shapes = torch.export.ShapesCollection()
    for x in _tensors(examples):
        shapes[x] = {0: torch.export.Dim.AUTO} if x.ndim else {}
    return tuple(shapes.dynamic_shapes(module, examples).values())


def _describe(module: nn.Module) -> tuple[Notes, dict[str, onnx.TensorProto]]:
    notes, weights, first_names = Notes(), {}, dict[int, str]()
    parameters = dict(module.named_parameters(remove_duplicate=False))
    for name, x in (parameters | dict(module.named_buffers(remove_duplicate=False))).items():
        if (first := first_names.setdefault(id(x), name)) != name:
            notes.aliases.setdefault(first, []).append(name)
        elif x.is_floating_point():
            if name not in parameters:
                notes.groups[name] = Choice("buffer", "a buffer of the module")
            elif x.requires_grad:
                notes.groups[name] = Choice("param", "a parameter with `requires_grad`")
            else:
                notes.groups[name] = Choice("frozen", "a parameter without `requires_grad`")
            data = x.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
            weights[name] = onnx.TensorProto(
                name=name, dims=x.shape, data_type=_ELEMENT_TYPES[x.dtype], raw_data=data
            )
    return notes, weights


_ELEMENT_TYPES = {torch.float32: 1, torch.float16: 10, torch.float64: 11, torch.bfloat16: 16}


def _export(
    module: nn.Module, examples: tuple[Any, ...], dynamic_shapes: Any
) -> tuple[onnx.ModelProto, "_Watcher"]:
    watcher = _Watcher(module)
    # The exporter warns of training mode, and of its own insides.
    with watcher.watching(), torch.enable_grad(), warnings.catch_warnings(action="ignore"):
        try:
            program = torch.onnx.export(
                module, examples, dynamic_shapes=dynamic_shapes, dynamo=True, optimize=False, verbose=False
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise UnsupportedError(f"PyTorch cannot export the module: {printable(cause)}") from error
    if watcher.refusal:
        raise UnsupportedError(watcher.refusal)
    assert program
    return program.model_proto, watcher


class _Watcher(TorchFunctionMode):
    """Sees each call that the module makes while it is exported, and keeps what the exporter would lose."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._module, self._names, self._versions = module, dict[int, str](), dict[str, int]()
        self.frozen_statistics, self.trained_statistics = set[str](), set[str]()
        self._of_norms: set[str] = set()
        self.updated: list[str] = []
        self.refusal = ""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with (
            self._module.register_forward_pre_hook(self._before, prepend=True),
            self._module.register_forward_hook(self._after, always_call=True),
        ):
            yield

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function == cast(Any, torch.Tensor.data).__get__:
            return args[0].detach()
        if function is functional.batch_norm and args[1] is not None:
            # As one node on its running statistics, which `apply_training` switches.
            mean, variance = (self._names.get(id(x), "") for x in args[1:3])
            (self.trained_statistics if kwargs["training"] else self.frozen_statistics).add(mean)
            self._of_norms.update((mean, variance))
            kwargs = {**kwargs, "training": False}
        if (
            function is functional.instance_norm
            and kwargs["running_mean"] is not None
            and kwargs["use_input_stats"]
        ):
            kwargs = _with_statistics_recorded(args[0], **kwargs)
        result = function(*args, **kwargs)
        if torch.is_grad_enabled() or any(result is x for x in args):
            return result
        if type(result) in (tuple, list) or hasattr(result, "n_fields"):
            return type(result)([_detached(x) for x in result])
        return _detached(result)

    def _state(self) -> dict[str, torch.Tensor]:
        return {**dict(self._module.named_parameters()), **dict(self._module.named_buffers())}

    def _before(self, *_: Any) -> None:
        state = self._state()  # during the export these are stand-ins for the module's own tensors
        self._names = {id(x): name for name, x in state.items()}
        self._versions = {name: x._version for name, x in state.items()}
        self.__enter__()

    def _after(self, module: nn.Module, _: Any, outputs: Any) -> Any:
        self.__exit__(None, None, None)
        if custom := _custom_gradients(outputs):
            self.refusal = (
                f"the module uses {listing(custom, 3)}, with a backward pass of its own that no export "
                "keeps. Write it with ordinary operators and `detach`, such as `x + (x.round() - x).detach()`"
            )
        if outputs is None or not module.training:
            return outputs
        state = {name: x for name, x in self._state().items() if not name.endswith("num_batches_tracked")}
        parameters = dict(module.named_parameters())
        changed = [n for n, x in state.items() if n in parameters and x._version != self._versions.get(n)]
        if trained := [name for name in changed if state[name].requires_grad]:
            self.refusal = f"the module changes its parameters {listing(trained, 3)} in its forward pass"
        # A buffer's version does not show every change, so the graph has to tell.
        self.updated = changed + [
            name for name in state if name not in parameters and name not in self._of_norms
        ]
        return outputs, [state[name].detach().clone() for name in self.updated]


def _with_statistics_recorded(x: torch.Tensor, **options: Any) -> dict[str, Any]:
    """The exporter does not see `instance_norm` update its running statistics, so they are updated here."""
    rows = x.detach().flatten(2)
    for name, statistic in (("running_mean", rows.mean(2)), ("running_var", rows.var(2))):
        options[name].mul_(1 - options["momentum"]).add_(options["momentum"] * statistic.mean(0))
    return options | {"running_mean": None, "running_var": None}


def _detached(x: Any) -> Any:
    return x.detach() if torch.is_tensor(x) and x.is_floating_point() else x


def _tensors(tree: Any) -> Iterator[torch.Tensor]:
    if torch.is_tensor(tree):
        yield tree
    elif isinstance(tree, dict | list | tuple):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from _tensors(item)


def _custom_gradients(outputs: Any) -> list[str]:
    """The `autograd.Function`s that the outputs' gradient passes."""
    steps = [x.grad_fn for x in _tensors(outputs) if x.grad_fn]
    seen = set(steps)
    for step in steps:
        earlier = {before for before, _ in step.next_functions if before} - seen
        seen |= earlier
        steps += earlier
    custom = (step for step in steps if isinstance(step, torch.autograd.function.BackwardCFunction))
    names = {type(step).__name__.removesuffix("Backward") for step in custom}
    return sorted(name for name in names if not name.endswith("AutogradOp"))  # PyTorch's own control flow
