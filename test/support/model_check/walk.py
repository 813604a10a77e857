"""A seeded random walk over the rules of `World`, in episodes that each stand alone."""

import random
from collections import deque

from support.cuda import findings
from support.model_check.world import CHOICES, HYBRID_SHAPES, RULES, open_world
from unified_cache.engine.flags import DEFAULT_POLICY
from unified_cache.replay.host import WRITE_POLICIES
from unified_cache.replay.settings import SHAPES

EPISODE_STEPS = 500


def choose(seed, episode):
    """Episodes take the shapes and policies in turn, and draw the rest."""
    rng = random.Random(f"settings {seed} {episode}")
    choices = {name: rng.choice(values) for name, values in CHOICES.items()}
    for name in ("shape", "policy"):  # 5 and 9 have no common factor, so all pairs come up
        choices[name] = CHOICES[name][episode % len(CHOICES[name])]
    return choices


def on_shared_pools(episode):
    """Overrides for a run that is all on shared pools, in which each policy meets each shape.

    Only the default policy evicts by bytes, so it gets every other episode.
    """
    turn = episode + episode // len(CHOICES["policy"])
    fixed = {"shared": True, "shape": HYBRID_SHAPES[turn % len(HYBRID_SHAPES)]}
    return fixed | {"policy": DEFAULT_POLICY} if episode % 2 else fixed


def with_storage(episode):
    """Overrides for a run in which every episode has a store, under each pair of policies."""
    return {
        "shape": SHAPES[episode % len(SHAPES)],
        "host": ("write_through", *WRITE_POLICIES, "write_through")[episode % 5],
        "storage": ("timeout", "wait_complete", "timeout", "best_effort")[episode // 2 % 7 % 4],
    }


def steps_of(world, rng):
    """Endless names and arguments of rules that apply."""
    names = [name for name, rule in RULES.items() for _ in range(rule.weight)]
    while True:
        name = rng.choice(names)
        if RULES[name].applies(world):
            yield name, {key: rng.choice(values) for key, values in RULES[name].arguments.items()}


def walk(seed, episode, steps=EPISODE_STEPS, **fixed):
    """Play one episode and return what was seen. `fixed` overrides some of its `CHOICES`."""
    choices, latest = choose(seed, episode) | fixed, deque(maxlen=12)
    rng = random.Random(f"steps {seed} {episode}")
    try:
        with open_world(choices) as world:
            for number, (name, arguments) in zip(range(steps), steps_of(world, rng), strict=False):
                latest.append(f"  step {number}: {name} {arguments}")
                world.take(name, **arguments)
            latest.append("  winding down")
            world.wind_down()
        assert not findings.found, f"the stand-in device caught the cache: {list(findings.found)}"
    except Exception as error:
        error.add_note("\n".join([f"Seed {seed}, episode {episode}: {choices}", *latest]))
        raise
    return world.seen + findings.take_launches()
