"""The compiled inner loops: a model of the replay in `recompute/values.py`, and annealing over it.

They share a file because numba's cache notices changes only in the file of the function it stores.
"""

from __future__ import annotations

import math

import numpy as np

from perfkit.core.jit import compiled
from perfkit.recompute.planning.problem import (
    BORN,
    COPY_MS,
    DEVICE,
    END_INPUT,
    FIRST_INPUT,
    FORGET,
    KEEP,
    LINK_MS,
    MODULE,
    NBYTES,
    OFFLOADED,
    ONCE,
    PREPARE_MS,
    PREVIOUS,
    READ,
    RELEASE,
    REPLAY_MS,
    RESIDUE,
    SAVES,
    TARGET,
    WORKSPACE,
    Moves,
    StepArrays,
)

# Columns of the simulator's scratch table.
HOLDERS, IN_MEMORY, STAYS, HAS_RECIPE, USES, REPLAYS, IS_ON_HOST = range(7)
SCRATCH_COLUMNS = 7
TO_THE_END = math.inf, math.inf, 0.0, 0


@compiled
def _let_go(model: StepArrays, live: np.ndarray, memory: np.ndarray, pending: np.ndarray, count: int) -> None:
    """Takes one holder from each of the first `count` pending values, and frees what has none left."""
    values = model.values
    while count:
        count -= 1
        value = pending[count]
        live[value, HOLDERS] -= 1
        if live[value, HOLDERS] == 0:
            memory[values[value, DEVICE]] -= live[value, IN_MEMORY] * values[value, NBYTES]
            live[value, IN_MEMORY] = 0
            if live[value, HAS_RECIPE]:
                live[value, HAS_RECIPE] = 0
                memory[values[value, DEVICE]] -= values[value, RESIDUE]
                for at in range(values[value, FIRST_INPUT], values[value, END_INPUT]):
                    pending[count] = model.inputs[at]
                    count += 1


@compiled
def _is_missing(live: np.ndarray, value: int) -> bool:
    return not live[value, IN_MEMORY] and live[value, HAS_RECIPE] + live[value, IS_ON_HOST] > 0


@compiled
def _watch(model: StepArrays, is_watched: np.ndarray, module: int) -> float:
    """Returns what it adds to run a module, and those around it, under the dispatch mode."""
    ms = 0.0
    while module >= 0 and not is_watched[module]:
        is_watched[module] = 1
        ms += model.watching_ms[module]
        module = model.outer_modules[module]
    return ms


@compiled
def _cost(ms: float, peak: int, area: float, price: float) -> float:
    """Returns what the search minimises. It only grows as a simulation goes on."""
    return ms + price * (max(peak, 0) + 4 * area)


