// Joins the target FORKD_FUZZ_TARGET to libFuzzer, with a mutator for scripts.
#include <google/protobuf/stubs/logging.h>

#include <bit>
#include <cstdlib>
#include <fstream>
#include <random>

#include "tests/fuzz/script.h"
#include "tests/fuzz/target.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace forkd::fuzz {
namespace {

class Mutator {
 public:
  explicit Mutator(unsigned seed) : random_(seed) {}

  std::string mutated(std::string_view input) {
    const Script script(input);
    if (!script.is_whole() || below(16) == 0) return with_bytes_changed(input);
    std::vector<Step> steps = script.steps();
    if (steps.empty()) return new_step().encoded();

    const auto chosen = steps.begin() + below(steps.size());
    std::string changed;
    enum : uint8_t { drop, repeat, move, insert, relabel, ways = 16 };
    switch (below(ways)) {
      case drop:
        steps.erase(chosen);
        break;
      case repeat:
        steps.insert(steps.begin() + below(steps.size() + 1), Step(*chosen));
        break;
      case move:
        std::iter_swap(chosen, steps.begin() + below(steps.size()));
        break;
      case insert:
        steps.insert(steps.begin() + below(steps.size() + 1), new_step());
        break;
      case relabel:
        chosen->kind = new_step().kind;
        break;
      default:
        if (chosen->form == Step::Form::bytes) chosen->bytes = changed = mutated(chosen->bytes);
        chosen->number = changed_number(chosen->number);
    }
    return joined(steps);
  }

  std::string crossed(std::string_view first, std::string_view second) {
    std::vector<Step> steps = Script(first).steps();
    const std::vector<Step> others = Script(second).steps();
    const auto from = others.begin() + below(others.size() + 1);
    steps.insert(steps.begin() + below(steps.size() + 1), from, from + below(others.end() - from + 1));
    return joined(steps);
  }

 private:
  ptrdiff_t below(size_t limit) { return static_cast<ptrdiff_t>(random_() % limit); }

  static std::string joined(const std::vector<Step>& steps) {
    std::string out;
    for (const Step& each : steps) out += each.encoded();
    return out;
  }

  static std::string with_bytes_changed(std::string_view input) {
    constexpr size_t most_growth = 128;
    std::string bytes(input);
    bytes.resize(input.size() + most_growth);
    bytes.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(bytes.data()), input.size(), bytes.size()));
    return bytes;
  }

  uint64_t changed_number(uint64_t number) {
    enum : uint8_t { small, near, near_power, negative, ways = 6 };
    switch (below(ways)) {
      case small:
        return below(16);
      case near:
        return number + below(9) - 4;
      case near_power:
        return (uint64_t{1} << below(64)) + below(3) - 1;
      case negative:
        return -(uint64_t{1} << below(16));
      default:
        // It knows the numbers that the code has compared with.
        LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(&number), sizeof number, sizeof number);
        return number;
    }
  }

  Step new_step() {
    constexpr size_t usual_kinds = 14, highest_field_number = 100;
    return {.kind = static_cast<uint32_t>(1 + below(below(4) == 0 ? highest_field_number : usual_kinds)),
            .form = below(2) == 0 ? Step::Form::varint : Step::Form::bytes,
            .number = changed_number(0)};
  }

  std::mt19937 random_;
};

std::string_view input_at(const uint8_t* data, size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  google::protobuf::SetLogHandler(nullptr);
  if (const char* folder = std::getenv("FORKD_FUZZ_SEEDS")) {
    size_t count = 0;
    for (const std::string& seed : FORKD_FUZZ_TARGET.seeds()) std::ofstream(cat(folder, "/seed-", ++count)) << seed;
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FORKD_FUZZ_TARGET.run(input_at(data, size));
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size, unsigned seed) {
  return Mutator(seed).mutated(input_at(data, size)).copy(reinterpret_cast<char*>(data), max_size);
}

extern "C" size_t LLVMFuzzerCustomCrossOver(const uint8_t* first, size_t first_size, const uint8_t* second,
                                            size_t second_size, uint8_t* out, size_t max_size, unsigned seed) {
  return Mutator(seed)
      .crossed(input_at(first, first_size), input_at(second, second_size))
      .copy(reinterpret_cast<char*>(out), max_size);
}

}  // namespace forkd::fuzz
