#include "runtime/bridge.h"

#include <utility>

#include "runtime/symbols.h"

namespace dtensor_rules::bridge {
namespace {

at::Tensor carry_over(const Executable& executable, const Path& like, const Sharded& given,
                      const Outside& from, const Place& place, const Outside& to) {
  const Rank& rank = executable.program->rank();
  Path in{like.label, like.shape, given.local.element_size(), {Unwrap{from}}};
  Path out{like.label, like.shape, in.item_bytes, {}};
  in.steps.emplace_back(Redistribute(in, rank, /*inward=*/true, from, place));
  out.steps.emplace_back(Redistribute(out, rank, /*inward=*/false, to, place));
  out.steps.emplace_back(Wrap{to});
  const auto entry = std::make_shared<BoundPath>(std::move(in), executable.site);
  const Entered entered = enter(std::make_shared<Paths>(1, entry), {&given, 1});
  return leave(std::make_shared<BoundPath>(std::move(out), executable.site), entered.shards[0], {});
}

}  // namespace

at::Tensor to_dtensor(const Executable& executable, size_t operand, const Sharded& given) {
  const Path& entry = executable.program->operands()[operand].entry;
  const Outside& from = entry.redistribution().outside;
  if (!from.local) {
    return given.tensor;
  }
  Place place{from.layout, from.terms};
  for (Cut& cut : place.layout.cuts) {
    cut.parts = nullptr;
  }
  return carry_over(executable, entry, given, from, place, {place.layout});
}

at::Tensor to_part(const Executable& executable, size_t index, int element, const Sharded& result) {
  Path exit = executable.program->result(index, element, nullptr);
  const Outside& to = exit.redistribution().outside;
  const Shape shape = to_shape(result.tensor.sym_sizes());
  for (const Cut& cut : to.layout.cuts) {
    if ((cut.parts || cut.pieces > 1) && shape[cut.dim] != exit.shape[cut.dim]) {
      throw ShardingError(concat("the rule does not tell the size of dim ", cut.dim, " of ",
                                 exit.label, ", which is split. Write a factor for its _."));
    }
  }
  exit.shape = shape;
  const Layout& layout = result.distribution->layout;
  return carry_over(executable, exit, result, {layout}, {layout}, to);
}

}  // namespace dtensor_rules::bridge
