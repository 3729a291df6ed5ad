// The forward and the backward of a user's formula, as helper ops. Each checks its tensors.
#include "ops/formula/call.h"
#include "runtime/allocation.h"
#include "runtime/registration.h"

namespace torchops {
namespace {

bool any_is_meta(at::TensorList tensors) {
  return std::any_of(tensors.begin(), tensors.end(), std::mem_fn(&Tensor::is_meta));
}

std::vector<Tensor> forward_op(int64_t serial, at::TensorList arguments,
                               c10::ArrayRef<double> numbers, at::IntArrayRef views) {
  const Tensor handle = Formula::handle_of(serial);
  const auto shapes = shapes_of(arguments);
  FormulaCall call(handle, shapes, {numbers, views}, any_is_meta(arguments));
  call.take_arguments(arguments);
  Tensors outputs(call.formula.outputs.size());
  for (const Group& group : call.group(kEvery)) {
    if (!call.launch(group, 0, outputs)) return {};
  }
  return as_vector(std::move(outputs));
}

// Note [Packed gradients]
// Autograd would give each view of an argument a gradient of its own, and then copy them all into
// one. Here that one is allocated first, and the kernel writes each part where it belongs. It is
// zeroed only if the parts leave gaps. A part that overlaps another is written apart, and added.
//
// Sets `parts` to the view of `gradient` for each of `inputs`. Returns those of them that a kernel
// may write directly.
Set pack(const FormulaCall& call, Set inputs, const Tensor& gradient, Tensors& parts) {
  Set direct = 0;
  int64_t covered = 0;
  for (size_t i = 0; i < call.inputs; ++i) {
    if (!has(inputs, i)) continue;
    parts[i] = call.views[i].of(gradient);
    bool overlaps = false;
    for (size_t other = 0; other < i && has_work(parts[i]); ++other) {
      overlaps |= has(direct, other) && has_work(parts[other]) &&
                  may_overlap(region(parts[i]), region(parts[other]));
    }
    if (overlaps) continue;
    direct |= only(i);
    covered += parts[i].numel();
  }
  if (covered < gradient.numel()) gradient.zero_();
  return direct;
}

// A launch for each group, and then a gradient for each argument. Empty if there is no kernel.
Tensors launch_backward(const FormulaCall& call, const Groups& groups, Set wanted,
                        at::TensorList saved, c10::ArrayRef<at::DimVector> shapes,
                        const Tensor& handle) {
  Formula& formula = call.formula;
  Tensors gradients(shapes.size());  // by argument
  Tensors parts(call.inputs);        // by input: where its gradient goes, once that is known
  Set unwritten = 0;                 // the parts that the next launch may write directly
  const auto written_by = [&](const Group& group) {
    return formula.effects(handle, {group.outputs, wanted}).writes >> call.gradients;
  };

  Set viewed = 0, reached = 0;
  for (size_t i = 0; i < call.inputs; ++i) viewed |= call.views[i].is_whole() ? 0 : only(i);
  for (const Group& group : groups) reached |= viewed ? written_by(group) : 0;
  for (size_t i = 0; i < call.inputs; ++i) {
    const auto& [name, dtype, argument] = formula.inputs[i];
    if (!has(viewed & reached, i) || gradients[argument].defined()) continue;
    const auto sizes = c10::fromIntArrayRefKnownNonNegative(shapes[argument]);
    gradients[argument] = saved[argument].defined() && !call.device.is_meta()
                              ? unfilled_like(saved[argument], dtype)
                              : unfilled(sizes, at::device(call.device).dtype(dtype));
    unwritten |=
        pack(call, reached & formula.inputs_of(only(argument)), gradients[argument], parts);
  }

  c10::SmallVector<std::pair<size_t, Tensor>, 2> later;  // terms to add once all are written
  for (const Group& group : groups) {
    const Set direct = unwritten ? unwritten & written_by(group) : 0;
    unwritten &= ~direct;
    Tensors written(call.inputs);
    for (size_t i = 0; direct >> i; ++i) written[i] = has(direct, i) ? parts[i] : Tensor();
    if (!call.launch(group, wanted, written)) return {};
    for (size_t i = 0; i < call.inputs; ++i) {
      if (!written[i].defined() || has(direct, i)) continue;
      if (parts[i].defined()) {
        later.emplace_back(i, std::move(written[i]));
      } else {
        gradients[formula.inputs[i].argument] = parts[i] = std::move(written[i]);
      }
    }
  }
  for (const auto& [i, term] : later) parts[i].add_(term);
  return gradients;
}

Tensors run_backward(const Tensor& handle, at::TensorList saved, at::TensorList grads,
                     c10::ArrayRef<at::DimVector> shapes, const Settings& settings, Set wanted) {
  FormulaCall call(handle, shapes, settings, any_is_meta(grads));
  const Formula& formula = call.formula;
  const size_t outputs = formula.outputs.size();
  wanted = formula.inputs_of(wanted);
  TORCH_CHECK(wanted && grads.size() == outputs && call.saved + outputs <= kMaxSlots &&
                  saved.size() == shapes.size() + (formula.saved_outputs ? outputs : 0),
              formula.name, ": the backward's arguments do not fit the formula");
  call.take_arguments(saved);
  Set present = 0;
  for (size_t i = 0; i < outputs; ++i) {
    const Formula::Output& output = formula.outputs[i];
    call.take(call.inputs + i, grads[i], output);
    if (formula.saved_outputs) call.take(call.saved + i, saved[shapes.size() + i], output);
    if (grads[i].defined() && (output.reaches & wanted)) present |= only(i);
  }
  return launch_backward(call, call.group(present), wanted, saved, shapes, handle);
}

MaybeTensors backward_op(int64_t serial, const MaybeTensors& saved, const MaybeTensors& grads,
                         std::vector<std::vector<int64_t>> sizes, c10::ArrayRef<double> numbers,
                         at::IntArrayRef views, Set wanted) {
  std::vector<at::DimVector> shapes;
  for (const auto& each : sizes) shapes.emplace_back(each.begin(), each.end());
  return optionals(run_backward(Formula::handle_of(serial), tensors_in(saved), tensors_in(grads),
                                shapes, {numbers, views}, wanted));
}

}  // namespace

Tensors forward_pass(const Tensor& handle, at::TensorList arguments, const Settings& settings) {
  auto outputs =
      call_helper<forward_op>("torchops::_elementwise_forward", Formula::of(handle).serial,
                              arguments, settings.numbers, settings.views);
  return Tensors(std::make_move_iterator(outputs.begin()), std::make_move_iterator(outputs.end()));
}

Tensors backward_pass(const Tensor& handle, at::TensorList saved, at::TensorList grads,
                      c10::ArrayRef<at::DimVector> shapes, const Settings& settings, Set wanted) {
  // Making the helper op's lists shows in the time of a small call.
  if (is_unobserved()) return run_backward(handle, saved, grads, shapes, settings, wanted);
  std::vector<std::vector<int64_t>> sizes;
  for (const at::DimVector& shape : shapes) sizes.emplace_back(shape.begin(), shape.end());
  return tensors_in(call_helper<backward_op>(
      "torchops::_elementwise_backward", Formula::of(handle).serial, optionals(saved),
      optionals(grads), sizes, settings.numbers, settings.views, wanted));
}

TORCH_LIBRARY_FRAGMENT(torchops, m) {
  define_helper<forward_op>(
      m,
      "_elementwise_forward(int formula, Tensor[] arguments, float[] numbers, int[] views)"
      " -> Tensor[]");
  define_helper<backward_op>(
      m,
      "_elementwise_backward(int formula, Tensor?[] saved, Tensor?[] grads, int[][] shapes,"
      " float[] numbers, int[] views, int wanted) -> Tensor?[]");
}

}  // namespace torchops
