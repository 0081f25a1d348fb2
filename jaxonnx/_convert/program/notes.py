"""What jaxonnx adds to a file so that it trains the same after `load`. Other runtimes ignore it."""

import json
from dataclasses import asdict, dataclass, field
from typing import Literal, NamedTuple, TypeAlias, get_args

from onnx import ModelProto

from jaxonnx._core import InvalidError

# What a stored tensor is. A "frozen" one is a parameter that does not train, and is held among the buffers.
Group: TypeAlias = Literal["param", "frozen", "buffer", "constant"]

_KEY = "jaxonnx.training"  # in the model's `metadata_props`, as JSON


class Choice(NamedTuple):
    group: Group
    reason: str = ""


@dataclass
class Notes:
    """By the names in the file. A name that the file no longer has means nothing.

    Attributes:
        groups: The group and the reason of each tensor for which the user or the module has decided.
        frozen_statistics: The running means of the norms that do not train.
        stop_gradient: The values that pass no gradient.
        restored: The tensors that were added on loading, each with the one that it was merged with, if any.
        aliases: The other names that the source has for a weight.
        training_graph: "stored" if `training_info` holds another graph for training, "lost" after a cut.
    """

    groups: dict[str, Choice] = field(default_factory=dict)
    frozen_statistics: list[str] = field(default_factory=list)
    stop_gradient: list[str] = field(default_factory=list)
    restored: dict[str, str] = field(default_factory=dict)
    aliases: dict[str, list[str]] = field(default_factory=dict)
    training_graph: str = ""


def read_notes(proto: ModelProto) -> Notes:
    text = next((entry.value for entry in proto.metadata_props if entry.key == _KEY), "{}")
    try:
        given = Notes(**json.loads(text))
        groups = {name: Choice(group, str(reason)) for name, (group, reason) in given.groups.items()}
        return Notes(
            {name: choice for name, choice in groups.items() if choice.group in get_args(Group)},
            list(map(str, given.frozen_statistics)),
            list(map(str, given.stop_gradient)),
            {name: str(source) for name, source in given.restored.items()},
            {name: list(map(str, others)) for name, others in given.aliases.items()},
            str(given.training_graph),
        )
    except (AttributeError, RecursionError, TypeError, ValueError) as error:
        raise InvalidError(f"the model's metadata {_KEY!r} is damaged, or is from a later jaxonnx") from error


def write_notes(proto: ModelProto, notes: Notes) -> None:
    """A model with nothing to note stays as it is."""
    entry = next((entry for entry in proto.metadata_props if entry.key == _KEY), None)
    filled = {name: value for name, value in asdict(notes).items() if value}
    if filled or entry:
        (entry or proto.metadata_props.add(key=_KEY)).value = json.dumps(filled, sort_keys=True)
