"""Corrected registrations to paste, written for one op."""

import json
import re
from collections.abc import Iterable
from typing import Any

from dtensor_rules._compat.dispatcher import ALL_BACKENDS, CATCH_ALL
from dtensor_rules.doctor._calls import holds_tensors
from dtensor_rules.doctor._entry import Entry
from dtensor_rules.doctor._schema_text import declaring_writes

_CPP_TYPES = {
    "Tensor": "at::Tensor",
    "int": "int64_t",
    "SymInt": "c10::SymInt",
    "float": "double",
    "number": "at::Scalar",
    "str": "c10::string_view",
    **{name: f"at::{name}" for name in ("ScalarType", "Device", "Layout", "MemoryFormat")},
    "Generator": "at::Generator",
}


def _cpp_type(text: str, *, is_result: bool) -> str:
    if inner := re.fullmatch(r"(Optional|List)\[(.*)\]", text):
        item = _cpp_type(inner[2], is_result=is_result)
        if inner[1] == "Optional":
            return f"std::optional<{item}>"
        if is_result:
            return f"std::vector<{item}>"
        return f"c10::List<{item}>" if "optional" in item else f"at::ArrayRef<{item}>"
    return _CPP_TYPES.get(text, text)


def _cpp_parameter(argument: Any) -> str:
    text = _cpp_type(str(argument.real_type), is_result=False)
    by_reference = re.match(r"c10::List|(std::optional<)?at::(Tensor|Scalar)\b", text)
    return f"const {text}&" if by_reference else text


def cpp_signature(entry: Entry) -> str:
    results = [_cpp_type(str(r.real_type), is_result=True) for r in entry.schema.returns]
    result = results[0] if len(results) == 1 else f"std::tuple<{', '.join(results)}>"
    parameters = ", ".join(map(_cpp_parameter, entry.schema.arguments))
    return f"{result if results else 'void'}({parameters})"


def _local_name(entry: Entry) -> str:
    return str(entry.name).partition("::")[2]


def _identifier(entry: Entry) -> str:
    return _local_name(entry).replace(".", "_")


def _parameters(entry: Entry, *, with_star: bool = True) -> str:
    arguments = entry.schema.arguments
    names = [argument.name for argument in arguments if not argument.kwarg_only]
    keywords = [argument.name for argument in arguments if argument.kwarg_only]
    return ", ".join([*names, *(["*"] if keywords and with_star else []), *keywords])


def _example_results(entry: Entry) -> str:
    tensors = [a.name for a in entry.schema.arguments if str(a.type) == "Tensor"]
    like = f"{tensors[0]}.new_empty({tensors[0]}.shape)" if tensors else "torch.empty(0)"
    examples = {"Tensor": like, "Optional[Tensor]": like, "List[Tensor]": f"[{like}]"}
    results = [examples.get(str(result.type), "0") for result in entry.schema.returns]
    return ", ".join(results) or "None"


def _fake_function(entry: Entry, name: str) -> str:
    return (
        f"def {name}({_parameters(entry)}):\n"
        f"    return {_example_results(entry)}  # with the sizes and dtypes of the real results"
    )


def define(entry: Entry, schema: str) -> str:
    text = schema.removeprefix(f"{entry.op.namespace}::").replace('"', '\\"')
    return f'm.def("{text}");'


def _impl(entry: Entry, key: str, function: str) -> str:
    namespace, name = entry.op.namespace, _local_name(entry)
    return f'TORCH_LIBRARY_IMPL({namespace}, {key}, m) {{ m.impl("{name}", &{function}); }}'


def _python_define(entry: Entry, schema: str) -> str:
    return f'torch.library.define("{entry.name}", {json.dumps(schema[schema.index("(") :])})'


def _python_impl(entry: Entry, key: str, function: str) -> str:
    return f'torch.library.impl("{entry.name}", "{key}", {function})'


def _indented(heading: str, *code: str) -> str:
    return "\n".join([heading, *(f"    {line}" for text in code for line in text.splitlines())])


def repair_call(entry: Entry, writes: Iterable[int] = ()) -> str:
    names = [entry.schema.arguments[i].name for i in writes]
    mutates = f", mutates={names}".replace("'", '"') if names else ""
    if not entry.schema.returns:
        return f'dtensor_rules.repair("{entry.name}"{mutates})'
    fake = f"{_identifier(entry)}_fake"
    call = f'dtensor_rules.repair("{entry.name}", fake={fake}{mutates})'
    return f"{_fake_function(entry, fake)}\n{call}"


