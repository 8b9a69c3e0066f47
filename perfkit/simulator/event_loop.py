"""The simulator's compiled loop.

A task is a layer's forward (its index) or its backward (its index plus the number of layers). An
edge leads from a task to one that needs its result. Devices and channels are resources, which run
one job at a time from a queue of their own:

    task ends ─┬─ successors on its device ──────────────────────▶ device's queue
               └─ one transfer for each other device ─▶ channel's queue ─▶ that device's queue

A job is a task, or the transfer that a group's first edge stands for, with its batch in the high
bits. A slot counts the holders of one copy of an output: an edge's slot for a received copy, and
one more for each layer, for the original.

It is one function, working on records with unsigned indices, because that compiles and runs fastest.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from perfkit.core.jit import compiled


def _record(indices: str = "", sizes: str = "", reals: str = "") -> np.dtype:
    kinds = (indices, np.uint32), (sizes, np.int64), (reals, np.float64)
    return np.dtype([(name, kind) for names, kind in kinds for name in names.split()], align=True)


# Tables that depend only on the graph. The last task is a sentinel. `held` is a copy's or a gradient's bytes.
TASK = _record("gene first_edge first_release keeps_output", "growth workspace resident update")
SLOT = _record("target", "held", "sent_gib")
LINK = _record("channel", "", "gib_per_s tick_ms latency_ms")  # sender x receiver
# Tables that depend on the placement, or change as the simulation runs.
PLACED = _record("device", "", "ms")
GROUP = _record("head next holders channel source", "nbytes", "ms")
RESOURCE = _record("busy first last grouping group_tail", "memory peak", "load_ms")  # load: not yet begun
EVENT = _record("resource job", "", "due")
JOB = _record("waiting behind released")  # `released` belongs to the slot of the same number
OVERALL, RESIDENT, UPDATING = range(3)  # the kinds of peak
NONE = WAKEUP = 2**31 - 1
_SHORT_OF_ROUNDING = 1 - 1e-9


@compiled
def simulate(rows: Any, cutoffs: Any, tables: Any, scratch: Any, results: Any, peaks: Any, trace: Any) -> int:
    """Fills `results` (makespan, missing links) and `peaks` (kind x device) for each row of genes.

    A row that is sure to take longer than its cutoff stops there, with a lower bound as its makespan.
    If `trace` is not empty, it gets each job's resource, number, start and end. Returns how many it got.
    """
    tasks, slots, releases, times, links, inputs, first_waiter, waiters, roots, settings = tables
    placed, groups, resources, jobs, unfinished, ready, events = scratch
    batches, in_flight, shift, link_efficiency = settings
    task_count = len(tasks) - 1
    layer_count, edge_count, device_count = (
        task_count // 2,
        np.int64(tasks[task_count].first_edge),
        len(links),
    )
    mask, traced, index = (1 << shift) - 1, 0, np.uint32

    for row in range(len(rows)):
        for resource in resources:
            resource.busy = resource.memory = resource.peak = resource.load_ms = 0
            resource.first = resource.grouping = NONE
        for layer in range(layer_count):
            task = tasks[layer]
            device = index(rows[row, task.gene])
            forward, backward, resource = placed[layer], placed[index(layer + layer_count)], resources[device]
            forward.device = backward.device = device
            forward.ms, backward.ms = times[layer, device, 0], times[layer, device, 1]
            resource.load_ms += forward.ms + backward.ms
            resource.memory += task.resident
            resource.peak += task.resident + task.update

        for number in range(device_count):
            peaks[row, RESIDENT, number], peaks[row, UPDATING, number] = (
                resources[number].memory,
                resources[number].peak,
            )

        # Group each task's edges by the device that they lead to.
        missing = 0
        for number in range(task_count):
            device, holders = placed[number].device, np.int64(tasks[number].keeps_output)
            for at in range(np.int64(tasks[number].first_edge), np.int64(tasks[number + 1].first_edge)):
                edge = index(at)
                other, group = placed[slots[edge].target].device, groups[edge]
                group.head, group.next = edge_count + number, NONE
                if other == device:
                    holders += 1
                    continue
                receiver, link = resources[other], links[device, other]
                if link.channel == NONE:
                    missing += 1
                    continue
                if receiver.grouping == number:
                    groups[receiver.group_tail].next, group.head = edge, groups[receiver.group_tail].head
                else:
                    holders += 1
                    group.head, group.source, group.channel = edge, number, link.channel
                    group.holders, group.nbytes, group.ms = 0, 0, link.latency_ms
                receiver.grouping, receiver.group_tail = number, edge
                head = groups[group.head]
                head.holders += 1
                if (
                    group.head == edge or number >= layer_count
                ):  # An output goes once, each gradient by itself.
                    ms = max(link.tick_ms, slots[edge].sent_gib / link.gib_per_s * 1000 / link_efficiency)
                    head.nbytes += slots[edge].held
                    head.ms += ms
                    resources[link.channel].load_ms += ms
            if number < layer_count:
                group = groups[index(edge_count + number)]
                group.head, group.holders = edge_count + number, holders
        for resource in resources:
            resource.load_ms *= batches

        now, entered, under_way, pending = 0.0, 0, 0, 0
        while not missing:
            fresh, freed = 0, index(NONE)  # how many jobs became ready, and the resource that can start one
            if entered < batches and (
                in_flight == 0 or (under_way < in_flight and not resources[placed[roots[0]].device].busy)
            ):
                least_ms = now
                for resource in resources:
                    least_ms = max(least_ms, (now + resource.load_ms) * _SHORT_OF_ROUNDING)
                if least_ms > cutoffs[row]:
                    now, under_way = least_ms, 0
                    break
                for batch in range(0 if entered else batches):
                    unfinished[batch] = task_count
                    for number in range(task_count):
                        jobs[index(batch << shift | number)].waiting = inputs[batch, number]
                    for number in range(len(slots)):
                        jobs[index(batch << shift | number)].released = 0
                for root in roots:
                    job = index(entered << shift | root)
                    jobs[job].waiting -= 1
                    if not jobs[job].waiting:
                        ready[fresh].resource, ready[fresh].job = placed[root].device, job
                        fresh += 1
                entered += 1
                under_way += 1
            elif not pending:
                break
            else:
                pending -= 1
                event = events[index(pending)]
                now, freed, job = event.due, event.resource, event.job
                base, own = job & ~mask, index(job & mask)
                if job != WAKEUP and freed >= device_count:
                    edge = index(own - task_count)
                    group, other = groups[edge], placed[slots[edge].target].device
                    receiver, original = resources[other], index(edge_count + group.source)
                    is_last = group.source >= layer_count
                    if not is_last:
                        jobs[index(base | original)].released += 1
                        is_last = jobs[index(base | original)].released == groups[original].holders
                    resources[placed[group.source].device].memory -= group.nbytes * is_last
                    receiver.memory += group.nbytes
                    receiver.peak = max(receiver.peak, receiver.memory)
                    while edge != NONE:
                        target = index(base | slots[edge].target)
                        jobs[target].waiting -= 1
                        ready[index(fresh)].resource, ready[index(fresh)].job = other, target
                        fresh += jobs[target].waiting == 0
                        edge = groups[edge].next
                elif job != WAKEUP:
                    task, following, resource = tasks[own], tasks[index(own + 1)], resources[freed]
                    memory = resource.memory + task.growth
                    for at in range(np.int64(task.first_release), np.int64(following.first_release)):
                        slot = groups[releases[index(at)]].head
                        jobs[index(base | slot)].released += 1
                        memory -= slots[slot].held * (
                            jobs[index(base | slot)].released == groups[slot].holders
                        )
                    resource.peak = max(resource.peak, max(memory, resource.memory + task.workspace))
                    resource.memory = memory
                    for at in range(np.int64(task.first_edge), np.int64(following.first_edge)):
                        edge, entry = index(at), ready[index(fresh)]
                        if groups[edge].head >= edge_count:
                            target = index(base | slots[edge].target)
                            jobs[target].waiting -= 1
                            entry.resource, entry.job = freed, target
                            fresh += jobs[target].waiting == 0
                        elif groups[edge].head == edge:
                            entry.resource, entry.job = groups[edge].channel, base | task_count + edge
                            fresh += 1
                    batch = base >> shift
                    if len(waiters):
                        key = batch * task_count + own
                        for at in range(first_waiter[key], first_waiter[key + 1]):
                            target = waiters[at]
                            jobs[target].waiting -= 1
                            ready[fresh].resource, ready[fresh].job = placed[target & mask].device, target
                            fresh += jobs[target].waiting == 0
                    unfinished[index(batch)] -= 1
                    under_way -= unfinished[index(batch)] == 0

            # Queue the ready jobs, waking idle resources. Last, the freed resource starts its next job.
            for at in range(fresh + (freed != NONE)):
                if at < fresh:
                    owner, job = ready[index(at)].resource, ready[index(at)].job
                    resource, jobs[job].behind = resources[owner], NONE
                    if resource.first == NONE:
                        resource.first = job
                    else:
                        jobs[resource.last].behind = job
                    resource.last = job
                    if resource.busy:
                        continue
                    resource.busy, job, end = 1, index(WAKEUP), now
                else:
                    owner, resource = freed, resources[freed]
                    job = resource.first
                    if job == NONE:
                        resource.busy = 0
                        break
                    resource.first, own = jobs[job].behind, index(job & mask)
                    ms = placed[own].ms if owner < device_count else groups[index(own - task_count)].ms
                    resource.load_ms -= ms
                    end = now + ms
                    if len(trace):
                        trace[traced, 0], trace[traced, 1], trace[traced, 2], trace[traced, 3] = (
                            owner,
                            job,
                            now,
                            end,
                        )
                        traced += 1
                # Each resource has one event at most, so a sorted row beats a heap. Ties keep their order.
                place = pending
                while place > 0 and events[index(place - 1)].due <= end:
                    later, event = events[index(place)], events[index(place - 1)]
                    later.due, later.resource, later.job = event.due, event.resource, event.job
                    place -= 1
                event = events[index(place)]
                event.due, event.resource, event.job = end, owner, job
                pending += 1
        # A batch is left under way only where the schedule's waits form a cycle.
        results[row, 0], results[row, 1] = np.inf if under_way or missing else now, missing
        for number in range(device_count):
            peaks[row, OVERALL, number] = resources[number].peak
    return traced
