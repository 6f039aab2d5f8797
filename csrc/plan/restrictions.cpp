#include <algorithm>
#include <utility>

#include "notation/errors.h"
#include "plan/problem.h"

namespace dtensor_rules {
namespace {

void note_position(Factor& factor, const BoundDim& dim, size_t position, bool is_result) {
  Size block = 1;
  for (size_t i = 0; i < dim.extents.size(); ++i) {
    const std::optional<Size>& size = dim.extents[i].size;
    if (i == position) {
      continue;
    }
    if (!size) {
      const auto unknown =
          std::ranges::count_if(dim.extents, [](const auto& e) { return !e.size; });
      factor.only_even = true;
      factor.packed = factor.packed || i < position;
      if (!is_result || unknown > 1) {
        close(factor.whole_because, "the sizes do not tell where ", factor.name,
              " lies in its dim");
      }
    } else if (!(*size > 0)) {
      close(factor.whole_because, factor.name, " is part of an empty dim");
    } else if (i < position) {
      factor.packed = factor.packed || *size != 1;
    } else {
      block = block * *size;
    }
  }
  if (block != 1) {
    factor.blocks.push_back({block, dim.shortfall});
  }
  if (position > 0 && dim.shortfall > 0) {
    close(factor.whole_because, factor.name, " is the size of a block, and the last is short");
  }
}

void note_dims(std::vector<Factor>& factors, const BoundPattern& bound, bool is_result) {
  std::vector<int> seen;
  for (const BoundDim& dim : bound.dims) {
    for (size_t position = 0; position < dim.extents.size(); ++position) {
      const int index = dim.extents[position].factor;
      if (index == kNoFactor) {
        continue;
      }
      Factor& factor = factors[index];
      if (std::ranges::find(seen, index) != seen.end()) {
        close(factor.whole_because, factor.name, " stands twice in one tensor");
      }
      if (bound.shared) {
        close(factor.whole_because, "under zip, ", factor.name,
              " is in a tensor outside the lists");
      }
      seen.push_back(index);
      note_position(factor, dim, position, is_result);
    }
  }
}

// What follows for a factor from the tensors that lack it. A collective answers for all of that.
void note_absence(const Call& call, Problem& problem, int index) {
  Factor& factor = problem.factors[index];
  for (size_t i = 0; i < problem.results.size(); ++i) {
    const Combine combine = problem.results[i].pattern->combine;
    if (problem.results[i].dim_of(index)) {
      continue;
    }
    factor.summed = factor.summed || combine == Combine::kSum;
    if (call.derives_gradients && (combine == Combine::kMax || combine == Combine::kMin)) {
      close(factor.whole_because, "the gradient of a ", to_string(combine), " over ", factor.name,
            " cannot be derived from shards");
    }
    if (combine == Combine::kMean && call.zipped && call.results[i] != ResultKind::kList) {
      close(factor.whole_because, "under zip, result ", i, " may be a mean over all the tensors");
    }
    if (combine == Combine::kMean && factor.ends_short()) {
      close(factor.whole_because, "result ", i, " is a mean over ", factor.name,
            ", whose last block is short");
    }
  }
  for (const Operand& operand : problem.operands) {
    if (operand.tensor->mutated() && !operand.dim_of(index)) {
      close(factor.whole_because, operand.tensor->label(), " is mutated and lacks ", factor.name);
    }
    if (operand.once && operand.shared && factor.summed) {
      close(factor.whole_because, "under zip, ", operand.tensor->label(),
            " serves all the tensors");
    }
  }
}

// An idle rank skips the kernel. Where it cannot, as only the kernel knows the results' dtypes or
// other problems need it, the kernel gets stand-ins, and its results for them are dropped.
void restrict_idling(const Call& call, Problem& problem, int index) {
  Factor& factor = problem.factors[index];
  std::string& reason = factor.filled_because;
  for (size_t i = 0; i < problem.results.size(); ++i) {
    const Combine combine = problem.results[i].pattern->combine;
    const bool term = (combine == Combine::kSum || combine == Combine::kMean) &&
                      std::ranges::none_of(problem.operands, &Operand::once) &&
                      (!call.zipped || call.results[i] == ResultKind::kList);
    if (!problem.results[i].dim_of(index) && !term) {
      close(reason, "result ", i, " needs a value from every rank");
    }
    if (std::ranges::any_of(problem.results[i].dims, [](const BoundDim& dim) {
          return std::ranges::any_of(dim.extents, [](const Extent& it) { return !it.size; });
        })) {
      close(reason, "the size of result ", i, " may depend on the data");
    }
  }
  // Ones are valid elements. They are no valid matrix for a solver, nor always valid indices.
  const auto stays_whole = [&](const BoundDim& dim) {
    const int first = dim.extents[0].factor;
    return dim.broadcasts == kNoFactor &&
           (first == kNoFactor ? dim.extents.size() == 1
                               : !problem.factors[first].whole_because.empty());
  };
  for (const Operand& operand : problem.operands) {
    if (call.derives_gradients && operand.tensor->mutated() && !operand.tensor->derives_gradient) {
      close(reason, "only the kernel knows whether ", operand.tensor->label(), " gets a history");
    }
    if ((!call.zipped && problem.results.empty()) || !operand.dim_of(index)) {
      continue;
    }
    if (std::ranges::any_of(operand.dims, stays_whole)) {
      close(reason, "the kernel is not elementwise in ", operand.tensor->label());
    }
    const TensorArgument& tensor = *operand.tensor;
    const auto is_table = [&](const Operand& other) {
      return !other.tensor->shape.empty() && other.tensor->shape != tensor.shape;
    };
    if (!tensor.floating && tensor.item_bytes >= 4 &&
        std::ranges::any_of(problem.operands, is_table)) {
      close(reason, tensor.label(), " may hold indices");
    }
  }
}

// Whether a rank can have one step of `outer` and a part of `inner`. A tensor with both is then
// cut once. Of one with `outer` alone, the rank selects its step, or adds a term to it.
bool can_split_both(const Problem& problem, int outer, int inner) {
  const auto fits = [&](const BoundPattern& bound) {
    const auto dim = bound.dim_of(outer);
    if (!dim) {
      return !bound.dim_of(inner);
    }
    const BoundDim& found = bound.dims[*dim];
    return found.extents[0].factor == outer && !(found.shortfall > 0) &&
           (!bound.dim_of(inner) || (found.extents.size() > 1 && found.extents[1].factor == inner));
  };
  const auto selects = [&](const BoundPattern& bound) {
    return bound.dim_of(outer) && !bound.dim_of(inner);
  };
  const auto is_free = [&](int index) {
    return problem.factors[index].whole_because.empty() && !problem.factors[index].collective &&
           index != problem.carry.factor;
  };
  return is_free(outer) && is_free(inner) &&
         std::ranges::all_of(problem.operands,
                             [&](const Operand& it) { return fits(it) && !it.once; }) &&
         std::ranges::all_of(problem.results, [&](const BoundPattern& it) {
           const Combine combine = it.pattern->combine;
           return fits(it) &&
                  (!selects(it) || combine == Combine::kSum || combine == Combine::kMean);
         });
}

void note_pairs(Problem& problem) {
  for (const Operand& operand : problem.operands) {
    for (const BoundDim& dim : operand.dims) {
      const int outer = dim.extents[0].factor;
      const int inner = dim.extents.size() > 1 ? dim.extents[1].factor : kNoFactor;
      if (outer != kNoFactor && inner != kNoFactor && can_split_both(problem, outer, inner)) {
        problem.factors[inner].outer = outer;
      }
    }
  }
}

void restrict_group(const Call& call, const Problem& problem, LinearGroup& group) {
  std::string& reason = group.closed_because;
  reason = call.whole_because;
  for (int i = 0; std::cmp_less(i, problem.operands.size()); ++i) {
    const Operand& operand = problem.operands[i];
    const TensorArgument& tensor = *operand.tensor;
    const bool member = std::ranges::find(group.operands, i) != group.operands.end();
    if (!member && tensor.mutated()) {
      close(reason, tensor.label(), " is mutated and is not in the linear group");
    }
    if (operand.shared && (member || operand.once || tensor.derives_gradient)) {
      close(reason, "under zip, ", tensor.label(), " serves all the tensors");
    }
  }
  for (const BoundPattern& result : problem.results) {
    const Combine combine = result.pattern->combine;
    if (combine == Combine::kMax || combine == Combine::kMin || combine == Combine::kSame) {
      close(reason, "a result marked ", to_string(combine), " is not a sum over ranks");
    }
    if (result.shared) {
      close(reason, "under zip, one result serves all the tensors");
    }
  }
}

}  // namespace

void restrict_splits(const Rule& rule, const Call& call, Problem& problem) {
  for (Factor& factor : problem.factors) {
    factor.whole_because = call.whole_because;
    if (!factor.size) {
      close(factor.whole_because, "this call does not tell the size of ", factor.name);
    }
  }
  for (const auto& clause : rule.clauses) {
    clause->constrain(rule, call, problem);
  }
  for (const Operand& operand : problem.operands) {
    note_dims(problem.factors, operand, /*is_result=*/false);
  }
  for (const BoundPattern& result : problem.results) {
    note_dims(problem.factors, result, /*is_result=*/true);
  }
  for (int index = 0; std::cmp_less(index, problem.factors.size()); ++index) {
    if (!problem.factors[index].collective) {
      note_absence(call, problem, index);
    }
  }
  for (int index = 0; std::cmp_less(index, problem.factors.size()); ++index) {
    restrict_idling(call, problem, index);
  }
  note_pairs(problem);
  for (LinearGroup& group : problem.linear) {
    restrict_group(call, problem, group);
  }
}

}  // namespace dtensor_rules
