#include "dispatch/declared_rules.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <dtensor_rules/detail/rule_mark.h>

#include <memory>
#include <mutex>
#include <utility>

namespace dtensor_rules::dispatch {
namespace {

struct Inbox {
  std::mutex mutex;
  std::vector<DeclaredRule> rules;
};

// Never destroyed, because extensions unload after this library's statics.
Inbox& inbox() {
  static auto* const instance = new Inbox();
  return *instance;
}

class Listener final : public c10::OpRegistrationListener {
 public:
  explicit Listener(void (*notify)()) : notify_(notify) {}

  void onOperatorRegistered(const c10::OperatorHandle& op) override {
    const std::string& debug = op.debug();
    const size_t mark = debug.find(detail::kRuleMark);
    if (mark == std::string::npos) {
      return;
    }
    const std::lock_guard lock(inbox().mutex);
    inbox().rules.push_back({c10::toString(op.operator_name()),
                             debug.substr(mark + detail::kRuleMark.size()), debug.substr(0, mark)});
    if (inbox().rules.size() == 1) {
      notify_();
    }
  }

  void onOperatorDeregistered(const c10::OperatorHandle& op) override {
    const std::lock_guard lock(inbox().mutex);
    std::erase_if(inbox().rules, [&](const DeclaredRule& declared) {
      return declared.op == c10::toString(op.operator_name());
    });
  }

 private:
  void (*notify_)();
};

}  // namespace

void watch_declared_rules(void (*notify)()) {
  [[maybe_unused]] static auto* const registration = new c10::RegistrationHandleRAII(
      c10::Dispatcher::singleton().addRegistrationListener(std::make_unique<Listener>(notify)));
}

std::vector<DeclaredRule> take_declared_rules() {
  const std::lock_guard lock(inbox().mutex);
  return std::exchange(inbox().rules, {});
}

}  // namespace dtensor_rules::dispatch
