"""Which ranks run each expert, from measured load: the problem of DeepSeek's EPLB.

A table is bool [R, E], and its peak is the load of its busiest rank. The lowest peak is NP-hard to find, so greedy
tables are improved by local search. Loads are integers throughout: every machine must arrive at the same table.
"""

import heapq
import math

import torch
from torch import Tensor

from moelab.checks import check_choice, check_count, check_tensor
from moelab.parallel.hosts import home_table
from moelab.parallel.matching import best_matching

_TOTAL = 2**30  # of the loads, so that sums of squares fit int64
_PARTNERS = 8  # ranks that the busiest one tries to trade with: so many of the lightest, and of those with room


def place_experts(
    load: Tensor, num_ranks: int, *, spare: int = 0, num_groups: int = 1, num_nodes: int = 1, move: bool = True
) -> Tensor:
    """Bool [R, E] on the CPU: the ranks that run each expert, chosen to lighten the busiest rank.

    `load` [E] is each expert's routes, which its hosts share evenly. Every expert has a host, and a rank hosts from one
    to E / R + `spare`. The busiest rank is never busier than in the plain layout, with expert e on rank e // (E / R).

    If `num_nodes` divides `num_groups`, each group of neighbouring experts stays within one node, replicas included.
    Without `move`, every expert also stays on its rank of the plain layout. A rank fetches the weights of any other
    expert that it hosts, so slots stay empty where a replica would not help, and equal ranks are labelled so that as
    many experts as possible are at home.
    """
    _check(load, num_ranks, spare, num_groups, num_nodes, move)
    num_nodes = 1 if num_groups % num_nodes else num_nodes
    with torch.device("cpu"):  # whatever the default device
        return _across_nodes(_whole(load), num_ranks, spare, num_groups, num_nodes, move)


