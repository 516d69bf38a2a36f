// The prologue of a fused cast: a norm, an activation or an activation's gradient, applied to the
// input before it is quantized.
//
// The cast loads a tile of the input as usual, and the prologue rewrites it in place, a run of N
// values at a time. A prologue object serves one run of columns. For each row, `fetch` loads the
// other inputs, early enough to hide their latency, and operator() applies them to the run.
#pragma once

#include "cast/activation.h"
#include "norm/norm.h"

namespace te {

template <class T>
struct TypeTag {
  using type = T;
};

struct Prologue {
  enum Kind { kNothing, kNorm, kActivation, kGradient } kind;
  bool vectorized;  // runs of 16 bytes are whole and aligned in everything below
  Norm norm;
  Activation activation;
  Matrix whole;     // the activation's input, of which a forward cast loads only the gate
  Matrix gradient;  // of its output
  int half;         // the columns of its output

  // In a gated activation, the `up` column for a gate column, and the reverse.
  TE_HOST_DEVICE int partner_of(int col) const { return col < half ? col + half : col - half; }
  TE_HOST_DEVICE int output_of(int col) const { return col < half ? col : col - half; }
};

template <int N>
TE_HOST_DEVICE void multiply_by(float (&values)[N], const float (&factors)[N]) {
  TE_UNROLL
  for (int i = 0; i < N; ++i) values[i] *= factors[i];
}

// Reads one run of columns of a matrix. A run stays packed while its load is in flight, which
// halves the registers that it takes.
template <class T, int N>
struct Runs {
  using Run = Pack<uint32_t, (N * sizeof(T) + 3) / 4>;

  TE_HOST_DEVICE Runs(const Matrix& matrix, int col)
      : top(matrix.at<T>(0, col)), stride(matrix.row_stride) {}
  TE_HOST_DEVICE Run at(int row) const {
    if constexpr (N == 1) {
      return {{bits_of(widen(top[row * stride]))}};
    } else {
      return Run::load(top + row * stride);
    }
  }

  static TE_HOST_DEVICE void unpack(const Run& run, float (&values)[N]) {
    widen_words<std::conditional_t<N == 1, float, T>>(run, values);
  }

  const T* top;
  int64_t stride;
};

template <class T, int N>
struct NormPrologue {
  static constexpr int kRun = N;

  TE_HOST_DEVICE NormPrologue(const Prologue& prologue, int col) : norm(prologue.norm) {
    norm.load_gains(col, gains);
    if (norm.beta.data) norm.beta.load(col, biases);
  }

  TE_HOST_DEVICE Norm::Row fetch(int row) const { return norm.row(row); }

  TE_HOST_DEVICE void operator()(const Norm::Row& row, float (&values)[N]) const {
    row.standardize(values);
    TE_UNROLL
    for (int i = 0; i < N; ++i) values[i] = values[i] * gains[i] + biases[i];
  }

  const Norm& norm;
  float gains[N], biases[N] = {};
};

template <class T, int N>
struct ActivationPrologue {
  static constexpr int kRun = N;
  using Run = typename Runs<T, N>::Run;

  TE_HOST_DEVICE ActivationPrologue(const Prologue& prologue, int col)
      : activation(prologue.activation), ups(prologue.whole, prologue.partner_of(col)) {}

  TE_HOST_DEVICE Run fetch(int row) const { return activation.gated ? ups.at(row) : Run{}; }

  TE_HOST_DEVICE void operator()(const Run& fetched, float (&values)[N]) const {
    activation.clamp_gate(values);
    activation.apply<false>(values);
    if (!activation.gated) return;
    float up[N];
    ups.unpack(fetched, up);
    activation.clamp_up(up);
    multiply_by(values, up);
  }

  const Activation& activation;
  Runs<T, N> ups;
};

template <class T, int N>
struct GradientPrologue {
  static constexpr int kRun = N;
  using Run = typename Runs<T, N>::Run;
  struct Fetched {
    Run dy, partner;
  };

  TE_HOST_DEVICE GradientPrologue(const Prologue& prologue, int col)
      : activation(prologue.activation),
        gradients(prologue.gradient, prologue.output_of(col)),
        partners(prologue.whole, prologue.partner_of(col)),
        is_gate(col < prologue.half) {}

  TE_HOST_DEVICE Fetched fetch(int row) const {
    return {gradients.at(row), activation.gated ? partners.at(row) : Run{}};
  }

  TE_HOST_DEVICE void operator()(const Fetched& fetched, float (&values)[N]) const {
    float dy[N];
    gradients.unpack(fetched.dy, dy);
    activation.stop_at_clamp(dy, values, is_gate);
    if (!is_gate) {
      partners.unpack(fetched.partner, values);
      activation.clamp_gate(values);
      activation.apply<false>(values);
    } else {
      activation.clamp_gate(values);
      activation.apply<true>(values);
      if (activation.gated) {
        float up[N];
        partners.unpack(fetched.partner, up);
        activation.clamp_up(up);
        multiply_by(values, up);
      }
    }
    multiply_by(values, dy);
  }

  const Activation& activation;
  Runs<T, N> gradients, partners;
  bool is_gate;
};

template <class T, int N, class Body>
TE_HOST_DEVICE void with_run_length(const Prologue& prologue, const Body& body) {
  if (prologue.kind == Prologue::kNorm) body(TypeTag<NormPrologue<T, N>>{});
  if (prologue.kind == Prologue::kActivation) body(TypeTag<ActivationPrologue<T, N>>{});
  if (prologue.kind == Prologue::kGradient) body(TypeTag<GradientPrologue<T, N>>{});
}

// Calls body(TypeTag<P>{}), where P is the prologue's type. Does nothing if there is no prologue.
template <class T, class Body>
TE_HOST_DEVICE void with_prologue(const Prologue& prologue, const Body& body) {
  if (prologue.vectorized) return with_run_length<T, 16 / sizeof(T)>(prologue, body);
  with_run_length<T, 1>(prologue, body);
}

template <class Apply, class Fetched, class T>
TE_HOST_DEVICE void apply_to_run(const Apply& apply, const Fetched& fetched, T* run) {
  float values[Apply::kRun];
  load_run(run, values);
  apply(fetched, values);
  store_run(run, values);
}

}  // namespace te