@compiled
def simulate(
    model: StepArrays,
    states: np.ndarray,
    live: np.ndarray,
    work: np.ndarray,
    trace: np.ndarray,
    give_up: tuple[float, float, float, int],
) -> tuple[float, int, float]:
    """Simulates a plan, and returns its added milliseconds, its highest level and its mean level above 0.

    A level is the bytes over the limit. `trace` gets the level at each event. `give_up` holds the most
    milliseconds, the most that `_cost` may be, a byte's price, and the level below which that cost is no
    reason to stop. A simulation that stops early gives an infinite time.
    """
    values, inputs, costs = model.values, model.inputs, model.costs
    devices = model.peak_levels.shape[1]
    memory, pending, steps, is_watched = work[0, :devices], work[1], work[2], work[3]
    for module in range(len(model.outer_modules)):
        is_watched[module] = 0
    for device in range(devices):
        memory[device] = 0
    most_ms, most_cost, price, lowest = give_up
    ms, peak, area, weight = 0.0, -(2**62), 0.0, 1 / max(len(model.events), 1)
    on_host = 0
    for event in range(len(model.events)):
        kind, value = model.events[event, 0], model.events[event, 1]
        level, forgotten, released = -(2**62), -1, 0
        if kind == BORN:
            live[value, HOLDERS], live[value, IN_MEMORY] = 1 + values[value, SAVES], 1
            live[value, STAYS], live[value, IS_ON_HOST] = states[value] == KEEP, states[value] == OFFLOADED
            live[value, HAS_RECIPE] = states[value] != KEEP and states[value] != OFFLOADED
            live[value, USES] = live[value, REPLAYS] = 0
            memory[values[value, DEVICE]] += values[value, NBYTES]
            if live[value, IS_ON_HOST]:
                ms += costs[value, LINK_MS] + _watch(model, is_watched, values[value, MODULE])
                on_host += values[value, NBYTES]
            elif live[value, HAS_RECIPE]:
                memory[values[value, DEVICE]] += values[value, RESIDUE]
                for at in range(values[value, FIRST_INPUT], values[value, END_INPUT]):
                    live[inputs[at], HOLDERS] += 1
            forgotten = values[value, PREVIOUS]
            if forgotten >= 0 and live[forgotten, STAYS] and live[forgotten, HOLDERS] > 1:
                ms += costs[forgotten, COPY_MS]
        elif kind == RELEASE:
            pending[0], released = value, 1
        elif kind == FORGET:
            forgotten = value
        elif kind == READ and _is_missing(live, value):
            steps[0], count, done = value, 1, 0
            while done < count:
                for at in range(values[steps[done], FIRST_INPUT], values[steps[done], END_INPUT]):
                    source = inputs[at]
                    if live[steps[done], HAS_RECIPE] and _is_missing(live, source):
                        live[source, USES] += 1
                        if live[source, USES] == 1:
                            steps[count] = source
                            count += 1
                done += 1
            for done in range(1, count):  # An insertion sort, latest first: they are nearly so already.
                step, at = steps[done], done
                while at > 1 and steps[at - 1] < step:
                    steps[at] = steps[at - 1]
                    at -= 1
                steps[at] = step
            for done in range(count - 1, -1, -1):
                step = steps[done]
                device, target = values[step, DEVICE], values[step, TARGET]
                if live[step, IS_ON_HOST]:
                    ms += costs[step, LINK_MS]
                    live[step, IS_ON_HOST], live[step, IN_MEMORY] = 0, 1
                    live[step, STAYS], live[step, REPLAYS] = 1, 1
                    memory[device] += values[step, NBYTES]
                    level = max(level, memory[device] + model.start_levels[event, device])
                    continue
                ms += costs[step, REPLAY_MS] + (0.0 if live[step, REPLAYS] else costs[step, PREPARE_MS])
                ms += _watch(model, is_watched, values[step, MODULE])
                live[step, REPLAYS] += 1
                if target >= 0 and live[target, USES] == 1 and not live[target, STAYS]:
                    live[target, IN_MEMORY] = 0  # The op runs in its input's storage.
                else:
                    memory[device] += values[step, NBYTES]
                    ms += costs[target, COPY_MS] if target >= 0 else 0.0
                live[step, IN_MEMORY] = 1
                level = max(
                    level, memory[device] + values[step, WORKSPACE] + model.start_levels[event, device]
                )
                stays = done == 0 or states[step] == ONCE
                for at in range(values[step, FIRST_INPUT], values[step, END_INPUT]):
                    source = inputs[at]
                    if live[source, USES]:
                        live[source, USES] -= 1
                        if not live[source, USES] and not live[source, STAYS]:
                            memory[values[source, DEVICE]] -= live[source, IN_MEMORY] * values[source, NBYTES]
                            live[source, IN_MEMORY] = 0
                    if stays:
                        pending[released] = source
                        released += 1
                if stays:
                    live[step, STAYS], live[step, HAS_RECIPE] = 1, 0
                    memory[device] -= values[step, RESIDUE]
                    _let_go(model, live, memory, pending, released)
                    released = 0
        if forgotten >= 0:
            if not live[forgotten, STAYS]:
                memory[values[forgotten, DEVICE]] -= live[forgotten, IN_MEMORY] * values[forgotten, NBYTES]
                live[forgotten, IN_MEMORY] = 0
            pending[0], released = forgotten, 1
        if released:
            _let_go(model, live, memory, pending, released)
        for device in range(devices):
            level = max(level, memory[device] + model.peak_levels[event, device])
        trace[event] = level
        peak = max(peak, level)
        area += max(level, 0) * weight
        if event % 16 == 0 and (
            ms > most_ms or (max(peak, 0) >= lowest and _cost(ms, peak, area, price) > most_cost)
        ):
            return math.inf, peak, area
    return ms if ms <= most_ms and on_host <= model.host_bytes else math.inf, peak, area


@compiled
def _draw(random: np.ndarray, count: int) -> int:
    """Returns a random integer below `count`, from a private generator that leaves the user's alone."""
    random[0] = random[0] * 6364136223846793005 + 1442695040888963407
    return ((random[0] >> 33) & 0x7FFFFFFF) % count


@compiled
def _another_state(moves: Moves, state: int, random: np.ndarray) -> int:
    return (state + 1 + _draw(random, moves.state_count - 1)) % moves.state_count


