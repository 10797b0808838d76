// Gives the methods that PyTorch has renamed their newest names.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#ifndef HAS_all_gather_single
#define all_gather_single _allgather_base
#endif
#ifndef HAS_all_gather_single_coalesced
#define all_gather_single_coalesced allgather_into_tensor_coalesced
#endif
#ifndef HAS_reduce_scatter_single
#define reduce_scatter_single _reduce_scatter_base
#endif
#ifndef HAS_reduce_scatter_single_coalesced
#define reduce_scatter_single_coalesced reduce_scatter_tensor_coalesced
#endif
#ifndef HAS_all_to_all_single
#define all_to_all_single alltoall_base
#endif
