#include "plan/parts.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "notation/errors.h"

namespace dtensor_rules {
namespace {

bool all_are(const Shape& lengths, const Size& value) {
  return std::ranges::all_of(lengths, [&](const Size& length) { return length == value; });
}

class Placer {
 public:
  Placer(const Rule& rule, Call& call, const std::vector<size_t>& tensors)
      : rule_(&rule), call_(&call), local_(&*call.local), mesh_(call.meshes[0]) {
    for (const size_t index : tensors) {
      members_.push_back(&call.tensors[index]);
    }
    for (int mesh_dim = 0; std::cmp_less(mesh_dim, mesh_.size()); ++mesh_dim) {
      if (local_->splits[mesh_dim]) {
        measured_.mesh_dims.push_back(mesh_dim);
      }
    }
  }

  Split run() && {
    const Problem matched = match_problem(*rule_, *call_, members_);
    Split split{std::vector<Choice>(mesh_.size()), {}};
    for (const int mesh_dim : measured_.mesh_dims) {
      const int factor = factor_of(matched, mesh_dim);
      split.choices[mesh_dim] = {Choice::Kind::kSplit, factor};
      if (mesh_[mesh_dim] > 1) {
        lines_[factor].mesh_dims.push_back(mesh_dim);
      }
    }
    std::vector<Shape> wholes;
    for (const Operand& operand : matched.operands) {
      wholes.push_back(is_placed(operand) ? operand.tensor->shape : whole_shape(matched, operand));
    }
    for (size_t i = 0; i < wholes.size(); ++i) {
      call_->tensors[index_of(matched.operands[i])].shape = std::move(wholes[i]);
    }
    const Problem problem = bind_wholes();
    for (const auto& [factor, line] : lines_) {
      const std::shared_ptr<const Parts> parts = parts_of(problem, factor);
      for (const int mesh_dim : line.mesh_dims) {
        split.cuts.push_back({factor, mesh_dim, 1, parts});
      }
    }
    for (const Operand& operand : problem.operands) {
      if (!is_placed(operand)) {
        TensorArgument& tensor = call_->tensors[index_of(operand)];
        tensor.layout = cut_layout(problem, mesh_, split, operand);
        tensor.admitted = true;
      }
    }
    return split;
  }

 private:
  // A DTensor is, and under `zip` a tensor that an earlier problem has too.
  static bool is_placed(const Operand& operand) { return operand.tensor->admitted; }
  [[nodiscard]] size_t index_of(const Operand& operand) const {
    return operand.tensor - call_->tensors.data();
  }

  [[nodiscard]] int factor_of(const Problem& matched, int mesh_dim) const {
    const auto refuse = [&](const auto&... problem) {
      throw ShardingError(concat("splits['", local_->names[mesh_dim], "'] ", problem...));
    };
    if (call_->any_shapes) {
      refuse(
          "has nothing to split, as the rule keeps everything whole. Name the dims in the rule.");
    }
    if (!matched.ranks_known) {
      refuse("cannot be found in the tensors, as the argument after @ points at no dim. Pass one.");
    }
    const Local::Target& target = local_->splits[mesh_dim].value_or(0);
    if (const auto* name = std::get_if<std::string>(&target)) {
      if (rule_->find_factor(*name) == kNoFactor) {
        refuse("is '", *name, "', which is no factor of ", to_string(*rule_),
               ". Name one, or give the index of a dim of the first operand.");
      }
      return rule_->find_factor(*name);
    }
    const int index = std::get<int>(target);
    const Pattern& pattern = rule_->operands[0];
    const auto first = std::ranges::find(matched.operands, &pattern, &Operand::pattern);
    if (first == matched.operands.end()) {
      refuse("is a dim of ", pattern.argument.text, ", which is no tensor. Name a factor.");
    }
    const auto rank = static_cast<int>(first->dims.size());
    if (index < -rank || index >= rank) {
      refuse("is ", index, ", but ", first->tensor->label(), " has ", rank, " dims. Give one.");
    }
    for (const Extent& extent : first->dims[index < 0 ? index + rank : index].extents) {
      if (extent.factor != kNoFactor) {
        return extent.factor;
      }
    }
    refuse("is dim ", index, " of ", to_string(*rule_, pattern),
           ", which has no name, so nothing says which results are split along it. In the rule, "
           "write a factor for that _, and add '; whole' with its name.");
    return kNoFactor;
  }

