#pragma once

#include <pybind11/pybind11.h>

namespace dtensor_rules {

void bind_rules(pybind11::module_& m);
void bind_calls(pybind11::module_& m);
void bind_dispatch(pybind11::module_& m);

}  // namespace dtensor_rules
