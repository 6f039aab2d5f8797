// Bindings of the notation and of layouts.

#include <algorithm>
#include <cstring>

#include "clauses/table.h"
#include "notation/rule.h"
#include "plan/layout.h"
#include "python/bindings.h"
#include "python/casters.h"

namespace dtensor_rules {
namespace {

// The name or the word in front of it, its position in the text, and for each dim its parts, where
// a part is a factor, a number or `_`, and the argument after its `@` with that one's position.
py::tuple describe(const Rule& rule, const Pattern& pattern) {
  py::list dims;
  for (const Dim& dim : pattern.dims) {
    py::list parts;
    for (const Part& part : dim.parts) {
      parts.append(part.constant != 0
                       ? py::object(py::int_(part.constant))
                       : py::str(part.factor == kNoFactor ? "_" : rule.factors[part.factor]));
    }
    const Name index = dim.index_argument.value_or(Name{});
    dims.append(py::make_tuple(py::tuple(parts), index.text, index.at));
  }
  return py::make_tuple(pattern.argument.text + std::string(to_string(pattern.combine)),
                        pattern.argument.at, dims);
}

auto describe_all(std::vector<Pattern> Rule::* patterns) {
  return [patterns](const Rule& rule) {
    py::list described;
    for (const Pattern& pattern : rule.*patterns) {
      described.append(describe(rule, pattern));
    }
    return described;
  };
}

void bind_notation(py::module_& m) {
  py::enum_<Mention::Role>(m, "Role")
      .value("operand", Mention::Role::kOperand)
      .value("tensor", Mention::Role::kTensor)
      .value("size", Mention::Role::kSize)
      .value("integer", Mention::Role::kInteger)
      .value("flag", Mention::Role::kFlag)
      .value("factor", Mention::Role::kFactor)
      .value("settled_factor", Mention::Role::kSettledFactor);
  py::class_<Mention>(m, "Mention")
      .def_readonly("clause", &Mention::clause)
      .def_readonly("role", &Mention::role)
      .def_readonly("element", &Mention::element)
      .def_property_readonly("label", &Mention::label)
      .def_property_readonly("name", [](const Mention& mention) { return mention.name.text; })
      .def_property_readonly("of", [](const Mention& mention) { return mention.of.text; })
      .def_property_readonly("at", [](const Mention& mention) { return mention.name.at; })
      .def_property_readonly("factor", [](const Mention& mention) { return mention.factor.text; });
  py::class_<Rule, std::shared_ptr<Rule>>(m, "Rule")
      .def(py::init([](std::string_view text) {
        return std::make_shared<Rule>(parse_rule(text, clause_table()));
      }))
      .def("__str__", [](const Rule& rule) { return to_string(rule); })
      .def("require_known_sizes", &require_known_sizes)
      .def("point_at", [](const Rule& rule, size_t at, std::string_view problem,
                          std::string_view fix) { return point_at(rule.source, at, problem, fix); })
      .def_property_readonly("length", [](const Rule& rule) { return rule.source.size(); })
      .def_property_readonly("mentions", [](const Rule& rule) { return rule.mentions; })
      .def_property_readonly("operands", describe_all(&Rule::operands))
      .def_property_readonly("results", describe_all(&Rule::results))
      .def_property_readonly("clauses", [](const Rule& rule) {
        py::dict texts;
        for (size_t i = 0; i < rule.clauses.size(); ++i) {
          texts[py::str(rule.clause_words[i])] = rule.clauses[i]->print();
        }
        return texts;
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
      .def(py::init(
          [](int dim, int mesh_dim, int64_t pieces) { return Cut{dim, mesh_dim, pieces}; }))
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
          "__eq__", [](const Layout& a, const Layout& b) { return a == b; }, py::is_operator())
      .def("describe",
           [](const Layout& layout, const Mesh& mesh) { return to_string(layout, mesh); });
  m.def("local_shape", &local_shape);
  m.def("in_mesh_order", &in_mesh_order);
}

}  // namespace

void set_error(const char* name, const char* message) {
  const auto text = py::reinterpret_steal<py::object>(
      PyUnicode_DecodeUTF8(message, static_cast<Py_ssize_t>(std::strlen(message)), "replace"));
  PyErr_SetObject(py::module_::import("dtensor_rules._errors").attr(name).ptr(), text.ptr());
}

void bind_rules(py::module_& m) {
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const RuleError& error) {
      set_error("RuleError", error.what());
    } catch (const ShardingError& error) {
      set_error("ShardingError", error.what());
    }
  });
  bind_notation(m);
  bind_layouts(m);
}

}  // namespace dtensor_rules
