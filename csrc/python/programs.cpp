// Bindings of plans and programs.

#include <algorithm>
#include <tuple>
#include <utility>

#include "program/carry.h"
#include "python/bindings.h"
#include "python/casters.h"

namespace dtensor_rules {
namespace {

// The rule's name and the signature's, the index and the list's length, the shape, the item size
// and the layout, the first tensor that is the same, and then whether it is mutated, derives a
// gradient, is plain, is admitted, and holds floats, and last its mesh.
using TensorFacts = std::tuple<std::string, std::string, int, int, Shape, int64_t, Layout, size_t,
                               bool, bool, bool, bool, bool, size_t>;

std::shared_ptr<Plan> make_plan(std::shared_ptr<Rule> rule, std::vector<Mesh> meshes,
                                std::vector<TensorFacts> tensors,
                                std::map<std::string, Size> integers, std::set<std::string> numbers,
                                std::vector<ResultKind> results, std::string whole_because,
                                bool is_op, bool declares_writes, std::optional<Local> local,
                                const std::map<size_t, uint32_t>& submeshes) {
  if (results.size() != rule->results.size() || meshes.empty() ||
      std::ranges::any_of(meshes, [](const Mesh& mesh) { return mesh.size() > kMaxMeshDims; })) {
    throw py::value_error(
        "the call does not describe the rule's results, or its mesh is too large");
  }
  Call call{.meshes = std::move(meshes),
            .tensors = {},
            .integers = std::move(integers),
            .numbers = std::move(numbers),
            .results = std::move(results),
            .whole_because = std::move(whole_because),
            .is_op = is_op,
            .declares_writes = declares_writes};
  call.tensors.reserve(tensors.size());
  for (auto& [name, parameter, index, length, shape, item_bytes, layout, first, mutated, gradient,
              plain, admitted, floating, mesh] : tensors) {
    call.tensors.push_back({std::move(name), std::move(parameter), index, length, std::move(shape),
                            item_bytes, std::move(layout),
                            mutated ? Access::kMutate : Access::kRead, gradient, plain, admitted,
                            std::min(first, call.tensors.size()), floating, mesh});
    call.tensors.back().unstated = local && plain ? ~0U : 0;
  }
  for (const auto& [tensor, unstated] : submeshes) {
    call.tensors.at(tensor).unstated = unstated;
    call.tensors.at(tensor).on_submesh = true;
  }
  if (local) {
    local->shapes.resize(call.tensors.size());
    call.local = std::move(local);
  }
  return std::make_shared<Plan>(std::move(rule), std::move(call));
}

void bind_plan(py::module_& m) {
  py::enum_<ResultKind>(m, "ResultKind")
      .value("tensor", ResultKind::kTensor)
      .value("list", ResultKind::kList)
      .value("unknown", ResultKind::kUnknown);
  py::class_<Local>(m, "Local")
      .def(py::init([](std::vector<std::string> names,
                       std::vector<std::optional<Local::Target>> splits,
                       std::optional<uint32_t> summed, std::vector<std::vector<Shape>> shapes) {
        return Local{std::move(names), std::move(splits), summed, std::move(shapes)};
      }));
  py::class_<ResultPlace>(m, "ResultPlace")
      .def_readonly("shape", &ResultPlace::shape)
      .def_property_readonly("layout", [](const ResultPlace& place) { return place.layout; })
      .def_property_readonly("destination",
                             [](const ResultPlace& place) { return place.destination; })
      .def("kernel_shape",
           [](const ResultPlace& place, const Mesh& mesh, const Coordinate& coordinate) {
             return place.kernel_shape(place.shape, mesh, coordinate);
           })
      .def_property_readonly("finished",
                             [](const ResultPlace& place) { return place.finished != 0; })
      .def_property_readonly("scaled",
                             [](const ResultPlace& place) { return !(place.total == 1); });
  py::class_<FactorShare>(m, "FactorShare")
      .def_readonly("name", &FactorShare::name)
      .def_readonly("size", &FactorShare::size)
      .def_readonly("offset", &FactorShare::offset)
      .def_readonly("length", &FactorShare::length)
      .def_readonly("mesh_dims", &FactorShare::mesh_dims);
  py::class_<Plan, std::shared_ptr<Plan>>(m, "Plan")
      .def(py::init(&make_plan))
      .def_property_readonly("problem_count", &Plan::problem_count)
      .def_property_readonly("result_count",
                             [](const Plan& plan) { return plan.rule().results.size(); })
      .def_property_readonly("cost", &Plan::cost)
      .def("choices", &Plan::choices)
      .def("possible_choices", &Plan::possible_choices)
      .def("force", &Plan::force)
      .def("leaves_a_rank_idle", &Plan::leaves_a_rank_idle)
      .def("arrival",
           [](const Plan& plan, size_t tensor) {
             const TensorArgument& facts = plan.call().tensors.at(tensor);
             return std::tuple(facts.shape, facts.layout, facts.terms);
           })
      .def("operand", [](const Plan& plan, size_t tensor) { return plan.operand(tensor).layout; })
      .def(
          "result",
          [](const Plan& plan, size_t index, int element, const std::optional<Shape>& local_shape,
             const Coordinate& coordinate, std::optional<bool> floating) {
            return plan.result(index, element, local_shape ? &*local_shape : nullptr, coordinate,
                               floating);
          },
          py::arg(), py::arg(), py::arg(), py::arg(), py::arg("floating") = py::none())
      .def("mesh_index",
           [](const Plan& plan, int element) { return plan.mesh_index(plan.problem_of(element)); })
      .def("kernel_shape",
           [](const Plan& plan, size_t tensor, const Coordinate& coordinate) {
             const TensorArgument& facts = plan.call().tensors.at(tensor);
             return plan.operand(tensor).kernel_shape(facts.shape, plan.call().meshes[facts.mesh],
                                                      coordinate);
           })
      .def_property_readonly("wants_states",
                             [](const Plan& plan) { return plan.call().last.wanted; })
      .def_property_readonly(
          "omits_states",
          [](const Plan& plan) { return !plan.call().last.wanted && plan.call().last.omitted; })
      .def("shares", &Plan::shares, py::arg(), py::arg("of") = "");
}

template <typename Step>
std::vector<Step> steps_of_kind(const Program& program) {
  std::vector<Step> found;
  for (const CallStep& step : program.steps()) {
    if (const Step* known = std::get_if<Step>(&step)) {
      found.push_back(*known);
    }
  }
  return found;
}

}  // namespace

void bind_programs(py::module_& m) {
  bind_plan(m);
  py::class_<MoveReport>(m, "MoveReport")
      .def_readonly("tensor", &MoveReport::tensor)
      .def_readonly("why", &MoveReport::why)
      .def_readonly("mesh", &MoveReport::mesh)
      .def_property_readonly("kind",
                             [](const MoveReport& report) { return to_string(report.move.kind); })
      .def_property_readonly("mesh_dim",
                             [](const MoveReport& report) { return report.move.mesh_dim; })
      .def_property_readonly("bytes", [](const MoveReport& report) { return report.move.bytes; })
      .def_property_readonly("communicates",
                             [](const MoveReport& report) { return report.move.communicates(); });
  py::class_<SetInt>(m, "SetInt")
      .def_readonly("argument", &SetInt::argument)
      .def_readonly("adds", &SetInt::adds)
      .def_readonly("value", &SetInt::value);
  py::class_<Program, std::shared_ptr<Program>>(m, "Program")
      .def(py::init([](std::shared_ptr<Plan> plan, const Coordinate& coordinate) {
        return Program(std::move(plan), {coordinate});
      }))
      .def_property_readonly("communicates", &Program::communicates)
      .def_property_readonly("communicates_after_kernel", &Program::communicates_after_kernel)
      .def_property_readonly("divided", &Program::divided)
      .def_property_readonly("exchanges", &Program::exchanges)
      .def_property_readonly("carries",
                             [](const Program& program) { return program.carried() != nullptr; })
      .def_property_readonly(
          "rebases", [](const Program& program) { return !steps_of_kind<Rebase>(program).empty(); })
      .def_property_readonly(
          "kernel_calls",
          [](const Program& program) { return steps_of_kind<CallKernel>(program).size(); })
      .def_property_readonly("set_ints", &steps_of_kind<SetInt>)
      .def_property_readonly(
          "reseeds", [](const Program& program) { return !steps_of_kind<Reseed>(program).empty(); })
      .def_property_readonly("runs_collective",
                             [](const Program& program) {
                               return steps_of_kind<CallKernel>(program)[0].collective_dims != 0;
                             })
      .def_property_readonly("writable",
                             [](const Program& program) {
                               std::vector<size_t> found;
                               for (size_t i = 0; i < program.operands().size(); ++i) {
                                 if (!program.operands()[program.operands()[i].source].read_only) {
                                   found.push_back(i);
                                 }
                               }
                               return found;
                             })
      .def("result_elements", &Program::result_elements)
      .def("report_moves", &Program::report_moves)
      .def("report_steps", &Program::report_steps);
}

}  // namespace dtensor_rules
