"""What happens to a cluster, from a seed, and how a history that fails is shrunk."""

import dataclasses
import itertools
from dataclasses import dataclass
from random import Random

from tests.simulation.invariants import Violation
from tests.simulation.world import NODE_FAULTS, OUTAGES, RAYS_WORK, SPARKS_WORK, TRAPS, Setup, World

SLOT_STATES = ("leaving", "parked", "returning")
STATES = ("queued", "starting", "running", "draining", "stopping", *SLOT_STATES)
_AIMS = list(itertools.product(NODE_FAULTS, STATES))
_STANDOFFS = list(itertools.product(RAYS_WORK, SPARKS_WORK, (True, False)))


@dataclass(frozen=True)
class Step:
    after: float  # seconds since the step before
    method: str  # of World
    arguments: tuple

    def __str__(self):
        return f"after {self.after:g} s: {self.method}{self.arguments}".replace(",)", ")")


@dataclass(frozen=True)
class History:
    seed: int  # also of the model's delays
    setup: Setup
    steps: tuple[Step, ...]

    def __str__(self):
        return "\n".join([f"  {self.setup}", *(f"  {step}" for step in self.steps)])


def history_from(seed):
    random = Random(seed)
    groups = random.choice([("a",), ("a",), ("a", "b"), ("a", "wide")])
    setup = Setup(
        groups=groups,
        minimum=random.randint(0, 2),
        executors=1 if "wide" in groups else random.randint(1, 2),
        slots_each=random.randint(2, 4),
        autoscaler=random.choice(["v1", "v2"]),
        reserve_for_spark=random.choice([0, 0, 0, 1]),
        pace=random.choice([1, 3, 3]),
        can_park=(can_park := random.random() < 0.8),
        ends_in_a_contest=can_park and random.random() < 0.08,
        in_containers=random.random() < 0.5,
        is_fair=random.random() < 0.5,
        can_add_cores=random.random() < 0.8,
        standoff=_STANDOFFS[seed // 5 % len(_STANDOFFS)] if can_park and seed % 5 == 0 else None,
    )
    steps = [_step(random, groups) for _ in range(random.randint(3, 12))]
    # Chance alone would seldom drain a busy worker, or strike one in a state that is soon over.
    fault, state = _AIMS[seed % len(_AIMS)]
    strike = Step(0, "strike", (fault, state))
    if state in SLOT_STATES:
        query, work = Step(9, "run_spark_job", (8, 2)), Step(0, "set_work", ("a", 3, True))
        idle_then_busy = [Step(0, "resize", ("a", 2, 3, False)), query, strike]
        idle_then_busy.append(dataclasses.replace(work, after=3))
        steps[:0] = random.choice([idle_then_busy, [work, query, strike]])
    elif random.random() < 0.8:
        shrink = Step(12, "resize", ("a", 0, 1, state == "stopping"))
        steps.insert(random.randint(0, len(steps)), shrink)
        steps[:0] = Step(0, "set_work", ("a", 3)), strike
    return History(seed, setup, (*steps, Step(10, "wait", ())))


def _step(random, groups):
    group, least = random.choice(groups), random.randint(0, 3)
    kind = random.choice(["actor", "placement group"])
    choices = {
        ("resize", group, least, random.randint(least, 3), random.random() < 0.25): 6,
        ("set_work", group, random.randint(0, 4), random.random() < 0.5): 4,
        ("keep_objects", random.random() < 0.7): 1,
        ("run_spark_job", random.randint(1, 6), random.choice([1, 5, 15])): 3,
        ("reserve", group, kind, random.randint(0, 3), random.random() < 0.5): 2,
        ("run_barrier_stage", random.randint(1, 2), random.choice([1, 15])): 0.5,
        ("run_job_that_waits_for_ray", random.randint(1, 6), group, random.random() < 0.5): 1,
        ("strike", random.choice(NODE_FAULTS), random.choice(STATES)): 12,
        ("outage", random.choice(OUTAGES), random.choice([3, 9, 9, 20, 20, 40, 150])): 5,
        ("set_trap", random.choice(TRAPS)): 0.2,
    }
    ((method, *arguments),) = random.choices(list(choices), list(choices.values()))
    return Step(random.choice([0, 0, 0.02, 0.5, 2, 4, 8]), method, tuple(arguments))


def play(history, seen):
    """The rule that it broke, if any. `seen` counts what came about."""
    try:
        World(history.setup, Random(history.seed), seen).play(history.steps)
    except Violation as violation:
        return violation
    except Exception as error:
        return Violation(f"nothing raises {type(error).__name__}", error)
    return None


def shrunk(history, rule, seen):
    """One that breaks the same rule, and from which no step can be taken away."""
    place = 0
    while place < len(history.steps):
        for steps in _without(history.steps, place):
            shorter = dataclasses.replace(history, steps=steps)
            if (violation := play(shorter, seen)) and violation.rule == rule:
                history, place = shorter, 0
                break
        else:
            place += 1
    return history


def _without(steps, place):
    before, gone, later = steps[:place], steps[place], steps[place + 1 :]
    yield before + later
    if later and gone.after:  # with the later ones still at their times
        yield (
            *before,
            dataclasses.replace(later[0], after=gone.after + later[0].after),
            *later[1:],
        )


def first_failure(seeds, seen):
    """As text, with its seed and its shrunk history."""
    for seed in seeds:
        history = history_from(seed)
        if violation := play(history, seen):
            history = shrunk(history, violation.rule, seen.copy())
            return (
                f"Seed {seed} breaks a rule. {play(history, seen.copy())}\n{history}\n"
                f"Repeat it with: make simulate ARGS='--first {seed} --count 1'"
            )
    return None
