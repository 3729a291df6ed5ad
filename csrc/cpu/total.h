// Running sums of many terms, whose own error does not grow with their length.
#pragma once

namespace torchops::cpu {

template <class T>
struct Total;

template <>
struct Total<float> {
  double sum;

  void add(float term) { sum += term; }
  float value() const { return static_cast<float>(sum); }
};

// Nothing portable is wider than double, so this carries its rounding errors (Knuth's two-sum).
template <>
struct Total<double> {
  double sum, error;

  void add(double term) {
    const double next = sum + term;
    const double taken = next - sum;
    error += (sum - (next - taken)) + (term - taken);
    sum = next;
  }
  // An infinite sum has NaN for its error.
  double value() const { return error == error ? sum + error : sum; }
};

}  // namespace torchops::cpu