def catch_all(entry: Entry, writes: list[int]) -> str:
    keys = [key for key in entry.backends if key not in entry.registered]
    in_python = re.fullmatch(r"Python|.*\.py(:\d+)?", entry.place(CATCH_ALL))
    declare, implement = (_python_define, _python_impl) if in_python else (define, _impl)
    kernels = [implement(entry, key, f"{_identifier(entry)}_{key.lower()}") for key in keys]
    schema = declare(entry, declaring_writes(entry.schema, writes))
    heading = "Define the schema without a kernel"
    heading += ", and register one for each device that it serves:" if keys else ":"
    without = f"Or, without {'changing its source' if in_python else 'recompiling'}:"
    return (
        f"{_indented(heading, schema, *kernels)}\n{_indented(without, repair_call(entry, writes))}"
    )


def fake(entry: Entry) -> str:
    if entry.has_catch_all:
        return _indented("Pass one to repair:", repair_call(entry))
    decorator = f'@torch.library.register_fake("{entry.name}")'
    return _indented("Register one:", decorator, _fake_function(entry, "_"))


def autograd(entry: Entry) -> str:
    arguments = [argument for argument in entry.schema.arguments if not argument.kwarg_only]
    grads = ["grad"] if len(entry.schema.returns) == 1 else []
    grads = grads or [f"grad{i}" for i in range(len(entry.schema.returns))]
    found = [f"grad_{a.name.lstrip('_')}" if holds_tensors(a) else "None" for a in arguments]
    has_keywords = len(arguments) < len(entry.schema.arguments)
    return _indented(
        "If it is differentiable, give it a formula"
        + (" after repair:" * entry.has_catch_all or ":"),
        f"def setup_context(ctx, inputs, {'keyword_only_inputs, ' * has_keywords}output):",
        "    ctx.save_for_backward(...)",
        f"def backward(ctx, {', '.join(grads)}):",
        f"    return {', '.join(found)}",
        f'torch.library.register_autograd("{entry.name}", backward, setup_context=setup_context)',
    )


def redispatch(entry: Entry) -> str:
    schema = entry.schema
    return _indented(
        "In the autograd function's forward, call the op and not its kernel:",
        "static const auto op = c10::Dispatcher::singleton()",
        f'    .findSchemaOrThrow("{schema.name}", "{schema.overload_name}")',
        f"    .typed<{cpp_signature(entry)}>();",
        "at::AutoDispatchBelowAutograd guard;",
        f"return op.call({_parameters(entry, with_star=False)});",
    )


def backward_op(entry: Entry) -> str:
    name = f"{_identifier(entry)}_backward"
    return _indented(
        "Make the backward kernel an op, and call that through the dispatcher:",
        f'm.def("{name}(Tensor grad, ...) -> ...");',
        f'TORCH_LIBRARY_IMPL({entry.op.namespace}, CPU, m) {{ m.impl("{name}", &{name}_cpu); }}',
    ) + _indented("\nOr run the op, autograd and all, on the shards:", _wrap(entry))


def _wrap(entry: Entry) -> str:
    return f"{_identifier(entry)} = dtensor_rules.wrap(torch.ops.{entry.op}, rule)"


def rule(name: str) -> str:
    return _indented(
        "Write one (see docs/notation.md), or find it by experiment on plain tensors:",
        f'dtensor_rules.register("{name}", dtensor_rules.infer("{name}", args))',
    )


def mutation(entry: Entry, writes: list[int]) -> str:
    text = _indented("Declare it:", define(entry, declaring_writes(entry.schema, writes)))
    if entry.has_catch_all:
        return text + _indented("\nOr, without recompiling:", repair_call(entry, writes))
    names = [entry.schema.arguments[i].name for i in sorted({*writes, *entry.writes})]
    return text + _indented("\nOr, for torch.library.custom_op:", f"mutates_args={names}")


def effect(entry: Entry) -> str:
    text = _indented("If it has a side effect:", f'dtensor_rules.register_effect("{entry.name}")')
    if entry.takes_tensors:
        text += "\nIf it writes to an argument, declare that as Tensor(a!) in the schema."
    return text


def any_kernel(entry: Entry) -> str:
    function = _identifier(entry)
    return _indented(
        "Load the library that has its kernels, or register one for a device or for all of them:",
        _impl(entry, "CPU", f"{function}_cpu"),
        _impl(entry, ALL_BACKENDS, function),
    )
