"""Simulated bubble rates of the ZB-V search, beside PyTorch's order and arXiv 2401.10241, table 8."""

import random
import sys
import time
from types import SimpleNamespace

from torch.distributed.pipelining import ScheduleZBVZeroBubble

from shardweave import schedules
from shardweave.report.units import table

# ranks, micro-batches, F, B, W, send, the paper's bubble rate
PAPER = [
    (16, 48, 14407, 14380, 9676, 1610, 0.0697),
    (16, 64, 14412, 14393, 9688, 1621, 0.0533),
    (16, 128, 14316, 14306, 9639, 1619, 0.0274),
    (24, 72, 6763, 6969, 5251, 755, 0.0638),
    (24, 96, 6783, 6984, 5259, 758, 0.0483),
    (24, 192, 6785, 6990, 5260, 770, 0.0250),
    (32, 96, 9458, 9748, 7288, 879, 0.0593),
    (32, 128, 9469, 9744, 7306, 892, 0.0451),
    (32, 256, 9447, 9644, 7193, 887, 0.0236),
]
KEPT = 0.4324
MOST_SECONDS = 10


def pytorchs_schedule(ranks, microbatches):
    """The order of F, B and W that PyTorch's ZBV runs. Our search has no part in it."""
    # The constructor needs a process group, but the order depends only on these attributes.
    sizes = SimpleNamespace(pp_group_size=ranks, num_stages=2 * ranks, _n_microbatches=microbatches)
    lines = []
    for rank in range(ranks):
        actions = ScheduleZBVZeroBubble._calculate_single_rank_operations(sizes, rank)
        lines.append(",".join(str(action) for action in actions if action is not None))
    return schedules.Schedule.from_csv("\n".join(lines))


def finish(schedule, costs):
    """When the last rank ends, which is the step time if ranks meet after every step."""
    return max(end for _, end in schedule.timeline(costs).values())


def compare(ranks, microbatches, costs, papers_rate=None):
    """One row of the table. Our search may hold only as many activations as PyTorch's order does."""
    theirs = pytorchs_schedule(ranks, microbatches)
    their_rate, limit = theirs.bubble_rate(costs), theirs.peak_activations(costs)
    sizes = {"ranks": ranks, "microbatches": microbatches, "activation_limit": limit}
    began = time.perf_counter()
    ours = schedules.build("zbv", costs=costs, **sizes)
    seconds = time.perf_counter() - began
    ours.check()
    rate, peak = ours.bubble_rate(costs), ours.peak_activations(costs)
    work = 2 * microbatches * sum(map(costs.time, "FBW"))
    bound = 1 - work / schedules.lower_bound("zbv", costs=costs, **sizes)
    targets = {
        "paper": papers_rate is None or round(rate, 4) <= papers_rate,
        "PyTorch": round(rate, 4) <= round(their_rate, 4),
        "memory": peak <= min(limit, 2 * ranks),  # The paper's limit is 2p.
        "search time": seconds < MOST_SECONDS,
    }
    return {
        "p": ranks,
        "m": microbatches,
        "paper": "" if papers_rate is None else f"{papers_rate:.4f}",
        "PyTorch": f"{their_rate:.4f}",
        "ours": f"{rate:.4f}",
        "bound": f"{bound:.4f}",
        "PyTorch's peak": f"{limit:g}",
        "our peak": f"{peak:g}",
        "finish over PyTorch's": f"{finish(ours, costs) / finish(theirs, costs):.3f}",
        "search": f"{seconds:.1f} s",
        "missed": ", ".join(name for name, is_met in targets.items() if not is_met),
    }


def papers_cases():
    for ranks, microbatches, *times, rate in PAPER:
        yield compare(ranks, microbatches, schedules.Costs(*times, KEPT), rate)


def seeded_cases():
    draw = random.Random(0)
    for ranks in (2, 3, 4, 6, 8, 12, 20, 32):
        microbatches = draw.randint(2 * ranks, 6 * ranks)
        times = 1, draw.uniform(0.8, 1.4), draw.uniform(0.5, 1.1), draw.uniform(0, 0.3)
        yield compare(ranks, microbatches, schedules.Costs(*times, draw.uniform(0.3, 0.7)))


def main():
    missed = False
    for title, cases in (("The paper's costs", papers_cases), ("Seeded costs", seeded_cases)):
        rows = list(cases())
        print(title, table(list(rows[0]), [list(row.values()) for row in rows]), "", sep="\n")
        missed |= any(row["missed"] for row in rows)
    return missed


if __name__ == "__main__":
    sys.exit(main())
