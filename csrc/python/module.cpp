#include "python/bindings.h"

PYBIND11_MODULE(_C, m) {
#ifdef DTENSOR_RULES_WITH_CUDA
  m.attr("with_cuda") = true;
#else
  m.attr("with_cuda") = false;
#endif
  dtensor_rules::bind_rules(m);
  dtensor_rules::bind_programs(m);
  dtensor_rules::bind_dtensors(m);
  dtensor_rules::bind_calls(m);
  dtensor_rules::bind_hooks(m);
  dtensor_rules::bind_custom_calls(m);
  dtensor_rules::bind_dispatch(m);
  dtensor_rules::bind_process_groups(m);
}
