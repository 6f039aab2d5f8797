#include <torch/library.h>

TORCH_LIBRARY(bad_schema, m) {
  m.def("fine(Tensor x) -> Tensor");
  m.def("f(const Tensor &x, const int64_t dim) -> Tensor");
  m.def("g(at::Tensor& out, double scale) -> void");
}
