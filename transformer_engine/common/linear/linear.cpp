// nvte_linear_fwd and nvte_linear_bwd. The PyTorch front end has the same steps in Python, which
// define the results.
#include <algorithm>

#include "linear/side_streams.h"
#include "linear/steps.h"
#include "runtime/tensor.h"

namespace te::linear {
namespace {

// One group's rows, and its x and w with the columnwise copies that `saved` holds.
struct Group {
  Group(const NVTELinear& linear, int index, int device, Workspace& saved)
      : index(index),
        first(linear.offsets[index]),
        rows(linear.offsets[index + 1] - first),
        x(describe_quantized(linear.x, rows, linear.k, device)),
        w(describe_quantized(linear.w, linear.n, linear.k, device)) {
    if (rows > 0 && linear.wants_dw) add_copy(x, true, saved);
    if (rows > 0 && linear.wants_dx && !linear.quantized_weights) add_copy(w, true, saved);
  }

  NVTETensor rows_of(NVTETensor matrix) const {
    const int64_t offset = first * matrix.row_stride * size_of(matrix.dtype);
    matrix.rowwise.data = static_cast<uint8_t*>(matrix.rowwise.data) + offset;
    matrix.rows = rows;
    return matrix;
  }

  int index;
  int64_t first, rows;
  NVTETensor x, w;
};

void run_group(const NVTELinear& linear, const NVTELinearFwd& pass, Group group, Steps& steps) {
  if (group.rows == 0) return;
  const NVTELinearFwdGroup& given = pass.groups[group.index];
  NVTENorm norm = pass.norm ? *pass.norm : NVTENorm{};
  if (norm.mean) norm.mean += group.first;
  if (norm.rstd) norm.rstd += group.first;

  add_copy(group.x, false, steps.temporaries());
  steps.cast(group.rows_of(pass.x), group.x, linear.x, given.x_state,
             {pass.norm ? &norm : nullptr, pass.activation, nullptr, {}, nullptr});
  if (!linear.quantized_weights) {
    add_copy(group.w, false, steps.temporaries());
    steps.cast(given.w, group.w, linear.w, given.w_state);
  }
  const NVTETensor& w = linear.quantized_weights ? given.w : group.w;
  steps.gemm(group.x, false, w, false, group.rows_of(pass.y), 0.f, given.bias);  // [M, K] [N, K]^T
}

void write_zero_gradients(const NVTELinear& linear, const NVTELinearBwdGroup& given, int device,
                          Steps& steps) {
  if (linear.wants_dw) steps.scale(given.dw, given.dw_beta);
  if (!given.dbias.data) return;
  steps.scale(describe_matrix(given.dbias.data, given.dbias.dtype, 1, linear.n, device), 0.f);
}

void run_group(const NVTELinear& linear, const NVTELinearBwd& pass, Group group, Steps& steps) {
  const NVTELinearBwdGroup& given = pass.groups[group.index];
  if (group.rows == 0) return write_zero_gradients(linear, given, pass.dy.device, steps);

  NVTETensor dy = describe_quantized(linear.dy, group.rows, linear.n, pass.dy.device);
  // dbias comes with a cast, so one copy is made even if no GEMM reads it.
  if (linear.wants_dx || !linear.wants_dw) add_copy(dy, false, steps.temporaries());
  if (linear.wants_dw) add_copy(dy, true, steps.temporaries());
  const NVTETensor gradient = group.rows_of(pass.dy);
  steps.cast(
      pass.activation ? group.rows_of(*pass.y) : gradient, dy, linear.dy, given.dy_state,
      {nullptr, pass.activation, pass.activation ? &gradient : nullptr, given.dbias, nullptr});

  const NVTETensor& w = linear.quantized_weights ? given.w : group.w;
  if (linear.wants_dx) steps.gemm(dy, false, w, true, group.rows_of(pass.dx));  // [M, N] [K, N]^T
  if (linear.wants_dw)
    steps.gemm(dy, true, group.x, true, given.dw, given.dw_beta);  // [N, M] [K, M]^T
}

// Returns M.
int64_t check_layer(const NVTELinear& linear) {
  require(linear.n >= 1 && linear.k >= 1, "linear.n is ", linear.n, " and linear.k is ", linear.k,
          "; both must be at least 1");
  require(linear.groups >= 1 && linear.offsets,
          "linear.groups is below 1, or linear.offsets is NULL");
  const int64_t* end = linear.offsets + linear.groups + 1;
  require(linear.offsets[0] == 0 && std::is_sorted(linear.offsets, end),
          "linear.offsets must start at 0 and never decrease");
  return end[-1];
}

void check_rows(const NVTETensor* matrix, const char* name, int64_t rows) {
  require(view_matrix(matrix, name).rows == rows, name, " has ", matrix->rows,
          " rows, but linear.offsets ends at ", rows);
}

// These return the pass's device. The casts and GEMMs check the widths and the groups' tensors.
int check_pass(const NVTELinear& linear, const NVTELinearFwd& pass) {
  const int64_t rows = check_layer(linear);
  check_rows(&pass.x, "x", rows);
  check_rows(&pass.y, "y", rows);
  return pass.x.device;
}

int check_pass(const NVTELinear& linear, const NVTELinearBwd& pass) {
  const int64_t rows = check_layer(linear);
  check_rows(&pass.dy, "dy", rows);
  if (linear.wants_dx) check_rows(&pass.dx, "dx", rows);
  if (pass.activation) check_rows(pass.y, "y", rows);
  return pass.dy.device;
}

size_t saved_bytes(const NVTELinear& linear) {
  Workspace saved(kUnallocated);
  for (int index = 0; index < linear.groups; ++index) Group(linear, index, kNVTEHost, saved);
  return saved.used();
}

int count_lanes(const NVTEStreams& streams) {
  require(streams.side_count == 0 || (streams.side_count > 0 && streams.side),
          "streams.side is NULL, or streams.side_count is negative");
  return std::max(streams.side_count, 1);
}

// Each stream has an equal share of the workspace. Without a workspace this queues nothing, and
// returns the bytes that it needs.
template <class Pass>
size_t run_groups(const NVTELinear& linear, const Pass& pass, int device,
                  const NVTEWorkspace& workspace, const NVTEStreams& streams) {
  require(pass.groups != nullptr, "pass.groups is NULL");
  const int lanes = count_lanes(streams);
  const size_t share = workspace.bytes / lanes / kWorkspaceAlignment * kWorkspaceAlignment;
  Workspace saved(workspace.data ? const_cast<void*>(pass.saved) : kUnallocated);
  size_t needed = 0;
  int lane = 0;
  for (int index = 0; index < linear.groups; ++index) {
    const Group group(linear, index, device, saved);
    const double work = static_cast<double>(group.rows) * linear.n * linear.k;
    const bool as_mxfp8 = linear.fp8_as_mxfp8_from > 0 && work >= linear.fp8_as_mxfp8_from;
    void* memory = workspace.data ? static_cast<uint8_t*>(workspace.data) + lane * share : nullptr;
    Steps steps({linear.precision, nullptr, false, as_mxfp8}, {memory, share},
                {device, streams.side_count > 0 ? streams.side[lane] : streams.main});
    run_group(linear, pass, group, steps);
    needed = std::max(needed, steps.workspace_bytes());
    if (group.rows > 0) lane = (lane + 1) % lanes;
  }
  return needed * lanes;
}

template <class Pass>
NVTEStatus size_pass(const NVTELinear* linear, const Pass* pass, const NVTEStreams& streams,
                     size_t* bytes) {
  return guarded([&] {
    const int device = check_pass(deref(linear, "linear"), deref(pass, "pass"));
    deref(bytes, "bytes") = run_groups(*linear, *pass, device, {}, streams);
  });
}

template <class Pass>
NVTEStatus run_pass(const NVTELinear* linear, const Pass* pass, const NVTEWorkspace& workspace,
                    const NVTEStreams& streams) {
  return guarded([&] {
    const int device = check_pass(deref(linear, "linear"), deref(pass, "pass"));
    if (!workspace.data) {  // which only a pass with nothing to do may leave out
      check_workspace(workspace, run_groups(*linear, *pass, device, {}, streams));
      return;
    }
    check_workspace(workspace, workspace.bytes);
    require(pass->saved ? is_aligned(pass->saved, 16) : saved_bytes(*linear) == 0,
            "pass.saved is NULL or not 16-byte aligned");
    count_lanes(streams);
    const DeviceScope scope(device);
    SideStreams forked(streams, device);
    run_groups(*linear, *pass, device, workspace, streams);
    forked.join();
  });
}

}  // namespace
}  // namespace te::linear

using namespace te;

NVTEStatus nvte_linear_saved_size(const NVTELinear* layer, size_t* bytes) {
  return guarded([&] {
    linear::check_layer(deref(layer, "linear"));
    deref(bytes, "bytes") = linear::saved_bytes(*layer);
  });
}

NVTEStatus nvte_linear_fwd_workspace_size(const NVTELinear* layer, const NVTELinearFwd* pass,
                                          NVTEStreams streams, size_t* bytes) {
  return linear::size_pass(layer, pass, streams, bytes);
}

NVTEStatus nvte_linear_bwd_workspace_size(const NVTELinear* layer, const NVTELinearBwd* pass,
                                          NVTEStreams streams, size_t* bytes) {
  return linear::size_pass(layer, pass, streams, bytes);
}

NVTEStatus nvte_linear_fwd(const NVTELinear* layer, const NVTELinearFwd* pass,
                           NVTEWorkspace workspace, NVTEStreams streams) {
  return linear::run_pass(layer, pass, workspace, streams);
}

NVTEStatus nvte_linear_bwd(const NVTELinear* layer, const NVTELinearBwd* pass,
                           NVTEWorkspace workspace, NVTEStreams streams) {
  return linear::run_pass(layer, pass, workspace, streams);
}
