// Reads the arguments of a call, once, for the cache and for the interpreter.
#pragma once

#include <ATen/core/Generator.h>

#include <cstdint>
#include <vector>

#include "python/dtensors.h"
#include "python/lru_cache.h"

namespace dtensor_rules {

// Where a tensor stands among the arguments.
struct Position {
  size_t value = 0;
  int element = kNotInList;
};

struct Reading {
  CacheKey key;                            // all that a program depends on
  c10::SmallVector<py::object, 8> values;  // the positional arguments, then the keywords'
  std::vector<Sharded> tensors;
  c10::SmallVector<py::object, 8> owners;   // for each of those, the tensor and then its shard
  c10::SmallVector<Position, 8> positions;  // of the tensors
  std::vector<at::Generator> generators;
  uint64_t flags = 0;  // a hash of the bools and strings
  bool cacheable = true;
  bool distributed = false;  // some tensor is a DTensor
  bool unusual = false;      // DTensors may be hidden, or torch.func is transforming the call
};

class Reader {
 public:
  explicit Reader(bool above_autograd) : above_autograd_(above_autograd) {}

  // Says which arguments' values a program depends on. It depends on the types of all.
  void key_by(std::vector<size_t> positions, py::frozenset names);
  // `kwargs` may be null.
  Reading read(PyObject* args, PyObject* kwargs);

 private:
  void read_value(PyObject* value, bool keyed, int element, Reading& call);
  void read_constant(PyObject* value, Reading& call);
  void read_tensor(PyObject* value, int element, Reading& call) const;

  bool above_autograd_;
  std::vector<size_t> keyed_positions_;
  py::frozenset keyed_names_{py::tuple()};
  py::dict constants_;
  int64_t constant_count_ = 0;
};

// Whether a container, or an object that is not callable, holds a DTensor; or any tensor.
bool hides_tensor(PyObject* value, bool any);

}  // namespace dtensor_rules
