// dtensor_rules/_C.pyi describes what these bind.
#pragma once

#include <pybind11/pybind11.h>

namespace dtensor_rules {

void bind_rules(pybind11::module_& m);
void bind_programs(pybind11::module_& m);
void bind_dtensors(pybind11::module_& m);
void bind_calls(pybind11::module_& m);
void bind_hooks(pybind11::module_& m);
void bind_custom_calls(pybind11::module_& m);
void bind_dispatch(pybind11::module_& m);
void bind_process_groups(pybind11::module_& m);

// Makes `name`, a class in dtensor_rules._errors, Python's current exception.
void set_error(const char* name, const char* message);

}  // namespace dtensor_rules
