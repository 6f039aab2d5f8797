#include "python/boxed.h"

#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include <vector>

namespace dtensor_rules {
namespace {

// The dispatcher holds dtypes, layouts and memory formats as numbers.
py::object to_python(const c10::IValue& value, const c10::Argument& parameter) {
  const auto optional = parameter.real_type()->cast<c10::OptionalType>();
  const c10::TypeKind kind =
      (optional ? optional->getElementType() : parameter.real_type())->kind();
  if (value.isInt() && kind == c10::TypeKind::ScalarTypeType) {
    return py::cast(value.toScalarType());
  }
  if (value.isInt() && kind == c10::TypeKind::LayoutType) {
    return py::reinterpret_borrow<py::object>(
        reinterpret_cast<PyObject*>(torch::getTHPLayout(value.toLayout())));
  }
  if (value.isInt() && kind == c10::TypeKind::MemoryFormatType) {
    return py::cast(value.toMemoryFormat());
  }
  return torch::jit::toPyObject(value);
}

}  // namespace

std::pair<py::tuple, py::dict> python_arguments(const c10::FunctionSchema& schema,
                                                std::span<const c10::IValue> stack) {
  const std::vector<c10::Argument>& parameters = schema.arguments();
  const auto values = stack.last(parameters.size());
  py::list positional;
  py::dict kwargs;
  for (size_t i = 0; i < parameters.size(); ++i) {
    py::object value = to_python(values[i], parameters[i]);
    if (parameters[i].kwarg_only()) {
      kwargs[py::str(parameters[i].name())] = std::move(value);
    } else {
      positional.append(std::move(value));
    }
  }
  return {py::tuple(positional), std::move(kwargs)};
}

}  // namespace dtensor_rules