@compiled
def _spread_block(moves: Moves, states: np.ndarray, random: np.ndarray, undo: np.ndarray, first: int) -> int:
    """Gives a run of neighbouring blocks the plan of the block that begins at the value `first`."""
    start, place, end = moves.twin_spans[first, 0], moves.twin_spans[first, 1], moves.twin_spans[first, 2]
    direction = 2 * _draw(random, 2) - 1
    length = 1 + _draw(random, 1 + ((end - start) >> _draw(random, 6)))
    count = 0
    for value in range(first, moves.twins[place + 1] if place + 1 < end else first):
        start, place, end = moves.twin_spans[value, 0], moves.twin_spans[value, 1], moves.twin_spans[value, 2]
        for at in range(place + direction, place + direction * (length + 1), direction):
            if start <= at < end and states[moves.twins[at]] != states[value] and count < len(undo):
                undo[count, 0], undo[count, 1] = moves.twins[at], states[moves.twins[at]]
                states[moves.twins[at]] = states[value]
                count += 1
    return count


@compiled
def _propose(moves: Moves, states: np.ndarray, random: np.ndarray, undo: np.ndarray) -> int:
    """Makes a random change to `states`, lists it in `undo`, and returns the number of entries."""
    value = moves.free[_draw(random, len(moves.free))]
    group = moves.twin_spans[value, 2] - moves.twin_spans[value, 0]
    if _draw(random, 3 * group + 64) < group:
        count = _spread_block(moves, states, random, undo, value)
        if count:
            return count
    state = _another_state(moves, states[value], random)
    # Repeated blocks want the same change: it goes to a run of twins, or to every second or third of them.
    before = after = 0
    stride = 1
    if _draw(random, 64 + group) < 16 + group:  # The more twins, the less a single value matters.
        reach = 1 + (group >> _draw(random, 4))
        before, after = _draw(random, reach), _draw(random, reach)
        stride = 1 if _draw(random, 3) else 2 + _draw(random, 3)
    count = 0
    for _ in range(4):
        start, place, end = moves.twin_spans[value, 0], moves.twin_spans[value, 1], moves.twin_spans[value, 2]
        was = states[value]
        for at in range(place - before * stride, place + after * stride + 1, stride):
            if start <= at < end:
                twin = moves.twins[at]
                undo[count, 0], undo[count, 1] = twin, states[twin]
                states[twin] = state
                count += 1
        # Most gains are trades: this value for a neighbour, for a twin, or for any other.
        trade = _draw(random, 10)
        if trade < 4:
            break
        if trade < 7:
            other = moves.neighbours[value, _draw(random, 1 + _draw(random, moves.neighbours.shape[1]))]
        elif trade < 8:
            other = moves.twins[min(max(place + 2 * _draw(random, 2) - 1, start), end - 1)]
        else:
            other = moves.free[_draw(random, len(moves.free))]
        if other < 0:
            break
        value, state = other, was if states[other] != was else _another_state(moves, was, random)
    return count


@compiled
def anneal(
    model: StepArrays,
    moves: Moves,
    states: np.ndarray,
    best: np.ndarray,
    scratch: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
    trials: int,
    settings: tuple[float, float, float, float, float],
    random: np.ndarray,
) -> None:
    """Leaves in `best` the fastest plan seen that fits, or the lowest one where none did.

    A byte over the limit costs `price` ms. The price drifts, so that the search stays near the limit.
    """
    live, work, trace, undo = scratch
    hot, cold, price, highest_price, most_ms = settings
    ms, peak, area = simulate(model, states, live, work, trace, TO_THE_END)
    best_ms, best_over = ms, max(peak, 0)
    for value in range(len(states)):
        best[value] = states[value]
    drift = 1 + 40 / max(trials, 2000)
    for trial in range(trials):
        temperature = hot * (cold / hot) ** (trial / trials)
        price = min(price * drift, highest_price) if peak > 0 else price / drift
        luck = -temperature * math.log((_draw(random, 2**30) + 1) / 2**30)
        count = _propose(moves, states, random, undo)
        acceptable = _cost(ms, peak, area, price) + luck
        new_ms, new_peak, new_area = simulate(
            model, states, live, work, trace, (min(most_ms, acceptable), acceptable, price, best_over)
        )
        over = max(new_peak, 0)
        if new_ms < math.inf and (over < best_over or (over == best_over and new_ms < best_ms)):
            best_ms, best_over = new_ms, over
            for value in range(len(states)):
                best[value] = states[value]
        if _cost(new_ms, new_peak, new_area, price) <= acceptable:
            ms, peak, area = new_ms, new_peak, new_area
        else:
            for at in range(count - 1, -1, -1):
                states[undo[at, 0]] = undo[at, 1]
