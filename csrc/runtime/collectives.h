// Collectives along one mesh dim, for tensors of any dtype, strides and size. All ranks pass
// tensors of one shape. They go through the dispatcher, so torch.compile and dispatch modes see
// them.
#pragma once

#include "runtime/host.h"

namespace dtensor_rules::collectives {

// The tensors of all ranks, along a new first dim.
at::Tensor all_gather(const at::Tensor& tensor, const LocalMesh& mesh, int mesh_dim);
at::Tensor all_to_all(const at::Tensor& stacked, const LocalMesh& mesh, int mesh_dim);
at::Tensor all_reduce(const at::Tensor& tensor, Pending op, const LocalMesh& mesh, int mesh_dim);
// The reduction of what the ranks hold at this rank's index of the first dim.
at::Tensor reduce_scatter(const at::Tensor& stacked, Pending op, const LocalMesh& mesh,
                          int mesh_dim);

// The values of `tensor`. In a trace, they depend on all that the mesh's witness has seen arrive: a
// compiler drops a collective whose result is unused, which may be so on some ranks only.
at::Tensor after_all_sent(const at::Tensor& tensor, const LocalMesh& mesh);

// Whether one of these is running on this thread.
bool is_running();

}  // namespace dtensor_rules::collectives
