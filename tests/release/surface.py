"""The public surface of the UniOrch that is installed, as a flat table of facts. It also runs under a release.

A later version keeps a release's promise if it has every fact of that release. It may have more, but for those that
end in ``needed``: they list what a caller or a plugin must supply, and must not grow.
"""

import dataclasses
import enum
import importlib
import inspect
import pkgutil
import typing

import typer.main
from google.protobuf import descriptor_pb2
from pydantic import BaseModel

# Modules whose own names are all public. Others offer those in their ``__all__``, or those listed below.
INTERFACES = [
    "core.accelerator",
    "core.chip",
    "core.errors",
    "core.family",
    "core.hooks",
    "core.ledger",
    "core.scheduling",
    "core.shapes",
    "gateway.filter",
    "tccl.adapter",
    "tccl.backend_adapter",
    "tccl.transport",
    "tccl.vendor_adapter",
    "train.task",
]
EXPORTING = ["sdk", "device"]
NAMES = [
    "core.cluster:ChipSpec",
    "core.cluster:Device",
    *(f"core.fabric:{name}" for name in ("FabricDriver", "NodePlan", "NodeReport", "Attachment", "Session")),
    *(f"core.fabric:{name}" for name in ("Neighbor", "Overlay", "Route")),
    "hhem.decide:decide",
    "tccl.conformance:check",
    "tccl.errors:TcclError",
    "tccl.launcher:adopt_launcher",
    "tccl.reactor:Reactor",
    "tccl.settings:Settings",
    "tccl.torch:configure",
    "tccl.torch:status",
]
# The models of the files that users write, each at its present place or at that in a release.
FILES = {
    "job": ["core.job:JobFile"],
    "cluster": ["core.cluster:ClusterFile"],
    "teams": ["hhem.state.teams:TeamsFile", "hhem.teams:TeamsFile"],
    "fabric": ["core.fabric.file:FabricFile", "core.fabric_file:FabricFile"],
    "layer times": ["core.formats.layer_times:LayerTimes", "core.layer_times:LayerTimes"],
}


def surface(more_names=()):
    """``more_names`` are further public names, as ``module:name`` below ``uniorch``."""
    return dict([*_python_facts(more_names), *_proto_facts(), *_command_facts(), *_file_facts(), *_plugin_facts()])


def broken_promises(released, present):
    """A line for each fact of ``released`` that does not hold in ``present``."""

    def holds(key):
        if key not in present:
            return False
        return set(present[key]) <= set(released[key]) if key.endswith("needed") else present[key] == released[key]

    return [f"{key}: was {was!r}, is {present.get(key, 'gone')!r}" for key, was in released.items() if not holds(key)]


def find(*paths):
    """The object at the first ``module:name`` that exists, or None."""
    for path in paths:
        try:
            return pkgutil.resolve_name(f"uniorch.{path}")
        except (ImportError, AttributeError):
            continue
    return None


def _python_facts(more_names):
    paths = {*NAMES, *more_names}
    for name in EXPORTING:
        paths |= {f"{name}:{each}" for each in find(f"{name}:__all__") or ()}
    for name in INTERFACES:
        module = importlib.import_module(f"uniorch.{name}")
        own = (key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__)
        paths |= {f"{name}:{each}" for each in own if not each.startswith("_")}
    for path in sorted(paths):
        if (value := find(path)) is not None:
            yield f"python {path}", "exists"
            if inspect.isclass(value):
                yield from _class_facts(f"python {path}", value)
            elif inspect.isfunction(value):
                yield from _signature_facts(f"python {path}", value)


def _class_facts(key, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("uniorch.")]
    if issubclass(kind, BaseException):
        yield from ((f"{key} is a {base.__name__}", True) for base in kind.__mro__[1:-2])
    if issubclass(kind, BaseModel):
        yield from _settings_facts(f"{key} ", kind)
    elif ours and (dataclasses.is_dataclass(kind) or issubclass(kind, tuple) or inspect.isfunction(kind.__init__)):
        yield from _signature_facts(key, kind)
    yield f"{key} overrides needed", sorted(getattr(kind, "__abstractmethods__", ()))
    names = {name for base in ours for name in vars(base) if not name.startswith(("_", "model_"))}
    names |= {name for name in ("__enter__", "__aenter__") if hasattr(kind, name)}
    for name in sorted(names):
        member = getattr(kind, name, None)
        yield f"{key}.{name}", member if isinstance(member, bool | int | float | str) else "exists"
        if inspect.isroutine(member):
            yield from _signature_facts(f"{key}.{name}", member)