  // The size of a dim on each rank of `line`. The other measured ranks must agree.
  [[nodiscard]] Shape lengths_along(const Operand& operand, int dim, const Line& line) const {
    const std::vector<Shape>& shapes = local_->shapes[index_of(operand)];
    Shape lengths(line.count(mesh_), shapes.empty() ? operand.tensor->shape[dim] : Size(-1));
    for (int64_t rank = 0; rank < std::ssize(shapes); ++rank) {
      Size& length = lengths[line.index(mesh_, measured_.coordinate(mesh_, rank))];
      if (length > -1 && length != shapes[rank][dim]) {
        throw ShardingError(concat(
            "dim ", dim, " of ", operand.tensor->label(), " is ", length, " on one rank and ",
            shapes[rank][dim], " on another, but splits does not say that they hold different ",
            "parts of it. If they do, give it a factor in the rule, and name that in splits. ",
            "If they work on unrelated data, ", "leave their mesh dim out of splits."));
      }
      length = shapes[rank][dim];
    }
    return lengths;
  }

  // The ranks that hold different parts of a dim.
  [[nodiscard]] Line line_of_dim(const BoundDim& dim) const {
    Line joined;
    for (const Extent& extent : dim.extents) {
      if (const auto found = lines_.find(extent.factor); found != lines_.end()) {
        std::ranges::copy(found->second.mesh_dims, std::back_inserter(joined.mesh_dims));
      }
    }
    return joined;
  }

  // A dim of size 1 on all ranks is a part, unless another operand shows that the factor is longer.
  [[nodiscard]] bool broadcasts(const Problem& matched, const BoundDim& dim,
                                const Line& line) const {
    const int factor = dim.extents[0].factor;
    const auto is_longer = [&](const Operand& other) {
      const std::optional<int> there = other.dim_of(factor);
      if (!there) {
        return false;
      }
      Size block = 1;  // 0 if only the sizes could tell it
      for (const Extent& extent : other.dims[*there].extents) {
        block = extent.factor == factor ? block : block * extent.size.value_or(0);
      }
      if (is_placed(other)) {
        const Size steps = block > 0 ? (other.tensor->shape[*there] + block - 1) / block : 1;
        return steps != 1 && steps != line.count(mesh_);
      }
      const Shape lengths = lengths_along(other, *there, line_of_dim(other.dims[*there]));
      return std::ranges::any_of(lengths, [&](const Size& length) {
        return block > 0 ? length == 0 || length > block : length != lengths[0];
      });
    };
    return dim.extents.size() == 1 && std::ranges::any_of(matched.operands, is_longer);
  }

  [[nodiscard]] Shape whole_shape(const Problem& matched, const Operand& operand) const {
    Shape shape;
    for (int dim = 0; std::cmp_less(dim, operand.tensor->shape.size()); ++dim) {
      const Line line = operand.pattern == nullptr ? Line() : line_of_dim(operand.dims[dim]);
      const Shape lengths = lengths_along(operand, dim, line);
      if (lengths.size() > 1 && all_are(lengths, 1) &&
          broadcasts(matched, operand.dims[dim], line)) {
        shape.emplace_back(1);
      } else if (local_->shapes[index_of(operand)].empty()) {
        shape.push_back(lengths[0] * line.count(mesh_));
      } else {
        shape.push_back(std::accumulate(lengths.begin(), lengths.end(), Size(0)));
      }
    }
    return shape;
  }

  [[nodiscard]] Problem bind_wholes() const {
    try {
      return bind_problem(*rule_, *call_, members_);
    } catch (const ShardingError& error) {
      throw ShardingError(
          concat(error.what(),
                 " These are the sizes of all ranks' parts together: under local, "
                 "a plain tensor with a split factor is a part, and ints are global."));
    }
  }

  // The lengths of an operand's parts along a factor. None if it tells nothing of them.
  [[nodiscard]] Shape lengths_in(const Operand& operand, int factor) const {
    const std::optional<int> dim = operand.dim_of(factor);
    if (!dim || is_placed(operand) || operand.tensor->shape[*dim] == 0 ||
        local_->shapes[index_of(operand)].empty()) {
      return {};
    }
    return lengths_along(operand, *dim, line_of_dim(operand.dims[*dim]));
  }

