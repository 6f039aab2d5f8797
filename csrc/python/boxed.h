#pragma once

#include <ATen/core/function_schema.h>
#include <pybind11/pybind11.h>

#include <span>
#include <utility>

namespace dtensor_rules {

// The arguments on top of a boxed call's stack, as a kernel written in Python gets them.
std::pair<pybind11::tuple, pybind11::dict> python_arguments(const c10::FunctionSchema& schema,
                                                            std::span<const c10::IValue> stack);

}  // namespace dtensor_rules
