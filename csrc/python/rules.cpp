// Bindings of the rule engine. dtensor_rules/_C.pyi describes them.

#include <pybind11/stl.h>

#include <algorithm>
#include <cstring>
#include <tuple>

#include "python/bindings.h"
#include "python/size_caster.h"
#include "rules/errors.h"
#include "rules/moves.h"
#include "rules/plan.h"

namespace py = pybind11;

namespace dtensor_rules {
namespace {

void raise(const char* name, const char* message) {
  const auto text = py::reinterpret_steal<py::object>(
      PyUnicode_DecodeUTF8(message, static_cast<Py_ssize_t>(std::strlen(message)), "replace"));
  PyErr_SetObject(py::module_::import("dtensor_rules._errors").attr(name).ptr(), text.ptr());
}

// Role, argument, position in the text, and the factor of a size or an offset.
using Mention = std::tuple<std::string, std::string, size_t, std::string>;

std::vector<Mention> mentions(const Rule& rule) {
  std::vector<Mention> found;
  for (const Pattern& operand : rule.operands) {
    found.emplace_back("operand", operand.argument.text, operand.argument.at, "");
  }
  for (const auto* patterns : {&rule.operands, &rule.results}) {
    for (const Pattern& pattern : *patterns) {
      for (const Dim& dim : pattern.dims) {
        if (dim.index_argument) {
          found.emplace_back("index", dim.index_argument->text, dim.index_argument->at, "");
        }
      }
    }
  }
  for (const auto* clauses : {&rule.sizes, &rule.offsets}) {
    for (const FactorClause& clause : *clauses) {
      found.emplace_back(clauses == &rule.sizes ? "size" : "offset", clause.argument.text,
                         clause.argument.at, clause.factor.text);
    }
  }
  for (const Name& name : rule.plain) {
    found.emplace_back("plain", name.text, name.at, "");
  }
  for (const Name& name : rule.once) {
    found.emplace_back("once", name.text, name.at, "");
  }
  for (const std::vector<Name>& group : rule.linear) {
    for (const Name& name : group) {
      found.emplace_back("linear", name.text, name.at, "");
    }
  }
  return found;
}

void bind_notation(py::module_& m) {
  py::class_<Rule, std::shared_ptr<Rule>>(m, "Rule")
      .def(py::init(&parse_rule))
      .def("__str__", [](const Rule& rule) { return to_string(rule); })
      .def("require_known_sizes", &require_known_sizes)
      .def("point_at", [](const Rule& rule, size_t at, std::string_view problem,
                          std::string_view fix) { return point_at(rule.source, at, problem, fix); })
      .def_readonly("zip", &Rule::zip)
      .def_property_readonly("length", [](const Rule& rule) { return rule.source.size(); })
      .def_property_readonly("mentions", &mentions)
      .def_property_readonly("results",
                             [](const Rule& rule) {
                               std::vector<std::pair<std::string_view, size_t>> results;
                               results.reserve(rule.results.size());
                               for (const Pattern& result : rule.results) {
                                 results.emplace_back(to_string(result.combine),
                                                      result.argument.at);
                               }
                               return results;
                             })
      .def_property_readonly("collective", [](const Rule& rule) {
        std::vector<std::pair<std::string, size_t>> factors;
        factors.reserve(rule.collective.size());
        for (const Name& name : rule.collective) {
          factors.emplace_back(name.text, name.at);
        }
        return factors;
      });
}

size_t hash_of(const Layout& layout) {
  size_t hash = 0;
  for (const Cut& cut : layout.cuts) {
    hash = ((hash * 67 + cut.dim) * 17 + cut.mesh_dim) * 31 + cut.pieces;
  }
  for (const Pending pending : layout.pending) {
    hash = hash * 7 + static_cast<size_t>(pending);
  }
  return hash;
}

Layout make_layout(std::vector<Cut> cuts, const std::vector<Pending>& pending) {
  if (pending.size() > kMaxMeshDims) {
    throw ShardingError(
        concat("the mesh has ", pending.size(), " dims. Use at most ", kMaxMeshDims, "."));
  }
  Layout layout{std::move(cuts), {}};
  std::ranges::copy(pending, layout.pending.begin());
  return layout;
}

void bind_layouts(py::module_& m) {
  py::class_<Cut>(m, "Cut")
      .def(py::init<int, int, int64_t>())
      .def_readonly("dim", &Cut::dim)
      .def_readonly("mesh_dim", &Cut::mesh_dim)
      .def_readonly("pieces", &Cut::pieces);
  py::enum_<Pending>(m, "Pending")
      .value("none", Pending::kNone)
      .value("sum", Pending::kSum)
      .value("avg", Pending::kAverage)
      .value("max", Pending::kMax)
      .value("min", Pending::kMin)
      .value("product", Pending::kProduct)
      .value("foreign", Pending::kForeign);
  py::class_<Layout>(m, "Layout")
      .def(py::init(&make_layout))
      .def_property_readonly("cuts", [](const Layout& layout) { return layout.cuts; })
      .def("pending", [](const Layout& layout, size_t dim) { return layout.pending.at(dim); })
      .def("__hash__", &hash_of)
      .def(
          "__eq__",
          [](const Layout& a, const Layout& b) {
            return a.cuts == b.cuts && a.pending == b.pending;
          },
          py::is_operator());
  py::enum_<Move::Kind>(m, "MoveKind")
      .value("slice", Move::Kind::kSlice)
      .value("to_partial", Move::Kind::kToPartial)
      .value("all_gather", Move::Kind::kAllGather)
      .value("all_reduce", Move::Kind::kAllReduce)
      .value("reduce_scatter", Move::Kind::kReduceScatter)
      .value("all_to_all", Move::Kind::kAllToAll);
  py::class_<Move>(m, "Move")
      .def_readonly("kind", &Move::kind)
      .def_readonly("mesh_dim", &Move::mesh_dim)
      .def_readonly("undone", &Move::undone)
      .def_readonly("made", &Move::made)
      .def_readonly("pending", &Move::pending)
      .def_readonly("joined_length", &Move::joined_length)
      .def_readonly("bytes", &Move::bytes);
  m.def("find_moves", [](const Shape& shape, int64_t item_bytes, const Layout& from,
                         const Layout& to, const Mesh& mesh, const Coordinate& coordinate) {
    return find_moves(shape, item_bytes, canonical(from, shape, mesh), canonical(to, shape, mesh),
                      mesh, &coordinate);
  });
  m.def("chunk_length", &chunk_length);
  m.def("local_shape",
        [](Shape shape, const Layout& layout, const Mesh& mesh, const Coordinate& coordinate) {
          for (int dim = 0; std::cmp_less(dim, shape.size()); ++dim) {
            shape[dim] = local_length(shape[dim], dim, layout.cuts, mesh, coordinate);
          }
          return shape;
        });
  m.def("in_mesh_order", &in_mesh_order);
}

using TensorFacts = std::tuple<std::string, int, int, Shape, int64_t, Layout, bool, bool>;

std::unique_ptr<Plan> make_plan(std::shared_ptr<Rule> rule, Mesh mesh,
                                std::vector<TensorFacts> tensors,
                                std::map<std::string, Size> integers,
                                std::vector<ResultKind> results, std::string whole_because) {
  if (results.size() != rule->results.size() || mesh.size() > kMaxMeshDims) {
    throw py::value_error(
        "the call does not describe the rule's results, or its mesh is too large");
  }
  Call call{std::move(mesh), {}, std::move(integers), std::move(results), std::move(whole_because)};
  call.tensors.reserve(tensors.size());
  for (auto& [name, index, length, shape, item_bytes, layout, mutated, gradient] : tensors) {
    call.tensors.push_back({std::move(name), index, length, std::move(shape), item_bytes,
                            std::move(layout), mutated, gradient});
  }
  return std::make_unique<Plan>(std::move(rule), std::move(call));
}

// By tensor, for those that need any.
std::map<size_t, std::vector<Move>> moves_of(const Plan& plan, const Coordinate& coordinate) {
  std::map<size_t, std::vector<Move>> found;
  const Call& call = plan.call();
  for (size_t i = 0; i < call.tensors.size(); ++i) {
    const TensorArgument& tensor = call.tensors[i];
    std::vector<Move> moves = find_moves(tensor.shape, tensor.item_bytes, tensor.layout,
                                         plan.operand(i).layout, call.mesh, &coordinate);
    if (!moves.empty()) {
      found.emplace(i, std::move(moves));
    }
  }
  return found;
}

void bind_plans(py::module_& m) {
  py::enum_<ResultKind>(m, "ResultKind")
      .value("tensor", ResultKind::kTensor)
      .value("list", ResultKind::kList)
      .value("unknown", ResultKind::kUnknown);
  py::class_<Place>(m, "Place")
      .def_readonly("layout", &Place::layout, py::return_value_policy::copy)
      .def_readonly("divided", &Place::divided);
  py::class_<ResultPlace, Place>(m, "ResultPlace")
      .def_readonly("shape", &ResultPlace::shape)
      .def_property_readonly("weight", [](const ResultPlace& place) -> py::object {
        if (place.total == 1) {
          return py::none();
        }
        return py::make_tuple(place.share, place.total);
      });
  py::class_<FactorShare>(m, "FactorShare")
      .def_readonly("name", &FactorShare::name)
      .def_readonly("size", &FactorShare::size)
      .def_readonly("local_size", &FactorShare::local_size)
      .def_readonly("offset", &FactorShare::offset)
      .def_readonly("mesh_dims", &FactorShare::mesh_dims);
  py::class_<Plan>(m, "Plan")
      .def(py::init(&make_plan))
      .def_property_readonly("problem_count", &Plan::problem_count)
      .def_property_readonly("runs_collective", &Plan::runs_collective)
      .def_property_readonly("cost", &Plan::cost)
      .def("choices", &Plan::choices)
      .def("possible_choices", &Plan::possible_choices)
      .def("force", &Plan::force)
      .def("operand", &Plan::operand)
      .def("moves", &moves_of)
      .def("result",
           [](const Plan& plan, size_t index, int element, const std::optional<Shape>& local_shape,
              const Coordinate& coordinate) {
             return plan.result(index, element, local_shape ? &*local_shape : nullptr, coordinate);
           })
      .def("shares", &Plan::shares)
      .def("reason", &Plan::reason);
}

}  // namespace

void bind_rules(py::module_& m) {
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const RuleError& error) {
      raise("RuleError", error.what());
    } catch (const ShardingError& error) {
      raise("ShardingError", error.what());
    }
  });
  bind_notation(m);
  bind_layouts(m);
  bind_plans(m);
}

}  // namespace dtensor_rules
