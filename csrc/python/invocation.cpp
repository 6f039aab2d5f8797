#include "python/invocation.h"

#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>

namespace dtensor_rules {
namespace {

std::string type_name(py::handle value) {
  return py::str(py::type::handle_of(value).attr("__name__"));
}

bool is_tensor_or_none(PyObject* value) {
  return value == Py_None || THPVariable_Check(value);
}

py::object map_items(py::handle sequence, const auto& change) {
  py::list items;
  for (int i = 0; i < std::ssize(items_of(sequence)); ++i) {
    items.append(change(items_of(sequence)[i], i));
  }
  return like(sequence, items);
}

// One result: a value, or a flat list of tensors.
py::object map_result(py::handle value, int index, Visit visit) {
  const auto is_nested = [](PyObject* item) {
    return !THPVariable_Check(item) && hides_tensor(item, /*any=*/true);
  };
  if (!is_nested(value.ptr()) && !PyDict_Check(value.ptr())) {
    return visit(value, index, kNotInList);
  }
  if (!is_sequence(value) || std::ranges::any_of(items_of(value), is_nested)) {
    throw ContractError(concat("returned a ", is_sequence(value) ? "nested list" : type_name(value),
                               ", whose tensors a rule cannot name. Return a tensor, a list of "
                               "tensors, or a tuple of those."));
  }
  return map_items(value,
                   [&](py::handle item, int element) { return visit(item, index, element); });
}

// The rule lists either all that the function returns, or just the tensors.
py::object map_function_results(size_t count, py::handle results, Visit visit) {
  const bool several = is_sequence(results);
  if (count == 0 ||
      (count == 1 && (!several || std::ranges::all_of(items_of(results), is_tensor_or_none)))) {
    return map_result(results, count == 0 ? Result::kUnlisted : 0, visit);
  }
  PyObject* alone = results.ptr();
  const c10::ArrayRef<PyObject*> items =
      several ? items_of(results) : c10::ArrayRef<PyObject*>(&alone, 1);
  const auto is_listed = [&](PyObject* item) {
    return items.size() == count || item == Py_None || hides_tensor(item, /*any=*/true);
  };
  if (std::cmp_not_equal(std::ranges::count_if(items, is_listed), count)) {
    throw ContractError(
        concat("returned ", items.size(), items.size() == 1 ? " result" : " results",
               ", but the rule has ", count,
               ". Write one [...] after the arrow for each; a list of tensors is one."));
  }
  int next = 0;
  return map_items(results, [&](py::handle item, int /*position*/) {
    return map_result(item, is_listed(item.ptr()) ? next++ : Result::kUnlisted, visit);
  });
}

py::object map_op_results(const std::vector<Prepared::Return>& returns, py::handle results,
                          Visit visit) {
  const auto map_one = [&](py::handle value, int position) {
    const Prepared::Return& declared = returns[position];
    const auto map_tensor = [&](py::handle item, int element) {
      if (!is_tensor_or_none(item.ptr())) {
        throw ShardingError(concat("result ", declared.result,
                                   " is a tensor, but the collective function returned a ",
                                   type_name(item), ". Return what the op returns."));
      }
      return visit(item, declared.result, element);
    };
    if (declared.result == Result::kUnlisted) {
      return py::reinterpret_borrow<py::object>(value);
    }
    return declared.is_list && is_sequence(value) ? py::list(map_items(value, map_tensor))
                                                  : map_tensor(value, kNotInList);
  };
  if (returns.size() < 2) {
    return returns.empty() ? py::none() : map_one(results, 0);
  }
  if (!is_sequence(results) || items_of(results).size() != returns.size()) {
    throw ShardingError(
        concat("the op has ", returns.size(), " results, but the collective function returned a ",
               type_name(results), ". Return a tuple of all ", returns.size(), "."));
  }
  return py::tuple(map_items(results, map_one));
}

[[noreturn]] void refuse_dtensor(int result) {
  throw ShardingError(concat("result ", result,
                             " is a DTensor, though the kernel was given shards. "
                             "Pass every DTensor that it uses as an argument."));
}

bool holds_nothing(py::handle value) {
  return value.is_none() ||
         (is_sequence(value) && std::ranges::all_of(items_of(value), holds_nothing));
}

bool is_last(const Plan& plan, int index) {
  return index != Result::kUnlisted && plan.rule().results[index].combine == Combine::kLast;
}

// The results as the kernel returns them when it is not asked for its states.
py::object without_states(const Prepared& prepared, py::handle results) {
  const Plan& plan = prepared.executable->program->plan();
  const py::object gap = plan.call().last.omitted ? py::object(py::ellipsis()) : py::none();
  py::object left = map_results(prepared, results, [&](py::handle value, int index, int) {
    return is_last(plan, index) ? gap : py::reinterpret_borrow<py::object>(value);
  });
  if (!plan.call().last.omitted || !is_sequence(left)) {
    return left.is(gap) ? py::none() : left;
  }
  py::list kept;
  for (const py::handle item : items_of(left)) {
    if (!item.is(gap)) {
      kept.append(item);
    }
  }
  return kept.size() == 1 ? py::object(kept[0]) : py::tuple(kept);
}

}  // namespace

py::object map_results(const Prepared& prepared, py::handle results, Visit visit, bool as_called) {
  const Program& program = *prepared.executable->program;
  const Plan& plan = program.plan();
  if (plan.call().is_op) {
    return map_op_results(prepared.returns, results, visit);
  }
  const size_t count = plan.rule().results.size();
  if (plan.call().last.wanted || !plan.call().last.omitted ||
      (program.carried() != nullptr && !as_called)) {
    return map_function_results(count, results, visit);
  }
  std::vector<int> indices;
  for (int index = 0; std::cmp_less(index, count); ++index) {
    if (!is_last(plan, index)) {
      indices.push_back(index);
    }
  }
  return map_function_results(
      indices.size(), results, [&](py::handle value, int index, int element) {
        if (value.is_none() && element != kNotInList) {
          throw ContractError("returned None for its state. Remove `else nothing` from the rule.");
        }
        return visit(value, index == Result::kUnlisted ? index : indices[index], element);
      });
}

Invocation::Invocation(std::shared_ptr<const Prepared> prepared, Reading&& reading)
    : prepared_(std::move(prepared)),
      reading_(std::move(reading)),
      frame_(prepared_->executable, reading_.tensors, reading_.flags),
      values_(reading_.values) {
  values_.append(prepared_->defaults.begin(), prepared_->defaults.end());
}

void Invocation::put(Position position, py::object value) {
  if (position.element == kNotInList) {
    values_[position.value] = std::move(value);
    return;
  }
  auto open = std::ranges::find(open_lists_, position.value, &std::pair<size_t, py::list>::first);
  if (open == open_lists_.end()) {
    open = open_lists_.emplace(open, position.value,
                               checked(PySequence_List(values_[position.value].ptr())));
  }
  open->second[position.element] = std::move(value);
}

void Invocation::close_lists() {
  for (const auto& [value, items] : open_lists_) {
    values_[value] = like(values_[value], items);
  }
  open_lists_.clear();
}

void Invocation::set(const SetInt& step) {
  Position position{prepared_->rewritten.at(step.argument.name.text)};
  py::object given = values_[position.value];
  if (const std::optional<int> element = step.argument.element) {
    position.element = *element < 0 ? *element + static_cast<int>(py::len(given)) : *element;
    given = given[py::int_(position.element)];
  }
  const py::object value = py::cast(step.value);
  put(position, step.adds ? given + value : value);
}

void Invocation::set_tensor(const std::string& name, const at::Tensor& tensor) {
  put({prepared_->rewritten.at(name)}, checked(THPVariable_Wrap(tensor)));
}

void Invocation::set_flag(const std::string& name) {
  put({prepared_->rewritten.at(name)}, py::bool_(true));
}

const CallKernel* Invocation::run_to_kernel(py::handle results) {
  if (frame_.wants_results()) {
    std::vector<Result> tensors;
    map_results(*prepared_, results, [&](py::handle value, int index, int element) {
      if (dtensors->holds(value.ptr())) {
        refuse_dtensor(index);
      }
      if (THPVariable_Check(value.ptr()) && index != Result::kUnlisted) {
        tensors.push_back({THPVariable_Unpack(value.ptr()), index, element});
      }
      return py::reinterpret_borrow<py::object>(value);
    });
    frame_.take_results(std::move(tensors));
  }
  const CallKernel* step = frame_.run_to_kernel(*this);
  if (step != nullptr) {
    for (size_t i = 0; i < reading_.positions.size(); ++i) {
      const at::Tensor& shard = frame_.shard(i);
      put(reading_.positions[i], shard.is_same(reading_.tensors[i].local)
                                     ? reading_.owners[2 * i + 1]
                                     : checked(THPVariable_Wrap(shard)));
    }
    close_lists();
  }
  return step;
}

py::object Invocation::call(py::handle kernel) const {
  c10::SmallVector<PyObject*, 12> stack;
  for (const size_t value : prepared_->order) {
    stack.push_back(values_[value].ptr());
  }
  const size_t named = prepared_->keywords.size();
  return checked(PyObject_Vectorcall(kernel.ptr(), stack.data(), stack.size() - named,
                                     named == 0 ? nullptr : prepared_->keywords.ptr()));
}

std::pair<py::tuple, py::dict> Invocation::arguments() const {
  const std::vector<size_t>& order = prepared_->order;
  py::tuple args(order.size() - prepared_->keywords.size());
  py::dict kwargs;
  for (size_t i = 0; i < order.size(); ++i) {
    if (i < args.size()) {
      args[i] = values_[order[i]];
    } else {
      kwargs[prepared_->keywords[i - args.size()]] = values_[order[i]];
    }
  }
  return {std::move(args), std::move(kwargs)};
}

py::object Invocation::finish(py::handle returned) {
  const Program& program = *prepared_->executable->program;
  py::object asked_for;
  if (program.carried() != nullptr && !program.plan().call().last.wanted) {
    asked_for = without_states(*prepared_, returned);
  }
  const py::handle results = asked_for ? asked_for : returned;
  const bool one = program.plan().call().is_op
                       ? prepared_->returns.size() == 1 && prepared_->returns[0].result == 0
                       : program.plan().rule().results.size() == 1;
  if (one && THPVariable_CheckExact(results.ptr())) {
    Result result{THPVariable_Unpack(results.ptr()), 0};
    frame_.finish({&result, 1});
    return checked(THPVariable_Wrap(result.tensor));
  }
  c10::SmallVector<Result, 4> tensors;
  int count = 0;
  std::optional<int> number;
  map_results(
      *prepared_, results,
      [&](py::handle value, int index, int element) {
        if (dtensors->holds(value.ptr())) {
          refuse_dtensor(count);
        }
        if (THPVariable_Check(value.ptr())) {
          tensors.push_back({THPVariable_Unpack(value.ptr()), index, element});
        } else if (!number && program.divided() && !holds_nothing(value) &&
                   (index == Result::kUnlisted ||
                    program.plan().rule().results[index].combine != Combine::kSame)) {
          number = count;
        }
        ++count;
        return py::reinterpret_borrow<py::object>(value);
      },
      /*as_called=*/true);
  frame_.finish({tensors.data(), tensors.size()});
  if (number) {
    throw ShardingError(
        concat("result ", *number,
               " is not a tensor, and may depend on this rank's shard. Write same[] for it in the "
               "rule if all ranks get the same value. Otherwise return it as a tensor, "
               "with sum[] or max[] in the rule, or keep all dims whole with _."));
  }
  size_t next = 0;
  return map_results(
      *prepared_, results,
      [&](py::handle value, int /*index*/, int /*element*/) {
        return THPVariable_Check(value.ptr()) ? checked(THPVariable_Wrap(tensors[next++].tensor))
                                              : py::reinterpret_borrow<py::object>(value);
      },
      /*as_called=*/true);
}

}  // namespace dtensor_rules
