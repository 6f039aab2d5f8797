#include <algorithm>
#include <utility>

#include "notation/errors.h"
#include "plan/problem.h"

namespace dtensor_rules {
namespace {

// How many dims the first and the second `...` stand for.
struct Spans {
  int64_t first = 0;
  int64_t second = 0;
};

class Binder {
 public:
  Binder(const Rule& rule, const Call& call) : rule_(&rule), call_(&call) {}

  Problem& match(const std::vector<const TensorArgument*>& tensors) {
    for (const std::string& name : rule_->factors) {
      problem_.factors.emplace_back().name = name;
    }
    for (const TensorArgument* tensor : tensors) {
      Operand& operand = problem_.operands.emplace_back();
      operand.tensor = tensor;
      operand.pattern = rule_->find_operand(tensor->name);
      operand.shared = call_->zipped && tensor->index == kNotInList;
      problem_.mesh = operand.shared || tensor->plain ? problem_.mesh : tensor->mesh;
    }
    problem_.ranks_known = !call_->any_shapes && match_dims();
    return problem_;
  }

  Problem run(const std::vector<const TensorArgument*>& tensors) && {
    if (match(tensors).ranks_known) {
      find_sizes();
    }
    for (size_t i = 0; i < rule_->results.size(); ++i) {
      BoundPattern& result = problem_.results.emplace_back();
      result.pattern = &rule_->results[i];
      result.shared = call_->zipped && call_->results[i] == ResultKind::kTensor;
      if (problem_.ranks_known) {
        expand(result, spans_);
        std::ranges::for_each(result.dims, [&](BoundDim& dim) { size_result(dim); });
        check_result_index(result, i);
      }
    }
    return std::move(problem_);
  }

 private:
  [[noreturn]] void contradict(const Operand& operand, const std::string& detail) const {
    throw ShardingError(concat(operand.tensor->label(), " has shape ", operand.tensor->shape,
                               ", which does not fit ", to_string(*rule_, *operand.pattern), ": ",
                               detail, ". Correct the argument or the rule."));
  }

  // The index that the `@` of `pattern` gives, counted from the front of `rank` dims.
  [[nodiscard]] std::optional<int64_t> index_of(const Pattern& pattern, int64_t rank) const {
    for (const Dim& dim : pattern.dims) {
      if (dim.index_argument && call_->integers.contains(dim.index_argument->text)) {
        const int64_t index = call_->integers.at(dim.index_argument->text).pin();
        return index < 0 ? index + std::max<int64_t>(rank, 1) : index;
      }
    }
    return std::nullopt;
  }

  // Nothing when the `@` points at no dim: it is None, or the tensor has no dims.
  [[nodiscard]] std::optional<Spans> measure(const Operand& operand) const {
    const Pattern& pattern = *operand.pattern;
    const auto rank = std::ssize(operand.tensor->shape);
    const auto fixed = std::ssize(pattern.dims) - static_cast<int64_t>(pattern.ellipses());
    const auto indexed = pattern.indexed_dim();
    const auto index = index_of(pattern, rank);
    if (indexed && (!index || (rank == 0 && index == 0))) {
      return std::nullopt;
    }
    const int64_t spare = rank - fixed;
    if (spare < 0 || (spare > 0 && pattern.ellipses() == 0)) {
      contradict(operand, concat("that needs ", pattern.ellipses() > 0 ? "at least " : "", fixed,
                                 fixed == 1 ? " dim" : " dims", ", not ", rank));
    }
    if (indexed && index) {
      const auto position = static_cast<int64_t>(*indexed);
      const bool after_ellipsis = std::any_of(pattern.dims.begin(), pattern.dims.begin() + position,
                                              [](const Dim& dim) { return dim.is_ellipsis(); });
      const int64_t first = pattern.ellipses() == 2 ? *index - (position - 1) : spare;
      if (first < 0 || first > spare || *index != position + (after_ellipsis ? first - 1 : 0)) {
        const std::string& name = pattern.dims[*indexed].index_argument.value_or(Name{}).text;
        contradict(operand, concat(name, "=", call_->integers.at(name), " is out of range"));
      }
      return Spans{first, spare - first};
    }
    if (pattern.ellipses() < 2) {
      return Spans{spare, 0};
    }
    if (spare < spans_.second && fixed > 0) {
      contradict(operand, concat("the second ... stands for ", spans_.second, " dims"));
    }
    const int64_t second = std::min(spare, spans_.second);
    return Spans{spare - second, second};
  }

