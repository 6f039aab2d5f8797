#include <dtensor_rules/library.h>

DTENSOR_RULES_LIBRARY(declared, m) {
  m.def("right.overload(Tensor x) -> Tensor", "x[...] -> [...]");
  m.def("wrong(Tensor x) -> Tensor", "y[...] -> [...]");
}

DTENSOR_RULES_LIBRARY(declared, m) {
  m.def("without(Tensor x) -> Tensor");
}
