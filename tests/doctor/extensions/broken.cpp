// Ops that are registered wrongly, each in one way, and a few sound ones to compare them with.
// Tensors are contiguous float32 on the CPU.

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <csignal>
#include <string>
#include <utility>
#include <vector>

namespace {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

std::vector<std::string> calls;

std::vector<std::string> take_calls() {
  return std::exchange(calls, {});
}

void add_into(const Tensor& source, const Tensor& target) {
  const Tensor dense = source.contiguous();
  const float* from = dense.data_ptr<float>();
  float* to = target.data_ptr<float>();
  for (int64_t i = 0; i < dense.numel(); ++i) {
    to[i] += from[i];
  }
}

Tensor myadd(const Tensor& a_strided, const Tensor& b_strided) {
  const Tensor a = a_strided.contiguous();
  const Tensor b = b_strided.contiguous();
  Tensor out = at::empty(a.sizes(), a.options());
  float* result = out.data_ptr<float>();
  for (int64_t i = 0; i < a.numel(); ++i) {
    result[i] = a.data_ptr<float>()[i] + b.data_ptr<float>()[i];
  }
  return out;
}

// Autograd sees the clone and not what happens to it.
Tensor cloned_double(const Tensor& x) {
  Tensor out = x.clone(at::MemoryFormat::Contiguous);
  add_into(x, out);
  return out;
}

// An untyped pointer is not checked for null, so this crashes where myadd throws.
Tensor first(const Tensor& x) {
  return x.new_full({}, *static_cast<const float*>(x.const_data_ptr()));
}

Tensor product(const Tensor& a, const Tensor& b) {
  const Tensor dense = b.contiguous();
  Tensor out = a.clone(at::MemoryFormat::Contiguous);
  for (int64_t i = 0; i < out.numel(); ++i) {
    out.data_ptr<float>()[i] *= dense.data_ptr<float>()[i];
  }
  return out;
}

Tensor call(const std::string& name, const Tensor& a, const Tensor& b) {
  return c10::Dispatcher::singleton()
      .findSchemaOrThrow(name.c_str(), "")
      .typed<Tensor(const Tensor&, const Tensor&)>()
      .call(a, b);
}

// Multiplies through the op `name`, or straight through the pointers if the name is empty.
struct Multiply : torch::autograd::Function<Multiply> {
  static Tensor run(const std::string& name, const Tensor& a, const Tensor& b) {
    return name.empty() ? product(a, b) : call(name, a, b);
  }

  static Tensor forward(AutogradContext* context, const Tensor& a, const Tensor& b,
                        const std::string& forward_op, const std::string& backward_op) {
    context->save_for_backward({a, b});
    context->saved_data["op"] = backward_op;
    const at::AutoDispatchBelowAutograd guard;
    return run(forward_op, a, b);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const auto saved = context->get_saved_variables();
    const std::string& op = context->saved_data["op"].toStringRef();
    return {run(op, grads[0], saved[1]), run(op, grads[0], saved[0]), Tensor(), Tensor()};
  }
};

Tensor multiply(const Tensor& a, const Tensor& b, const std::string& forward_op,
                const std::string& backward_op) {
  calls.emplace_back("Autograd");
  return Multiply::apply(a, b, forward_op, backward_op);
}

Tensor mul_inside(const Tensor& a, const Tensor& b) {
  return multiply(a, b, "", "");
}

Tensor mul_beside(const Tensor& a, const Tensor& b) {
  return multiply(a, b, "broken::mul_beside", "broken::mul_beside");
}

Tensor mul_sound(const Tensor& a, const Tensor& b) {
  return multiply(a, b, "broken::mul_sound", "broken::mul_sound");
}

Tensor mul_raw_backward(const Tensor& a, const Tensor& b) {
  return multiply(a, b, "broken::mul_raw_backward", "");
}

Tensor mul_cpu(const Tensor& a, const Tensor& b) {
  calls.emplace_back("CPU");
  return product(a, b);
}

Tensor mul_meta(const Tensor& a, const Tensor& /*b*/) {
  calls.emplace_back("Meta");
  return a.new_empty_symint(a.sym_sizes());
}

Tensor flat_meta(const Tensor& a, const Tensor& /*b*/) {
  return a.new_empty_symint({a.sym_numel()});
}

Tensor honest(const Tensor& a, const Tensor& b) {
  return a.sin().mul(b);
}

Tensor add_and_return(const Tensor& source, const Tensor& target) {
  add_into(source, target);
  return target;
}

Tensor same(const Tensor& x) {
  return x;
}

Tensor crash(const Tensor& x) {
  std::raise(SIGSEGV);
  return x;
}

void log_first(const Tensor& x, const std::string& label) {
  calls.push_back(label + "=" + std::to_string(static_cast<int>(*x.data_ptr<float>())));
}

}  // namespace

TORCH_LIBRARY(broken, m) {
  m.def("take_calls", &take_calls);

  m.def("myadd", &myadd);
  m.def("cloned_double", &cloned_double);
  m.def("first", &first);
  m.def("mul_inside", &mul_inside);
  m.def("mul_beside", &mul_cpu);
  m.def("honest", &honest);
  m.def("add_into", &add_into);
  m.def("add_and_return", &add_and_return);
  m.def("add_declared(Tensor x, Tensor(a!) out) -> ()", &add_into);
  m.def("log_catch_all", &log_first);

  m.def("mul_sound(Tensor a, Tensor b) -> Tensor");
  m.def("mul_bare(Tensor a, Tensor b) -> Tensor");
  m.def("mul_explicit(Tensor a, Tensor b) -> Tensor");
  m.def("mul_wrong_fake(Tensor a, Tensor b) -> Tensor");
  m.def("mul_raw_forward(Tensor a, Tensor b) -> Tensor");
  m.def("mul_raw_backward(Tensor a, Tensor b) -> Tensor");
  m.def("add_hidden(Tensor x, Tensor total) -> ()");
  m.def("same(Tensor x) -> Tensor");
  m.def("crash(Tensor x) -> Tensor");
  m.def("log(Tensor x, str label) -> ()");
  m.def(torch::jit::parseSchema("type_variable(Tensor x, size_t n) -> Tensor"));
}

TORCH_LIBRARY_IMPL(broken, CPU, m) {
  for (const char* name :
       {"mul_sound", "mul_bare", "mul_wrong_fake", "mul_raw_forward", "mul_raw_backward"}) {
    m.impl(name, &mul_cpu);
  }
  m.impl("add_hidden", &add_into);
  m.impl("same", &same);
  m.impl("crash", &crash);
  m.impl("log", &log_first);
  m.impl("misspelt", &same);
}

TORCH_LIBRARY_IMPL(broken, CUDA, m) {
  m.impl("mul_beside", &mul_cpu);
}

TORCH_LIBRARY_IMPL(broken, CompositeExplicitAutograd, m) {
  m.impl("mul_explicit", &mul_cpu);
}

TORCH_LIBRARY_IMPL(broken, Meta, m) {
  for (const char* name : {"mul_sound", "mul_raw_forward", "mul_raw_backward"}) {
    m.impl(name, &mul_meta);
  }
  m.impl("mul_wrong_fake", &flat_meta);
}

TORCH_LIBRARY_IMPL(broken, Autograd, m) {
  m.impl("mul_sound", &mul_sound);
  m.impl("mul_beside", &mul_beside);
  m.impl("mul_raw_forward", &mul_inside);
  m.impl("mul_raw_backward", &mul_raw_backward);
}
