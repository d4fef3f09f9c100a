// Routes over a limit: pruning drops them, and SWIPE (Ma et al. 2022, BaGuaLu) sends them to ranks with room.
#include "routing/queues.cuh"

namespace moelab {
namespace {

// Routes arrive in `order`, or without one slot by slot.
struct ArrivalKeys {
  const int64_t *ids, *order;
  int length, num_keys, num_tokens, top_k;
  __device__ int route(int item) const { return order ? order[item] : item % num_tokens * top_k + item / num_tokens; }
  __device__ int operator()(int item) const { return key_of_id(ids[route(item)], num_keys - 1); }
};

__global__ void prune_kernel(Queues<ArrivalKeys> queues, const int64_t* limits, int64_t limit_stride, int64_t* served) {
  queues.count();
  queues.visit([&](int item, int key, int place) {
    if (key < 0) return;
    served[queues.keys.route(item)] = key < queues.keys.num_keys - 1 && place < limits[key * limit_stride] ? key : -1;
  });
}

Tensor prune(Tensor ids, Tensor limits, std::optional<Tensor> order) {
  const Device device(ids);
  ids = dense(ids), order = dense(order);
  const int length = count_routes(ids), num_keys = limits.numel() + 1, num_tokens = ids.size(0), top_k = ids.size(1);
  STD_TORCH_CHECK(!order || order->numel() == length, "the order has ", order->numel(), " routes, not ", length);
  const Tensor served = device.empty(ScalarType::Long, num_tokens, top_k);
  const ArrivalKeys keys{in<int64_t>(ids), in<int64_t>(order), length, num_keys, num_tokens, top_k};
  launch_on_queues(device, prune_kernel, keys, in<int64_t>(limits), limits.stride(0), out<int64_t>(served));
  return served;
}

struct RankKeys {
  const int64_t* ids;
  int length, num_keys, experts_each;
  __device__ int operator()(int token) const {
    return key_of_id(ids[token], int64_t{num_keys - 1} * experts_each) / experts_each;
  }
};

__device__ int64_t excess(int64_t amount, int64_t limit) { return max(amount - limit, int64_t{0}); }

__global__ void swipe_kernel(Queues<RankKeys> queues, const int64_t* room, const int64_t* lower, const int64_t* total,
                             int local_expert, int64_t* moved, int64_t* left) {
  const int num_ranks = queues.keys.num_keys - 1;
  queues.count();

  // The queues' lengths tell how many routes were displaced before this warp's, so no second scan is needed.
  int64_t earlier = 0, overflow = 0;
  for (int rank = lane(); rank < num_ranks; rank += kLanes) {
    earlier += excess(lower[rank] + queues.ahead()[rank], room[rank]);
    overflow += excess(total[rank], room[rank]);
  }
  earlier = warp_sum(earlier), overflow = warp_sum(overflow);

  queues.visit([&](int token, int rank, int place) {
    const bool displaced = rank >= 0 && rank < num_ranks && lower[rank] + place >= room[rank];
    const unsigned all = __ballot_sync(kWholeWarp, displaced);
    if (displaced) {
      int64_t waiting = earlier + __popc(all & ((1u << lane()) - 1));
      int refuge = 0;
      while (refuge < num_ranks && (waiting -= excess(room[refuge], total[refuge])) >= 0) ++refuge;
      moved[token] = int64_t{refuge} * queues.keys.experts_each + local_expert;
    } else if (rank >= 0) {
      moved[token] = queues.keys.ids[token];
    }
    earlier += __popc(all);
  });

  if (grid_thread() != 0) return;
  for (int rank = 0; rank < num_ranks; ++rank) {
    const int64_t spare = excess(room[rank], total[rank]);
    left[rank] = excess(spare, overflow);
    overflow = excess(overflow, spare);
  }
}

std::tuple<Tensor, Tensor> swipe(Tensor ids, Tensor room, Tensor lower, Tensor total, int64_t experts_each,
                                 int64_t local_expert) {
  const Device device(ids);
  ids = dense(ids), room = dense(room), lower = dense(lower), total = dense(total);
  const Tensor moved = device.empty(ScalarType::Long, ids.numel()), left = device.empty(ScalarType::Long, room.numel());
  const RankKeys keys{in<int64_t>(ids), count_routes(ids), static_cast<int>(room.numel() + 1),
                      static_cast<int>(experts_each)};
  launch_on_queues(device, swipe_kernel, keys, in<int64_t>(room), in<int64_t>(lower), in<int64_t>(total), local_expert,
                   out<int64_t>(moved), out<int64_t>(left));
  return {moved, left};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(moelab, CUDA, m) {
  m.impl("prune", TORCH_BOX(&prune));
  m.impl("swipe", TORCH_BOX(&swipe));
}

}  // namespace moelab
