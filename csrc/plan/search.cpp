#include "plan/search.h"

#include <algorithm>
#include <utility>

namespace dtensor_rules {
namespace {

// Larger meshes get less, since there the search cannot finish anyway and each candidate is dearer.
int candidate_budget(const Mesh& mesh) {
  return mesh.size() <= 4 ? 1024 : 128;
}

struct Option {
  Choice choice;
  Cost floor;
};

class Search {
 public:
  Search(const Problem& problem, const Mesh& mesh, const std::vector<Demand>& demands)
      : problem_(&problem),
        mesh_(&mesh),
        costs_(problem, mesh),
        options_(mesh.size()),
        rest_(mesh.size() + 1),
        choices_(mesh.size()),
        fallback_(std::ranges::find(demands, Demand::kSplit) == demands.end()) {
    for (int mesh_dim = static_cast<int>(mesh.size()) - 1; mesh_dim >= 0; --mesh_dim) {
      std::vector<Option>& options = options_[mesh_dim];
      for (const Choice choice : open_choices(problem, costs_, mesh_dim, demands[mesh_dim])) {
        options.push_back({choice, costs_.floor(mesh_dim, choice)});
      }
      std::ranges::stable_sort(options, {}, &Option::floor);
      rest_[mesh_dim] = rest_[mesh_dim + 1] + (options.empty() ? Cost{} : options[0].floor);
    }
  }

  std::optional<Split> run() && {
    budget_ = candidate_budget(*mesh_);
    descend(0, {}, /*free_only=*/true);
    if (!best_ || best_->first.bytes > 0) {
      budget_ = 1;
      descend(0, {}, false);
      if (fallback_) {
        consider(std::vector<Choice>(mesh_->size()));
      }
      improve();
      budget_ = candidate_budget(*mesh_);
      descend(0, {}, false);
    }
    return best_ ? std::optional(std::move(best_->second)) : std::nullopt;
  }

 private:
  bool consider(const std::vector<Choice>& choices) {
    auto found = costs_.best_split(choices);
    if (!found || (best_ && !(found->first < best_->first))) {
      return false;
    }
    best_ = std::move(found);
    return true;
  }

  // An obstacle to the first cuts of a factor stays when more follow. That to a joint cut may go.
  [[nodiscard]] bool is_barred(Choice choice) const {
    return choice.kind == Choice::Kind::kSplit && !costs_.has_variants(choice.index) &&
           problem_->factors[choice.index].outer == kNoFactor &&
           find_obstacle(*problem_, *mesh_, costs_.make_split(choices_, 0), choice.index) !=
               Obstacle::kNone;
  }

  void descend(size_t mesh_dim, const Cost& so_far, bool free_only) {
    if (mesh_dim == mesh_->size()) {
      --budget_;
      consider(choices_);
      return;
    }
    for (const Option& option : options_[mesh_dim]) {
      const Cost least = so_far + option.floor + rest_[mesh_dim + 1];
      if (budget_ <= 0 || (free_only && least.bytes > 0) || (best_ && !(least < best_->first))) {
        break;
      }
      choices_[mesh_dim] = option.choice;
      if (!is_barred(option.choice)) {
        descend(mesh_dim + 1, so_far + option.floor, free_only);
      }
    }
    choices_[mesh_dim] = {};
  }

  // Changes one mesh dim at a time for as long as that helps.
  void improve() {
    for (bool improved = best_.has_value(); improved;) {
      improved = false;
      for (size_t mesh_dim = 0; mesh_dim < mesh_->size(); ++mesh_dim) {
        for (const Option& option : options_[mesh_dim]) {
          if (best_ && option.choice != best_->second.choices[mesh_dim]) {
            std::vector<Choice> choices = best_->second.choices;
            choices[mesh_dim] = option.choice;
            improved = consider(choices) || improved;
          }
        }
      }
    }
  }

  const Problem* problem_;
  const Mesh* mesh_;
  Costs costs_;
  std::vector<std::vector<Option>> options_;  // by mesh dim, cheapest first
  std::vector<Cost> rest_;                    // the least that this and later mesh dims add
  std::vector<Choice> choices_;
  bool fallback_;
  int budget_ = 0;
  std::optional<std::pair<Cost, Split>> best_;
};

}  // namespace

std::vector<Choice> open_choices(const Problem& problem, const Costs& costs, int mesh_dim,
                                 Demand demand) {
  std::vector<Choice> choices;
  const auto offer = [&](Choice choice) {
    if (costs.is_open(mesh_dim, choice) && std::ranges::find(choices, choice) == choices.end()) {
      choices.push_back(choice);
    }
  };
  if (demand != Demand::kSplit) {
    offer({});
  }
  const bool distributed = std::ranges::any_of(problem.operands, [&](const Operand& operand) {
    const Layout& layout = operand.tensor->layout;
    return layout.cut_on(mesh_dim) != nullptr || layout.pending[mesh_dim] != Pending::kNone;
  });
  if (demand == Demand::kReplicate || (demand == Demand::kAny && !distributed)) {
    return choices;
  }
  // In the order of the dims, so that a tie goes to the outermost.
  for (const Operand& operand : problem.operands) {
    for (const BoundDim& dim : operand.dims) {
      for (const Extent& extent : dim.extents) {
        if (extent.factor != kNoFactor) {
          offer({Choice::Kind::kSplit, extent.factor});
        }
        if (extent.factor != kNoFactor && problem.factors[extent.factor].outer != kNoFactor) {
          offer({Choice::Kind::kSplit, extent.factor, /*joint=*/true});
        }
      }
    }
  }
  for (int group = 0; demand == Demand::kAny && std::cmp_less(group, problem.linear.size());
       ++group) {
    offer({Choice::Kind::kLinear, group});
  }
  return choices;
}

std::optional<Split> find_split(const Problem& problem, const Mesh& mesh,
                                const std::vector<Demand>& demands) {
  return Search(problem, mesh, demands).run();
}

}  // namespace dtensor_rules