  // Operands with an `@` go first, since they tell the others where the second `...` begins.
  bool match_dims() {
    std::vector<Spans> spans(problem_.operands.size());
    bool placed = false;
    for (const bool indexed : {true, false}) {
      for (size_t i = 0; i < spans.size(); ++i) {
        const Pattern* pattern = problem_.operands[i].pattern;
        if (pattern == nullptr || pattern->indexed_dim().has_value() != indexed) {
          continue;
        }
        placed = placed || (indexed && pattern->ellipses() == 2);
        const auto measured = measure(problem_.operands[i]);
        if (!measured || (pattern->ellipses() == 2 && !placed)) {
          return false;
        }
        spans[i] = *measured;
        spans_ = {std::max(spans_.first, measured->first),
                  std::max(spans_.second, measured->second)};
      }
    }
    for (int64_t i = 0; i < spans_.first + spans_.second; ++i) {
      problem_.factors.emplace_back().name = "...[" + std::to_string(i) + "]";
    }
    for (size_t i = 0; i < spans.size(); ++i) {
      if (problem_.operands[i].pattern != nullptr) {
        expand(problem_.operands[i], spans[i]);
      }
    }
    return true;
  }

  void expand(BoundPattern& bound, Spans spans) const {
    int64_t end = std::ssize(rule_->factors) + spans_.first;
    int64_t count = spans.first;
    for (const Dim& dim : bound.pattern->dims) {
      if (dim.is_ellipsis()) {
        for (int64_t factor = end - count; factor < end; ++factor) {
          bound.dims.push_back({{{static_cast<int>(factor), std::nullopt}}, &dim});
        }
        end += spans_.second;
        count = spans.second;
        continue;
      }
      BoundDim& made = bound.dims.emplace_back();
      made.written = &dim;
      for (const Part& part : dim.parts) {
        made.extents.push_back(
            {part.factor, part.constant == 0 ? std::nullopt : std::optional<Size>(part.constant)});
      }
    }
  }

  void check_result_index(const BoundPattern& result, size_t number) const {
    const auto rank = std::ssize(result.dims);
    const auto index = index_of(*result.pattern, rank);
    if (index && (*index < 0 || *index >= rank || !result.dims[*index].written->index_argument)) {
      throw ShardingError(concat("the @ of result ", number, ", ",
                                 to_string(*rule_, *result.pattern), ", asks for dim ", *index,
                                 ", but the operands put that dim elsewhere. Correct the rule."));
    }
  }

  template <typename Visit>
  void for_each_dim(const Visit& visit) {
    for (Operand& operand : problem_.operands) {
      for (size_t dim = 0; dim < operand.dims.size(); ++dim) {
        visit(operand, dim, operand.tensor->shape[dim]);
      }
    }
  }

  void copy_factor_sizes(BoundDim& dim) const {
    for (Extent& extent : dim.extents) {
      if (extent.factor != kNoFactor) {
        extent.size = problem_.factors[extent.factor].size;
      }
    }
  }

  // The size of a block, if `dim` is a factor followed by numbers or by sizes from arguments.
  [[nodiscard]] std::optional<Size> block_of(const BoundDim& dim) const {
    if (dim.extents.size() < 2 || dim.extents[0].factor == kNoFactor) {
      return std::nullopt;
    }
    Size block = 1;
    for (size_t i = 1; i < dim.extents.size(); ++i) {
      const Extent& extent = dim.extents[i];
      if (!extent.size ||
          (extent.factor == kNoFactor ? dim.written->parts[i].constant == 0
                                      : origins_[extent.factor].second == nullptr)) {
        return std::nullopt;
      }
      block = block * *extent.size;
    }
    return block;
  }

  // A result's last block is as short as an operand's, in proportion and rounded up. An operand
  // with blocks of the same size has the first say.
  void size_result(BoundDim& dim) const {
    copy_factor_sizes(dim);
    const std::optional<Size> block = block_of(dim);
    for (const Operand& operand : problem_.operands) {
      for (const BoundDim& model : operand.dims) {
        if (block && model.shortfall > 0 && model.extents[0].factor == dim.extents[0].factor) {
          const Size own = block_of(model).value_or(1);
          if (own == *block || !(dim.shortfall > 0)) {
            dim.shortfall = model.shortfall * *block / own;
          }
        }
      }
    }
  }

  // The product of the sizes that are known, and the extents whose sizes are not.
  std::pair<Size, std::vector<Extent*>> known_part(BoundDim& dim) const {
    copy_factor_sizes(dim);
    std::pair<Size, std::vector<Extent*>> found{1, {}};
    for (Extent& extent : dim.extents) {
      if (extent.size) {
        found.first = found.first * *extent.size;
      } else {
        found.second.push_back(&extent);
      }
    }
    return found;
  }

