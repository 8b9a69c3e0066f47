"""The compiled moves of `auto`. Each reassigns some runs of neighbouring genes."""

from __future__ import annotations

from typing import Any

from perfkit.core.jit import compiled

NUDGE, SHIFT, SPLIT, REASSIGN, SWAP, BRANCH, ZONE, RECUT, GRAFT = range(9)
DRAWS = 8  # the random numbers that one move takes
_NEAR = 12  # genes; about a block of parallel branches


@compiled
def move(rows: Any, kinds: Any, draws: Any, donors: Any, tables: Any, starts: Any) -> None:
    """Changes each row in place, by the move of its kind. `starts` is scratch space for one row's runs."""
    allowed, cut_weights, branches, neighbours, own_genes = tables
    genes = rows.shape[1]
    for at in range(len(rows)):
        row, kind = rows[at], kinds[at]
        which, where, extent, pick = draws[at, 0], draws[at, 1], draws[at, 2], draws[at, 3]
        leftwards, option, chaos = draws[at, 4] < 0.5, draws[at, 5], draws[at, 6]
        device = allowed[int(pick * len(allowed))]

        # Short runs are often fragments at the edges of long ones, so some moves ignore them.
        shortest = 1 + int(draws[at, 7] * 5) if kind in (RECUT, REASSIGN) else 1
        runs, begin = 0, 0
        for gene in range(1, genes + 1):
            if gene == genes or row[gene] != row[begin]:
                if gene - begin >= shortest and (runs == 0 or row[starts[runs - 1]] != row[begin]):
                    starts[runs] = begin
                    runs += 1
                begin = gene
        if runs == 0:
            starts[0], runs = 0, 1
        starts[runs] = genes
        run = int(which * runs)
        start, end = starts[run], starts[run + 1]
        own = row[start]

        # The range in which to look for a cheap cut.
        low, high = start, end
        if runs > 1 and kind <= SHIFT:
            leftwards = end == genes or (leftwards and start > 0)
            device = row[start - 1] if leftwards else row[end]
            reach = 2 + int(extent**3 * (end - start))
            low, high = (start, min(start + reach, end)) if leftwards else (max(end - reach, start), end)
        elif kind == ZONE:
            low, high = 0, genes
        elif kind == RECUT and end < genes and option < 0.9:
            device, reach = row[end], _NEAR + int(extent**3 * genes)
            low, high = max(start, end - reach), min(starts[run + 2], end + reach // 2)
            end = starts[run + 2]
        goal, cut = cut_weights[low] + where * (cut_weights[high] - cut_weights[low]), low + 1
        while cut < high and cut_weights[cut] < goal:
            cut += 1

        if kind == NUDGE:
            length = min(1 + int(where * where * 4), end - start)
            low, high = (start, start + length) if leftwards else (end - length, end)
        elif kind in (SHIFT, SPLIT):
            low, high = (start, cut) if leftwards else (cut if cut < end else start, end)
        elif kind == SWAP:  # Two devices trade places, from this run on or throughout.
            for gene in range(start if option < 0.8 else 0, genes):
                row[gene] = device if row[gene] == own else own if row[gene] == device else row[gene]
            continue
        elif kind == BRANCH:  # A branch, or its head or tail, most often near a change of device.
            gene = int(where * genes)
            if extent < 0.8:
                gene = min(max(start + int((where - 0.5) * _NEAR * extent * 3), 0), genes - 1)
            low, high = branches[gene, 0], branches[gene, 1]
            if option < 0.5:
                low, high = (
                    (low, gene + 1) if option < 0.2 else (gene, high) if option < 0.4 else (gene, gene + 1)
                )
            if chaos < 0.6:
                device = row[neighbours[low, 0] if leftwards else neighbours[high - 1, 1]]
        elif kind == ZONE:  # From that cut to another.
            low = cut - 1 if option < 0.1 else min(cut, genes - 1)
            limit, high = min(genes, low + 2 + int(which**3 * genes)), low + 1
            goal = cut_weights[low] + extent * (cut_weights[limit] - cut_weights[low])
            while high < limit and cut_weights[high] < goal:
                high += 1
        elif kind == RECUT:  # A new border with the next run, across the branches that follow the cut.
            for gene in range(low, end):
                row[gene] = own if gene < cut else device
            gene, stop = cut, min(end, cut + int(pick * 1024 % 1 * _NEAR)) if leftwards else cut
            while gene < stop:
                chaos = chaos * 61.8033 % 1
                last = min(branches[gene, 1], end)
                for early in range(gene, gene + int(chaos * (last - gene + 1))):
                    row[early] = own
                gene = last
            continue
        elif kind == GRAFT:  # Copy another row's pattern near this run, mapped to this row's devices.
            donor = donors[int(pick * len(donors))]
            low = max(0, start - int(where * 2 * _NEAR) - 1)
            high = min(genes, start + 1 + int(extent * 2 * _NEAR)) if leftwards or low < own_genes else genes
            first, last, was_first, was_last = row[low], row[high - 1], donor[low], donor[high - 1]
            if last == first and was_last != was_first:
                last = allowed[int(chaos * len(allowed))]
            for gene in range(low, high):
                theirs = donor[gene]
                if theirs in (was_first, was_last):
                    row[gene] = first if theirs == was_first else last
                else:
                    row[gene] = was_first if theirs == first else was_last if theirs == last else theirs
            continue
        for gene in range(low, high):
            row[gene] = device
