// Formulas over lists of tensors, with no gradient. A single call that writes to its arguments is a
// list of one. Every member is checked, and has its kernel, before the first launch.
#include <ATen/core/grad_mode.h>

#include "ops/formula/writes.h"
#include "runtime/registration.h"
#include "runtime/torch_private.h"

namespace torchops {
namespace {

class Foreach {
 public:
  explicit Foreach(bool is_list) : is_list_(is_list) {}

  // Checks the next member, and prepares its launches. Returns false if there is no kernel.
  bool add(const Tensor& handle, at::TensorList given, const Settings& settings) {
    const Formula& formula = Formula::of(handle);
    const Tensors arguments = on_device(formula, given);
    const auto shapes = shapes_of(arguments);
    FormulaCall call(handle, shapes, settings, /*is_meta=*/false);
    call.take_arguments(arguments);
    writes_.add(call);

    Tensors outputs(formula.results());
    for (const Formula::Write& write : formula.writes) {
      outputs.push_back(call[write.input]);
      written_.push_back(arguments[formula.inputs[write.input].argument]);
    }
    if (torch_private::under_a_mode()) {  // see Note [Writes under a mode]
      const Tensors values = forward_pass(handle, arguments, settings);
      if (values.empty()) return false;
      for (size_t i = 0; i < values.size(); ++i) {
        if (outputs[i].defined()) copies_.emplace_back(outputs[i], values[i]);
        outputs[i] = values[i];
      }
    } else if (!prepare_launches(call, outputs)) {
      return false;
    }
    results_.insert(results_.end(), outputs.begin(), outputs.begin() + formula.results());
    return true;
  }

  // Returns each member's new results in turn.
  std::vector<Tensor> run() {
    writes_.check_overlaps();
    for (const Tensor& argument : written_) torch_private::bump_version(argument);
    for (const auto& [destination, value] : copies_) destination.copy_(value);
    for (Batch& stage : stages_) stage.run();
    return std::move(results_);
  }

 private:
  // Copies each 0-d CPU tensor to the formula's GPU: once, however many members share it.
  Tensors on_device(const Formula& formula, at::TensorList given) {
    Tensors arguments(given.begin(), given.end());
    if (formula.device.is_cpu()) return arguments;
    Set written = 0;
    for (const Formula::Write& write : formula.writes) written |= only(write.input);
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (!given[i].is_cpu() || has(formula.arguments_of(written), i)) continue;
      Tensor& copy = moved_[{torch_private::identity(given[i]), formula.device.index()}];
      if (!copy.defined())
        copy = moved_if_scalar(formula.name.c_str(), {"an argument", given[i]}, formula.device);
      arguments[i] = copy;
    }
    return arguments;
  }

  // Every output is computed from the inputs as they were given. A group that reads an input is at
  // least as large as the group that writes it, so the larger groups go first.
  bool prepare_launches(const FormulaCall& call, Tensors& outputs) {
    Groups groups = call.group(kEvery);
    const auto size = [](const Group& group) {
      return std::pair(c10::multiply_integers(group.shape), group.shape.size());
    };
    std::sort(groups.begin(), groups.end(), [&](auto& a, auto& b) { return size(a) > size(b); });
    for (size_t i = 0; i < groups.size(); ++i) {
      if (i == stages_.size()) stages_.emplace_back(/*joins=*/is_list_);
      if (!call.launch(groups[i], 0, outputs, &stages_[i])) return false;
    }
    return true;
  }

  const bool is_list_;
  Writes writes_{is_list_};
  std::vector<Batch> stages_;  // each member's first launch, then each one's second, and so on
  std::vector<Tensor> results_, written_;
  std::vector<std::pair<Tensor, Tensor>> copies_;  // destinations and their values
  std::map<std::pair<const void*, int>, Tensor> moved_;
};

// Each member is of one kind, which is an index into `formulas`, `numbers` and `views`. `arguments`
// has each member's in turn. The first result is false if the caller must run the plain function.
std::tuple<bool, std::vector<Tensor>> foreach (at::TensorList formulas,
                                               std::vector<std::vector<double>> numbers,
                                               std::vector<std::vector<int64_t>> views,
                                               at::IntArrayRef kinds, at::TensorList arguments) {
  const char* op = "torchops._elementwise_foreach";
  if (!can_fuse_formula(arguments)) return {};
  TORCH_CHECK(numbers.size() == formulas.size() && views.size() == formulas.size(), op,
              ": each formula needs its numbers and its views");
  const at::NoGradGuard no_grad;
  Foreach list(kinds.size() > 1);
  for (size_t member = 0; member < kinds.size(); ++member) {
    const size_t kind = kinds[member];
    TORCH_CHECK(kind < formulas.size(), op, ": there is no formula ", kinds[member]);
    const size_t count = Formula::of(formulas[kind]).arguments;
    TORCH_CHECK(count <= arguments.size(), op, ": there are too few tensors");
    try {
      if (!list.add(formulas[kind], arguments.slice(0, count), {numbers[kind], views[kind]}))
        return {};
    } catch (c10::Error& error) {
      if (kinds.size() > 1) error.add_context(c10::str("member ", member, " of the lists"));
      throw;
    }
    arguments = arguments.slice(count);
  }
  TORCH_CHECK(arguments.empty(), op, ": there are too many tensors");
  return {true, list.run()};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, m) {
  define_composite(m,
                   "_elementwise_foreach(Tensor[] formulas, float[][] numbers, int[][] views,"
                   " int[] kinds, Tensor(a!)[] arguments) -> (bool, Tensor[])",
                   TORCH_FN(foreach));
}

}  // namespace torchops
