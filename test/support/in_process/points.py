"""Where a prompt's resume point lies on a new server, for the tests that say so exactly.

There the default policy keeps a prompt's state `MARGIN` tokens clear of its end. With states on a
grid of 64, a prompt of 200 tokens has its state at 128, and one of 208 has it at 192.
"""

from support.capabilities import SPLITS_PREFILL_AT_A_FORK
from support.in_process.scheduler import TRACK_INTERVAL, text

MARGIN = 16


def _keeps_a_states_margin(settings):
    is_default = settings.backend is not None and settings.policy in (None, "adaptive")
    return is_default and settings.tracks_states


def resumable(server, computed):
    """The deepest place that could be a resume point once so many tokens have been computed."""
    settings = server.engine.settings
    if settings.tracks_states:
        return computed // TRACK_INTERVAL * TRACK_INTERVAL
    return (computed - (settings.eagle and not settings.has_state)) // settings.page * settings.page


def prompt_point(server, length):
    """Where the next turn resumes a prompt of that length, if the reply has left no point."""
    if _keeps_a_states_margin(server.engine.settings) and not SPLITS_PREFILL_AT_A_FORK:
        return resumable(server, length - MARGIN) or resumable(server, length)
    return resumable(server, length)  # a split prefill leaves a second state there


def with_margin(server, prefix):
    """A prompt that leaves a single resume point, the last that `prefix` has room for."""
    return [*prefix, *text(MARGIN if _keeps_a_states_margin(server.engine.settings) else 0)]
