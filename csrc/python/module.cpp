#include <pybind11/pybind11.h>

PYBIND11_MODULE(_C, m) {
#ifdef DTENSOR_RULES_WITH_CUDA
  m.attr("with_cuda") = true;
#else
  m.attr("with_cuda") = false;
#endif
}
