// The instruction sets that were compiled, and which of them this processor has.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels/kernels.h"

#ifdef __x86_64__
#include <cpuid.h>

// Before version 18, Clang's `__builtin_cpu_supports` does not know this feature.
inline bool has_f16c() {
  unsigned a, b, c, d;
  return __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}
#endif

namespace dtype_bridge {

// CMake writes a line `SET(name, is_supported)` to this file for each set that it compiles.
#define SET(name, is_supported) extern const InstructionSet name##_set;
#include "compiled_sets.inc"
#undef SET

struct CompiledSet {
  std::string name;
  const InstructionSet* kernels;
  bool is_supported;
};

// The fastest comes first.
inline const std::vector<CompiledSet>& compiled_sets() {
  static const auto all = [] {
    std::vector<CompiledSet> sets = {
#define SET(name, is_supported) {#name, &name##_set, is_supported},
#include "compiled_sets.inc"
#undef SET
    };
    std::sort(sets.begin(), sets.end(),
              [](const auto& a, const auto& b) { return a.kernels->rank > b.kernels->rank; });
    return sets;
  }();
  return all;
}

inline std::vector<std::string> instruction_sets(bool supported_only) {
  std::vector<std::string> names;
  for (const CompiledSet& set : compiled_sets()) {
    if (set.is_supported || !supported_only) names.push_back(set.name);
  }
  return names;
}

inline const InstructionSet& set_named(const std::string& name) {
  for (const CompiledSet& set : compiled_sets()) {
    if (set.is_supported && set.name == name) return *set.kernels;
  }
  throw std::invalid_argument("this processor lacks that instruction set");
}

}  // namespace dtype_bridge