  // A dim of size 1 may be broadcasting, so it speaks only for factors that nothing else binds.
  void find_sizes() {
    origins_.resize(problem_.factors.size());
    for (const Mention& mention : rule_->mentions) {
      if (mention.role == Mention::Role::kSize) {
        bind_size_argument(mention);
      }
    }
    while (learn_from_dims(/*groups=*/false, /*ones=*/false) || learn_from_dims(true, false) ||
           learn_from_dims(false, true) || learn_from_dims(true, true)) {
    }
    for_each_dim(
        [&](Operand& operand, size_t dim, const Size& size) { settle(operand, dim, size); });
  }

  void bind_size_argument(const Mention& mention) {
    const auto found = call_->integers.find(mention.label());
    if (found == call_->integers.end() || !(found->second > -1)) {
      return;
    }
    const int factor = rule_->find_factor(mention.factor.text);
    std::optional<Size>& size = problem_.factors[factor].size;
    if (size && *size != found->second) {
      throw ShardingError(concat(found->first, " is ", found->second, ", but ", origin_of(factor),
                                 ". Correct the argument or the rule."));
    }
    size = found->second;
    origins_[factor] = {nullptr, &found->first};
  }

  bool learn_from_dims(bool groups, bool ones) {
    bool learned = false;
    for_each_dim([&](Operand& operand, size_t dim, const Size& size) {
      if ((operand.dims[dim].extents.size() > 1) != groups) {
        return;
      }
      const auto [known, unknown] = known_part(operand.dims[dim]);
      if (unknown.size() == 1 && unknown[0]->factor != kNoFactor && (size == 1) == ones &&
          known > 0 && (size % known == 0 || block_of(operand.dims[dim]))) {
        problem_.factors[unknown[0]->factor].size =
            size % known == 0 ? size / known : size / known + 1;
        origins_[unknown[0]->factor] = {operand.tensor, nullptr};
        learned = true;
      }
    });
    return learned;
  }

  void settle(Operand& operand, size_t index, const Size& size) {
    BoundDim& dim = operand.dims[index];
    const auto [known, unknown] = known_part(dim);
    const auto factor = std::ranges::find_if(
        dim.extents, [](const Extent& extent) { return extent.factor != kNoFactor; });
    if (const auto block = block_of(dim);
        block && unknown.empty() && known > size && *block > known - size) {
      dim.shortfall = known - size;
      return;
    }
    if (factor != dim.extents.end() && factor->size && size == 1 && !(known == 1)) {
      dim.broadcasts = factor->factor;
      dim.extents = {{kNoFactor, 1}};
      return;
    }
    const bool exact = unknown.empty() || known == 0;
    if (exact ? size != known : size % known != 0) {
      std::string detail =
          concat("dim ", index, " is ", size, exact ? ", not " : ", not a multiple of ", known);
      for (const Extent& extent : dim.extents) {
        detail += extent.factor != kNoFactor && extent.size ? "; " + origin_of(extent.factor) : "";
      }
      contradict(operand, detail);
    }
    if (unknown.size() == 1 && unknown[0]->factor == kNoFactor && !exact) {
      unknown[0]->size = size / known;
    }
  }

  [[nodiscard]] std::string origin_of(int index) const {
    const Factor& factor = problem_.factors[index];
    const auto [tensor, argument] = origins_[index];
    return concat(factor.name, " is ", factor.size.value_or(0), " by ",
                  tensor == nullptr ? "the argument " + *argument
                                    : concat(tensor->label(), " of shape ", tensor->shape));
  }

  const Rule* rule_;
  const Call* call_;
  Problem problem_;
  Spans spans_;
  std::vector<std::pair<const TensorArgument*, const std::string*>> origins_;
};

}  // namespace

std::optional<int> BoundPattern::dim_of(int factor) const {
  for (int dim = 0; std::cmp_less(dim, dims.size()); ++dim) {
    if (std::ranges::find(dims[dim].extents, factor, &Extent::factor) != dims[dim].extents.end()) {
      return dim;
    }
  }
  return std::nullopt;
}

Problem match_problem(const Rule& rule, const Call& call,
                      const std::vector<const TensorArgument*>& tensors) {
  return std::move(Binder(rule, call).match(tensors));
}

Problem bind_problem(const Rule& rule, const Call& call,
                     const std::vector<const TensorArgument*>& tensors) {
  return Binder(rule, call).run(tensors);
}

}  // namespace dtensor_rules
