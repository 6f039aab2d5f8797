// Defines PyTorch ops with their DTensor sharding rules. Header only: an extension that uses it
// links against torch alone, and runs where dtensor_rules is not installed.
//
//   DTENSOR_RULES_LIBRARY(mylib, m) {
//     m.def("scale(Tensor x, float factor) -> Tensor", "x[...] -> [...]; linear x");
//   }
//
//   DTENSOR_RULES_IMPL(mylib, CPU, m) {
//     m.impl("scale", &scale_cpu);
//   }
//
//   const dtensor_rules::Stub<at::Tensor(const at::Tensor&, double)> scale{"mylib::scale"};
#pragma once

#if __cplusplus < 202002L
#error "dtensor_rules/library.h needs C++20: compile with -std=c++20"
#endif

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/CallOnce.h>
#include <dtensor_rules/detail/rule_mark.h>
#include <dtensor_rules/detail/schema_check.h>
#include <torch/library.h>

#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace dtensor_rules {
// Extensions built against different releases of this header share a process.
inline namespace v1 {

// A schema string, checked while compiling.
struct Schema {
  consteval Schema(const char* text, const char* file = __builtin_FILE(),
                   int line = __builtin_LINE())
      : text(text), file(file), line(line) {
    detail::check_schema(text);
  }

  const char* text;
  const char* file;
  int line;
};

// The `m` of DTENSOR_RULES_LIBRARY. It takes schemas and rules, and never a kernel.
class Definitions {
 public:
  Definitions(const char* ns, void (*define)(Definitions&)) : ns_(ns) { define(*this); }

  // Without a rule, the op is defined and DTensor arguments wait for dtensor_rules.register.
  Definitions& def(Schema schema, std::string_view rule = {}, std::vector<at::Tag> tags = {}) {
    std::string text = schema.text;
    text.erase(0, text.find_first_not_of(" \t\n"));
    if (!text.starts_with(ns_ + "::")) {
      text = ns_ + "::" + text;
    }
    std::string source = c10::str("registered at ", schema.file, ":", schema.line);
    if (!rule.empty()) {
      source.append(detail::kRuleMark).append(rule);
    }
    registrations_.push_back(c10::Dispatcher::singleton().registerDef(
        torch::schema(text.c_str()), std::move(source), std::move(tags)));
    return *this;
  }

  template <class Kernel>
    requires(!std::is_convertible_v<Kernel, std::string_view>)
  Definitions& def(const char* /*schema*/, Kernel&& /*kernel*/) {
    static_assert(c10::guts::false_t<Kernel>::value,
                  "def takes a rule, not a kernel. A kernel given here would be a catch-all, which "
                  "DTensor never sees: register it in DTENSOR_RULES_IMPL(ns, CPU, m)");
    return *this;
  }

 private:
  std::string ns_;
  std::vector<c10::RegistrationHandleRAII> registrations_;
};

// The `m` of DTENSOR_RULES_IMPL: the kernels of one dispatch key.
template <c10::DispatchKey key>
class Kernels {
  static_assert(key != c10::DispatchKey::CatchAll &&
                    key != c10::DispatchKey::CompositeImplicitAutograd,
                "a catch-all kernel runs before DTensor sees the op: register one kernel each for "
                "CPU, CUDA, Meta and Autograd");

 public:
  explicit Kernels(torch::Library& library) : library_(library) {}

  template <class Kernel>
  Kernels& impl(const char* name, Kernel&& kernel) {
    library_.impl(name, std::forward<Kernel>(kernel));
    return *this;
  }

 private:
  torch::Library& library_;
};

template <class Signature>
class Stub;

// Calls an op through the dispatcher. The op is looked up at the first call, so a stub may be a
// global in any file. The signature must be that of the op's kernels.
template <class Result, class... Args>
class Stub<Result(Args...)> {
 public:
  // "ns::name" or "ns::name.overload".
  constexpr explicit Stub(const char* name) : name_(name) {}

  // From the top, autograd included. Use it in backward, and as the op's C++ function.
  Result operator()(Args... args) const { return handle().call(std::forward<Args>(args)...); }

  // Skips autograd. Use it in the forward of the op's own autograd function.
  Result below_autograd(Args... args) const {
    const at::AutoDispatchBelowAutograd guard;
    return handle().call(std::forward<Args>(args)...);
  }

 private:
  using Handle = c10::TypedOperatorHandle<Result(Args...)>;

  const Handle& handle() const {
    // Not std::call_once, which may hang after the lookup has thrown.
    c10::call_once(found_, [this] {
      const std::string full = name_;
      const size_t dot = full.find('.');
      const std::string overload = dot == std::string::npos ? "" : full.substr(dot + 1);
      handle_ = c10::Dispatcher::singleton()
                    .findSchemaOrThrow(full.substr(0, dot).c_str(), overload.c_str())
                    .template typed<Result(Args...)>();
    });
    return *handle_;
  }

  const char* name_;
  mutable c10::once_flag found_;
  mutable std::optional<Handle> handle_;
};

}  // namespace v1
}  // namespace dtensor_rules

// A block that defines ops in the namespace `ns`. A namespace may have any number of them.
#define DTENSOR_RULES_LIBRARY(ns, m) \
  DTENSOR_RULES_LIBRARY_(ns, m, C10_CONCATENATE(dtensor_rules_define_, C10_UID))

#define DTENSOR_RULES_LIBRARY_(ns, m, function)                                             \
  static void function(::dtensor_rules::Definitions&);                                      \
  static const ::dtensor_rules::Definitions C10_CONCATENATE(function, _)(#ns, &(function)); \
  void function(::dtensor_rules::Definitions& m)

// A block that registers kernels for one dispatch key.
#define DTENSOR_RULES_IMPL(ns, key, m) \
  DTENSOR_RULES_IMPL_(ns, key, m, C10_CONCATENATE(dtensor_rules_implement_, C10_UID))

#define DTENSOR_RULES_IMPL_(ns, key, m, function)                          \
  static void function(::dtensor_rules::Kernels<::c10::DispatchKey::key>); \
  TORCH_LIBRARY_IMPL(ns, key, library) {                                   \
    function(::dtensor_rules::Kernels<::c10::DispatchKey::key>(library));  \
  }                                                                        \
  void function(::dtensor_rules::Kernels<::c10::DispatchKey::key> m)