  [[nodiscard]] Shape in_steps(const Shape& lengths, const Operand& operand, int factor) const {
    const int dim = operand.dim_of(factor).value_or(0);
    const BoundDim& bound = operand.dims[dim];
    Size step = 1;
    for (const Extent& extent : bound.extents) {
      step = extent.factor == factor ? step : step * extent.size.value_or(0);
    }
    Shape steps;
    Size left = operand.tensor->shape[dim];
    for (const Size& length : lengths) {
      left = left - length;
      if (!(step > 0) || (length % step != 0 && left > 0)) {
        throw ShardingError(concat("the parts of ", operand.tensor->label(), " have lengths ",
                                   lengths, " along ", to_string(*rule_, *bound.written),
                                   ", so one ends inside a step of the split factor. Cut the "
                                   "parts between two of them."));
      }
      steps.push_back((length + step - 1) / step);
    }
    return steps;
  }

  [[nodiscard]] std::shared_ptr<const Parts> parts_of(const Problem& problem, int factor) const {
    const std::string& name = problem.factors[factor].name;
    const Line& line = lines_.at(factor);
    if (std::ranges::all_of(problem.operands, [&](const Operand& operand) {
          const Shape lengths = lengths_in(operand, factor);
          return lengths.empty() || all_are(lengths, lengths[0]);
        })) {
      return nullptr;
    }
    const auto is_shared = [&](const BoundPattern& bound) {
      const std::optional<int> dim = bound.dim_of(factor);
      return dim && line_of_dim(bound.dims[*dim]).mesh_dims != line.mesh_dims;
    };
    if (std::ranges::any_of(problem.operands, is_shared) ||
        std::ranges::any_of(problem.results, is_shared)) {
      throw ShardingError(concat(name, " shares a dim with another split factor, so its parts ",
                                 "must be equally long. Pad them, or split only one of the two."));
    }
    const Operand* model = nullptr;
    Shape known;
    for (const Operand& operand : problem.operands) {
      if (const Shape lengths = lengths_in(operand, factor); !lengths.empty()) {
        const Shape steps = in_steps(lengths, operand, factor);
        if (model != nullptr && steps != known) {
          throw ShardingError(concat(model->tensor->label(), " and ", operand.tensor->label(),
                                     " are cut at different places along ", name,
                                     ". Give each rank the same part of both."));
        }
        model = &operand;
        known = steps;
      }
    }
    return std::make_shared<Parts>(Parts{line.mesh_dims, std::move(known)});
  }

  const Rule* rule_;
  Call* call_;
  const Local* local_;
  Mesh mesh_;
  std::vector<const TensorArgument*> members_;
  Line measured_;
  std::map<int, Line> lines_;  // by factor
};

}  // namespace

Split place_parts(const Rule& rule, Call& call, const std::vector<size_t>& tensors) {
  return Placer(rule, call, tensors).run();
}

// Which mesh dims count does not depend on the plan, so neither does what a gradient means.
void settle_gradients(Call& call) {
  const Local& local = call.local.value_or(Local());
  const Mesh& mesh = call.meshes[0];
  for (size_t i = 0; i < call.tensors.size(); ++i) {
    TensorArgument& tensor = call.tensors[i];
    const TensorArgument& first = call.tensors[tensor.first];
    tensor.first = first.layout == tensor.layout ? tensor.first : i;
    for (int mesh_dim = 0; std::cmp_less(mesh_dim, mesh.size()); ++mesh_dim) {
      const auto is_distributed = [&](const TensorArgument& other) {
        return other.layout.cut_on(mesh_dim) != nullptr ||
               other.layout.pending[mesh_dim] != Pending::kNone;
      };
      const uint32_t bit = 1U << mesh_dim;
      if (!tensor.derives_gradient || mesh[mesh_dim] == 1 || (tensor.unstated & bit) == 0 ||
          is_distributed(tensor) ||
          (!local.splits[mesh_dim] && std::ranges::none_of(call.tensors, is_distributed))) {
        continue;
      }
      if (!local.summed) {
        const std::string& name = local.names[mesh_dim];
        throw ShardingError(concat(
            tensor.label(), " needs a gradient and is the same on the ranks of mesh dim ", name,
            ", which each compute one term of that. Pass local(..., sum_gradients=['", name,
            "']) to sum it here, or sum_gradients=[] if FSDP or DDP reduces it over these ranks."));
      }
      tensor.terms |= bit & ~*local.summed;
    }
  }
}

void follow_parts(Split given, Problem& problem) {
  problem.given_cuts = given.cuts;
  problem.destination = [given = std::move(given)](const Problem& bound, const Mesh& mesh,
                                                   const BoundPattern& result, const Layout&) {
    return cut_layout(bound, mesh, given, result);
  };
}

}  // namespace dtensor_rules