def _signature_facts(key, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    needed = [each for each in parameters if each.default is each.empty and "VAR" not in each.kind.name]
    yield f"{key}() arguments needed", [each.name for each in needed]
    if inspect.iscoroutinefunction(function):
        yield f"{key}() is async", True
    for position, each in enumerate(parameters):
        place = each.kind.name.lower() if "KEYWORD_ONLY" in each.kind.name or "VAR" in each.kind.name else position
        yield f"{key}({each.name})", place
        if each.default is not each.empty:
            yield f"{key}({each.name}) default", _plain(each.default)


def _settings_facts(prefix, model):
    yield f"{prefix}keys needed", [name for name, field in model.model_fields.items() if field.is_required()]
    for name, field in model.model_fields.items():
        yield f"{prefix}{name}", "exists"
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        if not (field.is_required() or isinstance(default, BaseModel) or name == "format_version"):
            yield f"{prefix}{name} default", _plain(default)
        for inner in _leaves(field.annotation):
            if inspect.isclass(inner) and issubclass(inner, BaseModel):
                yield from _settings_facts(f"{prefix}{name}<{inner.__name__}>.", inner)
            elif isinstance(inner, str):
                yield f"{prefix}{name} may be {inner}", True


def _leaves(annotation):
    arguments = typing.get_args(annotation)
    for each in arguments[:1] if typing.get_origin(annotation) is typing.Annotated else arguments:
        yield from _leaves(each)
    if not arguments:
        yield annotation


def _plain(value):
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    if value is None or isinstance(value, bool | int | float):
        return value
    return str(getattr(value, "value", value)) if isinstance(value, str) else getattr(value, "__name__", repr(value))


def _file_facts():
    for name, paths in FILES.items():
        if model := find(*paths):
            yield from _settings_facts(f"file {name}: ", model)
    for each in _installed("uniorch_gateway_filters"):
        yield f"file gateway: {each.name} runs by default", each.default
        yield from _settings_facts(f"file gateway: {each.name}.", each.Options)


def _installed(hook):
    return find("core.host.plugin_loader:Plugins", "core.plugins:Plugins").installed().collect(hook)


def _plugin_facts():
    """The names by which files and flags choose what plugins supply."""
    for hook in ("chips", "policies", "transports", "collective_adapters", "fabric_drivers"):
        yield from ((f"plugin {hook}: {each.name}", True) for each in _installed(f"uniorch_{hook}"))
    yield from ((f"plugin chip_catalogue: {each.id}", True) for each in _installed("uniorch_chip_catalogue"))
    for family in _installed("uniorch_model_families"):
        yield from ((f"plugin model_families: {each}", True) for each in family.model_types)


def _proto_facts():
    package = importlib.import_module("uniorch.v1")
    for name in sorted(each.name for each in pkgutil.iter_modules(package.__path__) if each.name.endswith("_pb2")):
        descriptor = importlib.import_module(f"uniorch.v1.{name}").DESCRIPTOR
        file = descriptor_pb2.FileDescriptorProto.FromString(descriptor.serialized_pb)
        yield from _message_facts(f"proto {name} {file.package}", file.message_type, file.enum_type)
        for service in file.service:
            for method in service.method:
                request = ("stream " if method.client_streaming else "") + method.input_type
                response = ("stream " if method.server_streaming else "") + method.output_type
                yield f"proto {name} {file.package}.{service.name}/{method.name}", f"{request} -> {response}"


def _message_facts(prefix, messages, enums):
    for kind in enums:
        yield from ((f"{prefix}.{kind.name}.{value.name}", value.number) for value in kind.value)
    for message in messages:
        yield f"{prefix}.{message.name}", "exists"
        for field in message.field:
            oneof = f" in {message.oneof_decl[field.oneof_index].name}" if field.HasField("oneof_index") else ""
            kind = f"{field.Label.Name(field.label)} {field.type_name or field.Type.Name(field.type)}"
            yield f"{prefix}.{message.name}.{field.name}", f"{field.number}: {kind}{oneof}"
        yield from _message_facts(f"{prefix}.{message.name}", message.nested_type, message.enum_type)


def _command_facts(key="command uniorch", command=None):
    command = command or typer.main.get_command(find("cli.main:app"))
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    names = {
        each.name: f"argument {arguments.index(each)}" if each in arguments else each.opts[0] for each in command.params
    }
    yield f"{key} needed", [names[each.name] for each in command.params if each.required]
    for each in command.params:
        for spelling in [names[each.name]] if each in arguments else [*each.opts, *each.secondary_opts]:
            takes = (
                "flag" if getattr(each, "is_flag", False) else "values" if each.multiple or each.nargs != 1 else "value"
            )
            yield f"{key} {spelling}", takes
        if not each.required:
            yield f"{key} {names[each.name]} default", _plain(each.default)
        if each.envvar:
            yield f"{key} {names[each.name]} variable", each.envvar
        for kind in _leaves(typing.get_type_hints(inspect.unwrap(command.callback)).get(each.name)):
            for choice in kind if isinstance(kind, enum.EnumMeta) else ():
                yield f"{key} {names[each.name]} may be {choice.value}", True
    for name, inner in getattr(command, "commands", {}).items():
        yield from _command_facts(f"{key} {name}", inner)