def _across_nodes(load: Tensor, num_ranks: int, spare: int, num_groups: int, num_nodes: int, move: bool) -> Tensor:
    num_experts = len(load)
    homes, slots = home_table(num_ranks, num_experts), min(num_experts // num_ranks + spare, num_experts // num_nodes)

    # Even nodes need not give even ranks, so the groups are also tried where they are.
    divisions = [home_table(num_nodes, num_groups)]
    if move and num_nodes > 1:
        divisions.append(_place(load.view(num_groups, -1).sum(1), divisions[0], num_groups // num_nodes, move))
    tables = [homes]
    for division in divisions:
        table, members = torch.zeros_like(homes), division.repeat_interleave(num_experts // num_groups, 1)
        for part, own_homes, own in zip(table.chunk(num_nodes), homes.chunk(num_nodes), members, strict=True):
            part[:, own] = _place(load[own], own_homes[:, own], slots, move)
        tables.append(table)
    return _best(load, tables, homes)


def _place(load: Tensor, homes: Tensor, slots: int, move: bool) -> Tensor:
    """A table for one node. An expert that came from another node has no rank in `homes`."""
    fixed = torch.zeros_like(homes) if move else homes
    unreplicated = _pack(load, [1] * len(load), homes, slots)
    replicated = _pack(load, _replicas(load, len(homes), slots), fixed, slots)
    tables = [unreplicated]
    for start in (unreplicated, replicated):
        tables.append(_prune(load, _relabel(_improve(load, start, fixed, slots), homes), homes))
    return _best(load, [_relabel(_occupy(table, homes), homes) for table in tables], homes)


def _replicas(load: Tensor, num_ranks: int, slots: int) -> list[int]:
    """Each expert's number of hosts, if every spare slot goes to the expert with the most load for each."""
    loads, counts = load.tolist(), [1] * len(load)
    queue = sorted((-each, expert) for expert, each in enumerate(loads))
    for _ in range(num_ranks * slots - len(loads)):
        expert = heapq.heappop(queue)[1]
        counts[expert] += 1
        if counts[expert] < num_ranks:
            heapq.heappush(queue, (-loads[expert] // counts[expert], expert))
    return counts


def _pack(load: Tensor, counts: list[int], start: Tensor, slots: int) -> Tensor:
    """`start` with up to `counts` hosts for each expert: the heaviest first, on the lightest ranks with room."""
    table, shares = start.clone(), load // torch.tensor(counts)
    loads, room, placed = (table * shares).sum(1), slots - table.sum(1), table.sum(0).tolist()
    for expert in shares.argsort(descending=True, stable=True).tolist():
        if missing := counts[expert] - placed[expert]:
            ranks = _lightest(loads, (room > 0) & ~table[:, expert], missing)
            table[ranks, expert] = True
            loads[ranks] += shares[expert]
            room[ranks] -= 1
    return table


def _improve(load: Tensor, table: Tensor, fixed: Tensor, slots: int) -> Tensor:
    """Make the best trade of the busiest rank while it lowers the peak or, at an equal peak, the sum of squares."""
    # One more expert, which has no load and no host, stands for an empty slot.
    load, hosts, fixed = (torch.cat([each, torch.zeros_like(each[:1])]) for each in (load, table.T, fixed.T))
    loads = _spread(load, hosts).sum(0)
    while True:
        pairs, after = _trades(hosts, fixed, loads, slots)
        if len(pairs) == 0:
            break
        outcomes = loads + (_spread(load[pairs], after) - _spread(load, hosts)[pairs]).sum(1)
        peaks, squares = outcomes.amax(1), outcomes.square().sum(1)
        best = squares.masked_fill(peaks > peaks.min(), torch.iinfo(torch.int64).max).argmin()
        if (int(peaks[best]), int(squares[best])) >= (int(loads.max()), int(loads.square().sum())):
            break
        hosts[pairs[best]], loads = after[best], outcomes[best]
        hosts[-1] = False
    return hosts[:-1].T


def _trades(hosts: Tensor, fixed: Tensor, loads: Tensor, slots: int) -> tuple[Tensor, Tensor]:
    """Pairs [N, 2] of an expert of the busiest rank and one of a partner, and their hosts [N, 2, R] after a trade.

    The two swap places, or one takes the other's slot and keeps its own. `hosts` and `fixed` are [E + 1, R].
    """
    busiest, room, ranks = loads.argmax(), hosts.sum(0) < slots, torch.arange(len(loads))
    partners = torch.cat([_lightest(loads, among, _PARTNERS) for among in (ranks != busiest, room)]).unique()
    offered = torch.cat([hosts[:-1], room[None]])[:, partners].nonzero()
    own = hosts[:, busiest].nonzero()[:, 0]
    mine, index = torch.cartesian_prod(own, torch.arange(len(offered))).view(-1, 2).T
    pairs = torch.stack([mine, offered[index, 0]], 1)
    there, here = (ranks == partners[offered[index, 1], None])[:, None], ranks == busiest

    before, first = hosts[pairs], torch.tensor([[True], [False]])
    given, taken = torch.where(there, first, before), torch.where(here, ~first, before)
    after = torch.cat([given, taken, torch.where(here, ~first, given)])
    pairs = pairs.repeat(3, 1)
    hosted = after.any(2) | (pairs == len(hosts) - 1)
    allowed = (hosted & ~(fixed[pairs] & ~after).any(2)).all(1)
    return pairs[allowed], after[allowed]


def _prune(load: Tensor, table: Tensor, homes: Tensor) -> Tensor:
    """`table` without the replicas away from home that its peak can spare."""
    hosts = table.T.clone()
    loads = _spread(load, hosts).sum(0)
    limit = loads.max() + len(load)
    while True:
        experts, ranks = (hosts & ~homes.T & (hosts.sum(1, keepdim=True) > 1)).nonzero().T
        after = hosts[experts] & (torch.arange(len(loads)) != ranks[:, None])
        outcomes = loads + _spread(load[experts], after) - _spread(load[experts], hosts[experts])
        peaks = outcomes.amax(1)
        if not (peaks <= limit).any():
            return hosts.T
        best = peaks.argmin()
        hosts[experts[best]], loads = after[best], outcomes[best]


def _occupy(table: Tensor, homes: Tensor) -> Tensor:
    """The layer needs an expert on every rank. A replica that is alone on its rank cannot raise the peak."""
    own = torch.arange(table.shape[1]) == homes.long().argmax(1, keepdim=True)
    return torch.where(table.any(1, keepdim=True), table, own)


def _relabel(table: Tensor, homes: Tensor) -> Tensor:
    """`table` with its ranks in the order that leaves the most experts at home."""
    return table[best_matching((table.long() @ homes.long().T).tolist())]


def _best(load: Tensor, tables: list[Tensor], homes: Tensor) -> Tensor:
    """Of the tables with the lowest peak, give or take rounding, the one that fetches the fewest experts."""
    peaks = [int(_spread(load, table.T).sum(0).max()) for table in tables]
    lowest = [table for table, peak in zip(tables, peaks, strict=True) if peak <= min(peaks) + 4 * len(load)]
    return min(lowest, key=lambda table: int((table & ~homes).sum())).contiguous()


def _spread(load: Tensor, hosts: Tensor) -> Tensor:
    """Each rank's part [..., R] of each `load` [...], which its `hosts` [..., R] share."""
    return hosts * (load // hosts.sum(-1).clamp(min=1))[..., None]


def _lightest(loads: Tensor, among: Tensor, count: int) -> Tensor:
    order = loads.argsort(stable=True)
    return order[among[order]][:count]


def _whole(load: Tensor) -> Tensor:
    """`load` as int64 on the CPU, with a sum of about `_TOTAL`."""
    load = load.detach().cpu().double()
    if not load.any():
        return load.long()
    load = load / load.max()
    return (load * (_TOTAL / math.fsum(load.tolist()))).round().long()


def _check(load: Tensor, num_ranks: int, spare: int, num_groups: int, num_nodes: int, move: bool) -> None:
    check_tensor("load", load)
    if load.dim() != 1 or len(load) == 0:
        raise ValueError(f"load must be [experts], for one layer, got {list(load.shape)}")
    if load.is_complex() or load.dtype == torch.bool:
        raise TypeError(f"load must be integer or floating point, got {load.dtype}")
    if len(bad := (~(load.isfinite() & (load >= 0))).nonzero()):
        raise ValueError(f"load must be finite and not negative, got {load[bad[0]].item()} for expert {bad[0].item()}")
    check_count("spare", spare, minimum=0)
    check_choice("move", move, (True, False))
    for name, count in (("num_ranks", num_ranks), ("num_groups", num_groups)):
        check_count(name, count)
        if len(load) % count:
            raise ValueError(f"{name}={count} does not divide the {len(load)} experts")
    check_count("num_nodes", num_nodes)
    if num_ranks % num_nodes:
        raise ValueError(f"num_nodes={num_nodes} does not divide num_ranks={num_ranks}")
