// Collectives along one mesh dim, for tensors of any dtype, strides and size. All ranks pass
// tensors of one shape, except for the first dim in `exchange`. They go through the dispatcher, so
// torch.compile and dispatch modes see them.
#pragma once

#include "runtime/host.h"

namespace dtensor_rules::collectives {

// The tensors of all ranks, along a new first dim.
at::Tensor all_gather(const at::Tensor& tensor, const LocalMesh& mesh, int mesh_dim);
at::Tensor all_to_all(const at::Tensor& stacked, const LocalMesh& mesh, int mesh_dim);
// Sends `sent[i]` consecutive rows to rank i, and returns the `received[i]` from each, in order.
at::Tensor exchange(const at::Tensor& rows, const Shape& sent, const Shape& received,
                    const LocalMesh& mesh, int mesh_dim);
at::Tensor all_reduce(const at::Tensor& tensor, Pending op, const LocalMesh& mesh, int mesh_dim);
// The reduction of what the ranks hold at this rank's index of the first dim.
at::Tensor reduce_scatter(const at::Tensor& stacked, Pending op, const LocalMesh& mesh,
                          int mesh_dim);

// A compiler drops a collective whose result is unused, and moves one of the backward pass into the
// forward graph if it sends constants. Either may be so on some ranks only. So in a trace, the
// values that `after_witness` returns, which are those of `tensor`, depend on all that the witness
// was shown.
void show_witness(const at::Tensor& tensor, const LocalMesh& mesh);
at::Tensor after_witness(const at::Tensor& tensor, const LocalMesh& mesh);

// Whether one of these is running on this thread.
bool is_running();

}  // namespace dtensor_rules::collectives
